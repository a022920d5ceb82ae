//! Finding the memory of whatever the caller passes as a tensor, and keeping it alive.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use spinlane::{Buffer, DType, Device, TensorInfo};

use crate::buffer_protocol::BufferExport;
use crate::cache::Registered;
use crate::element::Element;
use crate::errors::{Failure, Result};
use crate::frameworks::{Framework, is_torch_tensor, torch_dtype};
use crate::progress::Progress;
use crate::tensor::{MemoryUse, Tensor};
use crate::{dlpack, dtype};

/// Whatever keeps an operation's memory valid. Dropping it may run any Python code, so no lock may be held then.
#[derive(Default)]
#[expect(dead_code, reason = "the fields are only held")]
pub(crate) enum KeepAlive {
    #[default]
    Nothing,
    Object(Py<PyAny>),
    BufferExport(BufferExport),
    Own(MemoryUse),
    Cache(Arc<Registered>),
    Many(Vec<KeepAlive>),
    /// A result that holds one of the others.
    Progress(Arc<Progress>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Read,
    /// To read, with its dtype and shape.
    Describe,
    /// The same, wherever its strides put its elements.
    DescribeStrided,
    Write,
    /// To read and write blocks, wherever its strides put them.
    Blocks,
}

impl Purpose {
    fn needs_shape(self) -> bool {
        self == Self::Describe || self.takes_strides()
    }

    fn takes_strides(self) -> bool {
        matches!(self, Self::DescribeStrided | Self::Blocks)
    }
}

pub(crate) struct View {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) device: Device,
    pub(crate) framework: Framework,
    pub(crate) keep: KeepAlive,
    is_read_only: bool,
    pub(crate) is_contiguous: bool,
    /// CUDA's managed memory, which counts as lying on the lane's GPU.
    pub(crate) is_managed: bool,
    /// None if DLPack has no name for it.
    pub(crate) element: Option<Element>,
    /// These two may be empty unless the purpose needs them. Strides are in bytes, and may be
    /// missing if the tensor is contiguous.
    shape: Vec<u64>,
    strides: Vec<isize>,
}

/// A view in the terms of [`spinlane::KvView`].
pub(crate) struct Strided {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<u64>,
    pub(crate) strides: Vec<i64>,
    pub(crate) dims: Option<String>,
}

pub(crate) fn is_contiguous(shape: &[u64], strides: &[isize], item_bytes: usize) -> bool {
    let mut expected = item_bytes as u64;
    shape.contains(&0)
        || shape.iter().zip(strides).rev().all(|(&extent, &stride)| {
            let fits = extent == 1 || stride as u64 == expected;
            expected = expected.saturating_mul(extent);
            fits
        })
}

/// torch gives an address for a tensor that has no memory there: for a subclass that only wraps other
/// tensors, such as a DTensor, and for one whose storage has been shrunk, as FSDP does.
fn check_within(tensor: &Bound<'_, PyAny>, storage: &Bound<'_, PyAny>, address: usize, len: usize) -> Result<()> {
    let number = |name| storage.call_method0(name).and_then(|number| number.extract::<usize>()).unwrap_or(0);
    let (start, storage_len) = (number(intern!(tensor.py(), "data_ptr")), number(intern!(tensor.py(), "nbytes")));
    if start == 0 || address < start || (address - start).saturating_add(len) > storage_len {
        return Err(Failure::invalid(format_args!(
            "the tensor has no memory of its own: the {} does not lie within its storage; use the plain tensor \
             that holds its values, such as a DTensor's to_local()",
            tensor.get_type().name()?
        )));
    }
    Ok(())
}

impl View {
    /// `stream` is the one that the caller has named, if any.
    pub(crate) fn new(object: &Bound<'_, PyAny>, purpose: Purpose, stream: Option<usize>) -> Result<Self> {
        let view = if let Ok(tensor) = object.cast::<Tensor>() {
            Self::of_own(tensor.get())?
        } else if is_torch_tensor(object)? {
            Self::of_torch(object, purpose)?
        } else if let Some(view) = Self::of_exporter(object, purpose)? {
            view
        } else if object.hasattr(intern!(object.py(), "__dlpack__"))? {
            Self::of_producer(object, stream)?
        } else {
            let text =
                format!("a {} is no tensor: it has neither DLPack nor the buffer protocol", object.get_type().name()?);
            return Err(PyTypeError::new_err(text).into());
        };
        if view.is_read_only && matches!(purpose, Purpose::Write | Purpose::Blocks) {
            return Err(Failure::invalid("the tensor is read-only, so nothing can be received into it"));
        }
        if !view.is_contiguous && !purpose.takes_strides() {
            return Err(Failure::invalid("the tensor is not contiguous in row-major order; use a contiguous copy"));
        }
        if view.address == 0 && view.len > 0 {
            return Err(Failure::invalid("the tensor has no memory"));
        }
        Ok(view)
    }

