//! Arrow buffers from the pool, so that each record batch of a file reuses the last one's memory.

use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use fastcollate_core::Result;

use crate::output::buffer::Buffer;

/// A buffer of `len` values, every one of which `fill` must write.
pub fn filled<T: Pod>(len: usize, fill: impl FnOnce(&mut [T])) -> Result<arrow_buffer::Buffer> {
    let mut owner = Buffer::new(len.saturating_mul(size_of::<T>()))?;
    #[cfg(target_os = "linux")]
    crate::allocator::populate(owner.values());
    fill(owner.values());
    let bytes = NonNull::from(owner.values::<u8>());
    // SAFETY: the bytes are on the heap, where they stay until `owner` is dropped. It is given up
    // here, so nothing writes to them again.
    Ok(unsafe {
        arrow_buffer::Buffer::from_custom_allocation(bytes.cast(), bytes.len(), Arc::new(owner))
    })
}
