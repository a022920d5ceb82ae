//! One socket between two endpoints, on the control thread: the handshake, then the regions.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use spinlane_ring::fork::Fd;

use super::arrival::PendingArrival;
use super::control::{Dial, EndpointControl};
use super::imports::GpuImports;
use super::link::{RegionState, ShmLink};
use super::regions::Lent;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{GpuBacking, GpuExport, Region, SharedMemory};
use crate::ops::Endpoint;
use crate::relay::limits::{MAX_PINNED_BYTES, MAX_REGIONS};
use crate::relay::link::{Link, RemoteEndpoint};
use crate::relay::to_endpoint::{DialPurpose, ToEndpoint};
use crate::relay::transport::Transport;
use crate::relay::wire::features::Features;
use crate::relay::wire::link_segment::{LinkSegment, Rings};
use crate::relay::wire::packet::{EndpointProfile, ExportPart, MAX_PACKET_BYTES, Packet, malformed};
use crate::relay::wire::parcel_table::ParcelTable;
use crate::sys::cuda::Uuid;
use crate::sys::socket::{Socket, WakeSocket};

/// Packets that one connection may deliver before the others get a turn.
const PACKETS_PER_TURN: usize = 16;

enum HandshakeStage {
    /// The connector has its wake socket by now.
    AwaitingHello(Option<WakeSocket>),
    AwaitingReady(Box<HalfLink>),
    Linked,
}

/// What the peer's `Hello` has brought.
struct HalfLink {
    profile: EndpointProfile,
    parcels: ParcelTable,
    our_claimant: u16,
    our_segment: LinkSegment,
    transport: ShmLink,
}

/// What is to be sent about regions.
enum Backlogged {
    Packet(Packet, Option<Arc<Region>>),
    /// An export's parts from this one on. Each has a descriptor only while it is being sent.
    Parts(Arc<GpuExport>, usize),
}

pub(super) struct ShmConnection {
    pub(super) id: u64,
    pub(super) endpoint: Endpoint,
    pub(super) socket: Socket,
    /// None if the peer connected to us.
    pub(super) dial: Option<Dial>,
    /// The number under which the peer claims our parcels.
    pub(super) claimant: u16,
    stage: HandshakeStage,
    /// The lane has been told that the peer does not answer.
    pub(super) was_silent: bool,
    /// The link of a peer that connected to us, while it lies in the lane's mail.
    pub(super) arrival: Weak<PendingArrival>,
    /// Packets about regions that the socket had no room for.
    backlog: VecDeque<Backlogged>,
    /// Our regions that the peer has asked for.
    lent: HashMap<u64, Lent>,
    /// The peer's regions that we have asked for and not had.
    wanted: HashSet<u64>,
    imports: GpuImports,
}

fn socket_error(cause: Errno) -> Error {
    match cause {
        Errno::PIPE | Errno::CONNRESET => ErrorKind::PeerGone.into(),
        Errno::BADMSG => malformed("a packet has too many descriptors"),
        _ => Error::system("talk to the peer", cause),
    }
}

/// Whether descriptors or memory may have run out, so that a later try can succeed.
fn is_shortage(reason: ErrorKind) -> bool {
    matches!(reason, ErrorKind::System | ErrorKind::OutOfMemory)
}

/// Memory that a peer sent is its fault when it is not what the peer said.
fn blame_peer(error: Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidArgument | ErrorKind::PermissionDenied => {
            Error::new(ErrorKind::Protocol, format!("{}: {error}", ErrorKind::Protocol))
        }
        _ => error,
    }
}

impl ShmConnection {
    pub(super) fn new(id: u64, endpoint: Endpoint, socket: Socket, dial: Option<Dial>, claimant: u16) -> Self {
        Self {
            id,
            endpoint,
            socket,
            dial,
            claimant,
            stage: HandshakeStage::AwaitingHello(None),
            was_silent: false,
            arrival: Weak::new(),
            backlog: VecDeque::new(),
            lent: HashMap::new(),
            wanted: HashSet::new(),
            imports: GpuImports::default(),
        }
    }

    pub(super) fn is_linked(&self) -> bool {
        matches!(self.stage, HandshakeStage::Linked)
    }

