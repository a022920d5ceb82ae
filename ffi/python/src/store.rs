//! The memory store's client and daemon.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeWarning;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::bindings::Lineage;
use spinlane::store::{self, Client, ClientConfig, Lock, Manifest, Server, ServerConfig, StoreConfig};
use spinlane::{Buffer, Device, Engine, ErrorKind, LaneConfig, Options, Stream, TensorInfo};

use crate::dtype;
use crate::errors::{Failure, Result, check_process};
use crate::frameworks::{Framework, parse_device};
use crate::lane::with;
use crate::quantities::{seconds, size, to_duration};
use crate::signals::SIGNAL_INTERVAL;
use crate::tensor::{Memory, Owner, Tensor, info_or_bytes};
use crate::view::{Purpose, View};
use crate::waker::{Waker, sleep_on};

thread_local! {
    /// What a signal's handler raised while the client waited.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

fn has_signal() -> bool {
    let was_in_handler = IS_IN_HANDLER.replace(true);
    let raised = Python::try_attach(|py| py.check_signals().err()).flatten();
    IS_IN_HANDLER.set(was_in_handler);
    raised.map(|error| RAISED.set(Some(error))).is_some()
}

/// Runs a call that waits for the daemon.
fn interruptibly<T: Send>(py: Python<'_>, call: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let result = py.detach(call);
    RAISED.take().map_or(result, |raised| Err(raised.into()))
}

/// Waits for the work on a framework's current stream.
fn finish_gpu_work(py: Python<'_>, device: Device, framework: Framework) -> Result<()> {
    let Device::Cuda(ordinal) = device else { return Ok(()) };
    // SAFETY: the framework's current stream is live.
    let stream = unsafe { Stream::from_raw(framework.current_stream(py, ordinal)? as *mut _) };
    let config = LaneConfig::new().device(device).max_operations(1).max_offers(0).block_copies(1, 16);
    py.detach(|| Ok(Engine::new()?.lane(&config)?.fence_blocking(stream, &Options::new())?))
}

fn unknown_dtype(name: &str, tensor: &Bound<'_, PyAny>) -> Failure {
    let dtype = tensor.getattr("dtype").map_or("its dtype".into(), |dtype| dtype.to_string());
    Failure::invalid(format_args!("{name:?} has an unknown dtype: the store has no name for {dtype}; view it as uint8"))
}

/// A tensor that no framework can view is given as bytes, with a warning.
fn info_or_warn(py: Python<'_>, tensor: &store::Tensor) -> Result<TensorInfo> {
    // A writer in Rust may have used a framework's name.
    let stored = tensor.info().or_else(|| dtype::describe(dtype::named(&tensor.dtype)?, &tensor.shape).ok());
    let given = info_or_bytes(stored, tensor.len)?;
    if Some(given) != stored {
        let store::Tensor { name, dtype, shape, .. } = tensor;
        let text = format!("{name:?} is {dtype:?} of shape {shape:?}, which Python cannot view; it is given as uint8");
        py.import("warnings")?.call_method1("warn", (text, py.get_type::<PyRuntimeWarning>()))?;
    }
    Ok(given)
}

#[pyclass(frozen, subclass, module = "spinlane._native")]
pub(crate) struct Store {
    /// None once it is closed.
    client: Mutex<Option<Client>>,
    is_asleep: Arc<AtomicBool>,
    lineage: Lineage,
}

impl Store {
    fn client(&self) -> Result<MutexGuard<'_, Option<Client>>> {
        if !IS_IN_HANDLER.get() {
            return Ok(self.client.lock()?);
        }
        // The call that the handler has interrupted may hold it.
        self.client
            .try_lock()
            .map_err(|_| Failure::new(ErrorKind::NotReady, "the signal has interrupted a call of this store"))
    }

    fn with<T: Send>(&self, py: Python<'_>, call: impl FnOnce(&mut Client) -> spinlane::Result<T> + Send) -> Result<T> {
        check_process(self.lineage)?;
        interruptibly(py, || {
            let mut client = self.client()?;
            Ok(call(client.as_mut().ok_or_else(|| Failure::new(ErrorKind::Closed, "the store has been closed"))?)?)
        })
    }

    fn memory(&self, mapped: impl Send + 'static) -> Arc<Memory> {
        Memory::new(Owner::Store { _mapped: Box::new(mapped), is_asleep: self.is_asleep.clone() })
    }

    fn take_memory_out(&self, py: Python<'_>, call: fn(&mut Client) -> spinlane::Result<()>) -> Result<()> {
        finish_gpu_work(py, self.with(py, |client| client.device())?, Framework::Unknown)?;
        self.with(py, |client| call(client).map(|()| self.is_asleep.store(true, Ordering::Relaxed)))
    }
}

