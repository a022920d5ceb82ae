//! The server's side of rpc. Its threads only queue requests, so they never need the interpreter.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use spinlane::bindings::Lineage;
use spinlane::rpc::{Request, Server, ServerConfig};
use spinlane::{Device, Engine, ErrorKind};

use crate::blocks::one_or_many;
use crate::errors::{Failure, Result, check_process};
use crate::lane::with;
use crate::quantities::{seconds, size, to_duration};
use crate::signals::SignalCheck;
use crate::view::{Purpose, View};
use crate::waker::{Waker, sleep_on};

/// The waker is readable exactly while there are requests, or the server is closed.
struct Queue {
    /// None once the server is closed. Each connection's calls in flight bound its length.
    requests: Mutex<Option<VecDeque<Request>>>,
    waker: Waker,
}

impl Queue {
    fn push(&self, request: Request) {
        if let Some(requests) = &mut *self.requests.lock().unwrap_or_else(PoisonError::into_inner) {
            requests.push_back(request);
            self.waker.wake();
        }
    }

    fn pop(&self) -> Result<Option<Request>> {
        let mut guard = self.requests.lock()?;
        let requests = guard.as_mut().ok_or_else(|| Failure::new(ErrorKind::Closed, "the server has been closed"))?;
        if requests.len() == 1 {
            self.waker.clear();
        }
        Ok(requests.pop_front())
    }
}

#[pyclass(frozen, subclass, module = "spinlane._native")]
pub(crate) struct RpcServer {
    server: Server,
    queue: Arc<Queue>,
    lineage: Lineage,
}

#[pymethods]
impl RpcServer {
    #[new]
    #[pyo3(signature = (
        url, service, *, max_request_bytes = None, max_reply_bytes = None, max_inflight = None, max_connections = None,
        allow_users = Vec::new(), cores = None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    fn new(
        py: Python<'_>,
        url: String,
        service: String,
        #[pyo3(from_py_with = size)] max_request_bytes: Option<usize>,
        #[pyo3(from_py_with = size)] max_reply_bytes: Option<usize>,
        max_inflight: Option<usize>,
        max_connections: Option<usize>,
        allow_users: Vec<u32>,
        cores: Option<Vec<usize>>,
    ) -> Result<Self> {
        let mut config = allow_users.into_iter().fold(ServerConfig::new(url, service), ServerConfig::allow_user);
        config = with(config, max_request_bytes, ServerConfig::max_request_bytes);
        config = with(config, max_reply_bytes, ServerConfig::max_reply_bytes);
        config = with(config, max_inflight, ServerConfig::max_inflight);
        config = with(config, max_connections, ServerConfig::max_connections);
        config = with(config.thread_per_connection(), cores, ServerConfig::workers_on);
        let queue = Arc::new(Queue { requests: Mutex::new(Some(VecDeque::new())), waker: Waker::new()? });
        let (server, theirs) = (py.detach(|| Engine::new()?.rpc_server(&config))?, queue.clone());
        server.start(move |request| theirs.push(request))?;
        Ok(Self { server, queue, lineage: Lineage::current() })
    }

    #[getter]
    fn url(&self) -> &str {
        &self.server.urls()[0]
    }

    fn fileno(&self) -> i32 {
        self.queue.waker.as_fd().as_raw_fd()
    }

    #[pyo3(signature = (*, timeout = None))]
    fn next(&self, py: Python<'_>, #[pyo3(from_py_with = seconds)] timeout: Option<f64>) -> Result<Option<RpcRequest>> {
        let deadline = to_duration("timeout", timeout)?.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut signals = SignalCheck::new();
        loop {
            check_process(self.lineage)?;
            if let Some(request) = self.queue.pop()? {
                return Ok(Some(RpcRequest::new(request)));
            }
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left.is_some_and(|left| left.is_zero()) {
                return Ok(None);
            }
            py.detach(|| sleep_on(&self.queue.waker, left.into_iter().chain(signals.interval()).min()));
            signals.run(py)?;
        }
    }

