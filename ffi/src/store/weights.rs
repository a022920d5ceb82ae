//! A model that `spinlane store load` left in a store.

use std::ffi::{c_char, c_void};

use spinlane::store::Weights;

use super::{CStringArray, spl_store};
use crate::argument::{Growable, Output, StructOutput, text};
use crate::guard::{Failure, Opaque};
use crate::label::{from_dtype, spl_dtype};
use crate::memory::{from_device, spl_device};
use crate::status::spl_status;

/// A model's tensors, mapped. Like a mapping, it outlives its client, and any number of threads may use it.
pub struct spl_weights;

impl Opaque for spl_weights {
    type Value = Model;
    const NAME: &str = "weights";
}

pub(crate) struct Model {
    weights: Weights,
    names: CStringArray,
    dtypes: CStringArray,
}

/// A contiguous, row-major tensor of a model. Its pointers last until the weights are freed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_weight {
    /// `sizeof(spl_weight)`.
    pub size: usize,
    /// No other tensor has it.
    pub name: *const c_char,
    /// The first byte, aligned to 256: a device pointer for GPU memory.
    pub data: *const c_void,
    /// The length in bytes.
    pub len: usize,
    /// Where the bytes lie.
    pub device: spl_device,
    /// The element type, or zero if this library does not know it or `rank` is above `SPL_MAX_RANK`.
    pub dtype: spl_dtype,
    /// The element type as safetensors names it, such as "BF16".
    pub dtype_name: *const c_char,
    /// How many extents there are: 0 for a scalar.
    pub rank: u32,
    /// Zero.
    pub reserved: u32,
    /// The extents, outermost first.
    pub shape: *const u64,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_weight {
    const NAME: &str = "spl_weight";
}

/// Maps the whole model that `spinlane store load` left, in few requests however many tensors it has.
/// Tied tensors have one address. A model with a strided or unaligned tensor gives `SPL_ERROR_INCOMPATIBLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_attach(store: *mut spl_store, weights: *mut *mut spl_weights) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let (output, weights) = (Output::required(weights, "weights")?, state.client.attach()?);
            let tensors = weights.manifest().tensors();
            let names = CStringArray::new(tensors.iter().map(|tensor| tensor.name.clone()))?;
            let dtypes = CStringArray::new(tensors.iter().map(|tensor| tensor.dtype.clone()))?;
            output.finish(spl_weights::create(Model { weights, names, dtypes }))
        })
    }
}

/// Counts the tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_weights_count(weights: *const spl_weights, count: *mut usize) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { spl_weights::with(weights, |model| Output::required(count, "count")?.finish(model.names.owned.len())) }
}

impl Model {
    fn describe(&self, index: usize) -> spl_weight {
        let tensor = &self.weights.manifest().tensors()[index];
        spl_weight {
            size: 0,
            name: self.names.pointers[index],
            data: self.weights.as_ptr(index).cast(),
            len: tensor.len,
            device: from_device(self.weights.device()),
            dtype: tensor.info().map_or(0, |info| from_dtype(info.dtype())),
            dtype_name: self.dtypes.pointers[index],
            rank: tensor.shape.len() as u32,
            reserved: 0,
            shape: tensor.shape.as_ptr(),
        }
    }
}

/// Describes the tensor at `index`, in the order in which they were loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_weights_get(
    weights: *const spl_weights,
    index: usize,
    weight: *mut spl_weight,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_weights::with(weights, |model| match model.names.owned.len() {
            count if index < count => StructOutput::required(weight, "weight")?.finish(model.describe(index)),
            count => Err(Failure::invalid(format_args!("`index` is {index}, and the model has {count} tensors"))),
        })
    }
}

/// Describes the tensor that has this name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_weights_find(
    weights: *const spl_weights,
    name: *const c_char,
    weight: *mut spl_weight,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_weights::with(weights, |model| {
            let name = text(name, "name")?;
            let index = model.weights.manifest().find(name);
            let index = index.ok_or_else(|| Failure::invalid(format_args!("the model has no tensor {name:?}")))?;
            StructOutput::required(weight, "weight")?.finish(model.describe(index))
        })
    }
}

/// Frees the weights and their addresses, or ignores null. The model stays in the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_weights_free(weights: *mut spl_weights) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_weights::free(weights) }
}
