//! One simulated process: a lane's core with one endpoint, and the memory of its caller.

use std::sync::Arc;

use spinlane_ring::fork::Fd;

use super::ledger::with_bytes;
use super::network::SharedSwitch;
use crate::copy::StagingPool;
use crate::error::{ErrorKind, Result};
use crate::kv::{KvCache, KvLayout, KvRegion};
use crate::memory::{Buffer, Device, Locality, Pool, Span};
use crate::ops::counters::Gauges;
use crate::ops::limits::INTERNAL_OPERATIONS;
use crate::ops::{Command, Counters, Endpoint, Notice, Ops};
use crate::relay::context::ActiveOps;
use crate::relay::endpoint::core::EndpointCore;
use crate::relay::endpoint::forms::Forms;
use crate::relay::endpoint::inbox::RelayInbox;
use crate::relay::link::PerPool;
use crate::relay::links::Links;
use crate::relay::parcel::claimants::LiveClaimants;
use crate::relay::parcel::owner::ParcelOwner;
use crate::relay::parcel::pools::Pools;
use crate::relay::scan::ScanPolicy;
use crate::relay::service::Relay;
use crate::relay::short::sole_link::SolePoll;
use crate::relay::to_endpoint::EndpointMailbox;
use crate::relay::transport::nixl::agent::{AgentState, SharedAgent};
use crate::relay::transport::nixl::core::NixlCore;
use crate::relay::transport::nixl::link::agent_name;
use crate::relay::transport::nixl::to_control::ToNixlControl;
use crate::relay::transport::shm::control::ToControl;
use crate::relay::wire::features::Features;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::packet::EndpointProfile;
use crate::relay::wire::parcel_table::ParcelTable;
use crate::resources::Resources;
use crate::sys::cpu::CpuMask;
use crate::sys::poll::Waker;
use crate::sys::{NEVER, now_ns, random};
use crate::threads::Mailbox;

pub(super) const OPERATIONS: usize = 12;
pub(super) const PEER_TIMEOUT_NS: u64 = 1_000_000_000;
/// The shape of each cache. Every operation has blocks of its own.
pub(super) const LAYERS: usize = 2;
pub(super) const BLOCKS_PER_OPERATION: usize = 2;
pub(super) const PIECE_BYTES: usize = 1280;
const LAYER_BYTES: usize = OPERATIONS * BLOCKS_PER_OPERATION * PIECE_BYTES;
/// What a buffer holds while no operation has it.
pub(super) const CANARY: u8 = 0xee;
const ON_HOST: Locality = Locality { gpu: None, numa_node: None };

#[derive(Clone, Copy, Debug)]
pub(super) struct NodeSettings {
    pub(super) pool_bytes: usize,
    pub(super) quota_percent: usize,
    pub(super) max_message_bytes: usize,
    pub(super) has_nixl: bool,
    /// Whether NIXL can reach the caller's memory.
    pub(super) is_registered: bool,
    /// Whether peers on its host may map its cache.
    pub(super) is_direct: bool,
    pub(super) features: Features,
    /// Whether passes are partial from two links or gets on, as they are among many.
    pub(super) scans_in_parts: bool,
    /// Without it, small messages are full operations from their start, as they are among many links.
    pub(super) has_short_path: bool,
}

/// How an operation has begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    SoleLink,
    Short,
    Full,
}

pub(super) struct Node {
    /// First, so that its agent drops before the memory that it has registered.
    pub(super) relay: Relay,
    pub(super) lane: Resources,
    pub(super) settings: NodeSettings,
    pub(super) core: EndpointMailbox,
    pub(super) profile: EndpointProfile,
    pub(super) table: ParcelTable,
    pub(super) pool: (Span, Fd),
    pub(super) claimants: Arc<LiveClaimants>,
    pub(super) gauges: Gauges,
    pub(super) shm_control: Arc<Mailbox<ToControl>>,
    pub(super) nixl: Option<(Arc<SharedAgent>, Arc<Mailbox<ToNixlControl>>)>,
    pub(super) cache: KvCache,
    /// The cache, and then a buffer for each operation.
    memory: Span,
    _allocation: Buffer,
}

