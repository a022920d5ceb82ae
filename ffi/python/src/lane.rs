//! The lane, and what is made from it.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use spinlane::rpc::ClientConfig;
use spinlane::{Device, EndpointConfig, Engine, Idle, LaneConfig, NixlConfig, Stream};

use crate::cache::{CacheSettings, KvCache};
use crate::cache_client::{CacheClient, Transfer};
use crate::errors::{Failure, Result};
use crate::frameworks::{Framework, parse_device};
use crate::operation::{Operation, ResultKind};
use crate::options::Settings;
use crate::pending::OnCompletion;
use crate::quantities::{seconds, size, to_duration};
use crate::relay::Endpoint;
use crate::rpc_client::RpcClient;
use crate::shared_lane::SharedLane;
use crate::tensor::Tensor;
use crate::view::KeepAlive;

/// Applies a setting if it was given.
pub(crate) fn with<C, T>(config: C, value: Option<T>, set: impl FnOnce(C, T) -> C) -> C {
    match value {
        Some(value) => set(config, value),
        None => config,
    }
}

#[pyfunction]
pub(crate) fn metrics(py: Python<'_>) -> Result<String> {
    use spinlane::{cache, metrics};
    py.detach(|| Ok(metrics::prometheus(&metrics::on_host()?) + &cache::prometheus(&cache::on_host()?)))
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Lane(Arc<SharedLane>);

fn nixl_config(nixl: &Bound<'_, PyAny>) -> Result<NixlConfig> {
    nixl.py().import("spinlane._nixl")?.call_method0("load_library")?;
    let token = nixl.getattr("token")?;
    let token = token
        .extract::<String>()
        .map(|text| Some(text.into_bytes()))
        .or_else(|_| token.extract::<Option<Vec<u8>>>())?;
    let mut config = NixlConfig::new().backend(nixl.getattr("backend")?.extract::<String>()?);
    config = with(config, token, NixlConfig::token);
    config = with(config, nixl.getattr("advertise")?.extract::<Option<String>>()?, NixlConfig::advertise);
    config = with(config, nixl.getattr("gpu_direct")?.extract()?, NixlConfig::gpu_direct);
    config = config.threads(nixl.getattr("threads")?.extract()?);
    let peer_timeout = to_duration("peer_timeout", seconds(&nixl.getattr("peer_timeout")?)?)?;
    config = config.peer_timeout(peer_timeout.unwrap_or(Duration::MAX));
    for item in nixl.getattr("parameters")?.call_method0("items")?.try_iter()? {
        let (name, value): (String, String) = item?.extract()?;
        config = config.parameter(name, value);
    }
    Ok(config)
}

#[pymethods]
impl Lane {
    #[new]
    #[pyo3(signature = (
        device = None, *, worker = false, core = None, spin = Some(200e-6), max_operations = 2048, max_offers = None,
        copy_threads = 1,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        device: Option<&Bound<'_, PyAny>>,
        worker: bool,
        core: Option<usize>,
        #[pyo3(from_py_with = seconds)] spin: Option<f64>,
        max_operations: usize,
        max_offers: Option<usize>,
        copy_threads: usize,
    ) -> Result<Self> {
        let device: Device = device.map_or(Ok(Device::Cpu), parse_device)?;
        let spin = to_duration("spin", spin)?;
        let config = LaneConfig::new().device(device).max_operations(max_operations).copy_threads(copy_threads);
        let config = with(config, max_offers, LaneConfig::max_offers).idle(spin.map_or(Idle::Spin, Idle::SpinThenPark));
        let config = with(if worker { config.worker_unpinned() } else { config }, core, LaneConfig::worker_on);
        let lane = py.detach(|| Engine::new()?.lane(&config))?;
        Ok(Self(Arc::new(SharedLane::new(lane, device, spin.unwrap_or(Duration::MAX))?)))
    }

    #[getter]
    fn device(&self) -> String {
        self.0.device.to_string()
    }

    #[pyo3(signature = (
        address = None, *, pool_bytes = None, device_pool_bytes = None, peer_quota_percent = None, max_peers = None,
        must_lock = false, allow_users = Vec::new(), nixl = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn open(
        &self,
        py: Python<'_>,
        address: Option<String>,
        #[pyo3(from_py_with = size)] pool_bytes: Option<usize>,
        #[pyo3(from_py_with = size)] device_pool_bytes: Option<usize>,
        peer_quota_percent: Option<usize>,
        max_peers: Option<usize>,
        must_lock: bool,
        allow_users: Vec<u32>,
        nixl: Option<&Bound<'_, PyAny>>,
    ) -> Result<Endpoint> {
        let mut config =
            allow_users.into_iter().fold(EndpointConfig::new().must_lock(must_lock), EndpointConfig::allow_user);
        config = with(config, address, EndpointConfig::address);
        config = with(config, pool_bytes, EndpointConfig::pool_bytes);
        config = with(config, device_pool_bytes, EndpointConfig::device_pool_bytes);
        config = with(config, peer_quota_percent, EndpointConfig::peer_quota_percent);
        config = with(config, max_peers, EndpointConfig::max_peers);
        config = with(config, nixl.map(nixl_config).transpose()?, EndpointConfig::nixl);
        let handle = self.0.with_ops_detached(py, |ops| Ok(ops.lane()?.open(&config)?))?;
        Ok(Endpoint { shared: self.0.clone(), handle })
    }

    #[pyo3(signature = (
        layers, *, groups = None, fingerprint = 0, dims = None, first_head = None, layer_numbers = None, direct = false,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn register<'py>(
        &self,
        layers: &Bound<'py, PyAny>,
        groups: Option<Vec<u32>>,
        fingerprint: u64,
        dims: Option<&Bound<'py, PyAny>>,
        first_head: Option<&Bound<'py, PyAny>>,
        layer_numbers: Option<Vec<u32>>,
        direct: bool,
    ) -> Result<KvCache> {
        let settings = CacheSettings { groups, fingerprint, dims, first_head, layer_numbers, is_direct: direct };
        KvCache::register(&self.0, layers, &settings)
    }

    #[pyo3(signature = (
        source, destination, source_ids, destination_ids, *, group = 0, layers = None, slice = None, **options,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn copy_blocks(
        &self,
        source: &Bound<'_, KvCache>,
        destination: &Bound<'_, KvCache>,
        source_ids: &Bound<'_, PyAny>,
        destination_ids: &Bound<'_, PyAny>,
        group: u32,
        layers: Option<&Bound<'_, PyAny>>,
        slice: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let selection = crate::blocks::Selection::new(source_ids, destination_ids, group, layers, slice)?;
        let mut settings = Settings::parse(options)?;
        let from = source.get().lend(source.py(), &self.0, &mut settings)?;
        let to = destination.get().lend_to_write(source.py(), &self.0, &mut settings)?;
        let keep = KeepAlive::Many(vec![KeepAlive::Cache(from.clone()), KeepAlive::Cache(to.clone())]);
        Operation::start(source.py(), &self.0, keep, OnCompletion::default(), |lane, token| {
            Ok(lane.copy_blocks(token, &from.handle, &to.handle, &selection.blocks(), &settings.options())?)
        })
    }

    #[pyo3(signature = (client, namespace, keys, cache, ids, *, group = 0, parent = None, **options))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn store_blocks<'py>(
        &self,
        client: &CacheClient,
        namespace: &str,
        keys: &Bound<'py, PyAny>,
        cache: &KvCache,
        ids: &Bound<'py, PyAny>,
        group: u32,
        parent: Option<&Bound<'py, PyAny>>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Result<Operation> {
        Transfer { client, namespace, keys, cache, ids, group, options }.store(&self.0, parent)
    }

    #[pyo3(signature = (client, namespace, keys, cache, ids, *, group = 0, layers = None, **options))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn load_blocks<'py>(
        &self,
        client: &CacheClient,
        namespace: &str,
        keys: &Bound<'py, PyAny>,
        cache: &KvCache,
        ids: &Bound<'py, PyAny>,
        group: u32,
        layers: Option<&Bound<'py, PyAny>>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Result<Operation> {
        Transfer { client, namespace, keys, cache, ids, group, options }.load(&self.0, layers)
    }

    #[pyo3(signature = (*, timeout = Some(0.0)))]
    fn finished(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> Result<Vec<(Py<PyAny>, Operation)>> {
        crate::finished::take(py, &self.0, to_duration("timeout", timeout)?)
    }

    #[pyo3(signature = (**options))]
    fn fence(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let mut settings = Settings::parse(options)?;
        settings.follow(py, self.0.device, self.0.device, Framework::Unknown)?;
        let handle = settings.stream.ok_or_else(|| Failure::invalid("a fence needs a lane with a GPU"))?;
        // SAFETY: as for any option's stream.
        let stream = unsafe { Stream::from_raw(handle as *mut _) };
        Operation::plain(py, &self.0, |lane, token| lane.fence(token, stream, &settings.options()))
    }

    #[pyo3(signature = (tensor, **options))]
    fn release(&self, py: Python<'_>, tensor: &Tensor, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let mut settings = Settings::parse(options)?;
        settings.follow(py, self.0.device, tensor.device, Framework::Unknown)?;
        // An operation that has ended may not have let go of the tensor yet.
        self.0.with_ops(py, |ops| ops.drain())?;
        let release = |lane: &mut spinlane::Lane, token| {
            tensor.memory.end_loan(|loan| lane.release(token, loan, &settings.options()))
        };
        Ok(Operation::new(&self.0, self.0.with_ops(py, |ops| ops.start_or_succeed(release))?, ResultKind::Completion))
    }

    #[pyo3(signature = (
        url, service, *, max_request_bytes = None, max_reply_bytes = None, max_inflight = None, allow_users = Vec::new(),
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn rpc_client(
        &self,
        py: Python<'_>,
        url: String,
        service: String,
        #[pyo3(from_py_with = size)] max_request_bytes: Option<usize>,
        #[pyo3(from_py_with = size)] max_reply_bytes: Option<usize>,
        max_inflight: Option<usize>,
        allow_users: Vec<u32>,
    ) -> Result<RpcClient> {
        let mut config = allow_users.into_iter().fold(ClientConfig::new(url, service), ClientConfig::allow_user);
        config = with(config, max_request_bytes, ClientConfig::max_request_bytes);
        config = with(config, max_reply_bytes, ClientConfig::max_reply_bytes);
        config = with(config, max_inflight, ClientConfig::max_inflight);
        let handle = self.0.with_ops_detached(py, |ops| Ok(ops.lane()?.rpc_open(&config)?))?;
        Ok(RpcClient { shared: self.0.clone(), handle })
    }

    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let spinlane::LaneStats { submitted, succeeded, failed, bytes, parks, .. } =
            self.0.with_ops(py, |ops| Ok(ops.lane()?.stats()))?;
        let counts = [
            ("submitted", submitted),
            ("succeeded", succeeded),
            ("failed", failed),
            ("bytes", bytes),
            ("parks", parks),
        ];
        Ok(pyo3::types::IntoPyDict::into_py_dict(counts, py)?)
    }

    fn metrics(&self, py: Python<'_>) -> Result<String> {
        Ok(spinlane::metrics::prometheus(&[self.0.with_ops(py, |ops| Ok(ops.lane()?.metrics()?))?]))
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        if self.0.is_inherited() {
            return Ok(());
        }
        self.0.with_ops_detached(py, |ops| {
            ops.close();
            Ok(())
        })
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> Result<()> {
        self.close(py)
    }
}
