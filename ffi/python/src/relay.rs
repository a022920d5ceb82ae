//! Endpoints and peers: channels, tickets and leases.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use spinlane::{Buffer, Device, ErrorKind, Label, Lane, Offer, Sender, Ticket};

use crate::blocks::{KvCache, Selection, block_ids};
use crate::errors::{Failure, Result};
use crate::frameworks::Framework;
use crate::operation::{Operation, ResultKind};
use crate::options::{Settings, to_duration};
use crate::pending::OnCompletion;
use crate::shared_lane::SharedLane;
use crate::view::{KeepAlive, Purpose};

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

/// The caller's tensor, or else `len` new bytes.
pub(crate) fn destination(
    shared: &SharedLane,
    out: Option<&Bound<'_, PyAny>>,
    len: usize,
    settings: &mut Settings,
) -> Result<(Buffer, KeepAlive, OnCompletion)> {
    let Some(out) = out else {
        return Ok((
            Buffer::zeroed(Device::Cpu, len)?,
            KeepAlive::Nothing,
            OnCompletion { owns_buffer: true, ..OnCompletion::default() },
        ));
    };
    let view = settings.view(out, Purpose::Write, shared.device)?;
    // SAFETY: the table of pending operations has `keep` until the buffer is free.
    Ok((unsafe { view.buffer() }, view.keep, OnCompletion::default()))
}

fn recv(
    py: Python<'_>,
    shared: &Arc<SharedLane>,
    from: Sender,
    out: Option<&Bound<'_, PyAny>>,
    options: Option<&Bound<'_, PyDict>>,
) -> Result<Operation> {
    let mut settings = Settings::parse(options)?;
    let (buffer, keep, mut on_completion) = destination(shared, out, 0, &mut settings)?;
    let (options, deadline) = (settings.options(), || Instant::now().checked_add(settings.timeout?));
    on_completion.retry = out.is_none().then(|| (from, options, deadline()));
    read(py, shared, from, keep, on_completion, |lane, token| Ok(lane.recv(token, from, buffer, &options)?))
}

/// Starts what takes a channel's next message.
fn read(
    py: Python<'_>,
    shared: &Arc<SharedLane>,
    from: Sender,
    keep: KeepAlive,
    on_completion: OnCompletion,
    submit: impl FnOnce(&mut Lane, u64) -> Result<spinlane::Operation>,
) -> Result<Operation> {
    let started = shared.with_ops(py, |ops| {
        let checked = ops.refuse_overtaking(from, on_completion.retry.is_some());
        ops.start(keep, on_completion, |lane, token| checked.and_then(|()| submit(lane, token)).map(Some))
    })?;
    Ok(Operation::new(shared, started, ResultKind::Completion))
}

