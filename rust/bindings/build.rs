fn main() {
    // Gives `Py_3_12`, `Py_GIL_DISABLED` and the like, which select the layout of integers.
    pyo3_build_config::use_pyo3_cfgs();
}
