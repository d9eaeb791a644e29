//! Philox4x64-10 (Salmon et al., 2011), and the few distributions that masking needs.
//!
//! A seed must give the same masks in every release and on every CPU. So the generator is a
//! published one, and nothing here depends on floating-point functions or on vector width.

const MULTIPLIERS: [u64; 2] = [0xD2E7_470E_E14C_6C93, 0xCA5A_8263_9512_1157];
const KEY_STEPS: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0xBB67_AE85_84CA_A73B];

/// The high and the low half of a product.
#[allow(clippy::cast_possible_truncation)]
fn multiply(a: u64, b: u64) -> (u64, u64) {
    let product = u128::from(a) * u128::from(b);
    ((product >> 64) as u64, product as u64)
}

fn philox(mut block: [u64; 4], mut key: [u64; 2]) -> [u64; 4] {
    for _ in 0..10 {
        let (high0, low0) = multiply(MULTIPLIERS[0], block[0]);
        let (high1, low1) = multiply(MULTIPLIERS[1], block[2]);
        block = [high1 ^ block[1] ^ key[0], low1, high0 ^ block[3] ^ key[1], low0];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    block
}

/// A probability in fixed point: `p` × 2^63, so that 0 and 1 are both exact.
#[derive(Clone, Copy, Debug)]
pub struct Chance(u64);

impl Chance {
    const ONE: u64 = 1 << 63;

    #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss, clippy::cast_precision_loss)]
    pub fn new(probability: f64) -> Self {
        Self((probability.clamp(0.0, 1.0) * Self::ONE as f64) as u64)
    }
}

const BUFFERED: usize = 16;

pub struct Rng {
    key: [u64; 2],
    counter: [u64; 4],
    buffer: [u64; BUFFERED],
    used: usize,
}

impl Rng {
    /// Streams that differ in `key` or in `stream` never overlap.
    pub fn new(key: [u64; 2], stream: [u64; 2]) -> Self {
        Self { key, counter: [0, stream[0], stream[1], 0], buffer: [0; BUFFERED], used: BUFFERED }
    }

    /// Several blocks at once, so that their multiplications overlap.
    #[inline(never)]
    fn refill(&mut self) {
        for block in self.buffer.chunks_exact_mut(4) {
            self.counter[0] += 1;
            block.copy_from_slice(&philox(self.counter, self.key));
        }
        self.used = 0;
    }

    #[inline]
    pub fn draw(&mut self) -> u64 {
        if self.used >= BUFFERED {
            self.refill();
        }
        self.used += 1;
        self.buffer[self.used - 1]
    }

    /// Uniform in `0..bound`, to within `bound` / 2^64.
    #[inline]
    #[allow(clippy::cast_possible_truncation)]
    pub fn below(&mut self, bound: usize) -> usize {
        multiply(self.draw(), bound as u64).0 as usize
    }

    /// A word whose lowest `count` bits, 1 to 64, are each set with this chance.
    ///
    /// Each bit compares its own uniform number with the chance, one binary digit per draw. Half of
    /// the open comparisons end at each digit, so about 7 draws settle all 64.
    #[inline]
    pub fn bits(&mut self, chance: Chance, count: usize) -> u64 {
        let mut open = u64::MAX >> (64 - count);
        if chance.0 == Chance::ONE {
            return open;
        }
        let (mut digits, mut below) = (chance.0 << 1, 0);
        while open != 0 && digits != 0 {
            let digit = (digits >> 63).wrapping_neg();
            let differs = self.draw() ^ digit;
            below |= open & differs & digit;
            open &= !differs;
            digits <<= 1;
        }
        below
    }

    /// Moves a uniformly chosen one of `items[at..]` to `at`: one step of a shuffle.
    pub fn pick<T>(&mut self, items: &mut [T], at: usize) {
        items.swap(at, at + self.below(items.len() - at));
    }
}

/// The positions of a word's set bits, lowest first.
#[inline]
pub fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then_some(word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_equal_those_of_numpys_philox() {
        // np.random.Philox(key=[1, 2], counter=[0, 3, 4, 0]).random_raw(18)[[0, 1, 17]]
        let mut rng = Rng::new([1, 2], [3, 4]);
        let draws: Vec<_> = (0..18).map(|_| rng.draw()).collect();
        assert_eq!(
            [draws[0], draws[1], draws[17]],
            [0x1865_64F8_E246_D592, 0xF6D5_4622_0EAB_2EF4, 0xF069_0421_3F61_CDA7]
        );
    }

    #[test]
    fn bits_are_set_at_the_stated_rate() {
        let mut rng = Rng::new([7, 0], [0, 0]);
        for p in [0.0, 1e-3, 0.15, 0.5, 0.9, 1.0] {
            let set: u32 = (0..20_000).map(|_| rng.bits(Chance::new(p), 64).count_ones()).sum();
            let trials = 64.0 * 20_000.0;
            let deviation = (trials * p * (1.0 - p)).sqrt();
            assert!((f64::from(set) - trials * p).abs() <= 4.0 * deviation, "{p}: {set}");
        }
    }
}
