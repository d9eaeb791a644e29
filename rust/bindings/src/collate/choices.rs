//! Multiple choice: each row has several sequences, and all are padded to one width.

use fastcollate_core::Error;
use fastcollate_core::typing::Typing;
use pyo3::prelude::*;

use super::job::{Entry, Job};
use super::media;
use super::options::{PadOptions, Task};
use super::placed::Placed;
use crate::error::{Failure, Result};
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Content, Table};
use crate::output::Dense;

#[pyfunction]
pub fn place_choices<'py>(
    rows: &Bound<'py, PyAny>,
    options: PadOptions<'py>,
    framework: Framework,
) -> Result<Placed> {
    let (table, task) = (Table::read(rows, options.naming())?, Task::ANY);
    let ids_at = table.require(options.ids.to_str()?)?;
    let ids = table.columns[ids_at].numbers()?;
    let count = count_choices(&ids)?;
    let job = Job {
        is_bare: false,
        choices: Some(count),
        ..Job::new(&table, &options, &task, framework)
    };
    // From here on each choice is a row, so errors are renumbered to name the user's row.
    let in_rows = |failure: Failure| {
        failure.restated(|nth, problem| (nth / count, format!("choice {}: {problem}", nth % count)))
    };
    let split = |cells: &Cells<'py>| {
        let origins =
            (0..table.rows.saturating_mul(count)).map(|nth| (nth / count, Some(nth % count)));
        cells.regrouped(origins).map_err(in_rows)
    };

    let (mut entries, mut whole) = (Vec::new(), Vec::new());
    for (at, column) in table.columns.iter().enumerate() {
        if at == ids_at || options.concatenates(&column.name) {
            entries.push(Entry { key: column.key.clone(), content: None });
            continue;
        }
        let content = match column.content()? {
            Content::Numbers(mut cells) if column.name == job.labels => {
                cells.squeeze_tensors()?;
                whole.push((
                    &column.key,
                    Dense::stacked(cells, Typing::Classes, "give each row one label")?,
                ));
                None
            }
            Content::Numbers(cells) if cells.lengths().all(|length| length == count) => {
                Some(Content::Numbers(split(&cells)?))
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

    let mut ids = split(&ids)?;
    let tokens = job.tokens(&mut ids).map_err(in_rows)?;
    let mut placed = job.run(entries, Some((ids_at, ids)), tokens).map_err(in_rows)?;
    placed.notes.attended = placed.notes.attended.map(|(nth, is_run)| (nth / count, is_run));
    for (key, dense) in whole {
        placed.columns.bind(rows.py()).set_item(key, dense.finish(rows.py(), job.dtypes)?)?;
    }
    media::concatenate(&table, &job, &mut placed)?;
    Ok(placed)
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
