//! Answering a hello, and setting up the connection that it asks for.

use std::os::fd::AsFd;
use std::sync::Arc;

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Segment;

use super::census::Census;
use super::door::{Door, Offer};
use super::outlet::Outlet;
use super::session::{Session, Transport, post_receive};
use super::table::Table;
use crate::error::{Error, ErrorKind, Result};
use crate::rpc::Backend;
use crate::rpc::area::Area;
use crate::rpc::handshake::{Greeting, Limits};
use crate::rpc::pipe::{FrameReader, Pipe, ShmPipe, TcpPipe};
use crate::rpc::runs::Runs;
use crate::rpc::socket::Socket;
use crate::rpc::url::Url;
use crate::rpc::wire::{HEADER_BYTES, PREFIX_BYTES, status};
use crate::sys::verbs::{Domain, Identity, Writer};

/// Answers `hello` on `socket`. An error is the reason why there is no session.
pub(super) fn admit(
    offer: &Offer,
    door: &Door,
    census: &Arc<Census>,
    socket: Socket,
    hello: &Greeting,
) -> Result<Session> {
    let refuse = |status, error: Error| {
        // A client that has gone needs no reason.
        let _ = socket.greet(&Greeting::refusal(&offer.service, status, &error.to_string()), &[]);
        error
    };
    socket.check_user(&offer.allowed_users).map_err(|error| refuse(status::REJECTED, error))?;
    let terms = door.terms_for(hello.backend());
    let limits = hello.negotiate(&offer.service, terms.map(|&(_, limits)| limits));
    let limits = limits.map_err(|reason| refuse(status::REJECTED, Error::new(ErrorKind::Rejected, reason)))?;
    let (url, _) = terms.expect("a backend that is not offered is refused");
    let (table, shared) = set_up(url, limits, census, &socket, hello).map_err(|error| {
        let is_verbs = url.backend == Backend::Rdma && error.kind() != ErrorKind::OutOfMemory;
        refuse(if is_verbs { status::RDMA } else { status::NO_MEMORY }, error)
    })?;
    let identity = table.outlet.as_ref().map_or_else(Identity::default, |outlet| outlet.queue_pair.identity());
    let fds: Vec<_> = shared.iter().map(|(_, fd)| fd.as_fd()).collect();
    socket.greet(&Greeting::acceptance(&offer.service, url.backend, limits, identity), &fds)?;
    let stream = |pipe| Transport::Stream { pipe, reader: FrameReader::new(), outgoing: Runs::default() };
    let transport = match (socket, shared) {
        (Socket::Tcp(socket), _) if table.outlet.is_some() => Transport::Rdma { socket, posted: 0 },
        (Socket::Tcp(socket), _) => stream(Pipe::Tcp(TcpPipe::new(socket))),
        (Socket::Unix(socket), shared) => {
            let (segment, _) = shared.expect("a Unix socket's door offers shared memory alone");
            stream(Pipe::Shm(ShmPipe::for_server(socket, segment)))
        }
    };
    Ok(Session::new(transport, Arc::new(table), limits))
}

fn set_up(
    url: &Url,
    limits: Limits,
    census: &Arc<Census>,
    socket: &Socket,
    hello: &Greeting,
) -> Result<(Table, Option<(Segment, Fd)>)> {
    let domain = match socket {
        Socket::Tcp(stream) if url.backend == Backend::Rdma => {
            let local = stream.local_ip().map_err(|cause| Error::system("learn the local address", cause))?;
            Some(Domain::open(&url.rdma, local)?)
        }
        _ => None,
    };
    let area = |prefix_bytes, body_bytes| {
        Area::new(limits.inflight, prefix_bytes, body_bytes)?.registered(domain.as_deref(), Writer::Nic)
    };
    let areas = (area(PREFIX_BYTES, limits.request_bytes)?, area(HEADER_BYTES, limits.reply_bytes)?);
    let outlet = domain.as_deref().map(|domain| Outlet::new(domain, limits.inflight)).transpose()?;
    outlet.iter().try_for_each(|outlet| outlet.queue_pair.connect(&hello.identity()))?;
    let shared = (url.backend == Backend::SharedMemory).then(ShmPipe::create_segment).transpose()?;
    let table = Table::new(url.backend, limits.inflight, areas, outlet, census.seat());
    if let Some(outlet) = &table.outlet {
        // SAFETY: the slots are new.
        (0..table.berths.len()).try_for_each(|slot| unsafe { post_receive(&table, outlet, limits, slot) })?;
    }
    Ok((table, shared))
}
