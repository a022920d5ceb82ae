//! Opening an endpoint, and what the lane's caller keeps of it.

use std::sync::Arc;

use super::config::{EndpointConfig, EndpointInfo};
use super::core::EndpointCore;
use super::forms::Forms;
use super::inbox::RelayInbox;
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::memory::{Export, Locality, Pool, Region, Span};
use crate::net::cannot_listen;
use crate::ops::counters::Gauges;
use crate::ops::limits::INTERNAL_OPERATIONS;
use crate::ops::{Counters, Endpoint, Path, Peer};
use crate::relay::context::ActiveOps;
use crate::relay::limits::{MAX_PEERS, MAX_POOL_BYTES, MIN_POOL_BYTES};
use crate::relay::link::PerPool;
use crate::relay::links::Links;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::pools::Pools;
use crate::relay::to_endpoint::{EndpointMailbox, ToEndpoint};
use crate::relay::transport::nixl::config::{NixlConfig, lacks_nixl};
use crate::relay::transport::nixl::front::{NixlFront, OpenArguments};
use crate::relay::transport::nixl::rendezvous::MetadataListener;
use crate::relay::transport::nixl::same_host::SocketFinder;
use crate::relay::transport::shm::connector::ShmConnector;
use crate::relay::transport::shm::control::{EndpointControl, ToControl};
use crate::relay::transport::shm::regions::RegionRegistrar;
use crate::relay::wire::address::Address;
use crate::relay::wire::packet::EndpointProfile;
use crate::relay::wire::parcel_table::{ParcelTable, parcel_id};
use crate::relay::wire::ticket::Ticket;
use crate::sys::cpu::CpuMask;
use crate::sys::random;
use crate::sys::socket::UnixListener;
use crate::threads::Mailbox;

const DEFAULT_DEVICE_POOL_BYTES: usize = 256 << 20;

/// What an endpoint needs of its lane.
pub(crate) struct LaneContext {
    pub(crate) locality: Locality,
    pub(crate) max_operations: usize,
    /// They make no parcels, so peers are not told of them, and size nothing for them.
    pub(crate) offer_slots: usize,
    /// For the threads that an endpoint starts.
    pub(crate) cores: CpuMask,
    pub(crate) inbox: Arc<RelayInbox>,
    pub(crate) control: Arc<Mailbox<ToControl>>,
    pub(crate) counters: Arc<Counters>,
}

/// One endpoint, as the lane's caller sees it.
pub(crate) struct EndpointFront {
    pub(crate) handle: Endpoint,
    core: EndpointMailbox,
    info: EndpointInfo,
    blank_ticket: Ticket,
    gauges: Gauges,
    registrar: RegionRegistrar,
    nixl: Option<NixlFront>,
}

/// Checks the sizes that an endpoint is to have, and gives it a new incarnation.
fn make_profile(config: &EndpointConfig, lane: &LaneContext) -> Result<EndpointProfile> {
    let gpu = lane.locality.gpu;
    let device_pool_bytes = config.device_pool_bytes.or(gpu.map(|_| DEFAULT_DEVICE_POOL_BYTES)).unwrap_or(0);
    check_range("pool_bytes", config.pool_bytes, MIN_POOL_BYTES..=MAX_POOL_BYTES)?;
    check_range("device_pool_bytes", device_pool_bytes, 0..=MAX_POOL_BYTES)?;
    check_range("peer_quota_percent", config.peer_quota_percent, 1..=100)?;
    check_range("max_peers", config.max_peers, 1..=MAX_PEERS)?;
    if device_pool_bytes > 0 && gpu.is_none() {
        return Err(Error::invalid("a device pool needs a lane with a GPU; set the lane's device"));
    }
    Ok(EndpointProfile {
        incarnation: random::seed()?,
        slots: lane.max_operations + INTERNAL_OPERATIONS,
        pool_bytes: config.pool_bytes.next_multiple_of(MIN_POOL_BYTES),
        device_pool_bytes: device_pool_bytes.next_multiple_of(MIN_POOL_BYTES),
        quota_percent: config.peer_quota_percent,
        gpu: gpu.map(|gpu| gpu.uuid).unwrap_or_default(),
    })
}

/// Binds the Unix socket, and the listener on the network if the address is there.
fn listen(
    address: Address,
    incarnation: u64,
    config: &EndpointConfig,
    nixl: Option<&NixlConfig>,
) -> Result<(UnixListener, Option<MetadataListener>)> {
    let (local, on_network) = match nixl {
        Some(nixl) if address.is_on_network() => {
            (Address::anonymous(incarnation)?, Some(MetadataListener::bind(&address, nixl)?))
        }
        Some(_) if config.address.is_some() => {
            return Err(Error::invalid(format!(
                "no other host can reach {address}; with NIXL, use auto://HOST:PORT or no address"
            )));
        }
        _ => (address, None),
    };
    let listener = UnixListener::bind(&local.location(), !config.allowed_users.is_empty());
    Ok((listener.map_err(|cause| cannot_listen(local, cause))?, on_network))
}

