//! Aligned memory that returns to a pool when its last user lets go.
//!
//! Fresh memory of a batch's size comes from the kernel, and its page faults cost more than
//! collating into it. Memory here is always initialised, with zeros or with an earlier batch, so
//! kernels take plain slices; each must write every element.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::Pod;
use fastcollate_core::{Error, Result};

/// TensorFlow aborts on less, and JAX copies.
const ALIGNMENT: usize = 64;
const POOL_BYTES: usize = 64 << 20;
/// Large enough for a batch of images, and leaves room for that batch's other columns.
const LARGEST_POOLED: usize = POOL_BYTES - (8 << 20);
const POOL_BLOCKS: usize = 64;

/// Oldest first. Only ever tried, never waited for: after a fork its holder may no longer exist.
static POOL: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

pub struct Buffer {
    block: Vec<u8>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        let needed = len.saturating_add(ALIGNMENT);
        let block = reuse(needed).or_else(|| allocate(needed)).ok_or(Error::OutOfMemory(len))?;
        Ok(Self { block, len })
    }

    pub fn values<T: Pod>(&mut self) -> &mut [T] {
        let used = self.used();
        bytemuck::cast_slice_mut(&mut self.block[used])
    }

    pub fn written<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.block[self.used()])
    }

    fn used(&self) -> Range<usize> {
        let start = self.block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        start..start + self.len
    }
}

/// The newest block that fits is the likeliest to be in the CPU's cache.
fn reuse(needed: usize) -> Option<Vec<u8>> {
    let mut pool = POOL.try_lock().ok()?;
    let at = pool.iter().rposition(|block| needed <= block.len() && block.len() / 2 <= needed)?;
    Some(pool.remove(at))
}

/// Rounds up by at most an eighth, so that a slightly wider batch fits the block later.
fn allocate(needed: usize) -> Option<Vec<u8>> {
    let step = needed.checked_next_power_of_two()? / 16;
    bytemuck::allocation::try_zeroed_vec(needed.next_multiple_of(step)).ok()
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.block.len() > LARGEST_POOLED {
            return;
        }
        let Ok(mut pool) = POOL.try_lock() else { return };
        pool.push(std::mem::take(&mut self.block));
        while pool.len() > POOL_BLOCKS || pool.iter().map(Vec::len).sum::<usize>() > POOL_BYTES {
            pool.remove(0);
        }
    }
}