    fn of_own(tensor: &Tensor) -> Result<Self> {
        Ok(Self {
            address: tensor.address,
            len: tensor.len(),
            device: tensor.device,
            framework: Framework::Unknown,
            keep: KeepAlive::Own(tensor.memory.begin_use()?),
            is_read_only: tensor.is_read_only,
            is_contiguous: tensor.strides.is_none(),
            is_managed: false,
            element: Some(Element::native(tensor.info.dtype())),
            shape: dtype::shape_of(&tensor.info),
            strides: tensor.strides.as_deref().map_or(Vec::new(), Vec::from),
        })
    }

    /// torch's `__dlpack__` is written in Python, and takes longer than a small message.
    fn of_torch(tensor: &Bound<'_, PyAny>, purpose: Purpose) -> Result<Self> {
        let py = tensor.py();
        let device = if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Device::Cpu
        } else if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
            Device::Cuda(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else {
            return Err(Failure::invalid(format_args!(
                "the tensor is on {}, not on cpu or cuda",
                tensor.getattr("device")?
            )));
        };
        let dtype = torch_dtype(&tensor.getattr(intern!(py, "dtype"))?)?;
        // Each question lets go of the GIL. Only complex numbers and their imaginary parts defer a sign.
        let may_be_complex = dtype.is_none_or(|dtype| dtype.code == dtype::COMPLEX);
        let is_unsigned = dtype.is_some_and(|dtype| dtype.code == DType::U8.code);
        if may_be_complex && tensor.call_method0(intern!(py, "is_conj"))?.is_truthy()?
            || !is_unsigned && tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
        {
            return Err(Failure::invalid("the tensor's memory lacks a sign; call resolve_conj() and resolve_neg()"));
        }
        let address = tensor
            .call_method0(intern!(py, "data_ptr"))
            .map_err(|error| Failure::invalid(format_args!("the tensor is not dense: {error}")))?;
        // Not the tensor, whose storage can be swapped, as `Module.to` does.
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        let mut view = Self {
            address: address.extract()?,
            len: tensor.getattr(intern!(py, "nbytes"))?.extract()?,
            device,
            framework: Framework::Torch,
            keep: KeepAlive::Nothing,
            is_read_only: false,
            is_contiguous: tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?,
            is_managed: false,
            element: dtype.map(Element::native),
            shape: Vec::new(),
            strides: Vec::new(),
        };
        if purpose.needs_shape() {
            let shape = tensor.getattr(intern!(py, "shape"))?.cast_into::<PyTuple>().map_err(PyErr::from)?;
            view.shape = shape.iter().map(|extent| extent.extract()).collect::<PyResult<_>>()?;
        }
        let mut spanned_bytes = view.len;
        if purpose.takes_strides() {
            let item_bytes: isize = tensor.call_method0("element_size")?.extract()?;
            let strides: Vec<isize> = tensor.call_method0("stride")?.extract()?;
            view.strides = strides.into_iter().map(|stride| stride * item_bytes).collect();
            if !view.is_contiguous {
                let steps = view
                    .shape
                    .iter()
                    .zip(&view.strides)
                    .map(|(extent, &stride)| extent.saturating_sub(1) * stride as u64);
                spanned_bytes = steps.sum::<u64>() as usize + item_bytes as usize;
            }
        }
        // Any other tensor is refused for its strides.
        if view.len > 0 && (view.is_contiguous || purpose.takes_strides()) {
            check_within(tensor, &storage, view.address, spanned_bytes)?;
        }
        view.keep = KeepAlive::Object(storage.unbind());
        Ok(view)
    }

    fn of_exporter(object: &Bound<'_, PyAny>, purpose: Purpose) -> Result<Option<Self>> {
        if !BufferExport::is_offered_by(object) {
            return Ok(None);
        }
        // numpy has no format for added dtypes such as bfloat16, and GPU arrays refuse altogether.
        let Ok(exported) = BufferExport::new(object, true).or_else(|_| BufferExport::new(object, false)) else {
            return Ok(None);
        };
        let mut element = Element::of_format(exported.format(), exported.item_bytes());
        if element.is_none() {
            let numpy_dtype = object.getattr("dtype").ok();
            let has_objects = numpy_dtype.as_ref().and_then(|dtype| dtype.getattr("hasobject").ok()?.is_truthy().ok());
            if has_objects.unwrap_or(exported.format().contains(&b'O')) {
                return Err(Failure::invalid("the array holds Python objects, which mean nothing elsewhere"));
            }
            element = numpy_dtype.and_then(|dtype| dtype::named(&dtype.to_string())).map(Element::native);
        }
        let has_shape = purpose.needs_shape();
        Ok(Some(Self {
            address: exported.address(),
            len: exported.len(),
            device: Device::Cpu,
            framework: Framework::Other,
            is_read_only: exported.is_read_only(),
            is_contiguous: exported.is_contiguous(),
            is_managed: false,
            element,
            shape: exported.shape().iter().filter(|_| has_shape).map(|&extent| extent as u64).collect(),
            strides: if purpose.takes_strides() { exported.strides().to_vec() } else { Vec::new() },
            keep: KeepAlive::BufferExport(exported),
        }))
    }

