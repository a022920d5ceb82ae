//! One socket between two endpoints, on the control thread: the handshake, then the regions.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use spinlane_ring::fork::Fd;

use super::broker::Site;
use super::layout::{Board, LinkSegment, Rings};
use super::limits::MAX_REGIONS;
use super::link::{Link, PerPool, RegionState, Remote};
use super::mail::{Dial, Mail, Purpose};
use super::packet::{PACKET_BYTES, Packet, Profile, malformed};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Region, SharedMemory};
use crate::ops::Endpoint;
use crate::sys::cuda::Uuid;
use crate::sys::socket::{Socket, WakeSocket};

/// Packets that one connection may deliver before the others get a turn.
const PACKETS_PER_TURN: usize = 16;

enum Stage {
    /// The connector has the bell by now.
    AwaitingHello(Option<WakeSocket>),
    AwaitingReady {
        remote: Box<Remote>,
        segment: LinkSegment,
        bell: WakeSocket,
    },
    Linked,
}

pub(super) struct Connection {
    pub(super) id: u64,
    pub(super) endpoint: Endpoint,
    pub(super) socket: Socket,
    /// None if the peer connected to us.
    pub(super) dial: Option<Dial>,
    /// The number under which the peer claims our parcels.
    pub(super) claimant: u16,
    stage: Stage,
    /// Packets about regions that the socket had no room for.
    backlog: VecDeque<(Packet, Option<Arc<Region>>)>,
    /// Our regions that the peer has asked for.
    lent: HashMap<u64, Weak<Region>>,
    /// The peer's regions that we have asked for and not had.
    wanted: HashSet<u64>,
}

