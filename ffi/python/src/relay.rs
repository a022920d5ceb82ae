//! Endpoints and peers: channels, tickets and leases.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use spinlane::{ErrorKind, Label, Offer, Options, Ticket};

use crate::block_ids::block_ids;
use crate::blocks::Selection;
use crate::cache::KvCache;
use crate::errors::{Failure, Result};
use crate::frameworks::Framework;
use crate::lane::with;
use crate::operation::{Destination, Operation, ResultKind};
use crate::options::Settings;
use crate::pending::OnCompletion;
use crate::quantities::{seconds, to_duration};
use crate::read::{Read, Sink, Source};
use crate::shared_lane::SharedLane;
use crate::view::{KeepAlive, Purpose, View};

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Endpoint {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) handle: spinlane::Endpoint,
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct Peer {
    pub(crate) shared: Arc<SharedLane>,
    pub(crate) handle: spinlane::Peer,
}

/// A key as text or as bytes.
fn key_of(key: &Bound<'_, PyAny>) -> Result<Vec<u8>> {
    match key.cast::<PyString>() {
        Ok(text) => Ok(text.to_str()?.into()),
        Err(_) => Ok(key.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes().into()),
    }
}

/// Starts a read into `out` if there is one, and otherwise into `sink`.
fn read<'py>(
    py: Python<'py>,
    shared: &Arc<SharedLane>,
    source: Source,
    (out, mut sink): (Option<&Bound<'_, PyAny>>, Sink),
    options: Option<&Bound<'_, PyDict>>,
) -> Result<Bound<'py, Operation>> {
    let (mut settings, mut buffer, mut keep) = (Settings::parse(options)?, None, KeepAlive::Nothing);
    if let Some(out) = out {
        let view = settings.view(out, Purpose::Write, shared.device)?;
        view.framework.check_mutable(py, settings.is_strict)?;
        // SAFETY: `keep` lasts until the engine is done with the buffer and the message has been delivered.
        (sink, buffer, keep) = (Sink::Out(view.element), Some(unsafe { view.buffer() }), view.keep);
    }
    if let Some(stream) = settings.stream_owner(py, options)? {
        keep = KeepAlive::Many(vec![keep, KeepAlive::Object(stream)]);
    }
    let destination = match sink {
        Sink::Out(_) => Destination::Out,
        Sink::New | Sink::Borrow => Destination::Result,
        Sink::Discard => Destination::Nowhere,
    };
    let read = Read::new(source, sink, buffer, settings);
    Operation::take(py, shared, (ResultKind::Completion, destination), |ops, is_in_loop| {
        ops.read(read, keep, is_in_loop)
    })
}

impl Endpoint {
    fn source_of(&self, ticket: &[u8]) -> Result<Source> {
        Ok(Source::Ticket(self.handle, Box::new(Ticket::from_bytes(ticket)?)))
    }
}

impl Peer {
    /// The table of pending operations fills the endpoint in.
    fn source(&self) -> Source {
        Source::Peer(self.handle, None)
    }
}

#[pymethods]
impl Endpoint {
    #[getter]
    fn address(&self, py: Python<'_>) -> Result<String> {
        self.shared.with_ops(py, |ops| Ok(ops.lane()?.endpoint_info(self.handle)?.address))
    }

