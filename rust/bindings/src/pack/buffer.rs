//! Large output buffers that are cheap to touch for the first time.

use std::mem::MaybeUninit;

use fastcollate_core::pack::{PackError, try_with_capacity};

/// An empty vector with room for `capacity` values, all of which are about to be written.
///
/// Faulting fresh memory in by 4 KiB costs several times the copy into it, so this asks for huge
/// pages, as NumPy does for its own arrays.
pub fn output_buffer<T>(capacity: usize) -> Result<Vec<T>, PackError> {
    let mut values = try_with_capacity(capacity)?;
    prefer_huge_pages(values.spare_capacity_mut());
    Ok(values)
}

#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(memory: &mut [MaybeUninit<T>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let length = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies within `memory`, which is ours alone. The advice changes no
        // content, and if it is refused the pages are merely small.
        unsafe { libc::madvise(start.add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages<T>(_: &mut [MaybeUninit<T>]) {}
