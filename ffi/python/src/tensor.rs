//! Memory of spinlane's own, for any framework to take with no copy.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use spinlane::bindings::Lineage;
use spinlane::{Buffer, DType, Device, ErrorKind, Loan, TensorInfo};

use crate::errors::{Failure, Result, check_process};
use crate::frameworks::parse_device_name;
use crate::{dlpack, dtype};

pub(crate) enum Owner {
    Buffer(Buffer),
    Loan(Loan),
    /// A copy of a message whose borrow was abandoned. It is released as a loan is.
    SavedLoan(Buffer),
    Store {
        _mapped: Box<dyn Any + Send>,
        is_asleep: Arc<AtomicBool>,
    },
}

pub(crate) struct Memory {
    /// None once a loan has been released.
    owner: Mutex<Option<Owner>>,
    /// Cloned by each use, so that its count tells whether there is one.
    uses: Arc<()>,
    lineage: Lineage,
}

/// Keeps memory valid: a loan cannot be released while one lives.
pub(crate) struct MemoryUse {
    memory: Arc<Memory>,
    _counted: Arc<()>,
}

impl Memory {
    pub(crate) fn new(owner: Owner) -> Arc<Self> {
        Arc::new(Self { owner: Mutex::new(Some(owner)), uses: Arc::default(), lineage: Lineage::current() })
    }

    pub(crate) fn begin_use(self: &Arc<Self>) -> Result<MemoryUse> {
        check_process(self.lineage)?;
        match &*self.owner.lock()? {
            None => Err(Failure::new(ErrorKind::Closed, "the tensor has been released")),
            Some(Owner::Store { is_asleep, .. }) if is_asleep.load(Ordering::Relaxed) => {
                Err(Failure::new(ErrorKind::Closed, "the tensor's store is asleep; wake it first"))
            }
            Some(_) => Ok(MemoryUse { memory: self.clone(), _counted: self.uses.clone() }),
        }
    }

    /// Takes the memory out of a tensor that the caller has never had.
    pub(crate) fn take_owner(&self) -> Option<Owner> {
        self.owner.lock().ok()?.take()
    }

    /// Gives a loan to `release`, and takes it back if that is refused. A saved one is only freed.
    pub(crate) fn end_loan<T>(
        &self,
        release: impl FnOnce(Loan) -> std::result::Result<T, spinlane::Refused<Loan>>,
    ) -> Result<Option<T>> {
        check_process(self.lineage)?;
        let mut owner = self.owner.lock()?;
        if Arc::strong_count(&self.uses) > 1 {
            return Err(Failure::new(
                ErrorKind::NotReady,
                "something still views the borrowed tensor; delete that first",
            ));
        }
        if owner.take_if(|owner| matches!(owner, Owner::SavedLoan(_))).is_some() {
            return Ok(None);
        }
        let Some(Owner::Loan(loan)) = owner.take_if(|owner| matches!(owner, Owner::Loan(_))) else {
            return Err(Failure::invalid("the tensor is not borrowed, or has been released"));
        };
        release(loan).map(Some).map_err(|refused| {
            *owner = Some(Owner::Loan(refused.returned));
            refused.error.into()
        })
    }
}

impl MemoryUse {
    /// A buffer that can go in place, if the memory is shareable.
    pub(crate) fn alias(&self, address: usize, len: usize) -> Option<Buffer> {
        let owner = self.memory.owner.lock().ok()?;
        let Some(Owner::Buffer(buffer)) = &*owner else { return None };
        let start = address - buffer.as_ptr() as usize;
        // SAFETY: as with any tensor in flight, leaving it alone is the user's part.
        unsafe { buffer.alias(start..start + len) }.ok()
    }
}

