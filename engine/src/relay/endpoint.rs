//! Opening an endpoint, and what the lane's caller keeps of it.

use std::sync::Arc;

use super::address::Address;
use super::broker::Site;
use super::directory::Registrar;
use super::far::{FarDesk, NixlConfig, Premises, Rendezvous, lacks_nixl};
use super::layout::Board;
use super::lease::Leases;
use super::limits::{MAX_PEERS, MAX_POOL_BYTES, MIN_POOL_BYTES, SERVES};
use super::link::{Links, PerPool};
use super::mail::{Letter, Mail, Request};
use super::packet::Profile;
use super::port::{Port, PortState};
use super::roster::Roster;
use super::service::parcel_id;
use super::ticket::Ticket;
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::memory::{Locality, Pool, Region, Span};
use crate::ops::counters::Gauges;
use crate::ops::{Counters, Endpoint, Path, Peer};
use crate::sys::random;
use crate::sys::socket::Listener;
use crate::threads::Mailbox;

/// How to open an endpoint.
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointConfig {
    address: Option<String>,
    pool_bytes: usize,
    device_pool_bytes: Option<usize>,
    peer_quota_percent: usize,
    max_peers: usize,
    must_lock: bool,
    allowed_users: Vec<u32>,
    nixl: Option<NixlConfig>,
}

const DEFAULT_DEVICE_POOL_BYTES: usize = 256 << 20;

impl Default for EndpointConfig {
    fn default() -> Self {
        Self::new()
    }
}

impl EndpointConfig {
    /// The defaults, with an address that is made up: enough to connect, put and get.
    pub fn new() -> Self {
        Self {
            address: None,
            pool_bytes: 64 << 20,
            device_pool_bytes: None,
            peer_quota_percent: 25,
            max_peers: 1024,
            must_lock: false,
            allowed_users: Vec::new(),
            nixl: None,
        }
    }

    /// Listens at `shm://NAME`, which processes in this network namespace reach, or at
    /// `shm:///PATH`, a socket file for containers that share a volume.
    ///
    /// `nixl://HOST:PORT` listens on the network, and its peers always use NIXL. With
    /// `auto://HOST:PORT`, those on the same host use shared memory. Port 0 picks a free one.
    pub fn address(self, address: impl Into<String>) -> Self {
        Self { address: Some(address.into()), ..self }
    }

    /// Lets the endpoint reach other hosts, as one with a network address does anyway. A lane has
    /// one such endpoint at most.
    pub fn nixl(self, nixl: NixlConfig) -> Self {
        Self { nixl: Some(nixl), ..self }
    }

    /// The size of the host pool, which holds what this endpoint sends: 64 MiB unless set, from
    /// 4 KiB to 512 GiB, rounded up to 4 KiB. A put must fit in it; a send need not.
    pub fn pool_bytes(self, pool_bytes: usize) -> Self {
        Self { pool_bytes, ..self }
    }

    /// The size of the pool in GPU memory: 256 MiB on a lane with a GPU unless set, or 0 for none.
    pub fn device_pool_bytes(self, bytes: usize) -> Self {
        Self { device_pool_bytes: Some(bytes), ..self }
    }

    /// How much of each pool one peer may hold, so that a stuck peer leaves room for the others:
    /// 25 unless set. A peer that holds nothing may take one larger message.
    pub fn peer_quota_percent(self, peer_quota_percent: usize) -> Self {
        Self { peer_quota_percent, ..self }
    }

    /// How many peers may be connected at once: 1,024 unless set, and at most 16,384.
    pub fn max_peers(self, max_peers: usize) -> Self {
        Self { max_peers, ..self }
    }

    /// Fails to open if the pool cannot be locked in memory. Otherwise locking is best effort.
    pub fn must_lock(self, must_lock: bool) -> Self {
        Self { must_lock, ..self }
    }

    /// Talks to processes of this user too, in either direction. They can read the whole pool.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }
}

/// An endpoint's settings and levels.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointInfo {
    /// Where it listens.
    pub address: String,
    /// The size of the host pool.
    pub pool_bytes: usize,
    /// The size of the pool in GPU memory, or 0.
    pub device_pool_bytes: usize,
    /// Whether the host pool is locked or pinned in memory.
    pub locked: bool,
    /// Whether the host pool is in huge pages.
    pub huge_pages: bool,
    /// The bytes of both pools that are taken, each message rounded up to 256.
    pub credit_bytes: usize,
    /// Those of them that belong to failed operations, and wait for a reader to let go.
    pub quarantined_bytes: usize,
    /// How many peers are connected.
    pub peers: usize,
    /// Whether NIXL moves GPU memory directly, rather than through pinned buffers.
    pub gpu_direct: bool,
}

