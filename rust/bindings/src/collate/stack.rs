//! The default collator: stacks each column, and pads nothing.

use fastcollate_core::columns::{ATTENTION, IDS, LABELS};
use fastcollate_core::element::{DType, Kind};
use fastcollate_core::typing::{Leaf, Typing};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::options::Task;
use super::placed::Placed;
use super::prepadded::Written;
use super::rules::Planned;
use crate::error::Result;
use crate::framework::Framework;
use crate::input::cells::Cells;
use crate::input::table::{Column, Content, Naming, Table};
use crate::output::Dense;

/// Stacks each column. `advice` goes into the error for a column whose cells differ in shape.
#[pyfunction]
pub fn stack<'py>(
    rows: &Bound<'py, PyAny>,
    fields: Option<Vec<Bound<'py, PyAny>>>,
    framework: Framework,
    keeps_strings: bool,
    advice: &str,
) -> Result<Placed> {
    let py = rows.py();
    let table = Table::read(rows, Naming { fields: fields.as_deref(), bare: None })?;
    let names: &[&str] = match framework {
        Framework::TensorFlow => &["label", "label_ids", "labels"],
        _ => &["label", "label_ids"],
    };
    let mut plans = Vec::new();
    if let Some(column) = names.iter().filter_map(|name| table.get(name)).find(|c| !c.is_blank()) {
        let is_kept_text = keeps_strings && column.is_text();
        let plan = if is_kept_text || column.name != "label" && is_left_to_torch(column, framework)?
        {
            Planned::Ready(column.to_list()?.into_any())
        } else {
            let mut labels = column.numbers()?;
            let typing = label_typing(&mut labels, framework)?;
            Planned::Dense(Dense::stacked(labels, typing, advice)?)
        };
        plans.push((intern!(py, "labels").as_any(), plan));
    }
    for column in table.columns.iter().filter(|column| !names.contains(&column.name.as_str())) {
        if column.is_blank() || column.is_text() && !keeps_strings {
            continue;
        }
        let content = if is_left_to_torch(column, framework)? {
            Content::Objects(column.to_list()?)
        } else {
            column.content()?
        };
        plans.push(match content {
            Content::Objects(list) => (&column.key, Planned::Ready(list.into_any())),
            Content::Numbers(cells) => {
                (&column.key, Planned::Dense(Dense::stacked(cells, Typing::Listed, advice)?))
            }
        });
    }
    let (mut placed, mut outputs) = (Placed::new(PyDict::new(py).unbind()), Vec::new());
    let columns = placed.columns.bind(py);
    for (key, plan) in &plans {
        match plan {
            Planned::Ready(value) => columns.set_item(key, value)?,
            Planned::Dense(dense) => {
                // The key keeps its place in the batch, and gets its value after the check below.
                columns.set_item(key, py.None())?;
                outputs.push((key, dense, dense.write(framework.dtypes())?));
            }
        }
    }
    let find = |name: &str| outputs.iter().find(|(_, dense, _)| dense.cells.name == name);
    if let (Some((_, dense, ids)), Some((.., mask)), Some((_, given, labels))) =
        (find(IDS), find(ATTENTION), find(LABELS))
    {
        let labels = Some((labels, &*given.placement));
        let written =
            Written { placement: &dense.placement, ids: Some(ids), attention: Some(mask), labels };
        written.inspect(None, &Task::ANY, &mut placed.notes);
    }
    for (key, _, output) in outputs {
        columns.set_item(key, output.finish(py)?)?;
    }
    Ok(placed)
}

/// Whether a column is left for `torch.stack`, so that tensors which NumPy can't view keep their
/// dtype, device and gradient.
fn is_left_to_torch(column: &Column<'_>, framework: Framework) -> Result<bool> {
    Ok(framework == Framework::Torch && column.needs_torch()?)
}

fn label_typing(labels: &mut Cells<'_>, framework: Framework) -> Result<Typing> {
    if framework == Framework::TensorFlow {
        return Ok(Typing::Targets);
    }
    if labels.name == "label_ids" {
        let keeps = labels.leaves.iter().all(|&leaf| framework.owns(leaf));
        return Ok(if keeps { Typing::Keep } else { Typing::Targets });
    }
    if framework == Framework::Torch {
        labels.squeeze_tensors()?;
    }
    // A sequence under `label` is for a multi-label loss, which takes floats. So is a NumPy bool.
    let is_one_number = |labels: &Cells<'_>| {
        let is_wrapped =
            labels.shapes[0].dims().eq([1]) && labels.leaves.iter().all(|&l| framework.owns(l));
        labels.shapes[0].depth() == 0 || is_wrapped
    };
    let is_numpy_bool =
        labels.kind() == Kind::Bool && labels.leaves == [Leaf::NumPyScalar(DType::Bool)];
    Ok(if is_one_number(labels) && !is_numpy_bool {
        Typing::Targets
    } else {
        Typing::Exactly(DType::F32)
    })
}
