//! The kernels of fastcollate. They know nothing of Python, and write into the caller's slices.

#![forbid(unsafe_code)]