impl EndpointFront {
    /// Allocates the pools and listens. The lane and the control thread hear of it by mail.
    pub(crate) fn open(index: u8, config: &EndpointConfig, lane: &LaneContext, lane_has_nixl: bool) -> Result<Self> {
        let (profile, locality) = (make_profile(config, lane)?, lane.locality);
        let EndpointProfile { incarnation, slots, pool_bytes, device_pool_bytes, .. } = profile;
        let address = config.address.as_deref().map_or_else(|| Address::anonymous(incarnation), str::parse)?;
        let nixl_config = config.nixl.clone().or_else(|| address.is_on_network().then(NixlConfig::new));
        if nixl_config.is_some() && lane_has_nixl {
            return Err(Error::limit(ErrorKind::Full, "a lane's limit of endpoints with NIXL", 2, 1));
        }
        let (listener, metadata_listener) = listen(address, incarnation, config, nixl_config.as_ref())?;
        let address = metadata_listener.as_ref().map_or(address, |listener| listener.address);

        let (table, table_fds) = ParcelTable::create(slots, lane.offer_slots)?;
        let (pool, pool_fd) = Pool::in_host(pool_bytes, slots, locality, config.must_lock)?;
        let on_gpu = |gpu| Pool::on_gpu(gpu, device_pool_bytes, slots);
        let (device_pool, device_pool_fd) =
            locality.gpu.filter(|_| device_pool_bytes > 0).map(on_gpu).transpose()?.unzip();
        let (handle, gpu_direct) =
            (Endpoint::new(index), nixl_config.as_ref().is_some_and(|nixl| nixl.uses_gpu_direct(locality)));
        let info = EndpointInfo {
            address: address.to_string(),
            pool_bytes,
            device_pool_bytes,
            locked: pool.locked,
            huge_pages: pool.huge_pages,
            credit_bytes: 0,
            quarantined_bytes: 0,
            peers: 0,
            gpu_direct,
        };
        let arguments = OpenArguments {
            core: lane.inbox.mailbox_of(handle),
            shm_control: lane.control.clone(),
            profile,
            table: table.clone(),
            pool: pool.span,
            device_pool: device_pool.as_ref().map(|pool| pool.span),
            locality,
            gpu_direct,
            cores: lane.cores,
            max_peers: config.max_peers,
            listener: metadata_listener,
        };
        let (core, gauges) = (arguments.core.clone(), Gauges::new(&lane.counters, index));
        let pools = Pools::new(pool, device_pool, PerPool::quotas(&profile), gauges.clone());
        let forms = Forms::new(ParcelOwner::new(incarnation, table, pools, nixl_config.is_none() || gpu_direct)?)?;
        let (active, claimants) = (ActiveOps::new(slots + lane.offer_slots)?, forms.owner.claimants.clone());
        let own_table = forms.owner.table.clone();
        // SAFETY: nothing below fails, and an endpoint's core drops its NIXL part before its pools.
        #[expect(unsafe_code)]
        let opened = nixl_config.map(|config| unsafe { NixlFront::open(arguments, &config) });
        let (nixl, nixl_core) = opened.transpose()?.unzip();

        let (links, registrar) = (Links::new(handle, lane.control.clone(), own_table), RegionRegistrar::default());
        lane.inbox.post_opened(handle, EndpointCore::new(links, active, forms, nixl_core));
        lane.control.post(ToControl::Open(Box::new(EndpointControl {
            core: core.clone(),
            mailbox: lane.control.clone(),
            finder: SocketFinder::new(),
            cores: lane.cores,
            acceptor: ShmConnector::acceptor(listener, handle),
            profile,
            fds: table_fds.into_iter().chain([pool_fd]).chain(device_pool_fd).collect(),
            gpu: locality.gpu,
            allowed_users: config.allowed_users.clone(),
            max_peers: config.max_peers,
            regions: registrar.directory.clone(),
            live_claimants: claimants,
            claimants: Default::default(),
            last_claimant: 0,
        })));
        Ok(Self { handle, core, info, blank_ticket: Ticket::blank(incarnation, &address), gauges, registrar, nixl })
    }

    /// Returns once the address is free again. `deliver_mail` lets a core on this thread act.
    pub(crate) fn close(self, lane: &LaneContext, deliver_mail: impl FnOnce()) {
        self.core.post(ToEndpoint::Close);
        let (done, waiter) = crossbeam::channel::bounded(0);
        lane.control.post(ToControl::Close(self.handle, done));
        // The answer is the sender's drop.
        let _ = waiter.recv();
        deliver_mail();
        self.nixl.into_iter().for_each(NixlFront::await_goodbye);
    }

    #[inline]
    pub(crate) fn pool_bytes(&self) -> usize {
        self.info.pool_bytes
    }

    #[inline]
    pub(crate) fn has_nixl(&self) -> bool {
        self.nixl.is_some()
    }

    pub(crate) fn nixl(&mut self) -> Result<&mut NixlFront> {
        self.nixl.as_mut().ok_or_else(lacks_nixl)
    }

    /// Writes in a ticket where readers on other hosts find its message, if all of that is there by now.
    #[inline]
    pub(crate) fn add_place(&self, ticket: &mut Ticket, source: Span) {
        if let Some(address) = self.nixl.as_ref().and_then(|nixl| nixl.whole_at(ticket.parcel(), source)) {
            ticket.set_place(address);
        }
    }

    pub(crate) fn disconnect(&self, peer: Peer) {
        self.core.post(ToEndpoint::Disconnect(peer));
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

    pub(crate) fn make_room_for(&mut self, exports: &[Export]) -> Result<()> {
        let new = exports.iter().filter(|export| !self.registrar.knows(export.id())).count();
        if new == 0 { Ok(()) } else { self.registrar.make_room(new) }
    }

    /// Lets peers map a cache's exports, for which room has been made.
    pub(crate) fn register_exports(&mut self, exports: &[Export]) {
        exports.iter().for_each(|export| self.registrar.register_export(export));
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
