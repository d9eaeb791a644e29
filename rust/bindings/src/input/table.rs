//! Sorts a batch's rows into columns.

use fastcollate_core::Error;
use fastcollate_core::error::try_vec;
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFrozenSet, PyInt, PyList, PyMapping, PySet, PyString, PyType};

pub use super::column::{Column, Content};
use super::in_place::Numbers;
use super::pydict::take_in_order;
use super::row::{as_dict, is_dict_backed};
use super::value::describe;
use crate::error::Result;

pub struct Table<'py> {
    pub rows: usize,
    /// Row 0's keys in order, then any that only later rows have.
    pub columns: Vec<Column<'py>>,
    /// Whether row 0 was a sequence of tokens, with no name.
    pub is_bare: bool,
}

/// How rows that are not mappings get their keys.
#[derive(Clone, Copy)]
pub struct Naming<'a, 'py> {
    /// The names of a tuple's fields.
    pub fields: Option<&'a [Bound<'py, PyAny>]>,
    /// The name of a row that is just a sequence.
    pub bare: Option<&'a Bound<'py, PyString>>,
}

impl<'py> Table<'py> {
    /// Reads an iterable of rows, a mapping of columns or an Arrow table. A batch has at least one row.
    pub fn read(batch: &Bound<'py, PyAny>, naming: Naming<'_, 'py>) -> Result<Self> {
        let table = if batch.is_exact_instance_of::<PyList>() {
            Self::of_rows(&snapshot(batch, "a batch")?, naming)?
        } else if let Some(table) = Self::of_arrow(batch)? {
            table
        } else if let Ok(columns) = batch.cast::<PyMapping>() {
            Self::of_columns(columns)?
        } else {
            Self::of_rows(&snapshot(batch, "a batch")?, naming)?
        };
        if table.rows == 0 {
            return Err(Error::Batch("the batch has no rows".into()).into());
        }
        Ok(table)
    }

    /// `in_place` in Python says which rows of which table to read, if the batch is Arrow.
    fn of_arrow(batch: &Bound<'py, PyAny>) -> Result<Option<Self>> {
        /// Each column's key, with its position among the numbers or else its cells.
        type Keys<'py> = Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;
        type Parts<'py> = (Numbers<'py>, PyReadonlyArray1<'py, i64>, Keys<'py>);
        static IN_PLACE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = batch.py();
        let in_place = if let Some(known) = IN_PLACE.get(py) {
            known.bind(py).clone()
        } else {
            let found =
                py.import("fastcollate.collators.inputs.arrow_tables")?.getattr("in_place")?;
            // Losing a race to set it stores the same function.
            let _ = IN_PLACE.set(py, found.clone().unbind());
            found
        };
        let Some((numbers, rows, keys)) = in_place.call1((batch,))?.extract::<Option<Parts>>()?
        else {
            return Ok(None);
        };
        let rows = rows.as_slice()?;
        let mut table = Self { rows: rows.len(), columns: Vec::new(), is_bare: false };
        for (key, cells) in keys {
            table.columns.push(if cells.is_instance_of::<PyInt>() {
                let cells = numbers.cells(cells.extract()?, &key.str()?.to_string_lossy(), rows)?;
                Column::of_values(key, cells)
            } else {
                Column::new(key, snapshot(&cells, "a column")?)
            });
        }
        Ok(Some(table))
    }

    fn of_columns(mapping: &Bound<'py, PyMapping>) -> Result<Self> {
        let mut table = Self { rows: 0, columns: Vec::new(), is_bare: false };
        for key in mapping.keys()? {
            let cells = mapping.get_item(&key)?;
            if cells.is_instance_of::<PySet>() || cells.is_instance_of::<PyFrozenSet>() {
                let problem = "a set, whose order is not the rows'; give a list";
                return Err(Error::column(&key.to_string(), problem).into());
            }
            let cells = snapshot(&cells, &format!("column '{key}'"))?;
            if let Some(first) = table.columns.first().filter(|_| cells.len() != table.rows) {
                let problem =
                    format!("{} rows, but '{}' has {}", cells.len(), first.name, table.rows);
                return Err(Error::column(&key.to_string(), problem).into());
            }
            table.rows = cells.len();
            table.columns.push(Column::new(key, cells));
        }
        Ok(table)
    }

    fn of_rows(rows: &[Bound<'py, PyAny>], naming: Naming<'_, 'py>) -> Result<Self> {
        let mut table = Self { rows: rows.len(), columns: Vec::new(), is_bare: false };
        let (mut keys, mut cells) = (Vec::new(), Vec::new());
        let (mut strays, mut backed_class) = (None, None);
        for (at, row) in rows.iter().enumerate() {
            let py = row.py();
            let converted;
            let row = if let Ok(dict) = row.cast_exact::<PyDict>() {
                dict
            } else if let Some(data) = backing_dict(row, &mut backed_class) {
                converted = data;
                &converted
            } else {
                let is_bare;
                (converted, is_bare) = as_dict(at, row, naming)?;
                table.is_bare |= is_bare && at == 0;
                &converted
            };
            if at == 0 {
                keys = row.keys().iter().collect();
                cells = keys
                    .iter()
                    .map(|_| try_vec(rows.len()))
                    .collect::<std::result::Result<_, _>>()?;
            }
            let mut found = take_in_order(row, &keys, &mut cells);
            for (key, column) in keys[found..].iter().zip(&mut cells[found..]) {
                let cell = row.get_item(key)?;
                found += usize::from(cell.is_some());
                column.push(cell.unwrap_or_else(|| py.None().into_bound(py)));
            }
            if found != row.len() {
                let strays = strays.get_or_insert_with(|| (PyDict::new(py), Vec::new()));
                note_strays(at, row, &keys, strays)?;
            }
        }
        table.columns =
            keys.into_iter().zip(cells).map(|(key, cells)| Column::new(key, cells)).collect();
        let strays = strays.into_iter().flat_map(|(_, columns)| columns);
        table.columns.extend(strays.map(|(key, cells)| Column::stray(key, cells)));
        Ok(table)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn get(&self, name: &str) -> Option<&Column<'py>> {
        self.position(name).map(|at| &self.columns[at])
    }

    /// The column that a collator can't do without.
    pub fn require(&self, name: &str) -> Result<usize> {
        self.position(name).ok_or_else(|| {
            let names: Vec<_> = self.columns.iter().map(|column| &column.name).collect();
            let problem = format!("missing; the rows have {names:?}. Tokenize them first");
            Error::cell(0, name, problem).into()
        })
    }
}

