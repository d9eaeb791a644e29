//! Makes room in a file for what is about to be written.

use pyo3::prelude::*;

/// Allocates the disk's blocks at once, which ext4 would otherwise book one by one during the
/// write. It is only a hint, and leaves the file's size alone: a failure shows when writing.
///
/// `os.posix_fallocate` won't do. Where a file system lacks the call, glibc writes to every block.
#[pyfunction]
pub fn reserve_space(py: Python<'_>, descriptor: i32, start: i64, bytes: i64) {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    // SAFETY: the call takes no pointer, and in this mode changes no file's content or size.
    py.detach(|| unsafe { libc::fallocate(descriptor, libc::FALLOC_FL_KEEP_SIZE, start, bytes) });
    #[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
    let _ = (py, descriptor, start, bytes);
}
