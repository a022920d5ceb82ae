//! KV caches made of the caller's tensors.

use std::fmt::Display;
use std::sync::{Arc, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::PyString;
use spinlane::{Device, ErrorKind, KvLayout, KvView, MemoryKind};

use crate::blocks::one_or_many;
use crate::errors::{Failure, Result};
use crate::frameworks::Framework;
use crate::lane::with;
use crate::options::Settings;
use crate::shared_lane::SharedLane;
use crate::view::{KeepAlive, Purpose, Strided, View};

/// The keywords of `Lane.register`.
pub(crate) struct CacheSettings<'a, 'py> {
    pub(crate) groups: Option<Vec<u32>>,
    pub(crate) fingerprint: u64,
    pub(crate) dims: Option<&'a Bound<'py, PyAny>>,
    pub(crate) first_head: Option<&'a Bound<'py, PyAny>>,
    pub(crate) layer_numbers: Option<Vec<u32>>,
    pub(crate) is_direct: bool,
}

/// What those say of one layer.
struct Layer {
    number: u32,
    group: u32,
    dims: Option<String>,
    first_head: u32,
}

fn for_each_layer<T>(name: impl Display, values: Vec<T>, count: usize) -> Result<Vec<T>> {
    if values.len() != count {
        return Err(Failure::invalid(format_args!("there are {count} layers, but {name} for {}", values.len())));
    }
    Ok(values)
}

impl CacheSettings<'_, '_> {
    fn layers(&self, count: usize) -> Result<Vec<Layer>> {
        let numbers = self.layer_numbers.clone().unwrap_or_else(|| (0..count as u32).collect());
        let numbers = for_each_layer("layer_numbers", numbers, count)?;
        let groups = for_each_layer("groups", self.groups.clone().unwrap_or_else(|| vec![0; count]), count)?;
        let dims: Vec<Option<String>> = match self.dims {
            None => vec![None; count],
            Some(dims) if dims.is_instance_of::<PyString>() => vec![dims.extract()?; count],
            Some(dims) => for_each_layer("dims", dims.extract()?, count)?,
        };
        let first_heads = match self.first_head {
            None => vec![0; count],
            Some(heads) if heads.len().is_ok() => for_each_layer("first_head", heads.extract()?, count)?,
            Some(head) => {
                // One number is for the layers that have heads. If none has, the engine says so.
                let (head, has_dims): (u32, _) = (head.extract()?, dims.iter().any(Option::is_some));
                dims.iter().map(|dims| if dims.is_none() && has_dims { 0 } else { head }).collect()
            }
        };
        let layer = |(index, dims): (usize, _)| Layer {
            number: numbers[index],
            group: groups[index],
            dims,
            first_head: first_heads[index],
        };
        Ok(dims.into_iter().enumerate().map(layer).collect())
    }
}

/// What a cache shares with its operations.
pub(crate) struct Registered {
    /// First, so that peers have lost the memory before it is let go.
    pub(crate) handle: spinlane::KvCache,
    /// Never locked: Python objects must be `Sync`.
    _tensors: Mutex<Vec<KeepAlive>>,
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct KvCache {
    /// None once it is closed. It is locked only under the GIL, and no Python code runs meanwhile.
    registered: Mutex<Option<Arc<Registered>>>,
    /// The lanes that have had an operation on it.
    lanes: Mutex<Vec<Weak<SharedLane>>>,
    memory_kind: MemoryKind,
    device: Device,
    framework: Framework,
}

impl KvCache {
    pub(crate) fn register(
        shared: &SharedLane,
        layers: &Bound<'_, PyAny>,
        settings: &CacheSettings<'_, '_>,
    ) -> Result<Self> {
        let (py, tensors) = (layers.py(), layers.try_iter()?.collect::<PyResult<Vec<_>>>()?);
        let (layers, mut views) = (settings.layers(tensors.len())?, Vec::<(View, Strided, &Layer)>::new());
        for (tensors, layer) in tensors.iter().zip(&layers) {
            for tensor in one_or_many(tensors)? {
                let view = Settings::default().view(&tensor, Purpose::Blocks, shared.device)?;
                if views.first().is_some_and(|(first, ..)| first.device != view.device) {
                    return Err(Failure::invalid("a cache's tensors must all be on one device"));
                }
                let strided = view.strided(layer.dims.as_deref());
                views.push((view, strided, layer));
            }
        }
        let &(View { device, framework, .. }, ..) =
            views.first().ok_or_else(|| Failure::invalid("a cache needs a tensor"))?;
        let described = views.iter().map(|(view, Strided { dtype, shape, strides, dims }, layer)| {
            let view = KvView::new(view.address as *mut u8, *dtype, shape, strides);
            with(view, dims.as_deref(), KvView::dims)
                .first_head(layer.first_head)
                .layer(layer.number)
                .group(layer.group)
        });
        let layout = KvLayout::of_views(device, &described.collect::<Vec<_>>())?;
        let layout = layout.fingerprint(settings.fingerprint).direct(settings.is_direct);
        // SAFETY: the handle goes no later than the tensors, and each operation keeps both.
        let handle = shared.with_ops_detached(py, |ops| Ok(unsafe { ops.lane()?.register(&layout) }?))?;
        let (memory_kind, tensors) = (handle.memory_kind(), views.into_iter().map(|(view, ..)| view.keep).collect());
        let registered = Mutex::new(Some(Arc::new(Registered { handle, _tensors: Mutex::new(tensors) })));
        Ok(Self { registered, lanes: Mutex::default(), memory_kind, device, framework })
    }

    /// Makes the cache part of an operation, which must keep what this returns.
    pub(crate) fn lend(
        &self,
        py: Python<'_>,
        shared: &Arc<SharedLane>,
        settings: &mut Settings,
    ) -> Result<Arc<Registered>> {
        settings.follow(py, shared.device, self.device, self.framework)?;
        let mut lanes = self.lanes.lock()?;
        if !lanes.iter().any(|lane| lane.as_ptr() == Arc::as_ptr(shared)) {
            lanes.retain(|lane| lane.strong_count() > 0);
            lanes.push(Arc::downgrade(shared));
        }
        self.registered.lock()?.clone().ok_or_else(|| Failure::new(ErrorKind::Closed, "the cache has been closed"))
    }

    /// The same for the cache that the operation writes.
    pub(crate) fn lend_to_write(
        &self,
        py: Python<'_>,
        shared: &Arc<SharedLane>,
        settings: &mut Settings,
    ) -> Result<Arc<Registered>> {
        self.framework.check_mutable(py, settings.is_strict)?;
        self.lend(py, shared, settings)
    }
}

#[pymethods]
impl KvCache {
    #[getter]
    fn memory_kind(&self) -> &'static str {
        match self.memory_kind {
            MemoryKind::Gpu => "gpu",
            MemoryKind::Pinned => "pinned",
            _ => "host",
        }
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        // An operation that has ended keeps the cache until its lane has been looked at.
        let lanes = self.lanes.lock()?.clone();
        for lane in lanes.iter().filter_map(Weak::upgrade) {
            lane.with_ops(py, |ops| ops.drain())?;
        }
        let mut registered = self.registered.lock()?;
        if let Some(uses @ 1..) = registered.as_ref().map(|shared| Arc::strong_count(shared) - 1) {
            let text = format_args!(
                "the cache is in use, by {uses} offers, pulls or sides of a copy; cancel them, or wait until they are \
                 released()"
            );
            return Err(Failure::new(ErrorKind::NotReady, text));
        }
        let closed = registered.take();
        drop(registered);
        drop(closed);
        Ok(())
    }
}
