//! DLPack's capsules, in both directions and in both of their forms.

use std::ffi::{CStr, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::{DType, Device};

use crate::dtype::{packing, shape_of};
use crate::errors::{Failure, Result};
use crate::tensor::{MemoryUse, Tensor};

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;
const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Fields {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Plain {
    tensor: Fields,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Fields,
}

pub(crate) fn device_code(device: Device) -> (i32, i32) {
    if let Device::Cuda(ordinal) = device { (CUDA, ordinal as i32) } else { (CPU, 0) }
}

/// Also says whether the memory is managed. Every GPU reaches that, and its ordinal may be 0 for all.
pub(crate) fn device_of(producer: &Bound<'_, PyAny>) -> Result<(Device, bool)> {
    match producer.call_method0("__dlpack_device__")?.extract::<(i32, u32)>()? {
        (CPU | CUDA_HOST, _) => Ok((Device::Cpu, false)),
        (code @ (CUDA | CUDA_MANAGED), ordinal) => Ok((Device::Cuda(ordinal), code == CUDA_MANAGED)),
        (other, _) => Err(Failure::invalid(format_args!("DLPack's device type {other} is neither the CPU nor CUDA"))),
    }
}

/// A producer's tensor. The capsule is never marked as used, so it frees the tensor when it goes.
pub(crate) struct Imported {
    pub(crate) capsule: Py<PyAny>,
    pub(crate) address: usize,
    pub(crate) dtype: Option<DType>,
    pub(crate) item_bytes: usize,
    pub(crate) shape: Vec<u64>,
    /// In bytes, or empty if the tensor is contiguous.
    pub(crate) strides: Vec<isize>,
    pub(crate) is_read_only: bool,
}

pub(crate) fn import(producer: &Bound<'_, PyAny>, stream: Option<usize>) -> Result<Imported> {
    let arguments = PyDict::new(producer.py());
    // The protocol calls the default stream 1.
    arguments.set_item("stream", stream.map(|handle| handle.max(1)))?;
    arguments.set_item("max_version", (1, 0))?;
    let capsule = producer.call_method("__dlpack__", (), Some(&arguments)).or_else(|error| {
        if !error.is_instance_of::<pyo3::exceptions::PyTypeError>(producer.py()) {
            return Err(error);
        }
        arguments.del_item("max_version")?;
        producer.call_method("__dlpack__", (), Some(&arguments))
    })?;
    // SAFETY: a capsule of each name points at that struct, whose arrays last as long as it does.
    unsafe {
        let (tensor, flags) =
            match (content::<Versioned>(capsule.as_ptr(), VERSIONED), content::<Plain>(capsule.as_ptr(), PLAIN)) {
                (Some(managed), _) if (*managed).version[0] == 1 => ((*managed).tensor, (*managed).flags),
                (_, Some(managed)) => ((*managed).tensor, 0),
                _ => return Err(Failure::invalid("__dlpack__ gave no capsule of DLPack 0 or 1")),
            };
        let item_bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
        if item_bits == 0 || item_bits % 8 != 0 {
            return Err(Failure::invalid("the tensor's elements are not whole bytes; view it as uint8"));
        }
        let numbers = |start: *const i64| match tensor.rank {
            rank @ 1.. if !start.is_null() => std::slice::from_raw_parts(start, rank as usize),
            _ => &[],
        };
        Ok(Imported {
            address: tensor.data as usize + tensor.byte_offset as usize,
            dtype: Some(DType { code: tensor.code, bits: tensor.bits }).filter(|&dtype| packing(dtype) == tensor.lanes),
            item_bytes: item_bits / 8,
            shape: numbers(tensor.shape).iter().map(|&extent| extent as u64).collect(),
            strides: numbers(tensor.strides).iter().map(|&stride| stride as isize * (item_bits / 8) as isize).collect(),
            // What is written to a copy would be lost.
            is_read_only: flags & (READ_ONLY | COPIED) != 0,
            capsule: capsule.unbind(),
        })
    }
}

/// # Safety
/// The object is live, and the GIL is held.
unsafe fn content<T>(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: the first call accepts any object.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

/// It starts with the struct that the consumer is given.
#[repr(C)]
struct Export<T> {
    managed: T,
    _dimensions: Vec<i64>,
    _memory: MemoryUse,
}

/// Consumers call it on any thread, with or without the GIL.
unsafe extern "C" fn delete<T>(managed: *mut T) {
    // SAFETY: the pointer came from `export`, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Export<T>>()) });
}

/// A consumer renames the capsule, and then deletes the tensor itself.
unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, under the GIL.
    unsafe {
        content::<Plain>(capsule, PLAIN).into_iter().for_each(|managed| delete(managed));
        content::<Versioned>(capsule, VERSIONED).into_iter().for_each(|managed| delete(managed));
    }
}

pub(crate) fn export<'py>(py: Python<'py>, tensor: &Tensor, is_versioned: bool) -> Result<Bound<'py, PyAny>> {
    let (memory, shape, dtype) = (tensor.memory.begin_use()?, shape_of(&tensor.info), tensor.info.dtype());
    let strides = (0..shape.len()).map(|axis| match &tensor.strides {
        Some(strides) => strides[axis] as u64 / u64::from(dtype.bits.div_ceil(8)),
        None => shape[axis + 1..].iter().map(|&extent| extent.max(1)).product::<u64>(),
    });
    let dimensions: Vec<i64> = shape.iter().copied().chain(strides).map(|number| number as i64).collect();
    let fields = Fields {
        data: tensor.address as *mut c_void,
        device: device_code(tensor.device).into(),
        rank: shape.len() as i32,
        code: dtype.code,
        bits: dtype.bits,
        lanes: packing(dtype),
        shape: dimensions.as_ptr(),
        strides: dimensions[shape.len()..].as_ptr(),
        byte_offset: 0,
    };
    fn boxed<T>(managed: T, _dimensions: Vec<i64>, _memory: MemoryUse) -> *mut c_void {
        Box::into_raw(Box::new(Export { managed, _dimensions, _memory })).cast()
    }
    let (context, flags) = (std::ptr::null_mut(), if tensor.is_read_only { READ_ONLY } else { 0 });
    let (pointer, name) = if is_versioned {
        let managed = Versioned { version: [1, 1], context, deleter: delete, flags, tensor: fields };
        (boxed(managed, dimensions, memory), VERSIONED)
    } else {
        (boxed(Plain { tensor: fields, context, deleter: delete }, dimensions, memory), PLAIN)
    };
    // SAFETY: the GIL is held, the name is static, and the capsule owns the pointer.
    Ok(unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(pointer, name.as_ptr(), Some(delete_if_unused))) }?)
}
