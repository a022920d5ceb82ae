//! KV caches made of the caller's tensors, and selections of their blocks.

use std::ops::Range;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyRange, PyRangeMethods, PyTuple};
use spinlane::{Blocks, Device, KvLayout, KvRegion, MemoryKind, Slice};

use crate::errors::{Failure, Result};
use crate::frameworks::Framework;
use crate::lane::with;
use crate::options::Settings;
use crate::shared_lane::SharedLane;
use crate::view::{KeepAlive, Purpose, View};

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct KvCache {
    pub(crate) handle: spinlane::KvCache,
    device: Device,
    framework: Framework,
    /// Never locked: Python objects must be `Sync`.
    _tensors: Mutex<Vec<KeepAlive>>,
}

impl KvCache {
    pub(crate) fn register(
        shared: &SharedLane,
        layers: &Bound<'_, PyAny>,
        groups: Option<Vec<u32>>,
        fingerprint: u64,
    ) -> Result<Self> {
        let (py, layers) = (layers.py(), layers.try_iter()?.collect::<PyResult<Vec<_>>>()?);
        let groups = groups.unwrap_or_else(|| vec![0; layers.len()]);
        if groups.len() != layers.len() {
            return Err(Failure::invalid(format_args!(
                "there are {} layers, but groups for {}",
                layers.len(),
                groups.len()
            )));
        }
        let (mut regions, mut views) = (Vec::new(), Vec::<View>::new());
        for (layer, (tensors, group)) in (0..).zip(layers.iter().zip(groups)) {
            for tensor in one_or_many(tensors)? {
                let view = Settings::default().view(&tensor, Purpose::Blocks, shared.device)?;
                if views.first().is_some_and(|first| first.device != view.device) {
                    return Err(Failure::invalid("a cache's tensors must all be on one device"));
                }
                let (stride, piece_bytes, count) = view.pieces()?;
                regions
                    .push(KvRegion::new(view.address as *mut u8, stride, piece_bytes, count).layer(layer).group(group));
                views.push(view);
            }
        }
        let &View { device, framework, .. } =
            views.first().ok_or_else(|| Failure::invalid("a cache needs a tensor"))?;
        let layout = KvLayout::new(device, regions)?.fingerprint(fingerprint);
        // SAFETY: the cache keeps its tensors, and each operation keeps the cache.
        let handle = shared.with_ops_detached(py, |ops| Ok(unsafe { ops.lane()?.register(&layout) }?))?;
        Ok(Self { handle, device, framework, _tensors: Mutex::new(views.into_iter().map(|view| view.keep).collect()) })
    }

    /// Makes the cache part of an operation.
    pub(crate) fn lend(this: &Bound<'_, Self>, shared: &SharedLane, settings: &mut Settings) -> Result<KeepAlive> {
        settings.follow(this.py(), shared.device, this.get().device, this.get().framework)?;
        Ok(KeepAlive::Object(this.clone().into_any().unbind()))
    }

    /// The same for the cache that the operation writes.
    pub(crate) fn lend_to_write(
        this: &Bound<'_, Self>,
        shared: &SharedLane,
        settings: &mut Settings,
    ) -> Result<KeepAlive> {
        this.get().framework.check_mutable(this.py(), settings.is_strict)?;
        Self::lend(this, shared, settings)
    }
}

#[pymethods]
impl KvCache {
    #[getter]
    fn memory_kind(&self) -> &'static str {
        match self.handle.memory_kind() {
            MemoryKind::Gpu => "gpu",
            MemoryKind::Pinned => "pinned",
            _ => "host",
        }
    }
}

/// The items of a list or a tuple, or else the object itself.
pub(crate) fn one_or_many<'py>(object: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return object.try_iter()?.collect();
    }
    Ok(vec![object.clone()])
}

pub(crate) fn block_ids(ids: &Bound<'_, PyAny>) -> Result<Vec<u32>> {
    // A tensor's elements are slow to take one by one.
    let is_tensor = !ids.is_instance_of::<PyList>() && ids.hasattr("tolist")?;
    let ids = if is_tensor { ids.call_method0("tolist")? } else { ids.clone() };
    let to_id =
        |id: Bound<'_, PyAny>| id.extract().map_err(|_| Failure::invalid(format_args!("{id:?} is not a block id")));
    ids.try_iter()?.map(|id| to_id(id?)).collect()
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

fn to_layers(layers: &Bound<'_, PyAny>) -> Result<Range<u32>> {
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
