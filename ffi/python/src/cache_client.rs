//! The client of the host's KV cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use spinlane::ErrorKind;
use spinlane::cache::{Client, ClientConfig, Entries, Key};

use crate::block_ids::block_ids;
use crate::blocks::to_layers;
use crate::buffer_protocol::BufferExport;
use crate::cache::KvCache;
use crate::errors::{Failure, Result};
use crate::frameworks::parse_device;
use crate::lane::with;
use crate::operation::Operation;
use crate::options::Settings;
use crate::pending::OnCompletion;
use crate::quantities::{seconds, to_duration};
use crate::shared_lane::SharedLane;
use crate::signals::SIGNAL_INTERVAL;
use crate::view::KeepAlive;

const KEY_BYTES: usize = size_of::<Key>();
/// More than the engine takes in a call, so that it refuses an endless sequence with its own words.
const MAX_KEYS: usize = (1 << 20) + 1;

/// Calls `read` with an object's bytes. It must run no Python code, which could change them.
fn with_bytes<T>(object: &Bound<'_, PyAny>, read: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    if let Ok(bytes) = object.cast_exact::<PyBytes>() {
        return read(bytes.as_bytes());
    }
    if !BufferExport::is_offered_by(object) {
        let kind = object.get_type().name()?;
        return Err(Failure::invalid(format_args!("a key is {KEY_BYTES} bytes, and this one is of type {kind}")));
    }
    match BufferExport::new(object, false)? {
        export if !export.is_contiguous() => Err(Failure::invalid("keys must lie in contiguous memory")),
        export if export.len() == 0 => read(&[]),
        // SAFETY: the export keeps the memory, which is contiguous.
        export => read(unsafe { std::slice::from_raw_parts(export.address() as *const u8, export.len()) }),
    }
}

fn to_key(key: &Bound<'_, PyAny>) -> Result<Key> {
    let wrong_length = |len| Failure::invalid(format_args!("a key is {KEY_BYTES} bytes, and this one has {len}"));
    with_bytes(key, |bytes| bytes.try_into().map_err(|_| wrong_length(bytes.len())))
}

/// Calls `read` with the keys of a sequence, or with those that lie end to end in one object.
fn with_keys<T>(keys: &Bound<'_, PyAny>, read: impl FnOnce(&[Key]) -> Result<T>) -> Result<T> {
    if let Ok(list) = keys.cast_exact::<PyList>() {
        let mut keys = Vec::with_capacity(list.len());
        for key in list {
            keys.push(to_key(&key)?);
        }
        return read(&keys);
    }
    if !BufferExport::is_offered_by(keys) {
        return read(&keys.try_iter()?.take(MAX_KEYS).map(|key| to_key(&key?)).collect::<Result<Vec<_>>>()?);
    }
    with_bytes(keys, |bytes| match bytes.as_chunks() {
        (keys, []) => read(keys),
        _ => Err(Failure::invalid(format_args!("{} bytes are no whole number of keys of {KEY_BYTES}", bytes.len()))),
    })
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct CacheClient(Client);

#[pymethods]
impl CacheClient {
    #[new]
    #[pyo3(signature = (socket, device = None, *, allow_users = Vec::new()))]
    fn new(py: Python<'_>, socket: PathBuf, device: Option<&Bound<'_, PyAny>>, allow_users: Vec<u32>) -> Result<Self> {
        let config = allow_users.into_iter().fold(ClientConfig::new(), ClientConfig::allow_user);
        let config = with(config, device.map(parse_device).transpose()?, ClientConfig::device);
        Ok(Self(py.detach(|| Client::new(socket, &config))?))
    }

    #[getter]
    fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    #[getter]
    fn last_error(&self) -> Option<String> {
        self.0.wait_ready(Some(Duration::ZERO)).err().map(|error| error.to_string())
    }

    #[pyo3(signature = (timeout = None))]
    fn wait_ready(&self, py: Python<'_>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> Result<bool> {
        let (timeout, start) = (to_duration("timeout", timeout)?.unwrap_or(Duration::MAX), Instant::now());
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            match py.detach(|| self.0.wait_ready(Some(left.min(SIGNAL_INTERVAL)))) {
                Err(error) if error.kind() == ErrorKind::TimedOut && left > SIGNAL_INTERVAL => py.check_signals()?,
                Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Forked) => return Err(error.into()),
                waited => return Ok(waited.is_ok()),
            }
        }
    }

    fn lookup(&self, namespace: &str, keys: &Bound<'_, PyAny>) -> Result<usize> {
        with_keys(keys, |keys| Ok(self.0.lookup(namespace, keys)?))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }
}

/// The arguments of a load or a store.
pub(crate) struct Transfer<'a, 'py> {
    pub(crate) client: &'a CacheClient,
    pub(crate) namespace: &'a str,
    pub(crate) keys: &'a Bound<'py, PyAny>,
    pub(crate) cache: &'a KvCache,
    pub(crate) ids: &'a Bound<'py, PyAny>,
    pub(crate) group: u32,
    pub(crate) options: Option<&'a Bound<'py, PyDict>>,
}

impl Transfer<'_, '_> {
    pub(crate) fn store(&self, shared: &Arc<SharedLane>, parent: Option<&Bound<'_, PyAny>>) -> Result<Operation> {
        let (py, mut settings) = (self.keys.py(), Settings::parse(self.options)?);
        let ((keys, ids), parent) = (self.keys_and_ids()?, parent.map(to_key).transpose()?);
        let entries =
            with(Entries::new(self.namespace, &keys, &ids).group(self.group), parent.as_ref(), Entries::parent);
        let cache = self.cache.lend(py, shared, &mut settings)?;
        Operation::start(py, shared, KeepAlive::Cache(cache.clone()), OnCompletion::default(), |lane, token| {
            Ok(lane.store_blocks(token, &self.client.0, &cache.handle, &entries, &settings.options())?)
        })
    }

    pub(crate) fn load(&self, shared: &Arc<SharedLane>, layers: Option<&Bound<'_, PyAny>>) -> Result<Operation> {
        let (py, mut settings) = (self.keys.py(), Settings::parse(self.options)?);
        let ((keys, ids), layers) = (self.keys_and_ids()?, layers.map(to_layers).transpose()?);
        let entries = with(Entries::new(self.namespace, &keys, &ids).group(self.group), layers, Entries::layers);
        let cache = self.cache.lend_to_write(py, shared, &mut settings)?;
        Operation::start(py, shared, KeepAlive::Cache(cache.clone()), OnCompletion::default(), |lane, token| {
            Ok(lane.load_blocks(token, &self.client.0, &cache.handle, &entries, &settings.options())?)
        })
    }

    fn keys_and_ids(&self) -> Result<(Vec<Key>, Vec<u32>)> {
        Ok((with_keys(self.keys, |keys| Ok(keys.to_vec()))?, block_ids(self.ids)?))
    }
}