impl Node {
    pub(super) fn new(settings: NodeSettings, switch: &SharedSwitch) -> Result<Self> {
        let NodeSettings { pool_bytes, quota_percent, .. } = settings;
        let (incarnation, slots) = (random::seed()?, OPERATIONS + INTERNAL_OPERATIONS);
        let profile =
            EndpointProfile { incarnation, slots, pool_bytes, device_pool_bytes: 0, quota_percent, gpu: [0; 16] };
        let len = LAYERS * LAYER_BYTES + OPERATIONS * settings.max_message_bytes;
        let allocation =
            if settings.is_direct { Buffer::shareable(Device::Cpu, len) } else { Buffer::zeroed(Device::Cpu, len) }?;
        let memory = allocation.span()?;
        with_bytes(memory, |bytes| bytes.fill(CANARY));
        let region = |layer| {
            let base = (memory.address + layer * LAYER_BYTES) as *mut u8;
            KvRegion::new(base, PIECE_BYTES, PIECE_BYTES, LAYER_BYTES / PIECE_BYTES).layer(layer as u32)
        };
        let cache =
            KvCache::register(&KvLayout::new(Device::Cpu, (0..LAYERS).map(region))?.direct(settings.is_direct), None)?;

        let mut lane =
            Resources::new(Ops::new(OPERATIONS, 0, Counters::new(Device::Cpu, None)?)?, None, CpuMask::current())?;
        let (waker, endpoint) = (Arc::new(Waker::new()?), Endpoint::new(0));
        let (inbox, shm_control) = (Arc::new(RelayInbox::new(&waker)), Arc::new(Mailbox::new(waker.clone())));
        let (table, (pool, pool_fd)) =
            (ParcelTable::private(slots)?, Pool::in_host(pool_bytes, slots, ON_HOST, false)?);
        let (pool_span, gauges) = (pool.span, Gauges::new(&lane.ops.counters, 0));
        let pools = Pools::new(pool, None, PerPool::quotas(&profile), gauges.clone());
        let forms = Forms::new(ParcelOwner::new(incarnation, table.clone(), pools, false)?)?;
        let claimants = forms.owner.claimants.clone();
        let open_nixl = || open_nixl(&settings, profile, [pool_span, memory], switch, &waker);
        let nixl_core = settings.has_nixl.then(open_nixl).transpose()?;
        let nixl = nixl_core.as_ref().map(|core| (core.agent.clone(), core.control.clone()));
        let mut links = Links::new(endpoint, shm_control.clone(), table.clone());
        if settings.scans_in_parts {
            links.scans = ScanPolicy { min_items: 1, ns_per_item: 1_000_000, ..ScanPolicy::default() };
        }
        inbox.post_opened(endpoint, EndpointCore::new(links, ActiveOps::new(slots)?, forms, nixl_core));
        let (core, mut relay, pool) = (inbox.mailbox_of(endpoint), Relay::new(inbox), (pool_span, pool_fd));
        relay.read_mail(&mut lane);
        let _allocation = allocation;
        Ok(Self {
            relay,
            lane,
            settings,
            core,
            profile,
            table,
            pool,
            claimants,
            gauges,
            shm_control,
            nixl,
            cache,
            memory,
            _allocation,
        })
    }

    /// As a lane's core does it.
    pub(super) fn submit(&mut self, command: &Command) -> Way {
        let (relay, lane) = (&mut self.relay, &mut self.lane);
        if self.settings.has_short_path {
            if lane.ops.next_deadline_ns() == NEVER {
                relay.try_sole_link(lane, command);
            }
            // SAFETY: the buffer is the operation's own, and lives as long as the relay.
            unsafe {
                if relay.start_on_sole_link(lane, command) {
                    return Way::SoleLink;
                } else if relay.start_short(lane, command, command.generation.is_multiple_of(2)) {
                    return Way::Short;
                }
            }
        }
        self.lane.begin(command);
        // SAFETY: as above.
        unsafe { self.relay.start(&mut self.lane, command) };
        self.lane.ops.set_timeout(command.op, command.timeout_ns);
        Way::Full
    }

    /// As a caller's `poll` does it.
    pub(super) fn poll(&mut self) {
        let polled =
            if self.core.lane.is_empty() { self.relay.poll_sole_link(&mut self.lane) } else { SolePoll::Unknown };
        match polled {
            SolePoll::Done(done) => self.lane.ops.notices.push_back(Notice::Done(done)),
            SolePoll::Nothing => {}
            SolePoll::Unknown => drop(self.pass()),
        }
    }

    /// As a lane's core does it.
    pub(super) fn pass(&mut self) -> bool {
        let mut worked = self.relay.read_mail(&mut self.lane) | self.relay.pass(&mut self.lane);
        if self.lane.ops.next_deadline_ns() <= now_ns() {
            self.relay.catch_up(&mut self.lane);
            worked = true;
        }
        while let Some(op) = self.lane.ops.pop_overdue(now_ns()) {
            self.relay.abort(&mut self.lane, op, ErrorKind::TimedOut);
        }
        worked
    }

    /// The pass that a lane makes before it sleeps.
    pub(super) fn last_pass(&mut self) -> bool {
        self.relay.arm(&mut self.lane);
        let worked = self.pass();
        self.relay.disarm();
        worked
    }

    /// The first `len` bytes of an operation's buffer.
    pub(super) fn buffer(&self, op: u16, len: usize) -> Span {
        let offset = LAYERS * LAYER_BYTES + usize::from(op) * self.settings.max_message_bytes;
        self.memory.part(offset, len).expect("the message fits in its buffer")
    }

    /// An operation's blocks in one layer.
    pub(super) fn blocks(&self, op: u16, layer: usize) -> Span {
        let len = BLOCKS_PER_OPERATION * PIECE_BYTES;
        self.memory.part(layer * LAYER_BYTES + usize::from(op) * len, len).expect("the cache has the blocks")
    }
}

/// The staging buffers are few and small, so that reads wait for them and come in pieces.
fn open_nixl(
    settings: &NodeSettings,
    profile: EndpointProfile,
    [pool, callers_memory]: [Span; 2],
    switch: &SharedSwitch,
    waker: &Arc<Waker>,
) -> Result<Box<NixlCore>> {
    let staging = StagingPool::new(6, settings.max_message_bytes.next_multiple_of(32 << 10) / 8, ON_HOST)?;
    let (ranges, nixl, features) = (Default::default(), Vec::new(), settings.features);
    let metadata = Metadata { profile, secret: [1; 16], gpu: 0, pool_address: pool.address, ranges, nixl, features };
    let network = switch.add_agent(agent_name(profile.incarnation));
    let mut state = AgentState::new(network, metadata, usize::MAX, Arc::new(Mailbox::new(waker.clone())));
    for span in [pool, staging.span()].into_iter().chain(settings.is_registered.then_some(callers_memory)) {
        // SAFETY: a node drops its relay, and with it the agent, before any of them.
        unsafe { state.register(span) }?;
    }
    NixlCore::new(staging, state, false, PEER_TIMEOUT_NS)
}