#[pymethods]
impl Store {
    #[new]
    #[pyo3(signature = (path, lock = "read", *, timeout = None, device = None))]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        lock: &str,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let lock = match lock.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "read" => Lock::Read,
            "write" => Lock::Write,
            "write-if-empty" => Lock::WriteIfEmpty,
            _ => {
                return Err(Failure::invalid(format_args!(
                    "{lock:?} is not a lock; use read, write or write-if-empty"
                )));
            }
        };
        let config = with(
            ClientConfig::new().lock(lock).cancel_when(has_signal),
            to_duration("timeout", timeout)?,
            ClientConfig::timeout,
        );
        let config = with(config, device.map(parse_device).transpose()?, ClientConfig::device);
        let client = interruptibly(py, || Ok(Client::connect(path, &config)?))?;
        Ok(Self { client: Mutex::new(Some(client)), is_asleep: Arc::default(), lineage: Lineage::current() })
    }

    #[getter]
    fn lock(&self, py: Python<'_>) -> Result<Option<&'static str>> {
        self.with(py, |client| Ok(client.lock().map(|lock| if lock == Lock::Write { "write" } else { "read" })))
    }

    #[getter]
    fn device(&self, py: Python<'_>) -> Result<String> {
        self.with(py, |client| Ok(client.device()?.to_string()))
    }

    #[pyo3(signature = (tensors, metadata = None))]
    fn load(&self, tensors: &Bound<'_, PyAny>, metadata: Option<BTreeMap<String, String>>) -> Result<()> {
        let (py, mut manifest, mut views) = (tensors.py(), Manifest::new(), Vec::<View>::new());
        metadata.iter().flatten().for_each(|(key, value)| manifest.set_metadata(key, value));
        for item in tensors.call_method0("items")?.try_iter()? {
            let (name, tensor): (String, Bound<'_, PyAny>) = item?.extract()?;
            let view = View::new(&tensor, Purpose::Describe, None).map_err(|failure| failure.about(py, &name))?;
            let info = view.info()?.and_then(|info| Some((info.dtype().short_name()?, info.shape())));
            let (dtype, shape) = info.ok_or_else(|| unknown_dtype(&name, &tensor))?;
            manifest.push(&name, dtype, &shape, view.len)?;
            if views.iter().all(|other| (other.device, other.framework) != (view.device, view.framework)) {
                finish_gpu_work(py, view.device, view.framework)?;
            }
            views.push(view);
        }
        let places: Vec<_> = views.iter().map(|view| (view.address, view.len, view.device)).collect();
        self.with(py, |client| {
            client.load(&manifest, |index, offset, bytes| {
                let (address, len, device) = places[index];
                // SAFETY: the views outlive the load.
                unsafe { Buffer::from_raw(address as *mut u8, len, device) }.read(offset, bytes)
            })
        })
    }

    fn tensors<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let (weights, lock) = self.with(py, |client| Ok((client.attach()?, client.lock())))?;
        let (device, described) = (weights.device(), weights.manifest().tensors().to_vec());
        let addresses: Vec<_> = (0..described.len()).map(|index| weights.as_ptr(index) as usize).collect();
        let (memory, tensors, is_read_only) = (self.memory(weights), PyDict::new(py), lock != Some(Lock::Write));
        for (tensor, address) in described.into_iter().zip(addresses) {
            let info = info_or_warn(py, &tensor)?;
            tensors.set_item(tensor.name, Tensor { memory: memory.clone(), address, device, info, is_read_only })?;
        }
        Ok(tensors)
    }

    fn metadata(&self, py: Python<'_>) -> Result<BTreeMap<String, String>> {
        self.with(py, |client| Ok(client.manifest()?.map(|manifest| manifest.metadata().clone()).unwrap_or_default()))
    }

    fn commit(&self, py: Python<'_>) -> Result<()> {
        self.take_memory_out(py, Client::commit)
    }

    fn sleep(&self, py: Python<'_>) -> Result<()> {
        self.take_memory_out(py, Client::unmap)
    }

    #[pyo3(signature = (*, timeout = None))]
    fn wake(&self, py: Python<'_>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> Result<()> {
        let timeout = to_duration("timeout", timeout)?;
        self.with(py, |client| client.remap(timeout).map(|()| self.is_asleep.store(false, Ordering::Relaxed)))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        if self.lineage.is_inherited() {
            return Ok(());
        }
        py.detach(|| self.client().map(|mut client| *client = None))
    }
}

#[pyfunction]
#[pyo3(signature = (path, device = None, *, capacity_bytes = None, retry_timeout = Some(60.0), keep_last_commit = false, allow_users = Vec::new()))]
pub(crate) fn serve_store(
    py: Python<'_>,
    path: PathBuf,
    device: Option<&Bound<'_, PyAny>>,
    #[pyo3(from_py_with = size)] capacity_bytes: Option<usize>,
    #[pyo3(from_py_with = seconds)] retry_timeout: Option<f64>,
    keep_last_commit: bool,
    allow_users: Vec<u32>,
) -> Result<()> {
    let retry_timeout: Option<Duration> = to_duration("retry_timeout", retry_timeout)?;
    let store = with(StoreConfig::new().retry_timeout(retry_timeout), capacity_bytes, StoreConfig::capacity_bytes);
    let store = with(store, device.map(parse_device).transpose()?, StoreConfig::device);
    let config = allow_users
        .into_iter()
        .fold(ServerConfig::new().store(store).keep_last_commit(keep_last_commit), ServerConfig::allow_user);
    let (stop, stopped) = (Waker::new()?, Waker::new()?);
    interruptibly(py, || {
        std::thread::scope(|scope| {
            let daemon = scope.spawn(|| {
                let served = Server::bind(path, &config).and_then(|server| server.run(&stop, |_| {}));
                stopped.wake();
                served
            });
            while !daemon.is_finished() && !has_signal() {
                sleep_on(&stopped, Some(SIGNAL_INTERVAL));
            }
            stop.wake();
            Ok(daemon.join().map_err(|_| ErrorKind::Poisoned)??)
        })
    })
}
