//! What can go wrong, and where.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("row {row}, column '{column}': {problem}")]
    Cell { row: usize, column: String, problem: String },
    #[error("column '{column}': {problem}")]
    Column { column: String, problem: String },
    #[error("row {row}: {problem}")]
    Row { row: usize, problem: String },
    #[error("{0}")]
    Batch(String),
    #[error(
        "{rows} rows or pieces of rows are more than one plan holds (2^32 - 1); pack in shards"
    )]
    TooManyRows { rows: u64 },
    #[error("could not allocate {0} bytes")]
    OutOfMemory(usize),
    #[error("interrupted")]
    Interrupted,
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

    /// There was no room for `count` values of `T`.
    #[cold]
    pub fn out_of_memory<T>(count: usize) -> Self {
        Self::OutOfMemory(count.saturating_mul(size_of::<T>()))
    }
}

/// `Vec::with_capacity` that reports failure where the standard one aborts the process.
pub fn try_vec<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(capacity).map_err(|_| Error::out_of_memory::<T>(capacity))?;
    Ok(vec)
}

/// `vec![0; len]` that reports a failed allocation.
pub fn try_zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::out_of_memory::<T>(len))
}

/// `reserve` that reports a failed allocation.
#[inline]
pub fn try_reserve<T>(vec: &mut Vec<T>, more: usize) -> Result<()> {
    vec.try_reserve(more).map_err(|_| Error::out_of_memory::<T>(vec.len().saturating_add(more)))
}

/// `push` that reports a failed allocation.
#[inline]
pub fn try_push<T>(vec: &mut Vec<T>, item: T) -> Result<()> {
    try_reserve(vec, 1)?;
    vec.push(item);
    Ok(())
}

/// `collect` that reports a failed allocation.
pub fn try_collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vec = try_vec(items.len())?;
    vec.extend(items);
    Ok(vec)
}