/// Keeps a tensor's memory for a `memoryview`.
#[pyclass(frozen, module = "spinlane._native")]
struct MemoryviewOwner(#[expect(dead_code, reason = "it is only held")] MemoryUse);

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Tensor {
    pub(crate) memory: Arc<Memory>,
    pub(crate) address: usize,
    pub(crate) device: Device,
    pub(crate) info: TensorInfo,
    pub(crate) is_read_only: bool,
    /// In bytes. Only a tensor of the store that is not contiguous has them.
    pub(crate) strides: Option<Arc<[isize]>>,
}

/// `info` if Python knows its dtype, and otherwise plain bytes.
pub(crate) fn info_or_bytes(info: Option<TensorInfo>, len: usize) -> Result<TensorInfo> {
    match info.filter(|info| dtype::is_viewable(info) && info.size_bytes() == len as u64) {
        Some(info) => Ok(info),
        None => Ok(TensorInfo::new(DType::U8, &[len as u64])?),
    }
}

fn parse_info(shape: &Bound<'_, PyAny>, dtype: &str) -> Result<TensorInfo> {
    let shape = shape.extract::<u64>().map(|extent| vec![extent]).or_else(|_| shape.extract::<Vec<u64>>())?;
    dtype::describe(dtype::parse(dtype)?, &shape)
}

impl Tensor {
    pub(crate) fn len(&self) -> usize {
        self.info.size_bytes() as usize
    }

    pub(crate) fn of_buffer(buffer: Buffer, info: TensorInfo) -> Self {
        let (address, device) = (buffer.as_ptr() as usize, buffer.device());
        Self { memory: Memory::new(Owner::Buffer(buffer)), address, device, info, is_read_only: false, strides: None }
    }

    pub(crate) fn of_loan(loan: Loan, info: TensorInfo) -> Self {
        let (address, device) = (loan.as_ptr() as usize, loan.device());
        Self { memory: Memory::new(Owner::Loan(loan)), address, device, info, is_read_only: true, strides: None }
    }

    pub(crate) fn of_saved_loan(buffer: Buffer, info: TensorInfo) -> Self {
        let (address, device) = (buffer.as_ptr() as usize, buffer.device());
        Self { memory: Memory::new(Owner::SavedLoan(buffer)), address, device, info, is_read_only: true, strides: None }
    }

    pub(crate) fn share(&self) -> Self {
        Self { memory: self.memory.clone(), strides: self.strides.clone(), ..*self }
    }

    fn check_contiguous(&self) -> Result<()> {
        match self.strides {
            None => Ok(()),
            Some(_) => Err(Failure::invalid("the tensor is not contiguous in row-major order; take it through DLPack")),
        }
    }
}

#[pyfunction]
#[pyo3(signature = (shape, dtype = "uint8", *, device = "cpu", pinned_for = None))]
pub(crate) fn zeros(shape: &Bound<'_, PyAny>, dtype: &str, device: &str, pinned_for: Option<&str>) -> Result<Tensor> {
    let (info, device) = (parse_info(shape, dtype)?, parse_device_name(shape.py(), device)?);
    let pinned_for = pinned_for.map(|gpu| parse_device_name(shape.py(), gpu)).transpose()?;
    let len = (info.size_bytes() as usize).max(1);
    let buffer = shape.py().detach(|| match (pinned_for, device) {
        (None, _) => Ok(Buffer::shareable(device, len)?),
        (Some(gpu), Device::Cpu) => Ok(Buffer::pinned(gpu, len)?),
        _ => Err(Failure::invalid("only host memory can be pinned")),
    })?;
    Ok(Tensor::of_buffer(buffer, info))
}

#[pymethods]
impl Tensor {
    #[getter]
    fn nbytes(&self) -> usize {
        self.len()
    }

    #[getter]
    fn dtype(&self) -> Option<&'static str> {
        dtype::name_of(self.info.dtype())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, dtype::shape_of(&self.info))
    }

    #[getter(device)]
    fn device_name(&self) -> String {
        self.device.to_string()
    }

    #[getter]
    fn readonly(&self) -> bool {
        self.is_read_only
    }

    fn data_ptr(&self) -> usize {
        self.address
    }

    #[pyo3(signature = (shape, dtype = "uint8", *, offset = 0))]
    fn view(&self, shape: &Bound<'_, PyAny>, dtype: &str, offset: usize) -> Result<Self> {
        self.check_contiguous()?;
        let info = parse_info(shape, dtype)?;
        let (len, item_bytes) = (info.size_bytes() as usize, usize::from(info.dtype().bits.div_ceil(8)));
        if offset.saturating_add(len) > self.len() {
            return Err(Failure::invalid(format_args!("{len} bytes from {offset} on are not within {}", self.len())));
        }
        if !(self.address + offset).is_multiple_of(item_bytes) {
            return Err(Failure::invalid(format_args!("the offset {offset} is not aligned for {dtype}")));
        }
        Ok(Self { address: self.address + offset, info, ..self.share() })
    }

    fn memoryview<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        if self.device != Device::Cpu {
            return Err(Failure::invalid(format_args!("the tensor is on {}; take it through DLPack", self.device)));
        }
        self.check_contiguous()?;
        // The stable ABI of Python 3.10 cannot export a buffer, and ctypes can.
        let bytes =
            py.import("ctypes")?.getattr("c_ubyte")?.mul(self.len())?.call_method1("from_address", (self.address,))?;
        bytes.setattr("pin", MemoryviewOwner(self.memory.begin_use()?))?;
        let view = pyo3::types::PyMemoryView::from(&bytes)?.call_method1("cast", ("B",))?;
        Ok(if self.is_read_only { view.call_method0("toreadonly")? } else { view })
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        Ok(self.memoryview(py)?.call_method0("tobytes")?)
    }

    /// What spinlane wrote has arrived by now, so the consumer's stream has nothing to wait for.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(
                PyBufferError::new_err("a spinlane tensor is exported only where it lies; copy it afterwards").into()
            );
        }
        let is_versioned = max_version.is_some_and(|(major, _)| major >= 1);
        if self.is_read_only && !is_versioned {
            py.import("spinlane._errors")?.call_method0("warn_of_unmarked_export")?;
        }
        dlpack::export(py, self, is_versioned)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device_code(self.device)
    }

    fn __repr__(&self) -> String {
        format!(
            "<spinlane.Tensor {} {:?} on {}>",
            self.dtype().unwrap_or("?"),
            dtype::shape_of(&self.info),
            self.device
        )
    }
}