/// A `UserDict`'s `data`, if that is all there is to it. `known` is the last class that passed.
fn backing_dict<'py>(
    row: &Bound<'py, PyAny>,
    known: &mut Option<Bound<'py, PyType>>,
) -> Option<Bound<'py, PyDict>> {
    if known.as_ref().is_none_or(|class| !row.is_exact_instance(class)) {
        *known = Some(is_dict_backed(row).then(|| row.get_type())?);
    }
    row.getattr(intern!(row.py(), "data")).ok()?.cast_into_exact().ok()
}

/// A key that row 0 lacks, with the rows that have it and their cells.
type Stray<'py> = (Bound<'py, PyAny>, Vec<(usize, Bound<'py, PyAny>)>);

/// `seen` has each key's place among the strays, or `None` for those of row 0.
fn note_strays<'py>(
    at: usize,
    row: &Bound<'py, PyDict>,
    keys: &[Bound<'py, PyAny>],
    (seen, strays): &mut (Bound<'py, PyDict>, Vec<Stray<'py>>),
) -> PyResult<()> {
    if seen.is_empty() {
        keys.iter().try_for_each(|key| seen.set_item(key, None::<usize>))?;
    }
    for item in row.items() {
        let (key, cell): (Bound<'py, PyAny>, Bound<'py, PyAny>) = item.extract()?;
        match seen.get_item(&key)?.map(|place| place.extract::<Option<usize>>()).transpose()? {
            _ if cell.is_none() => {}
            Some(None) => {}
            Some(Some(place)) => strays[place].1.push((at, cell)),
            None => {
                seen.set_item(&key, strays.len())?;
                strays.push((key, vec![(at, cell)]));
            }
        }
    }
    Ok(())
}

/// Text and mappings can be iterated too, but would give letters or keys.
fn has_items(object: &Bound<'_, PyAny>) -> bool {
    let is_other = object.is_instance_of::<PyString>() || object.cast::<PyMapping>().is_ok();
    !is_other && object.try_iter().is_ok()
}

/// The items of an iterable, held so that no Python code can take them away.
pub fn snapshot<'py>(items: &Bound<'py, PyAny>, what: &str) -> Result<Vec<Bound<'py, PyAny>>> {
    let copy;
    let list = if let Ok(list) = items.cast_exact::<PyList>() {
        list
    } else if !has_items(items) {
        let problem = format!("{what} must be a sequence of rows, not {}", describe(items));
        return Err(Error::Batch(problem).into());
    } else {
        copy = items.py().get_type::<PyList>().call1((items,))?.cast_into().map_err(PyErr::from)?;
        &copy
    };
    let mut held = try_vec(list.len())?;
    held.extend(list.iter());
    Ok(held)
}