    fn info<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let info = self.shared.with_ops(py, |ops| {
            ops.drain()?;
            Ok(ops.lane()?.endpoint_info(self.handle)?)
        })?;
        let fields = PyDict::new(py);
        macro_rules! copy {
            ($($field:ident)*) => { $(fields.set_item(stringify!($field), info.$field)?;)* };
        }
        copy!(address pool_bytes device_pool_bytes locked huge_pages credit_bytes quarantined_bytes peers gpu_direct);
        Ok(fields)
    }

    fn metadata(&self, py: Python<'_>) -> Result<Vec<u8>> {
        self.shared.with_ops_detached(py, |ops| Ok(ops.lane()?.metadata(self.handle)?))
    }

    #[pyo3(signature = (target, *, wait_for_listener = true, **options))]
    fn connect(
        &self,
        target: &Bound<'_, PyAny>,
        wait_for_listener: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (options, bytes) =
            (Settings::parse(options)?.options().wait_for_listener(wait_for_listener), key_of(target)?);
        let address = std::str::from_utf8(&bytes).ok().filter(|_| target.is_instance_of::<PyString>());
        let name = address.map_or("the metadata's endpoint", str::trim).into();
        let on_completion = OnCompletion::Connect { endpoint: self.handle, target: name };
        let mut operation = Operation::start(
            target.py(),
            &self.shared,
            KeepAlive::Nothing,
            on_completion,
            |lane, token| match address {
                Some(address) => Ok(lane.connect(token, self.handle, address, &options)?),
                None => Ok(lane.connect_by_metadata(token, self.handle, &bytes, &options)?),
            },
        )?;
        operation.result_kind = ResultKind::Peer;
        Ok(operation)
    }

    fn peer_at(&self, py: Python<'_>, address: &str) -> Result<Peer> {
        let handle = self.shared.with_ops(py, |ops| Ok(ops.lane()?.peer_at(self.handle, address)?))?;
        Ok(Peer { shared: self.shared.clone(), handle })
    }

    #[pyo3(signature = (*, timeout = None))]
    fn accept<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = seconds)] timeout: Option<f64>,
    ) -> Result<Bound<'py, Operation>> {
        let timeout = to_duration("timeout", timeout)?;
        Operation::take(py, &self.shared, (ResultKind::Peer, Destination::Result), |ops, _| {
            ops.accept(self.handle, timeout)
        })
    }

    fn register_memory(&self, tensor: &Bound<'_, PyAny>) -> Result<()> {
        let view = Settings::default().view(tensor, Purpose::Write, self.shared.device)?;
        let (address, len, device, keep) = (view.address, view.len, view.device, view.keep);
        self.shared.with_ops_detached(tensor.py(), |ops| {
            let is_open = ops.lane().and_then(|lane| Ok(lane.endpoint_info(self.handle)?));
            // Before the call, since one that fails may have registered a part.
            let needless = match is_open {
                Ok(_) => ops.registrations.add(self.handle, device, address..address.saturating_add(len), keep),
                Err(_) => Some(keep),
            };
            ops.garbage.extend(needless);
            // SAFETY: the registrations keep the memory until it is unregistered or the endpoint has closed.
            Ok(unsafe { ops.lane()?.register_memory(self.handle, address as *mut u8, len, device) }?)
        })
    }

    fn unregister_memory(&self, tensor: &Bound<'_, PyAny>) -> Result<()> {
        let View { address, len, .. } = Settings::default().view(tensor, Purpose::Read, self.shared.device)?;
        self.shared.with_ops_detached(tensor.py(), |ops| {
            ops.drain()?;
            ops.lane()?.unregister_memory(self.handle, address as *mut u8, len)?;
            ops.garbage.extend(ops.registrations.remove_within(self.handle, address..address + len));
            Ok(())
        })
    }

    #[pyo3(signature = (out = None, **options))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, Source::AnyPeer(self.handle), (out, Sink::New), options)
    }

    #[pyo3(signature = (ticket = None, **options))]
    fn borrow<'py>(
        &self,
        py: Python<'py>,
        ticket: Option<&[u8]>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Bound<'py, Operation>> {
        let source = ticket.map_or(Ok(Source::AnyPeer(self.handle)), |ticket| self.source_of(ticket))?;
        read(py, &self.shared, source, (None, Sink::Borrow), options)
    }

    #[pyo3(signature = (tensor, **options))]
    fn put(&self, tensor: &Bound<'_, PyAny>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let mut settings = Settings::parse(options)?;
        let view = settings.view(tensor, Purpose::Read, self.shared.device)?;
        // SAFETY: the table of pending operations has `keep` until the buffer is free.
        let (buffer, mut ticket) = (unsafe { view.buffer() }, None);
        let mut operation =
            Operation::start(tensor.py(), &self.shared, view.keep, OnCompletion::default(), |lane, token| {
                let (operation, issued) = lane.put(token, self.handle, buffer, &settings.options().release_early())?;
                ticket = Some(Box::new(issued));
                Ok(operation)
            })?;
        operation.ticket = ticket;
        Ok(operation)
    }

    #[pyo3(signature = (ticket, out = None, **options))]
    fn get<'py>(
        &self,
        py: Python<'py>,
        ticket: &[u8],
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, self.source_of(ticket)?, (out, Sink::New), options)
    }

    #[pyo3(signature = (ticket, **options))]
    fn decline<'py>(
        &self,
        py: Python<'py>,
        ticket: &[u8],
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, self.source_of(ticket)?, (None, Sink::Discard), options)
    }

    #[pyo3(signature = (key, cache, *ids, readers = 1, layers_ready = None, once = false, **options))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn offer(
        &self,
        key: &Bound<'_, PyAny>,
        cache: &Bound<'_, KvCache>,
        ids: Vec<Bound<'_, PyAny>>,
        readers: u32,
        layers_ready: Option<u32>,
        once: bool,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (key, mut settings) = (key_of(key)?, Settings::parse(options)?);
        let groups = ids.iter().map(block_ids).collect::<Result<Vec<_>>>()?;
        let groups: Vec<&[u32]> = groups.iter().map(Vec::as_slice).collect();
        let registered = cache.get().lend(cache.py(), &self.shared, &mut settings)?;
        let keep = KeepAlive::Cache(registered.clone());
        let offer = Offer::by_group(&registered.handle, &groups)
            .readers(readers)
            .once(once)
            .layers_ready(layers_ready.unwrap_or(u32::MAX));
        Operation::start(cache.py(), &self.shared, keep, OnCompletion::default(), |lane, token| {
            Ok(lane.offer(token, self.handle, &key, &offer, &settings.options())?)
        })
    }

    #[pyo3(signature = (offer, layers_ready, **options))]
    fn offer_layers(
        &self,
        py: Python<'_>,
        offer: &Operation,
        layers_ready: u32,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        if !Arc::ptr_eq(&offer.shared, &self.shared) {
            return Err(Failure::invalid("the offer belongs to another lane"));
        }
        let mut settings = Settings::parse(options)?;
        settings.follow(py, self.shared.device, self.shared.device, Framework::Unknown)?;
        let offer = self
            .shared
            .with_ops(py, |ops| Ok(ops.operation(offer.token, &offer.progress).ok_or(ErrorKind::Stale)?))?;
        Operation::plain(py, &self.shared, |lane, token| {
            lane.offer_layers(token, offer, layers_ready, &settings.options())
        })
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops_detached(py, |ops| ops.close_endpoint(self.handle))
    }
}

