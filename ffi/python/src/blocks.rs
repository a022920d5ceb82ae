//! Selections of a cache's blocks.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyRangeMethods, PyTuple};
use spinlane::{Blocks, Slice};

use crate::block_ids::block_ids;
use crate::errors::{Failure, Result};
use crate::lane::with;

/// The items of a list or a tuple, or else the object itself.
pub(crate) fn one_or_many<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return object.try_iter()?.collect();
    }
    Ok(vec![object.clone()])
}

pub(crate) struct Selection {
    source_ids: Vec<u32>,
    destination_ids: Vec<u32>,
    group: u32,
    layers: Option<Range<u32>>,
    slice: Option<Slice>,
}

impl Selection {
    pub(crate) fn new(
        source_ids: &Bound<'_, PyAny>,
        destination_ids: &Bound<'_, PyAny>,
        group: u32,
        layers: Option<&Bound<'_, PyAny>>,
        slice: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let (source_ids, destination_ids) = (block_ids(source_ids)?, block_ids(destination_ids)?);
        let (layers, slice) = (layers.map(to_layers).transpose()?, slice.map(to_slice).transpose()?);
        Ok(Self { source_ids, destination_ids, group, layers, slice })
    }

    pub(crate) fn blocks(&self) -> Blocks<'_> {
        let blocks = Blocks::new(&self.source_ids, &self.destination_ids).group(self.group);
        with(with(blocks, self.layers.clone(), Blocks::layers), self.slice, Blocks::slice)
    }
}

pub(crate) fn to_layers(layers: &Bound<'_, PyAny>) -> Result<Range<u32>> {
    let range = layers.cast::<PyRange>().map_err(PyErr::from)?;
    match (u32::try_from(range.start()?), u32::try_from(range.stop()?), range.step()?) {
        (Ok(start), Ok(stop), 1) => Ok(start..stop),
        _ => Err(Failure::invalid("layers must be a range from 0 up, with a step of 1")),
    }
}

fn to_slice(slice: &Bound<'_, PyAny>) -> Result<Slice> {
    let row_bytes: usize = slice.getattr("row_bytes")?.extract()?;
    let place = |side: &str| -> PyResult<(usize, usize)> {
        let pitch: Option<usize> = slice.getattr(format!("{side}_pitch"))?.extract()?;
        Ok((slice.getattr(format!("{side}_offset"))?.extract()?, pitch.unwrap_or(row_bytes)))
    };
    let (source, destination) = (place("source")?, place("destination")?);
    Ok(Slice::new(slice.getattr("rows")?.extract()?, row_bytes)
        .source(source.0, source.1)
        .destination(destination.0, destination.1))
}
