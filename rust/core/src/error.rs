//! What can go wrong, and where.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("row {row}, column '{column}': {problem}")]
    Cell { row: usize, column: String, problem: String },
    #[error("column '{column}': {problem}")]
    Column { column: String, problem: String },
    #[error("{0}")]
    Batch(String),
    #[error("could not allocate {0} bytes")]
    OutOfMemory(usize),
}

impl Error {
    #[cold]
    pub fn cell(row: usize, column: &str, problem: impl Into<String>) -> Self {
        Self::Cell { row, column: column.into(), problem: problem.into() }
    }

    #[cold]
    pub fn column(column: &str, problem: impl Into<String>) -> Self {
        Self::Column { column: column.into(), problem: problem.into() }
    }
}

/// `Vec::with_capacity` that reports failure where the standard one aborts the process.
pub fn try_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(capacity)
        .map_err(|_| Error::OutOfMemory(capacity.saturating_mul(size_of::<T>())))?;
    Ok(vec)
}

/// `collect` that reports a failed allocation.
pub fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vec = try_vec(items.len())?;
    vec.extend(items);
    Ok(vec)
}
