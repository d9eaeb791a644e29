//! Asks the CPU for memory that is read soon. A shuffled epoch finds no row in the cache.

const LINE: usize = 64;

/// Fetches the line at `address`, which need not be valid.
#[inline(always)]
pub fn line<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing and never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Fetches the first lines from `address` on. The CPU then sees the pattern, and fetches the rest.
#[inline(always)]
pub fn start_of<T>(address: *const T) {
    // Counting the lines of a short row would cost more than fetching a few past its end.
    for nth in 0..8 {
        line(address.cast::<u8>().wrapping_add(nth * LINE));
    }
}
