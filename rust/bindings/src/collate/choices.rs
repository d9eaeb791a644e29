//! Multiple choice: each row has several sequences, and all are padded to one width.

use fastcollate_core::Error;
use fastcollate_core::element::Scalar;
use fastcollate_core::typing::Typing;
use pyo3::prelude::*;

use super::options::{Layout, Task};
use super::padding::{Entry, Job, Padded};
use crate::error::{Failure, Result};
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Content, Table};
use crate::output::Dense;

#[pyfunction]
pub fn pad_choices<'py>(
    rows: &Bound<'py, PyAny>,
    layout: Layout<'py>,
    framework: Framework,
) -> Result<Padded> {
    let table = Table::read(rows, layout.naming())?;
    let main = table.require(layout.main.to_str()?)?;
    let count = count_choices(&table.columns[main].numbers()?)?;
    let labels = if table.get("label").is_some() { "label" } else { "labels" };
    // Errors about choices come with the choice's number in place of the row's.
    let in_rows = |failure| match failure {
        Failure::Core(error) => match *error {
            Error::Cell { row, column, problem } => {
                Error::cell(row / count, &column, format!("choice {}: {problem}", row % count))
                    .into()
            }
            other => other.into(),
        },
        python @ Failure::Python(_) => python,
    };

    let (mut entries, mut whole) = (Vec::new(), Vec::new());
    for column in &table.columns {
        let content = match column.content()? {
            Content::Numbers(mut cells) if column.name == labels => {
                cells.squeeze_tensors()?;
                whole.push((
                    &column.key,
                    Dense::stacked(cells, Typing::Classes, "give each row one label")?,
                ));
                None
            }
            Content::Numbers(cells) if cells.lengths().all(|length| length == count) => {
                Some(Content::Numbers(cells.split(count).map_err(in_rows)?))
            }
            Content::Numbers(cells) => {
                if let Some(row) =
                    cells.shapes.iter().position(|s| s.depth() > 1 && s.length() != count)
                {
                    return Err(uneven(&cells, row, count).into());
                }
                let advice = format!("give it one item for each of the {count} choices");
                whole.push((&column.key, Dense::stacked(cells, Typing::Listed, &advice)?));
                None
            }
            objects @ Content::Objects(_) => Some(objects),
        };
        entries.push(Entry { key: column.key.clone(), content });
    }

    let (dtypes, labels) = (framework.dtypes(), (labels, Scalar::Int(-100)));
    let task = Task::Any;
    let job = Job {
        layout: &layout,
        framework,
        dtypes,
        task,
        labels,
        is_bare: false,
        group: Some(count),
    };
    let padded = job.run(entries, main, false).map_err(in_rows)?;
    for (key, dense) in whole {
        padded.columns.bind(rows.py()).set_item(key, dense.finish(rows.py(), dtypes)?)?;
    }
    Ok(padded)
}

fn count_choices(ids: &Cells<'_>) -> Result<usize> {
    if let Some(row) = ids.shapes.iter().position(|shape| shape.depth() < 2 || shape.length() == 0)
    {
        let problem = format!("{}, not a sequence of ids for each choice", ids.shapes[row]);
        return Err(Error::cell(row, &ids.name, problem).into());
    }
    let count = ids.shapes[0].length();
    let row = ids.lengths().position(|length| length != count);
    row.map_or(Ok(count), |row| Err(uneven(ids, row, count).into()))
}

fn uneven(cells: &Cells<'_>, row: usize, count: usize) -> Error {
    let found = cells.shapes[row].length();
    let problem = format!("{found} choices, but row 0 has {count}; give every row the same number");
    Error::cell(row, &cells.name, problem)
}