/// What an endpoint needs of its lane.
pub(crate) struct LaneContext {
    pub(crate) locality: Locality,
    pub(crate) max_operations: usize,
    pub(crate) letters: Arc<Mailbox<Letter>>,
    pub(crate) requests: Arc<Mailbox<Request>>,
    pub(crate) counters: Arc<Counters>,
}

/// One endpoint, as the lane's caller sees it.
pub(crate) struct Desk {
    pub(crate) handle: Endpoint,
    info: EndpointInfo,
    blank_ticket: Ticket,
    gauges: Gauges,
    registrar: Registrar,
    far: Option<FarDesk>,
}

/// Binds the Unix socket, and the listener on the network if the address is there.
fn listen(
    address: Address,
    incarnation: u64,
    config: &EndpointConfig,
    nixl: Option<&NixlConfig>,
) -> Result<(Listener, Option<Rendezvous>)> {
    let (near, far) = match nixl {
        Some(nixl) if address.is_on_network() => {
            (Address::anonymous(incarnation)?, Some(Rendezvous::bind(&address, nixl)?))
        }
        Some(_) if config.address.is_some() => {
            return Err(Error::invalid(format!(
                "no other host can reach {address}; with NIXL, use auto://HOST:PORT or no address"
            )));
        }
        _ => (address, None),
    };
    let listener = Listener::bind(&near.location(), !config.allowed_users.is_empty());
    Ok((listener.map_err(|cause| near.cannot_listen(cause))?, far))
}

impl Desk {
    /// Allocates the pools and listens. The lane and the control thread hear of it by mail.
    pub(crate) fn open(port: u8, config: &EndpointConfig, host: &LaneContext, lane_has_nixl: bool) -> Result<Self> {
        let device_pool_bytes =
            config.device_pool_bytes.or(host.locality.gpu.map(|_| DEFAULT_DEVICE_POOL_BYTES)).unwrap_or(0);
        check_range("pool_bytes", config.pool_bytes, MIN_POOL_BYTES..=MAX_POOL_BYTES)?;
        check_range("device_pool_bytes", device_pool_bytes, 0..=MAX_POOL_BYTES)?;
        check_range("peer_quota_percent", config.peer_quota_percent, 1..=100)?;
        check_range("max_peers", config.max_peers, 1..=MAX_PEERS)?;
        if device_pool_bytes > 0 && host.locality.gpu.is_none() {
            return Err(Error::invalid("a device pool needs a lane with a GPU; set the lane's device"));
        }
        let incarnation = random::seed()?;
        let address = config.address.as_deref().map_or_else(|| Address::anonymous(incarnation), str::parse)?;
        let nixl = config.nixl.clone().or_else(|| address.is_on_network().then(NixlConfig::new));
        if nixl.is_some() && lane_has_nixl {
            return Err(Error::limit(ErrorKind::Full, "a lane's limit of endpoints with NIXL", 2, 1));
        }
        let (listener, rendezvous) = listen(address, incarnation, config, nixl.as_ref())?;
        let address = rendezvous.as_ref().map_or(address, |rendezvous| rendezvous.address);
        let profile = Profile {
            incarnation,
            slots: host.max_operations + SERVES,
            pool_bytes: config.pool_bytes.next_multiple_of(MIN_POOL_BYTES),
            device_pool_bytes: device_pool_bytes.next_multiple_of(MIN_POOL_BYTES),
            quota_percent: config.peer_quota_percent,
            gpu: host.locality.gpu.map(|gpu| gpu.uuid).unwrap_or_default(),
        };
        let (board, board_fds) = Board::create(profile.slots)?;
        let (pool, pool_fd) = Pool::in_host(profile.pool_bytes, profile.slots, host.locality, config.must_lock)?;
        let on_gpu = |gpu| Pool::on_gpu(gpu, profile.device_pool_bytes, profile.slots);
        let (device_pool, device_pool_fd) =
            host.locality.gpu.filter(|_| device_pool_bytes > 0).map(on_gpu).transpose()?.unzip();

        let handle = Endpoint::new(port);
        let premises = Premises {
            endpoint: handle,
            profile,
            board_fds: &board_fds,
            pool: pool.span,
            device_pool: device_pool.as_ref().map(|pool| pool.span),
            max_peers: config.max_peers,
            listener: rendezvous,
        };
        // SAFETY: nothing below fails, and the port drops its far side before its pools.
        let (far_desk, far) = nixl.map(|nixl| unsafe { FarDesk::open(premises, &nixl, host) }).transpose()?.unzip();

        let desk = Self {
            handle,
            info: EndpointInfo {
                address: address.to_string(),
                pool_bytes: profile.pool_bytes,
                device_pool_bytes: profile.device_pool_bytes,
                locked: pool.locked,
                huge_pages: pool.huge_pages,
                credit_bytes: 0,
                quarantined_bytes: 0,
                peers: 0,
                gpu_direct: far.as_ref().is_some_and(|far| far.gpu_direct),
            },
            blank_ticket: Ticket::blank(incarnation, &address),
            gauges: Gauges::new(&host.counters, port),
            registrar: Registrar::default(),
            far: far_desk,
        };
        let roster = Arc::new(Roster::new());
        host.letters.post(Letter::Open(Box::new(Port {
            handle: desk.handle,
            incarnation,
            board,
            far,
            pool,
            device_pool,
            quotas: PerPool::quotas(&profile),
            gauges: desk.gauges.clone(),
            roster: roster.clone(),
            requests: host.requests.clone(),
            links: Links::default(),
            leases: Leases::default(),
            state: PortState::default(),
        })));
        host.requests.post(Request::Open(Box::new(Site {
            endpoint: desk.handle,
            listener,
            profile,
            fds: board_fds.into_iter().chain([pool_fd]).chain(device_pool_fd).collect(),
            gpu: host.locality.gpu,
            allowed_users: config.allowed_users.clone(),
            max_peers: config.max_peers,
            regions: desk.registrar.directory.clone(),
            roster,
            lane: host.letters.clone(),
            claimants: Default::default(),
            last_claimant: 0,
        })));
        Ok(desk)
    }