    pub(super) fn awaits_hello(&self) -> bool {
        matches!(self.stage, HandshakeStage::AwaitingHello(_))
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// A lent region may be freed, or the handshake run late, with no event to say so.
    pub(super) fn needs_housekeeping(&self) -> bool {
        !self.lent.is_empty() || !self.is_linked()
    }

    /// The connector's first move.
    pub(super) fn greet(&mut self, control: &EndpointControl) -> Result<()> {
        control.check_user(&self.socket)?;
        let (ours, theirs) = WakeSocket::pair().map_err(|cause| Error::system("create a socket pair", cause))?;
        self.stage = HandshakeStage::AwaitingHello(Some(ours));
        self.say_hello(control, Some(theirs.as_fd()))
    }

    fn say_hello(&self, control: &EndpointControl, wake_socket: Option<BorrowedFd<'_>>) -> Result<()> {
        let fds: Vec<_> = control.fds.iter().map(Fd::as_fd).chain(wake_socket).collect();
        let hello = Packet::Hello { profile: control.profile, claimant: self.claimant };
        self.socket.send(&hello.encode(), &fds).map_err(socket_error)
    }

    /// Tells the peer why the handshake ends, if it still listens.
    pub(super) fn refuse(&self, reason: ErrorKind) {
        let _ = self.socket.send(&Packet::Refusal(reason).encode(), &[]);
    }

    /// Handles what the peer has sent. An error ends the connection.
    pub(super) fn read(&mut self, control: &EndpointControl) -> Result<()> {
        for _ in 0..PACKETS_PER_TURN {
            // One byte more shows a packet that is too long.
            let mut bytes = [0; MAX_PACKET_BYTES + 1];
            match self.socket.receive_parts(&mut bytes) {
                Ok((0, _)) => return Err(ErrorKind::PeerGone.into()),
                Ok((len, fds)) => self.on_packet(control, Packet::decode(&bytes[..len])?, fds.map_err(socket_error))?,
                Err(Errno::AGAIN) => break,
                // The peer closed with a packet of ours unread. Its own last one may say why.
                Err(Errno::CONNRESET) => {}
                Err(cause) => return Err(socket_error(cause)),
            }
        }
        Ok(())
    }

    fn on_packet(&mut self, control: &EndpointControl, packet: Packet, fds: Result<Vec<Fd>>) -> Result<()> {
        match (packet, &mut self.stage) {
            (Packet::Hello { profile, claimant }, HandshakeStage::AwaitingHello(wake_socket)) => {
                let wake_socket = wake_socket.take();
                self.on_hello(control, profile, claimant, wake_socket, fds?)
            }
            (Packet::Ready { reads_device_pool, features }, HandshakeStage::AwaitingReady(_)) => {
                self.on_ready(control, reads_device_pool, features, &fds?)
            }
            (Packet::Refusal(reason), HandshakeStage::AwaitingHello(_) | HandshakeStage::AwaitingReady(_)) => {
                let cure = match reason {
                    ErrorKind::PermissionDenied => "; it must allow this user",
                    ErrorKind::Full => "; it has as many peers as it allows",
                    ErrorKind::System => "; it may be short of descriptors",
                    _ => "",
                };
                Err(Error::new(reason, format!("the peer refused the connection: {reason}{cure}")))
            }
            // It could not take our last packet in, after it had sent its own.
            (Packet::Refusal(reason), HandshakeStage::Linked) if is_shortage(reason) => Err(ErrorKind::PeerGone.into()),
            (Packet::WantRegion { id }, HandshakeStage::Linked) => self.lend(control, id),
            (Packet::Region { id, len, gpu }, HandshakeStage::Linked) if self.wanted.remove(&id) => {
                let state = Self::map_region(control, fds, len, gpu);
                control.core.post(ToEndpoint::Region { connection: self.id, id, state: Some(state) });
                Ok(())
            }
            (Packet::ExportPart(part), HandshakeStage::Linked) if self.wanted.contains(&part.id) => {
                if let Some(import) = self.imports.on_part(control.gpu, &part, fds) {
                    let state =
                        Some(import.map_or_else(not_mapped, |import| RegionState::Imported(Arc::downgrade(import))));
                    self.wanted.remove(&part.id);
                    control.core.post(ToEndpoint::Region { connection: self.id, id: part.id, state });
                }
                Ok(())
            }
            (Packet::ForgetRegion { id }, HandshakeStage::Linked) => {
                self.imports.forget(id);
                control.core.post(ToEndpoint::Region { connection: self.id, id, state: None });
                Ok(())
            }
            _ => Err(malformed("a packet came out of turn")),
        }
    }

    fn on_hello(
        &mut self,
        control: &EndpointControl,
        profile: EndpointProfile,
        claimant: u16,
        wake_socket: Option<WakeSocket>,
        mut fds: Vec<Fd>,
    ) -> Result<()> {
        match self.dial {
            Some(Dial { purpose: DialPurpose::Get { owner }, .. }) if owner != profile.incarnation => {
                return Err(ErrorKind::Stale.into());
            }
            Some(dial) if self.was_silent => control.core.post(ToEndpoint::Answered(dial.purpose)),
            Some(_) => {}
            None => control.check_room(control.claimants.len())?,
        }
        let wake_socket = wake_socket.or_else(|| fds.pop().map(WakeSocket));
        let (Some(wake_socket), [descriptors, claims, pool, device_pool @ ..]) = (wake_socket, &fds[..]) else {
            return Err(malformed("its greeting lacks descriptors"));
        };
        // Without it, only device slots are lost, and a message in one says so.
        let map_device_pool = |(context, fd): (_, &Fd)| {
            SharedMemory::join_gpu(fd.as_fd(), profile.device_pool_bytes, context).map_err(Error::logged).ok()
        };
        let parcels = ParcelTable::join(descriptors, claims, profile.slots).map_err(blame_peer)?;
        let pool = SharedMemory::join_host(pool.as_fd(), profile.pool_bytes, control.gpu).map_err(blame_peer)?;
        let gpu = control.gpu.filter(|gpu| gpu.can_read(profile.gpu));
        let device_pool =
            gpu.zip(device_pool.first()).and_then(map_device_pool).map(|pool| self.imports.keep_pool(pool));
        let (our_segment, segment_fd) = LinkSegment::create(profile.slots)?;
        if self.dial.is_none() {
            self.say_hello(control, None)?;
        }
        control.live_claimants.insert(self.claimant);
        let ready = Packet::Ready { reads_device_pool: device_pool.is_some(), features: Features::OURS };
        self.socket.send(&ready.encode(), &[segment_fd.as_fd()]).map_err(socket_error)?;
        let transport = ShmLink { connection: self.id, wake_socket, pool, device_pool, regions: Default::default() };
        let half = HalfLink { profile, parcels, our_claimant: claimant, our_segment, transport };
        self.stage = HandshakeStage::AwaitingReady(Box::new(half));
        Ok(())
    }

    fn on_ready(
        &mut self,
        control: &EndpointControl,
        reads_device_pool: bool,
        features: Features,
        fds: &[Fd],
    ) -> Result<()> {
        let fd = fds.first().ok_or_else(|| malformed("it sent no link segment"))?;
        let theirs = LinkSegment::join(fd.as_fd(), control.profile.slots, features).map_err(blame_peer)?;
        if let HandshakeStage::AwaitingReady(half) = std::mem::replace(&mut self.stage, HandshakeStage::Linked) {
            let remote = RemoteEndpoint::new(&half.profile, half.parcels, half.our_claimant, features);
            let (rings, transport) = (Rings::new(half.our_segment, theirs), Transport::Shm(Box::new(half.transport)));
            let mut link = Link::new(rings, remote, self.claimant, transport);
            link.reads_device_pool = reads_device_pool;
            link.min_device_slot_bytes =
                reads_device_pool.then(|| min_device_slot_bytes(control.profile.gpu, half.profile.gpu));
            control.core.post(match self.dial {
                Some(dial) => ToEndpoint::Linked(link, Some(dial.purpose)),
                None => {
                    let arrival = Arc::new(PendingArrival::new(link));
                    self.arrival = Arc::downgrade(&arrival);
                    ToEndpoint::Accepted(arrival)
                }
            });
        }
        Ok(())
    }

    pub(super) fn want(&mut self, id: u64) -> Result<()> {
        if self.wanted.insert(id) { self.send(Packet::WantRegion { id }) } else { Ok(()) }
    }

    fn lend(&mut self, control: &EndpointControl, id: u64) -> Result<()> {
        let lent = control.regions.find(id);
        self.lent.extend(lent.clone().map(|lent| (id, lent)));
        let outgoing = lent.and_then(|lent| match lent {
            Lent::Region(region) => region.upgrade().map(|region| {
                Backlogged::Packet(Packet::Region { id, len: region.memory.span().len, gpu: region.gpu }, Some(region))
            }),
            Lent::GpuExport(export) => export.upgrade().map(|export| Backlogged::Parts(export, 0)),
        });
        let Some(outgoing) = outgoing else {
            self.send(Packet::Region { id, len: 0, gpu: None })?;
            return self.send(Packet::ForgetRegion { id });
        };
        self.enqueue(outgoing)
    }

    fn map_region(control: &EndpointControl, fds: Result<Vec<Fd>>, len: usize, gpu: Option<Uuid>) -> RegionState {
        let map = |fd: &Fd| match gpu {
            None => Some(SharedMemory::join_host(fd.as_fd(), len, control.gpu)),
            Some(uuid) => {
                control.gpu.filter(|gpu| gpu.can_read(uuid)).map(|gpu| SharedMemory::join_gpu(fd.as_fd(), len, gpu))
            }
        };
        match fds.and_then(|fds| fds.first().filter(|_| len > 0).and_then(map).transpose()) {
            Ok(Some(memory)) => RegionState::Mapped(Arc::new(memory)),
            Ok(None) => RegionState::Unreadable,
            Err(error) => not_mapped(error),
        }
    }

    /// Tells the peer of the regions that have been freed here, since its mappings keep them alive.
    pub(super) fn report_freed_regions(&mut self) -> Result<()> {
        let freed: Vec<_> = self.lent.extract_if(|_, region| region.is_freed()).collect();
        freed.into_iter().try_for_each(|(id, _)| self.send(Packet::ForgetRegion { id }))
    }

    fn send(&mut self, packet: Packet) -> Result<()> {
        self.enqueue(Backlogged::Packet(packet, None))
    }

    fn enqueue(&mut self, outgoing: Backlogged) -> Result<()> {
        if self.backlog.len() > 4 * MAX_REGIONS {
            return Err(malformed("it asks for regions and does not read the answers"));
        }
        self.backlog.push_back(outgoing);
        self.flush()
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        while let Some(outgoing) = self.backlog.front_mut() {
            let sent = match outgoing {
                Backlogged::Packet(packet, region) => {
                    let fd = region.as_ref().map(|region| region.fd.as_fd());
                    self.socket.send(&packet.encode(), fd.as_slice()).map(|()| true)
                }
                Backlogged::Parts(export, next) => {
                    let (part, fd) = part_of(export, *next);
                    let fd = fd.as_ref().map(Fd::as_fd);
                    self.socket
                        .send(&Packet::ExportPart(part).encode(), fd.as_slice())
                        .inspect(|()| *next += 1)
                        .map(|()| part.is_last)
                }
            };
            match sent {
                Ok(true) => drop(self.backlog.pop_front()),
                Ok(false) => {}
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(socket_error(cause)),
            }
        }
        Ok(())
    }
}

/// A part whose descriptor cannot be had goes without, and the peer then cannot map the export.
fn part_of(export: &GpuExport, index: usize) -> (ExportPart, Option<Fd>) {
    let total_len = export.addresses.len();
    let whole =
        ExportPart { id: export.id, total_len, len: total_len, is_last: true, gpu: export.gpu, ipc_handle: None };
    match &export.backing {
        GpuBacking::Allocation(handle) => (ExportPart { ipc_handle: Some(*handle), ..whole }, None),
        GpuBacking::Parts(parts) => {
            let (physical, len) = &parts[index];
            let fd = physical.export().map(Fd::from).map_err(Error::logged).ok();
            (ExportPart { len: *len, is_last: index + 1 == parts.len(), ..whole }, fd)
        }
    }
}

fn not_mapped(error: Error) -> RegionState {
    if is_shortage(error.kind()) {
        return RegionState::Shortage(Box::new(error));
    }
    tracing::warn!(%error, "a peer's memory cannot be mapped, so nothing is read from it in place");
    RegionState::Unreadable
}

/// On one GPU a small tensor is quicker through pinned memory. Between two, that would cross PCIe twice.
fn min_device_slot_bytes(our_gpu: [u8; 16], their_gpu: [u8; 16]) -> usize {
    if our_gpu == their_gpu { MAX_PINNED_BYTES + 1 } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn between_two_gpus_the_smallest_tensor_takes_a_device_slot() {
        assert_eq!(min_device_slot_bytes([1; 16], [2; 16]), 1);
        assert!(min_device_slot_bytes([1; 16], [1; 16]) > MAX_PINNED_BYTES);
    }
}
