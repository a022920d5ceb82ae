//! Answering a hello, and setting up the connection that it asks for.

use std::os::fd::AsFd;
use std::sync::Arc;

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Segment;

use super::connection::{ServerConnection, ServerLink};
use super::counters::ServerCounters;
use super::listener::{Listener, ServerSettings};
use super::rdma_sender::RdmaSender;
use super::slots::SlotRing;
use super::worker::WorkerReservation;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::Backend;
use crate::rpc::handshake::{ConnectionLimits, Greeting};
use crate::rpc::pipe::{Pipe, ShmPipe, TcpPipe};
use crate::rpc::socket::HandshakeSocket;
use crate::rpc::url::Url;
use crate::rpc::wire::status;
use crate::sys::verbs::{Domain, QueuePairAddress};

/// Finds or starts a worker for a connection over this backend.
pub(super) type ReserveWorker<'a> = &'a mut dyn FnMut(Backend) -> Result<WorkerReservation>;

/// Answers `hello` on `socket`. An error is the reason why there is no connection.
pub(super) fn admit(
    settings: &ServerSettings,
    listener: &Listener,
    counters: &Arc<ServerCounters>,
    socket: HandshakeSocket,
    hello: &Greeting,
    reserve_worker: ReserveWorker<'_>,
) -> Result<(ServerConnection, WorkerReservation)> {
    let refuse = |status, error: Error| {
        // A client that has gone needs no reason.
        let _ = socket.send_greeting(&Greeting::refusal(&settings.service, status, &error.to_string()), &[]);
        error
    };
    socket.check_user(&settings.allowed_users).map_err(|error| refuse(status::REJECTED, error))?;
    let offered = listener.offer_for(hello.backend());
    let limits = hello.negotiate(&settings.service, offered.map(|&(_, limits)| limits));
    let limits = limits.map_err(|reason| refuse(status::REJECTED, Error::new(ErrorKind::Rejected, reason)))?;
    let (url, _) = offered.expect("a backend that is not offered is refused");
    let (slots, segment) = set_up(url, limits, counters, &socket, hello).map_err(|error| {
        let is_verbs = url.backend == Backend::Rdma && error.kind() != ErrorKind::OutOfMemory;
        refuse(if is_verbs { status::RDMA } else { status::NO_MEMORY }, error)
    })?;
    let worker = reserve_worker(url.backend).map_err(|error| refuse(status::NO_MEMORY, error))?;
    let queue_pair =
        slots.shared().rdma.as_ref().map_or_else(QueuePairAddress::default, |rdma| rdma.queue_pair.address());
    let fds: Vec<_> = segment.iter().map(|(_, fd)| fd.as_fd()).collect();
    socket.send_greeting(&Greeting::acceptance(&settings.service, url.backend, limits, queue_pair), &fds)?;
    let link = match socket {
        HandshakeSocket::Tcp(socket) if url.backend == Backend::Rdma => ServerLink::Rdma { socket },
        HandshakeSocket::Tcp(socket) => ServerLink::over_pipe(Pipe::Tcp(TcpPipe::new(socket))),
        HandshakeSocket::Unix(socket) => {
            let (segment, _) = segment.expect("a Unix listener offers shared memory alone");
            ServerLink::over_pipe(Pipe::Shm(ShmPipe::for_server(socket, segment)))
        }
    };
    Ok((ServerConnection::new(link, slots), worker))
}

/// Returns the connection's slots and, for shared memory, its segment.
fn set_up(
    url: &Url,
    limits: ConnectionLimits,
    counters: &Arc<ServerCounters>,
    socket: &HandshakeSocket,
    hello: &Greeting,
) -> Result<(SlotRing, Option<(Segment, Fd)>)> {
    let domain = match socket {
        HandshakeSocket::Tcp(stream) if url.backend == Backend::Rdma => {
            let local = stream.local_ip().map_err(|cause| Error::system("learn the local address", cause))?;
            Some(Domain::open(&url.rdma, local)?)
        }
        _ => None,
    };
    let connect = |domain| Ok((domain, RdmaSender::connect(domain, limits.inflight, &hello.queue_pair())?));
    let rdma: Result<_> = domain.as_deref().map(connect).transpose();
    let segment = (url.backend == Backend::SharedMemory).then(ShmPipe::create_segment).transpose()?;
    Ok((SlotRing::new(url.backend, limits, rdma?, || counters.admit())?, segment))
}