fn socket_error(cause: Errno) -> Error {
    match cause {
        Errno::PIPE | Errno::CONNRESET => ErrorKind::PeerGone.into(),
        Errno::BADMSG => malformed("a packet has too many descriptors"),
        _ => Error::system("talk to the peer", cause),
    }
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

impl Connection {
    pub(super) fn new(id: u64, endpoint: Endpoint, socket: Socket, dial: Option<Dial>, claimant: u16) -> Self {
        Self {
            id,
            endpoint,
            socket,
            dial,
            claimant,
            stage: Stage::AwaitingHello(None),
            backlog: VecDeque::new(),
            lent: HashMap::new(),
            wanted: HashSet::new(),
        }
    }

    pub(super) fn is_linked(&self) -> bool {
        matches!(self.stage, Stage::Linked)
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// A lent region may be freed, or the handshake run late, with no event to say so.
    pub(super) fn needs_housekeeping(&self) -> bool {
        !self.lent.is_empty() || !self.is_linked()
    }

    /// The connector's first move.
    pub(super) fn greet(&mut self, site: &Site) -> Result<()> {
        site.check_user(&self.socket)?;
        let (near, far) = WakeSocket::pair().map_err(|cause| Error::system("create a socket pair", cause))?;
        self.stage = Stage::AwaitingHello(Some(near));
        self.say_hello(site, Some(far.as_fd()))
    }

    fn say_hello(&self, site: &Site, bell: Option<BorrowedFd<'_>>) -> Result<()> {
        let fds: Vec<_> = site.fds.iter().map(Fd::as_fd).chain(bell).collect();
        let hello = Packet::Hello { profile: site.profile, claimant: self.claimant };
        self.socket.send(&hello.encode(), &fds).map_err(socket_error)
    }

    /// Tells the peer why the handshake ends, if it still listens.
    pub(super) fn refuse(&self, reason: ErrorKind) {
        let _ = self.socket.send(&Packet::Refusal(reason).encode(), &[]);
    }

    /// Handles what the peer has sent. An error ends the connection.
    pub(super) fn read(&mut self, site: &Site) -> Result<()> {
        for _ in 0..PACKETS_PER_TURN {
            // One byte more shows a packet that is too long.
            let mut bytes = [0; PACKET_BYTES + 1];
            match self.socket.receive(&mut bytes) {
                Ok((0, _)) => return Err(ErrorKind::PeerGone.into()),
                Ok((len, fds)) => self.on_packet(site, Packet::decode(&bytes[..len])?, fds)?,
                Err(Errno::AGAIN) => break,
                // The peer closed with a packet of ours unread. Its own last one may say why.
                Err(Errno::CONNRESET) => {}
                Err(cause) => return Err(socket_error(cause)),
            }
        }
        Ok(())
    }

    fn on_packet(&mut self, site: &Site, packet: Packet, fds: Vec<Fd>) -> Result<()> {
        match (packet, &mut self.stage) {
            (Packet::Hello { profile, claimant }, Stage::AwaitingHello(bell)) => {
                let bell = bell.take();
                self.on_hello(site, profile, claimant, bell, fds)
            }
            (Packet::Ready { reads_device_pool }, Stage::AwaitingReady { .. }) => {
                self.on_ready(site, reads_device_pool, &fds)
            }
            (Packet::Refusal(reason), Stage::AwaitingHello(_) | Stage::AwaitingReady { .. }) => {
                let cure = match reason {
                    ErrorKind::PermissionDenied => "; it must allow this user",
                    ErrorKind::Full => "; it has as many peers as it allows",
                    _ => "",
                };
                Err(Error::new(reason, format!("the peer refused the connection: {reason}{cure}")))
            }
            (Packet::WantRegion { id }, Stage::Linked) => self.lend(site, id),
            (Packet::Region { id, len, gpu }, Stage::Linked) if self.wanted.remove(&id) => {
                let state = Self::map_region(site, fds.first(), len, gpu);
                site.tell(Mail::Region { connection: self.id, id, state: Some(state) });
                Ok(())
            }
            (Packet::ForgetRegion { id }, Stage::Linked) => {
                site.tell(Mail::Region { connection: self.id, id, state: None });
                Ok(())
            }
            _ => Err(malformed("a packet came out of turn")),
        }
    }

    fn on_hello(
        &mut self,
        site: &Site,
        profile: Profile,
        claimant: u16,
        bell: Option<WakeSocket>,
        mut fds: Vec<Fd>,
    ) -> Result<()> {
        match self.dial {
            Some(Dial { purpose: Purpose::Get { owner }, .. }) if owner != profile.incarnation => {
                return Err(ErrorKind::Stale.into());
            }
            Some(_) => {}
            None => site.check_admission(&self.socket)?,
        }
        let bell = bell.or_else(|| fds.pop().map(WakeSocket));
        let (Some(bell), [descriptors, claims, pool, device_pool @ ..]) = (bell, &fds[..]) else {
            return Err(malformed("its greeting lacks descriptors"));
        };
        // Without it, only device slots are lost, and a message in one says so.
        let map_device_pool = |(context, fd): (_, &Fd)| {
            SharedMemory::join_gpu(fd.as_fd(), profile.device_pool_bytes, context).map_err(Error::logged).ok()
        };
        let remote = Remote {
            incarnation: profile.incarnation,
            board: Board::join(descriptors, claims, profile.slots).map_err(blame_peer)?,
            pool: Some(SharedMemory::join_host(pool.as_fd(), profile.pool_bytes, site.gpu).map_err(blame_peer)?),
            device_pool: site
                .gpu
                .filter(|gpu| gpu.can_read(profile.gpu))
                .zip(device_pool.first())
                .and_then(map_device_pool),
            quotas: PerPool::quotas(&profile),
            claimant,
        };
        let (segment, segment_fd) = LinkSegment::create(profile.slots)?;
        if self.dial.is_none() {
            self.say_hello(site, None)?;
        }
        site.roster.enter(self.claimant);
        let ready = Packet::Ready { reads_device_pool: remote.device_pool.is_some() };
        self.socket.send(&ready.encode(), &[segment_fd.as_fd()]).map_err(socket_error)?;
        self.stage = Stage::AwaitingReady { remote: Box::new(remote), segment, bell };
        Ok(())
    }

    fn on_ready(&mut self, site: &Site, reads_device_pool: bool, fds: &[Fd]) -> Result<()> {
        let fd = fds.first().ok_or_else(|| malformed("it sent no link segment"))?;
        let theirs = LinkSegment::join(fd.as_fd(), site.profile.slots).map_err(blame_peer)?;
        if let Stage::AwaitingReady { remote, segment, bell } = std::mem::replace(&mut self.stage, Stage::Linked) {
            let mut link = Link::new(self.id, self.claimant, Rings::new(segment, theirs), *remote, Some(bell));
            link.reads_device_pool = reads_device_pool;
            site.tell(Mail::Linked(Box::new(link), self.dial.map(|dial| dial.purpose)));
        }
        Ok(())
    }

    pub(super) fn want(&mut self, id: u64) -> Result<()> {
        if self.wanted.insert(id) { self.send(Packet::WantRegion { id }, None) } else { Ok(()) }
    }

    fn lend(&mut self, site: &Site, id: u64) -> Result<()> {
        let region = site.regions.find(id);
        let (len, gpu) = region.as_ref().map_or((0, None), |region| (region.memory.span().len, region.gpu));
        self.send(Packet::Region { id, len, gpu }, region.clone())?;
        match region {
            Some(region) => {
                self.lent.insert(id, Arc::downgrade(&region));
                Ok(())
            }
            None => self.send(Packet::ForgetRegion { id }, None),
        }
    }

    fn map_region(site: &Site, fd: Option<&Fd>, len: usize, gpu: Option<Uuid>) -> RegionState {
        let mapped = fd.filter(|_| len > 0).and_then(|fd| match gpu {
            None => Some(SharedMemory::join_host(fd.as_fd(), len, site.gpu)),
            Some(uuid) => {
                site.gpu.filter(|gpu| gpu.can_read(uuid)).map(|gpu| SharedMemory::join_gpu(fd.as_fd(), len, gpu))
            }
        });
        match mapped.and_then(|memory| memory.map_err(Error::logged).ok()) {
            Some(memory) => RegionState::Mapped(Arc::new(memory)),
            None => RegionState::Unreadable,
        }
    }

    /// Tells the peer of the regions that have been freed here, since its mappings keep them alive.
    pub(super) fn report_freed_regions(&mut self) -> Result<()> {
        let freed: Vec<_> = self.lent.extract_if(|_, region| region.strong_count() == 0).collect();
        freed.into_iter().try_for_each(|(id, _)| self.send(Packet::ForgetRegion { id }, None))
    }

    fn send(&mut self, packet: Packet, region: Option<Arc<Region>>) -> Result<()> {
        if self.backlog.len() > 4 * MAX_REGIONS {
            return Err(malformed("it asks for regions and does not read the answers"));
        }
        self.backlog.push_back((packet, region));
        self.flush()
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        while let Some((packet, region)) = self.backlog.front() {
            match self.socket.send(&packet.encode(), region.as_ref().map(|region| region.fd.as_fd()).as_slice()) {
                Ok(()) => drop(self.backlog.pop_front()),
                Err(Errno::AGAIN) => break,
                Err(cause) => return Err(socket_error(cause)),
            }
        }
        Ok(())
    }
}
