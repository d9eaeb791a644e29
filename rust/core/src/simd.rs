//! Chooses vector instructions at run time, so that one wheel is fast on every CPU.

use pulp::Arch;

/// Runs `kernel` compiled for the widest vectors that this CPU has.
///
/// Only code inlined into the closure is recompiled: mark it, and what it calls,
/// `#[inline(always)]`.
#[inline]
pub fn vectorized<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(test)]
    if BASELINE_ONLY.get() {
        return Arch::Scalar.dispatch(kernel);
    }
    Arch::new().dispatch(kernel)
}

pub fn fill<T: Copy>(out: &mut [T], value: T) {
    if !out.is_empty() {
        vectorized(
            #[inline(always)]
            || out.fill(value),
        );
    }
}

#[cfg(test)]
thread_local!(static BASELINE_ONLY: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Runs a test with the baseline instructions, then with the widest.
#[cfg(test)]
pub fn on_every_path(test: impl Fn()) {
    for baseline in [true, false] {
        BASELINE_ONLY.set(baseline);
        test();
    }
}
