//! Gives rows other neighbours, in as many packs as before.
//!
//! A plan's packs are nearly full, so a row can't just move. But two packs can trade one or two rows
//! for others of about the same total. Every pack offers all its rows in random bundles, and
//! sorting the offers by their tokens brings those that match together.

use super::{Interrupt, Plan};
use crate::Result;
use crate::error::{try_collect, try_vec};
use crate::rng::Rng;

/// Packs trade within blocks of about so many rows, which stay in the cache.
const BLOCK_ROWS: u32 = 1 << 14;
/// Among few rows matches are rare, so small plans get more rounds.
const ROWS_IN_ALL_ROUNDS: usize = 1 << 18;
const FEWEST_ROUNDS: usize = 2;
const MOST_ROUNDS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Member {
    row: u32,
    length: u32,
    pack: usize,
}

/// Neighbouring members of one pack.
struct Offer {
    tokens: u32,
    luck: u32,
    first: usize,
    count: usize,
}

impl Plan {
    /// Trades rows between the packs of a plan that was made for these `lengths` and `capacity`.
    pub fn exchange(
        &mut self,
        lengths: &[u32],
        capacity: u32,
        rng: &mut Rng,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (rows, mut rest) = (&mut self.indices, &mut self.offsets[..]);
        let rounds = (ROWS_IN_ALL_ROUNDS / rows.len().max(1)).clamp(FEWEST_ROUNDS, MOST_ROUNDS);
        while let [start, _, ..] = *rest {
            let packs = rest.partition_point(|&end| end - start < BLOCK_ROWS).min(rest.len() - 1);
            let offsets = &mut rest[..=packs];
            let mut members = try_vec((offsets[packs] - start) as usize)?;
            let mut room = try_collect(std::iter::repeat_n(capacity, packs))?;
            for (pack, ends) in offsets.windows(2).enumerate() {
                for &row in &rows[ends[0] as usize..ends[1] as usize] {
                    members.push(Member { row, length: lengths[row as usize], pack });
                    room[pack] -= lengths[row as usize];
                }
            }
            for _ in 0..rounds {
                interrupt.count(members.len())?;
                trade(&mut members, &mut room, rng)?;
                members = by_pack(&members, offsets)?;
            }
            for (row, member) in rows[start as usize..].iter_mut().zip(members) {
                *row = member.row;
            }
            rest = &mut rest[packs..];
        }
        Ok(())
    }
}

/// One round. `members` come pack by pack, and some leave with another `pack`.
fn trade(members: &mut [Member], room: &mut [u32], rng: &mut Rng) -> Result<()> {
    let (mut offers, mut first) = (try_vec(members.len())?, 0);
    for pack in members.chunk_by_mut(|a, b| a.pack == b.pack) {
        (1..pack.len()).for_each(|at| rng.pick(pack, at - 1));
        let mut rest = &pack[..];
        while !rest.is_empty() {
            let luck = (rng.draw() >> 32) as u32;
            // Trading a whole pack would change nothing.
            let count = if luck & 1 == 1 && pack.len() > 2 { rest.len().min(2) } else { 1 };
            let tokens = rest[..count].iter().map(|member| member.length).sum();
            offers.push(Offer { tokens, luck, first, count });
            (rest, first) = (&rest[count..], first + count);
        }
    }
    // With no ties, the order does not depend on the standard library's algorithm.
    offers.sort_unstable_by_key(|offer| {
        u128::from(offer.tokens) << 96 | u128::from(offer.luck) << 64 | offer.first as u128
    });
    let mut offers = &offers[..];
    while let [smaller, larger, ..] = offers {
        let more = larger.tokens - smaller.tokens;
        let packs = [smaller, larger].map(|offer| members[offer.first].pack);
        if packs[0] == packs[1] || more > room[packs[0]] {
            offers = &offers[1..];
            continue;
        }
        room[packs[0]] -= more;
        room[packs[1]] += more;
        for (offer, pack) in [(larger, packs[0]), (smaller, packs[1])] {
            members[offer.first..][..offer.count].iter_mut().for_each(|member| member.pack = pack);
        }
        offers = &offers[2..];
    }
    Ok(())
}

/// Sorts the members by pack, and moves the offsets between the first and the last to match.
fn by_pack(members: &[Member], offsets: &mut [u32]) -> Result<Vec<Member>> {
    offsets[1..].fill(0);
    for member in members {
        offsets[member.pack + 1] += 1;
    }
    for pack in 1..offsets.len() {
        offsets[pack] += offsets[pack - 1];
    }
    let mut next = try_collect(offsets.iter().map(|offset| (offset - offsets[0]) as usize))?;
    let mut sorted = try_collect(std::iter::repeat_n(Member::default(), members.len()))?;
    for member in members {
        sorted[next[member.pack]] = *member;
        next[member.pack] += 1;
    }
    Ok(sorted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_stays_once_in_as_many_packs_within_the_capacity() {
        let mut rng = Rng::new([5, 6], [7, 8]);
        for (count, capacity) in [(0, 9), (1, 9), (2, 1), (50, 7), (300, 512), (40_000, 64)] {
            let mut never = || false;
            let interrupt = &mut Interrupt::new(&mut never);
            let mut draw = |_| u32::try_from(rng.below(capacity as usize + 1)).unwrap();
            let lengths: Vec<_> = (0..count).map(&mut draw).collect();
            let mut plan = Plan::new(&lengths, capacity, interrupt).unwrap();
            let before = plan.indices.clone();
            plan.exchange(&lengths, capacity, &mut rng, interrupt).unwrap();

            let Plan { indices: mut rows, offsets, .. } = plan;
            assert!(count < 50 || rows != before);
            for ends in offsets.windows(2) {
                let pack = &rows[ends[0] as usize..ends[1] as usize];
                let tokens: u32 = pack.iter().map(|&row| lengths[row as usize]).sum();
                assert!(!pack.is_empty() && tokens <= capacity);
            }
            assert_eq!((offsets[0], offsets[offsets.len() - 1]), (0, count));
            rows.sort_unstable();
            assert!(rows.into_iter().eq(0..count));
        }
    }
}
