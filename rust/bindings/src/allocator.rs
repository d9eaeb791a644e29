//! The module's allocator: the system's, with huge pages for large blocks.
//!
//! Planning and packing reach all over fresh memory. In pages of 4 KiB, the faults and the misses
//! in the TLB cost more than the work. NumPy gives the same advice for its arrays. It is given here
//! so that it also covers what the core, which has no `unsafe`, and Arrow allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::time::{Duration, Instant};

use libc::{MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_POPULATE_WRITE};

const HUGE_PAGE: usize = 2 << 20;
/// Longer than it takes to map as much memory in small pages, all at once.
const SLOW_FAULT: Duration = Duration::from_micros(1500);

struct HugePages;

#[global_allocator]
static ALLOCATOR: HugePages = HugePages;

// SAFETY: every call goes to `System` as it came, and the result comes back unchanged.
unsafe impl GlobalAlloc for HugePages {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `System` asks what the caller promises.
        advised(unsafe { System.alloc(layout) }, layout.size())
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        advised(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as in `alloc`, and the block came from `System`.
        unsafe { System.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `realloc`.
        unsafe { System.dealloc(block, layout) }
    }
}

#[inline]
fn advised(block: *mut u8, size: usize) -> *mut u8 {
    if size >= 2 * HUGE_PAGE && !block.is_null() {
        let skipped = block.addr().wrapping_neg() % HUGE_PAGE;
        let length = (size - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the advice changes no content, and if it is refused the pages are merely small.
        unsafe { libc::madvise(block.wrapping_add(skipped).cast(), length, MADV_HUGEPAGE) };
    }
    block
}

/// Maps a block that is about to be written in full: in huge pages, unless they prove slow.
///
/// Huge pages are usually several times faster than small ones. But a virtual machine may give its
/// free huge pages back to its host, and getting those again is several times slower than small
/// ones. Nothing tells the two cases apart but the clock. Before 5.14, Linux refuses to populate,
/// and the pages are mapped as they are written.
pub fn populate(block: &mut [u8]) {
    let advise = |pages: &mut [u8], advice| {
        // SAFETY: neither advice that is given here changes any content.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
    };
    let skipped = block.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let (mut rest, _) = block.get_mut(skipped..).unwrap_or_default().as_chunks_mut::<HUGE_PAGE>();
    let mut slow_in_a_row = 0;
    // One slow fault may only mean that the thread was preempted.
    while slow_in_a_row < 2 {
        let Some(page) = rest.split_off_first_mut() else { return };
        let start = Instant::now();
        advise(page, MADV_POPULATE_WRITE);
        slow_in_a_row = if start.elapsed() > SLOW_FAULT { slow_in_a_row + 1 } else { 0 };
    }
    advise(rest.as_flattened_mut(), MADV_NOHUGEPAGE);
    advise(rest.as_flattened_mut(), MADV_POPULATE_WRITE);
}