#[pymethods]
impl Peer {
    #[pyo3(signature = (tensor, tag = 0, **options))]
    fn send(&self, tensor: &Bound<'_, PyAny>, tag: u64, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let mut settings = Settings::parse(options)?;
        let view = settings.view(tensor, Purpose::Describe, self.shared.device)?;
        let label = with(Label::new(tag), view.label()?, Label::tensor);
        // SAFETY: the table of pending operations has `keep` until the buffer is free.
        let buffer = unsafe { view.buffer() };
        Operation::start(tensor.py(), &self.shared, view.keep, OnCompletion::default(), |lane, token| {
            Ok(lane.send(token, self.handle, buffer, label, &settings.options())?)
        })
    }

    #[pyo3(signature = (out = None, **options))]
    fn recv<'py>(
        &self,
        py: Python<'py>,
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, self.source(), (out, Sink::New), options)
    }

    #[pyo3(signature = (**options))]
    fn borrow<'py>(&self, py: Python<'py>, options: Option<&Bound<'_, PyDict>>) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, self.source(), (None, Sink::Borrow), options)
    }

    #[pyo3(signature = (**options))]
    fn skip<'py>(&self, py: Python<'py>, options: Option<&Bound<'_, PyDict>>) -> Result<Bound<'py, Operation>> {
        read(py, &self.shared, self.source(), (None, Sink::Discard), options)
    }

    #[pyo3(signature = (key, cache, positions, ids, *, group = 0, layers = None, slice = None, **options))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn pull(
        &self,
        key: &Bound<'_, PyAny>,
        cache: &Bound<'_, KvCache>,
        positions: &Bound<'_, PyAny>,
        ids: &Bound<'_, PyAny>,
        group: u32,
        layers: Option<&Bound<'_, PyAny>>,
        slice: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (key, mut settings) = (key_of(key)?, Settings::parse(options)?);
        let selection = Selection::new(positions, ids, group, layers, slice)?;
        let registered = cache.get().lend_to_write(cache.py(), &self.shared, &mut settings)?;
        let (keep, handle) = (KeepAlive::Cache(registered.clone()), &registered.handle);
        Operation::start(cache.py(), &self.shared, keep, OnCompletion::default(), |lane, token| {
            Ok(lane.pull(token, self.handle, &key, handle, &selection.blocks(), &settings.options())?)
        })
    }

    #[pyo3(signature = (key, seconds, **options))]
    fn renew(
        &self,
        key: &Bound<'_, PyAny>,
        seconds: &Bound<'_, PyAny>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (bytes, options) = (key_of(key)?, Settings::parse(options)?.options());
        let duration = to_duration("seconds", self::seconds(seconds)?)?.unwrap_or(Duration::MAX);
        Operation::plain(key.py(), &self.shared, |lane, token| {
            lane.renew(token, self.handle, &bytes, duration, &options)
        })
    }

    #[pyo3(signature = (key, *, readers = None, **options))]
    fn release_lease(
        &self,
        key: &Bound<'_, PyAny>,
        readers: Option<u32>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (bytes, options) = (key_of(key)?, with(Settings::parse(options)?.options(), readers, Options::readers));
        Operation::plain(key.py(), &self.shared, |lane, token| lane.release_lease(token, self.handle, &bytes, &options))
    }

    fn disconnect(&self, py: Python<'_>) -> Result<()> {
        self.shared.with_ops(py, |ops| Ok(ops.lane()?.disconnect(self.handle)?))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    fn __hash__(&self) -> u64 {
        self.handle.to_raw()
    }
}
