//! Maps a file into memory, and closes it again.
//!
//! Before Python 3.13, `mmap` keeps a descriptor open for each map, and a corpus may have more
//! shards than a process may have open files.

use std::fs::File;
use std::path::PathBuf;

use memmap2::{MmapOptions, MmapRaw};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// `np.asarray` makes a read-only array of its bytes, which keeps it alive as its base.
#[pyclass(frozen, module = "fastcollate._native")]
pub struct MappedFile {
    map: MmapRaw,
    #[pyo3(get)]
    filename: Py<PyAny>,
}

#[pymethods]
impl MappedFile {
    #[new]
    fn new(filename: Bound<'_, PyAny>) -> PyResult<Self> {
        let file = File::open(filename.extract::<PathBuf>()?)?;
        Ok(Self { map: MmapOptions::new().map_raw_read_only(&file)?, filename: filename.unbind() })
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (interface, is_read_only) = (PyDict::new(py), true);
        interface.set_item("version", 3)?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("shape", (self.map.len(),))?;
        interface.set_item("data", (self.map.as_ptr().expose_provenance(), is_read_only))?;
        Ok(interface)
    }
}
