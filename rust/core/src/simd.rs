//! Chooses vector instructions at run time, so that one wheel is fast on every CPU.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pulp::Arch;

static BASELINE_ONLY: AtomicBool = AtomicBool::new(false);

/// Makes the whole process use only what every CPU of its family has, or the widest vectors again.
/// Results are the same either way, which is what tests and benchmarks use this to show.
pub fn use_baseline(only: bool) {
    BASELINE_ONLY.store(only, Relaxed);
}

/// Runs `kernel` compiled for the widest vectors that this CPU has.
///
/// Only code inlined into the closure is recompiled: mark it, and what it calls,
/// `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(kernel: impl FnOnce() -> R) -> R {
    if BASELINE_ONLY.load(Relaxed) { Arch::Scalar } else { Arch::new() }.dispatch(kernel)
}

const BLOCK: usize = 8;

#[inline]
pub fn fill<T: Copy>(out: &mut [T], value: T) {
    if out.len() < BLOCK {
        return out.fill(value);
    }
    vectorized(
        #[inline(always)]
        move || fill_inline(out, value),
    );
}

/// [`fill`] for code that is already [`vectorized`].
#[inline(always)]
pub fn fill_inline<T: Copy>(out: &mut [T], value: T) {
    if out.len() < BLOCK {
        return out.fill(value);
    }
    // Stores that straddle two cache lines take twice as long. So the first and the last block
    // overlap a run of aligned ones.
    let (first, last) = (out.as_ptr().align_offset(32).min(BLOCK), out.len() - BLOCK);
    out[..BLOCK].fill(value);
    out[first..].as_chunks_mut().0.fill([value; BLOCK]);
    out[last..].fill(value);
}

/// Runs a test with the baseline instructions, then with the widest.
#[cfg(test)]
pub fn on_every_path(test: impl Fn()) {
    static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    for only in [true, false] {
        use_baseline(only);
        test();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filling_writes_every_element_and_no_other() {
        on_every_path(|| {
            for len in 0..70 {
                let mut line = [0_i64; 72];
                fill(&mut line[1..=len], 7);
                assert!((0..72).all(|at| (line[at] == 7) == (1..=len).contains(&at)));
            }
        });
    }
}
