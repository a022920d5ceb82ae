//! The weight store's client and daemon.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::bindings::{Lineage, ShardLoader, find_socket};
use spinlane::store::{Client, ClientConfig, Lock, Server, ServerConfig, StoreConfig};
use spinlane::{Device, Engine, ErrorKind, LaneConfig, Options, Stream};

use crate::errors::{Failure, Result, check_process};
use crate::frameworks::{Framework, parse_device};
use crate::lane::with;
use crate::quantities::{seconds, size, to_duration};
use crate::signals::SIGNAL_INTERVAL;
use crate::stored_tensors::{MappedModel, Shard, StorageView};
use crate::tensor::{Memory, Owner};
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

#[pyclass(frozen, subclass, module = "spinlane._native")]
pub(crate) struct Store {
    /// None once it is closed.
    client: Mutex<Option<Client>>,
    /// It is locked only under the client's lock.
    loader: Mutex<ShardLoader>,
    /// A `WeakValueDictionary` of whatever owns the memory of each tensor that was loaded.
    owners: Py<PyAny>,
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

    fn with_loader<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut Client, &mut ShardLoader) -> spinlane::Result<T> + Send,
    ) -> Result<T> {
        self.with(py, |client| call(client, &mut *self.loader.lock().map_err(|_| ErrorKind::Poisoned)?))
    }

    fn map_model(&self, py: Python<'_>) -> Result<MappedModel> {
        let (weights, lock) = self.with_loader(py, |client, loader| {
            loader.record(client)?;
            Ok((Arc::new(client.attach()?), client.lock()))
        })?;
        let owner = Owner::Store { _mapped: Box::new(weights.clone()), is_asleep: self.is_asleep.clone() };
        Ok(MappedModel { weights, memory: Memory::new(owner), is_read_only: lock != Some(Lock::Write) })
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
            ClientConfig::new().lock(lock).cancel_when(has_signal).accept_views(true).copy_on_write(true),
            to_duration("timeout", timeout)?,
            ClientConfig::timeout,
        );
        let config = with(config, device.map(parse_device).transpose()?, ClientConfig::device);
        let client = interruptibly(py, || Ok(Client::connect(path, &config)?))?;
        let owners = py.import("weakref")?.call_method0("WeakValueDictionary")?.unbind();
        Ok(Self {
            client: Mutex::new(Some(client)),
            loader: Mutex::default(),
            owners,
            is_asleep: Arc::default(),
            lineage: Lineage::current(),
        })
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
        let py = tensors.py();
        let Shard { tensors, views } = Shard::new(tensors, self.owners.bind(py))?;
        let mut finished = Vec::new();
        for source in views.iter().map(|view| (view.device, view.framework)) {
            if !finished.contains(&source) {
                finish_gpu_work(py, source.0, source.1)?;
                finished.push(source);
            }
        }
        // SAFETY: the views outlive the load. Not writing the tensors meanwhile is the user's part.
        self.with_loader(py, |client, loader| unsafe { loader.load(client, &tensors, &metadata.unwrap_or_default()) })
    }

    fn tensors<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        self.map_model(py)?.tensors(py)
    }

    fn _storage_views(&self, py: Python<'_>) -> Result<Vec<StorageView>> {
        self.map_model(py)?.storage_views(py)
    }

    fn _commit_id(&self, py: Python<'_>) -> Result<String> {
        // An allocation's id is random, and is never used again.
        self.with(py, |client| Ok(client.allocations(None)?.into_iter().take(1).map(|first| first.id).collect()))
    }

    fn metadata(&self, py: Python<'_>) -> Result<BTreeMap<String, String>> {
        let manifest = self.with_loader(py, |client, loader| loader.record(client).and_then(|()| client.manifest()))?;
        Ok(manifest.map(|manifest| manifest.metadata().clone()).unwrap_or_default())
    }

    fn commit(&self, py: Python<'_>) -> Result<()> {
        self.with_loader(py, |client, loader| loader.record(client))?;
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
#[pyo3(signature = (path, device, *, timeout = None))]
pub(crate) fn find_store(
    path: PathBuf,
    device: &Bound<'_, PyAny>,
    #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
) -> Result<OsString> {
    let (py, device, timeout) = (device.py(), parse_device(device)?, to_duration("timeout", timeout)?);
    interruptibly(py, || Ok(find_socket(&path, device, timeout, has_signal)?.into()))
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
