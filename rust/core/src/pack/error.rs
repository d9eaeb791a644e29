//! Why there is no plan.

/// A refusal to plan. The messages are for the user.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PackError {
    #[error("row {row}: the length {length} is negative; give each row's number of tokens")]
    NegativeLength { row: usize, length: i64 },
    #[error(
        "row {row}: the length {length} is above the capacity {capacity}; \
         cut or split the row, or raise the capacity"
    )]
    TooLong { row: usize, length: i64, capacity: u32 },
    #[error(
        "{rows} rows or pieces of rows are more than one plan holds (2^32 - 1); pack in shards"
    )]
    TooManyRows { rows: u64 },
    #[error("not enough memory to pack this many rows; pack in shards")]
    OutOfMemory,
    #[error("interrupted")]
    Interrupted,
}

/// An empty vector with room for `capacity` values. `Vec::with_capacity` aborts if there is none.
pub fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>, PackError> {
    let mut values = Vec::new();
    values.try_reserve_exact(capacity).map_err(|_| PackError::OutOfMemory)?;
    Ok(values)
}