    /// Returns once the address is free again. `deliver_mail` lets a core on this thread act.
    pub(crate) fn close(self, host: &LaneContext, deliver_mail: impl FnOnce()) {
        host.letters.post(Letter::To(self.handle, Mail::Close));
        let (done, waiter) = crossbeam::channel::bounded(0);
        host.requests.post(Request::Close(self.handle, done));
        // The answer is the sender's drop.
        let _ = waiter.recv();
        deliver_mail();
        self.far.into_iter().for_each(FarDesk::await_goodbye);
    }

    pub(crate) fn has_nixl(&self) -> bool {
        self.far.is_some()
    }

    pub(crate) fn far(&mut self) -> Result<&mut FarDesk> {
        self.far.as_mut().ok_or_else(lacks_nixl)
    }

    /// Writes in a ticket where far readers find its message, if all of that is there by now.
    #[inline]
    pub(crate) fn add_place(&self, ticket: &mut Ticket, source: Span) {
        if let Some(address) = self.far.as_ref().and_then(|far| far.whole_at(ticket.parcel(), source)) {
            ticket.set_place(address);
        }
    }

    pub(crate) fn disconnect(&self, peer: Peer, host: &LaneContext) {
        host.letters.post(Letter::To(self.handle, Mail::Disconnect(peer)));
    }

    pub(crate) fn info(&self) -> EndpointInfo {
        EndpointInfo {
            credit_bytes: self.gauges.credit_bytes.get() as usize,
            quarantined_bytes: self.gauges.quarantined_bytes.get() as usize,
            peers: self.gauges.peers.get() as usize,
            ..self.info.clone()
        }
    }

    #[inline]
    pub(crate) fn ticket(&self, op: u16, generation: u64, len: usize) -> Ticket {
        self.blank_ticket.issue(parcel_id(self.blank_ticket.owner(), op, generation), len)
    }

    /// Lets peers map a region.
    #[inline]
    pub(crate) fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        self.registrar.register(region)
    }

    /// Refuses a put or a reservation that no pool could ever hold.
    #[inline]
    pub(crate) fn check_fits(&self, buffer: Span, path: Option<Path>) -> Result<()> {
        let host_pool = ("the endpoint's pool_bytes", self.info.pool_bytes);
        let device_pool = ("the endpoint's device_pool_bytes", self.info.device_pool_bytes);
        let (name, limit) = match path {
            Some(Path::InPlace) => return Ok(()),
            Some(Path::Inline) => {
                return Err(Error::fixed(ErrorKind::PathUnavailable, "only a channel has the inline path"));
            }
            Some(Path::DeviceSlot) if device_pool.1 == 0 => {
                return Err(Error::fixed(ErrorKind::PathUnavailable, "the endpoint has no device pool"));
            }
            Some(Path::DeviceSlot) => device_pool,
            None if buffer.on_gpu && device_pool.1 > host_pool.1 => device_pool,
            _ => host_pool,
        };
        if buffer.len > limit { Err(Error::limit(ErrorKind::TooLarge, name, buffer.len, limit)) } else { Ok(()) }
    }
}
