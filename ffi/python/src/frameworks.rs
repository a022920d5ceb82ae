//! What is asked of torch, CuPy and JAX. None of them is ever imported here.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString, PyType};
use spinlane::{DType, Device};

use crate::errors::{Failure, Result};
use crate::warnings::warn;

/// Whose current stream orders a GPU tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framework {
    Torch,
    Cupy,
    /// Its streams are as any other producer's.
    Jax,
    /// Any other DLPack producer, which is asked to order its work on the default stream.
    Other,
    /// Memory of our own, or no memory, which either framework may be working on.
    Unknown,
}

fn loaded<'py>(name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    Ok(MODULES.import(name.py(), "sys", "modules")?.get_item(name)?.filter(|module| !module.is_none()))
}

pub(crate) fn is_torch_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if CLASS.get(py).is_none() {
        // Another thread may be halfway through importing it.
        let Some(Ok(class)) = loaded(intern!(py, "torch"))?.map(|torch| torch.getattr("Tensor")) else {
            return Ok(false);
        };
        let _ = CLASS.set(py, class.cast_into::<PyType>()?.unbind());
    }
    // Unlike `isinstance`, this never calls torch's metaclass.
    // SAFETY: both are live objects, and the second is a type.
    Ok(CLASS
        .get(py)
        .is_some_and(|class| unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), class.as_ptr().cast()) } != 0))
}

pub(crate) fn torch_dtype(dtype: &Bound<'_, PyAny>) -> PyResult<Option<DType>> {
    // By address: torch has one object for each dtype, for ever.
    static KNOWN: [std::sync::OnceLock<(usize, Option<DType>)>; 64] = [const { std::sync::OnceLock::new() }; 64];
    let address = dtype.as_ptr() as usize;
    if let Some(&(_, known)) = KNOWN.iter().map_while(|entry| entry.get()).find(|entry| entry.0 == address) {
        return Ok(known);
    }
    let found = crate::dtype::named(dtype.str()?.to_str()?);
    KNOWN.iter().find(|entry| entry.set((address, found)).is_ok());
    Ok(found)
}

impl Framework {
    pub(crate) fn of_producer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let module = object.get_type().module()?;
        Ok(match module.to_str()?.split('.').next() {
            Some("cupy") => Self::Cupy,
            Some("jax" | "jaxlib") => Self::Jax,
            _ => Self::Other,
        })
    }

    /// Comes before a tensor is written. JAX's DLPack capsules do not say that its arrays are read-only.
    pub(crate) fn check_mutable(self, py: Python<'_>, is_strict: bool) -> Result<()> {
        const TEXT: &str = "a JAX array is immutable, and JAX may share its memory or go on using its old values; \
                            receive with no `out`, and take the result with jax.dlpack.from_dlpack";
        match self {
            Self::Jax if is_strict => Err(Failure::invalid(TEXT)),
            Self::Jax => Ok(warn(py, TEXT)?),
            _ => Ok(()),
        }
    }

    /// The handle of this thread's current stream on a GPU.
    pub(crate) fn current_stream(self, py: Python<'_>, ordinal: u32) -> PyResult<usize> {
        let module = match self {
            Self::Unknown => {
                return match (Self::Torch.current_stream(py, ordinal)?, Self::Cupy.current_stream(py, ordinal)?) {
                    (0, stream) | (stream, 0) => Ok(stream),
                    (first, second) => one_stream(first, second),
                };
            }
            Self::Torch => loaded(intern!(py, "torch"))?,
            Self::Cupy => loaded(intern!(py, "cupy"))?,
            Self::Jax | Self::Other => None,
        };
        let Some(module) = module else { return Ok(0) };
        if self == Self::Cupy {
            return module.getattr("cuda")?.call_method1("get_current_stream", (ordinal,))?.getattr("ptr")?.extract();
        }
        let cuda = module.getattr(intern!(py, "cuda"))?;
        if !cuda.call_method0(intern!(py, "is_initialized"))?.is_truthy()? {
            return Ok(0);
        }
        // The public call takes microseconds, since it builds an object.
        match module.getattr(intern!(py, "_C"))?.getattr(intern!(py, "_cuda_getCurrentRawStream")) {
            Ok(raw) => raw.call1((ordinal,))?.extract(),
            Err(_) => cuda.call_method1("current_stream", (ordinal,))?.getattr("cuda_stream")?.extract(),
        }
    }
}

/// CuPy's current stream, if CuPy has been imported.
pub(crate) fn current_cupy_stream(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    loaded(intern!(py, "cupy"))?.map(|cupy| cupy.getattr("cuda")?.call_method0("get_current_stream")).transpose()
}

/// Takes `"cpu"`, `"cuda:N"` or a torch device. A bare `"cuda"` is the frameworks' current GPU.
pub(crate) fn parse_device(device: &Bound<'_, PyAny>) -> Result<Device> {
    parse_device_name(device.py(), &device.to_string())
}

pub(crate) fn parse_device_name(py: Python<'_>, name: &str) -> Result<Device> {
    if !name.trim().eq_ignore_ascii_case("cuda") {
        return Ok(name.parse()?);
    }
    // Choosing a device initialises torch's CUDA, so if that has not happened, none has been chosen there.
    if let Some(cuda) = loaded(intern!(py, "torch"))?.map(|torch| torch.getattr("cuda")).transpose()?
        && cuda.call_method0("is_initialized")?.is_truthy()?
    {
        return Ok(Device::Cuda(cuda.call_method0("current_device")?.extract()?));
    }
    // CuPy fails if there is no driver, and the engine's error for that names the cure.
    let of_cupy =
        |cupy: Bound<'_, PyAny>| cupy.getattr("cuda")?.getattr("runtime")?.call_method0("getDevice")?.extract();
    Ok(Device::Cuda(loaded(intern!(py, "cupy"))?.and_then(|cupy| of_cupy(cupy).ok()).unwrap_or(0)))
}

/// An operation can follow only one stream.
pub(crate) fn one_stream(first: usize, second: usize) -> PyResult<usize> {
    if first != second {
        return Err(Failure::invalid("the frameworks have different current streams; name one with stream=").into());
    }
    Ok(first)
}

/// Takes a handle, or a stream of torch or CuPy.
pub(crate) fn stream_handle(stream: &Bound<'_, PyAny>) -> PyResult<usize> {
    stream.getattr("cuda_stream").or_else(|_| stream.getattr("ptr")).unwrap_or_else(|_| stream.clone()).extract()
}