    fn of_producer(object: &Bound<'_, PyAny>, stream: Option<usize>) -> Result<Self> {
        let ((device, is_managed), framework) = (dlpack::device_of(object)?, Framework::of_producer(object)?);
        let stream = match (device, stream) {
            (Device::Cuda(ordinal), None) => Some(framework.current_stream(object.py(), ordinal)?),
            (Device::Cuda(_), named) => named,
            _ => None,
        };
        let dlpack::Imported { capsule, address, dtype, item_bytes, shape, strides, is_read_only } =
            dlpack::import(object, stream)?;
        Ok(Self {
            address,
            len: shape.iter().product::<u64>() as usize * item_bytes,
            device,
            framework,
            keep: KeepAlive::Object(capsule),
            is_read_only,
            is_contiguous: is_contiguous(&shape, &strides, item_bytes),
            is_managed,
            element: dtype.map(Element::native),
            shape,
            strides,
        })
    }

    /// Its dtype and shape, if DLPack can describe them.
    pub(crate) fn info(&self) -> Result<Option<TensorInfo>> {
        self.element.and_then(Element::dtype).map(|dtype| dtype::describe(dtype, &self.shape)).transpose()
    }

    /// The same for a message's label, which can also say that the elements are big-endian.
    pub(crate) fn label(&self) -> Result<Option<TensorInfo>> {
        self.element.map(|element| dtype::describe(element.to_label(), &self.shape)).transpose()
    }

    /// Its strides in bytes, unless they are exactly those of row-major order or it has no elements.
    pub(crate) fn unusual_strides(&self) -> Result<Option<Vec<u64>>> {
        let (mut row_major, mut strides, mut is_usual) = (self.len as u64, Vec::new(), true);
        for (&extent, &stride) in self.shape.iter().zip(&self.strides).filter(|_| self.len > 0) {
            if stride < 0 && extent > 1 {
                return Err(Failure::invalid(
                    "the tensor is not contiguous, and steps backwards; use a contiguous copy",
                ));
            }
            row_major /= extent;
            strides.push(stride.try_into().unwrap_or(row_major));
            is_usual &= strides.last() == Some(&row_major);
        }
        Ok((!is_usual).then_some(strides))
    }

    pub(crate) fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Describes a cache's tensor, whose dimensions `dims` may name. It counts as bytes if DLPack cannot
    /// name its dtype, or if a stride is not a whole number of elements.
    pub(crate) fn strided(&self, dims: Option<&str>) -> Strided {
        let count = self.shape.iter().fold(1, |count: u64, &extent| count.saturating_mul(extent));
        let item_bytes = (self.len as u64 / count.max(1)).max(1) as i64;
        let (mut shape, mut dims) = (self.shape.clone(), dims.map(String::from));
        let byte_strides = self.strides.iter().filter(|_| !self.is_contiguous).map(|&stride| stride as i64);
        let is_whole =
            byte_strides.clone().zip(&shape).all(|(stride, &extent)| extent == 1 || stride % item_bytes == 0);
        // How many of the engine's elements make one of the framework's.
        let (dtype, parts) = match self.element.and_then(Element::dtype).filter(|_| is_whole) {
            Some(dtype) => (dtype, i64::from(dtype::packing(dtype))),
            None => (DType::U8, item_bytes),
        };
        let mut strides: Vec<_> = byte_strides.map(|stride| stride.saturating_mul(parts) / item_bytes).collect();
        let ends_in_content = dims.as_ref().map_or(shape.len() > 1, |dims| dims.ends_with(['C', 'c']));
        match shape.last_mut().filter(|_| parts > 1) {
            None => {}
            Some(last) if ends_in_content && strides.last().is_none_or(|&stride| stride == parts) => {
                *last *= parts as u64;
                strides.last_mut().into_iter().for_each(|stride| *stride = 1);
            }
            Some(_) => {
                shape.push(parts as u64);
                strides.extend(strides.last().map(|_| 1));
                dims.iter_mut().for_each(|dims| dims.push('C'));
            }
        }
        Strided { dtype, shape, strides, dims }
    }

    /// # Safety
    /// `keep` outlives the buffer's use.
    pub(crate) unsafe fn buffer(&self) -> Buffer {
        let shareable = if let KeepAlive::Own(own) = &self.keep { own.alias(self.address, self.len) } else { None };
        // SAFETY: the caller keeps the memory. Not touching it meanwhile is the user's part.
        shareable.unwrap_or_else(|| unsafe { Buffer::from_raw(self.address as *mut u8, self.len, self.device) })
    }
}