fn borrow(
    py: Python<'_>,
    shared: &Arc<SharedLane>,
    from: Sender,
    options: Option<&Bound<'_, PyDict>>,
) -> Result<Operation> {
    let options = Settings::parse(options)?.options();
    read(py, shared, from, KeepAlive::Nothing, OnCompletion::default(), |lane, token| {
        Ok(lane.borrow(token, from, &options)?)
    })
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

    #[pyo3(signature = (target, **options))]
    fn connect(&self, target: &Bound<'_, PyAny>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let (options, bytes) = (Settings::parse(options)?.options(), key_of(target)?);
        let address = std::str::from_utf8(&bytes).ok().filter(|_| target.is_instance_of::<PyString>());
        let context = Some(format!("cannot connect to {}", address.map_or("the metadata's endpoint", str::trim)));
        let on_completion = OnCompletion { context, ..OnCompletion::default() };
        let operation = Operation::start(
            target.py(),
            &self.shared,
            KeepAlive::Nothing,
            on_completion,
            |lane, token| match address {
                Some(address) => Ok(lane.connect(token, self.handle, address, &options)?),
                None => Ok(lane.connect_by_metadata(token, self.handle, &bytes, &options)?),
            },
        )?;
        Ok(Operation { result_kind: ResultKind::Peer, ..operation })
    }

    #[pyo3(signature = (*, timeout = None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Operation> {
        let timeout = to_duration("timeout", timeout)?;
        Ok(Operation::new(
            &self.shared,
            self.shared.with_ops(py, |ops| ops.accept(self.handle, timeout))?,
            ResultKind::Peer,
        ))
    }

    fn register_memory(&self, tensor: &Bound<'_, PyAny>) -> Result<()> {
        let view = Settings::default().view(tensor, Purpose::Write, self.shared.device)?;
        let (address, len, device, keep) = (view.address, view.len, view.device, view.keep);
        self.shared.with_ops_detached(tensor.py(), |ops| {
            // Before the call, since one that fails may have registered a part.
            ops.registered.push((self.handle, keep));
            // SAFETY: the table of pending operations keeps the tensor until the endpoint has closed.
            Ok(unsafe { ops.lane()?.register_memory(self.handle, address as *mut u8, len, device) }?)
        })
    }

    #[pyo3(signature = (out = None, **options))]
    fn recv(
        &self,
        py: Python<'_>,
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        recv(py, &self.shared, self.handle.into(), out, options)
    }

    #[pyo3(signature = (ticket = None, **options))]
    fn borrow(&self, py: Python<'_>, ticket: Option<&[u8]>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let Some(ticket) = ticket else { return borrow(py, &self.shared, self.handle.into(), options) };
        let (ticket, options) = (Ticket::from_bytes(ticket)?, Settings::parse(options)?.options());
        Operation::plain(py, &self.shared, |lane, token| lane.borrow_ticket(token, self.handle, &ticket, &options))
    }

    #[pyo3(signature = (tensor, **options))]
    fn put(&self, tensor: &Bound<'_, PyAny>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let mut settings = Settings::parse(options)?;
        let view = settings.view(tensor, Purpose::Read, self.shared.device)?;
        // SAFETY: the table of pending operations has `keep` until the buffer is free.
        let (buffer, mut ticket) = (unsafe { view.buffer() }, None);
        let operation =
            Operation::start(tensor.py(), &self.shared, view.keep, OnCompletion::default(), |lane, token| {
                let (operation, issued) = lane.put(token, self.handle, buffer, &settings.options().release_early())?;
                ticket = Some(Box::new(issued));
                Ok(operation)
            })?;
        Ok(Operation { ticket, ..operation })
    }

    #[pyo3(signature = (ticket, out = None, **options))]
    fn get(
        &self,
        py: Python<'_>,
        ticket: &[u8],
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (ticket, mut settings) = (Ticket::from_bytes(ticket)?, Settings::parse(options)?);
        let (buffer, keep, on_completion) = destination(&self.shared, out, ticket.message_len(), &mut settings)?;
        Operation::start(py, &self.shared, keep, on_completion, |lane, token| {
            Ok(lane.get(token, self.handle, &ticket, buffer, &settings.options())?)
        })
    }

    #[pyo3(signature = (ticket, **options))]
    fn decline(&self, py: Python<'_>, ticket: &[u8], options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let (ticket, options) = (Ticket::from_bytes(ticket)?, Settings::parse(options)?.options());
        Operation::plain(py, &self.shared, |lane, token| lane.decline(token, self.handle, &ticket, &options))
    }

    #[pyo3(signature = (key, cache, *ids, readers = 1, layers_ready = None, **options))]
    fn offer(
        &self,
        key: &Bound<'_, PyAny>,
        cache: &Bound<'_, KvCache>,
        ids: Vec<Bound<'_, PyAny>>,
        readers: u32,
        layers_ready: Option<u32>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        let (key, mut settings) = (key_of(key)?, Settings::parse(options)?);
        let groups = ids.iter().map(block_ids).collect::<Result<Vec<_>>>()?;
        let groups: Vec<&[u32]> = groups.iter().map(Vec::as_slice).collect();
        let keep = KvCache::lend(cache, &self.shared, &mut settings)?;
        let offer = Offer::by_group(&cache.get().handle, &groups)
            .readers(readers)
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
        let label = crate::lane::with(Label::new(tag), view.info()?, Label::tensor);
        // SAFETY: the table of pending operations has `keep` until the buffer is free.
        let buffer = unsafe { view.buffer() };
        Operation::start(tensor.py(), &self.shared, view.keep, OnCompletion::default(), |lane, token| {
            Ok(lane.send(token, self.handle, buffer, label, &settings.options())?)
        })
    }

    #[pyo3(signature = (out = None, **options))]
    fn recv(
        &self,
        py: Python<'_>,
        out: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> Result<Operation> {
        recv(py, &self.shared, self.handle.into(), out, options)
    }

    #[pyo3(signature = (**options))]
    fn borrow(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        borrow(py, &self.shared, self.handle.into(), options)
    }

    #[pyo3(signature = (**options))]
    fn skip(&self, py: Python<'_>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let options = Settings::parse(options)?.options();
        let from = self.handle.into();
        read(py, &self.shared, from, KeepAlive::Nothing, OnCompletion::default(), |lane, token| {
            Ok(lane.skip(token, from, &options)?)
        })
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
        let (keep, handle) = (KvCache::lend(cache, &self.shared, &mut settings)?, &cache.get().handle);
        Operation::start(cache.py(), &self.shared, keep, OnCompletion::default(), |lane, token| {
            Ok(lane.pull(token, self.handle, &key, handle, &selection.blocks(), &settings.options())?)
        })
    }

    #[pyo3(signature = (key, seconds, **options))]
    fn renew(&self, key: &Bound<'_, PyAny>, seconds: f64, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let (bytes, options) = (key_of(key)?, Settings::parse(options)?.options());
        let duration = to_duration("seconds", Some(seconds))?.unwrap_or(Duration::MAX);
        Operation::plain(key.py(), &self.shared, |lane, token| {
            lane.renew(token, self.handle, &bytes, duration, &options)
        })
    }

    #[pyo3(signature = (key, **options))]
    fn release_lease(&self, key: &Bound<'_, PyAny>, options: Option<&Bound<'_, PyDict>>) -> Result<Operation> {
        let (bytes, options) = (key_of(key)?, Settings::parse(options)?.options());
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
