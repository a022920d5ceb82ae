//! A framework's tensors on their way into the store, and the store's tensors on their way out.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::bindings::{ShardTensor, unions_of_overlapping};
use spinlane::store::{self, Weights};
use spinlane::{DType, TensorInfo};

use crate::dtype;
use crate::errors::{Failure, Result};
use crate::frameworks::Framework;
use crate::tensor::{Memory, Tensor, info_or_bytes};
use crate::view::{KeepAlive, Purpose, View, is_contiguous};

/// A storage starts at a multiple of this, so that each of its tensors is a whole number of elements in.
const STORAGE_ALIGNMENT: usize = 256;

/// The tensors of one call of `Store.load`.
pub(crate) struct Shard {
    pub(crate) tensors: Vec<ShardTensor>,
    /// They keep the memory valid.
    pub(crate) views: Vec<View>,
}

impl Shard {
    /// `owners` remembers, without keeping it alive, what owned the memory of earlier shards.
    pub(crate) fn new(mapping: &Bound<'_, PyAny>, owners: &Bound<'_, PyAny>) -> Result<Self> {
        let (py, mut named, mut views) = (mapping.py(), Vec::new(), Vec::new());
        for item in mapping.call_method0("items")?.try_iter()? {
            let (name, object): (String, Bound<'_, PyAny>) = item?.extract()?;
            views.push(View::new(&object, Purpose::DescribeStrided, None).map_err(|failure| failure.about(py, &name))?);
            named.push((name, object));
        }
        // A dimension of one element may have any stride, by which torch tells that a 1x1 convolution is
        // channels-last. That alone is no reason to shut out the readers that know nothing of strides.
        let keeps_strides = views.iter().any(|view| !view.is_contiguous);
        let describe = |((name, object), view): (&(String, Bound<'_, PyAny>), &View)| {
            let strides = view.unusual_strides().map_err(|failure| failure.about(py, name))?.filter(|_| keeps_strides);
            let (info, row_major) = (view.info()?, view.address..view.address.saturating_add(view.len));
            let describe =
                |info: TensorInfo| ShardTensor::new(name, info.dtype(), &info.shape(), strides, view.device, row_major);
            let mut tensor = info.and_then(describe).ok_or_else(|| unknown_dtype(name, object))?;
            tensor.was_given = note_owner(owners, object, view)?;
            Ok(tensor)
        };
        Ok(Self { tensors: named.iter().zip(&views).map(describe).collect::<Result<_>>()?, views })
    }
}

/// Whether the memory has the owner that it had in an earlier shard. Otherwise its addresses have been used again.
fn note_owner(owners: &Bound<'_, PyAny>, object: &Bound<'_, PyAny>, view: &View) -> Result<bool> {
    let owner = match &view.keep {
        KeepAlive::Object(storage) if view.framework == Framework::Torch => storage.bind(object.py()),
        _ => object,
    };
    let is_same = owners.call_method1("get", (view.address,))?.is(owner);
    // An object that allows no weak reference, such as `bytes`, is tied only within a shard.
    let _ = owners.set_item(view.address, owner);
    Ok(is_same)
}

fn unknown_dtype(name: &str, tensor: &Bound<'_, PyAny>) -> Failure {
    let dtype = tensor.getattr("dtype").map_or("its dtype".into(), |dtype| dtype.to_string());
    Failure::invalid(format_args!("{name:?} has an unknown dtype: the store has no name for {dtype}; view it as uint8"))
}

/// A name, its tensor, the bytes of all tensors that overlap it, and its strides as they were stored.
pub(crate) type StorageView = (String, Tensor, Py<Tensor>, Option<Vec<u64>>);

pub(crate) struct MappedModel {
    pub(crate) weights: Arc<Weights>,
    /// It keeps `weights`.
    pub(crate) memory: Arc<Memory>,
    pub(crate) is_read_only: bool,
}

impl MappedModel {
    pub(crate) fn tensors<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let tensors = PyDict::new(py);
        for (index, stored) in self.weights.manifest().tensors().iter().enumerate() {
            tensors.set_item(&stored.name, self.tensor(py, index)?.0)?;
        }
        Ok(tensors)
    }

    pub(crate) fn storage_views(&self, py: Python<'_>) -> Result<Vec<StorageView>> {
        let stored = self.weights.manifest().tensors();
        let start = |index| self.weights.as_ptr(index) as usize;
        let addresses: Vec<_> = (0..stored.len()).map(|index| start(index)..start(index) + stored[index].len).collect();
        let (mut storages, mut views) = (HashMap::new(), Vec::new());
        for (index, union) in unions_of_overlapping(&addresses).into_iter().enumerate() {
            let (first, end) = (union.start - union.start % STORAGE_ALIGNMENT, union.end);
            let storage = match storages.entry(union) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    let info = TensorInfo::new(DType::U8, &[(end - first) as u64])?;
                    entry.insert(Py::new(py, self.contiguous(first, info))?)
                }
            };
            let (tensor, strides) = self.tensor(py, index)?;
            views.push((stored[index].name.clone(), tensor, storage.clone_ref(py), strides.map(Vec::from)));
        }
        Ok(views)
    }

    fn contiguous(&self, address: usize, info: TensorInfo) -> Tensor {
        let (memory, device) = (self.memory.clone(), self.weights.device());
        Tensor { memory, address, device, info, is_read_only: self.is_read_only, strides: None }
    }

    /// The tensor, and its strides as they were stored. One that no framework can view is given as bytes, with a warning.
    fn tensor(&self, py: Python<'_>, index: usize) -> Result<(Tensor, Option<&[u64]>)> {
        let (stored, address) = (&self.weights.manifest().tensors()[index], self.weights.as_ptr(index) as usize);
        // A writer in Rust may have used a framework's name.
        let info = stored.info().or_else(|| dtype::describe(dtype::named(&stored.dtype)?, &stored.shape).ok());
        if let Some((info, strides)) = info.filter(dtype::is_viewable).zip(stored.strides.as_deref()) {
            let signed: Arc<[isize]> = strides.iter().map(|&stride| stride as isize).collect();
            let is_row_major = is_contiguous(&dtype::shape_of(&info), &signed, info.dtype().bits.div_ceil(8).into());
            return Ok((
                Tensor { strides: (!is_row_major).then_some(signed), ..self.contiguous(address, info) },
                Some(strides),
            ));
        }
        let given = info_or_bytes(info, stored.len)?;
        if Some(given) != info {
            let store::Tensor { name, dtype, shape, .. } = stored;
            let text =
                format!("{name:?} is {dtype:?} of shape {shape:?}, which Python cannot view; it is given as uint8");
            py.import("warnings")?.call_method1("warn", (text, py.get_type::<PyRuntimeWarning>()))?;
        }
        Ok((self.contiguous(address, given), None))
    }
}