    fn close(&self, py: Python<'_>) -> Result<()> {
        if self.lineage.is_inherited() {
            return Ok(());
        }
        py.detach(|| {
            self.server.stop();
            *self.queue.requests.lock()? = None;
            self.queue.waker.wake();
            Ok(())
        })
    }
}

impl Drop for RpcServer {
    fn drop(&mut self) {
        if self.lineage.is_inherited() {
            // Dropping its requests would answer them, in memory that a child lacks.
            std::mem::forget(self.queue.clone());
        }
    }
}

#[pyclass(frozen, module = "spinlane")]
pub(crate) struct RpcRequest {
    /// None once it has been answered.
    request: Mutex<Option<Request>>,
    lineage: Lineage,
    #[pyo3(get)]
    op: u16,
    #[pyo3(get)]
    generation: u64,
    #[pyo3(get)]
    connection: u64,
    #[pyo3(get)]
    nbytes: usize,
}

fn in_host(tensor: &Bound<'_, PyAny>, purpose: Purpose) -> Result<View> {
    let view = View::new(tensor, purpose, None)?;
    if view.device != Device::Cpu {
        return Err(Failure::invalid("a server's requests and replies lie in host memory; copy the tensor there"));
    }
    Ok(view)
}

impl RpcRequest {
    fn new(request: Request) -> Self {
        let (op, generation, connection, nbytes) =
            (request.op(), request.generation(), request.connection(), request.payload().len());
        Self { request: Mutex::new(Some(request)), lineage: Lineage::current(), op, generation, connection, nbytes }
    }

    /// `work` finds the request there.
    fn with<T>(&self, work: impl FnOnce(&mut Option<Request>) -> Option<Result<T>>) -> Result<T> {
        check_process(self.lineage)?;
        work(&mut *self.request.lock()?)
            .unwrap_or_else(|| Err(Failure::new(ErrorKind::Closed, "the request has been answered")))
    }
}

#[pymethods]
impl RpcRequest {
    #[getter]
    fn payload<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyBytes>> {
        self.with(|request| Some(Ok(PyBytes::new(py, request.as_ref()?.payload()))))
    }

    #[pyo3(signature = (out, offset = 0))]
    fn read_into(&self, out: &Bound<'_, PyAny>, offset: usize) -> Result<()> {
        let view = in_host(out, Purpose::Write)?;
        view.framework.check_mutable(out.py(), false)?;
        self.with(|request| {
            let Some(bytes) = request.as_ref()?.payload().get(offset..).and_then(|rest| rest.get(..view.len)) else {
                let text = format!("{} bytes from {offset} on are not within the request's {}", view.len, self.nbytes);
                return Some(Err(Failure::invalid(text)));
            };
            // SAFETY: the view lasts for the call.
            Some(unsafe { view.buffer() }.write(0, bytes).map_err(Failure::from))
        })
    }

    #[pyo3(signature = (reply = None, *, status = 0))]
    fn answer(&self, reply: Option<&Bound<'_, PyAny>>, status: i32) -> Result<()> {
        let parts = reply.map(one_or_many).transpose()?.unwrap_or_default();
        let views = parts.iter().map(|part| in_host(part, Purpose::Read)).collect::<Result<Vec<_>>>()?;
        let len = views.iter().map(|view| view.len).sum();
        self.with(|request| {
            let mut room = request.as_mut()?.reply();
            if len > room.len() {
                let text = format!("the reply has {len} bytes, but the caller has room for {}", room.len());
                return Some(Err(Failure::new(ErrorKind::TooLarge, text)));
            }
            for view in &views {
                // SAFETY: the view lasts for the call.
                room.split_off_mut(..view.len)?.copy_from_slice(unsafe { view.buffer() }.as_slice()?);
            }
            request.take()?.answer(status, len);
            Some(Ok(()))
        })
    }
}

impl Drop for RpcRequest {
    fn drop(&mut self) {
        if self.lineage.is_inherited() {
            std::mem::forget(std::mem::take(&mut self.request));
        }
    }
}
