//! Starting an endpoint's NIXL side, and what the lane's caller keeps of it.

#![expect(unsafe_code, reason = "callers vouch for the memory that is registered here")]

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::Receiver;
use spinlane_ring::parcel::{ParcelId, Sighting};

use super::agent::{AgentState, SharedAgent};
use super::agent_thread::AgentThread;
use super::config::NixlConfig;
use super::control::{NixlControl, NixlControlSettings};
use super::core::NixlCore;
use super::link::agent_name;
use super::liveness::HEARTBEAT_NS;
use super::network::Network;
use super::read_threads::{MAX_THREADS, ReadThreads};
use super::reads::{STAGING_BUFFER_BYTES, STAGING_BUFFERS};
use super::rendezvous::{MetadataListener, secret};
use super::to_control::ToNixlControl;
use crate::copy::StagingPool;
use crate::error::{Error, ErrorKind, Result, check_range};
use crate::memory::{Locality, Region, Span};
use crate::relay::to_endpoint::{EndpointMailbox, ToEndpoint};
use crate::relay::transport::shm::control::ToControl;
use crate::relay::wire::features::Features;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::packet::EndpointProfile;
use crate::relay::wire::parcel_table::{ParcelTable, space};
use crate::relay::wire::ranges::RegisteredRanges;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::Context;
use crate::sys::nixl::{Agent, may_wait_for_peers};
use crate::sys::poll::Waker;
use crate::sys::{duration_ns, now_ns, random};
use crate::threads::Mailbox;

const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long closing waits for a worker to say goodbye for it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// Pinning much more for a NIC in one call could take so long that peers would miss our heartbeats.
const MAX_HOST_REGISTRATION_BYTES: usize = 2 << 30;

pub(crate) struct NixlFront {
    core: EndpointMailbox,
    agent: Arc<SharedAgent>,
    control: Arc<Mailbox<ToNixlControl>>,
    thread: Option<JoinHandle<()>>,
    ranges: Arc<RegisteredRanges>,
    /// The endpoint's pools and staging buffers.
    own_ranges: Arc<RegisteredRanges>,
    peer_timeout_ns: u64,
    /// The endpoint's own, to see which puts are whole.
    table: ParcelTable,
    pool_address: usize,
    /// None unless NIXL is to reach its memory.
    gpu: Option<&'static Context>,
    closed: Receiver<()>,
}

/// The endpoint that is being opened.
pub(crate) struct OpenArguments {
    pub(crate) core: EndpointMailbox,
    pub(crate) shm_control: Arc<Mailbox<ToControl>>,
    pub(crate) profile: EndpointProfile,
    pub(crate) table: ParcelTable,
    pub(crate) pool: Span,
    pub(crate) device_pool: Option<Span>,
    pub(crate) locality: Locality,
    pub(crate) gpu_direct: bool,
    pub(crate) cores: CpuMask,
    pub(crate) max_peers: usize,
    pub(crate) listener: Option<MetadataListener>,
}

impl NixlFront {
    /// # Safety
    /// The pools outlive the `NixlCore`.
    pub(crate) unsafe fn open(arguments: OpenArguments, config: &NixlConfig) -> Result<(Self, Box<NixlCore>)> {
        let OpenArguments { core, profile, table, pool, locality, gpu_direct, cores, .. } = arguments;
        if config.peer_timeout < MIN_PEER_TIMEOUT {
            return Err(Error::invalid(format!(
                "peer_timeout is {:?}, but must be at least {MIN_PEER_TIMEOUT:?}",
                config.peer_timeout
            )));
        }
        let token = config.token_or_default()?;
        let (gpu, peer_timeout_ns) = (locality.gpu, duration_ns(Some(config.peer_timeout)));
        let staging = StagingPool::new(STAGING_BUFFERS, STAGING_BUFFER_BYTES, locality)?;
        let network = open_network(config, profile.incarnation, gpu, &cores)?;
        let metadata = Metadata {
            profile,
            secret: secret()?,
            gpu: gpu.map_or(0, |gpu| gpu.ordinal),
            pool_address: pool.address,
            ranges: RegisteredRanges::default(),
            nixl: Vec::new(),
            features: Features::OURS.with(Features::GPU_DIRECT, config.offers_gpu_direct(locality)),
        };
        let waker = Arc::new(Waker::new()?);
        let control = Arc::new(Mailbox::new(waker.clone()));
        let mut state = AgentState::new(network, metadata, arguments.max_peers, control.clone());
        for span in [pool, staging.span()].into_iter().chain(arguments.device_pool.filter(|_| gpu_direct)) {
            // SAFETY: the `NixlCore` shuts the agent before the staging buffers, or the pools, are freed.
            unsafe { state.register(span) }?;
        }
        state.encoded_metadata()?;
        let ranges = Arc::new(state.metadata.ranges.clone());
        let mut nixl_core = NixlCore::new(staging, state, gpu_direct, peer_timeout_ns)?;
        let (agent, (closed_signal, closed)) = (nixl_core.agent.clone(), crossbeam::channel::bounded(0));
        nixl_core.closed_signal = Some(closed_signal);
        let thread = NixlControl::new(NixlControlSettings {
            core: core.clone(),
            agent: agent.clone(),
            mailbox: control.clone(),
            waker,
            shm_control: arguments.shm_control,
            listener: arguments.listener,
            token,
            peer_timeout_ns,
            locality,
            cores,
        })?;
        let (thread, gpu) = (Some(cores.spawn("spinlane-nixl", move || thread.run())?), gpu.filter(|_| gpu_direct));
        let (own_ranges, pool_address) = (ranges.clone(), pool.address);
        let front = Self {
            core,
            agent,
            control,
            thread,
            ranges,
            own_ranges,
            peer_timeout_ns,
            table,
            pool_address,
            gpu,
            closed,
        };
        Ok((front, nixl_core))
    }

    pub(crate) fn metadata(&self) -> Result<Vec<u8>> {
        Ok(self.agent.with(AgentState::encoded_metadata)?.to_vec())
    }

    /// Registers memory, and keeps the region that it lies in if that is given.
    ///
    /// # Safety
    /// Otherwise it stays mapped until it has been unregistered or the endpoint has closed.
    pub(crate) unsafe fn register(&mut self, span: Span, region: Option<&Arc<Region>>) -> Result<()> {
        if self.ranges.covers(span) || (span.on_gpu && self.gpu.is_none()) {
            return Ok(());
        }
        self.agent.with(|state| {
            // It is kept even if only a part can be registered.
            state.regions.extend(region.map(|region| (region.id, region.clone())));
            // SAFETY: the caller vouches for it.
            let result = unsafe { register_in_parts(state, span, self.gpu) };
            self.ranges = Arc::new(state.metadata.ranges.clone());
            self.core.post(ToEndpoint::Registered(self.ranges.clone()));
            result
        })
    }

    pub(crate) fn is_registered(&self, span: Span) -> bool {
        self.ranges.covers(span)
    }

    /// Where in registered host memory the put of `source` lies, if all of it is there by now.
    pub(crate) fn whole_at(&self, id: ParcelId, source: Span) -> Option<usize> {
        let descriptor = self.table.descriptor(id.slot);
        let Sighting::Open { placement: Some(placement), .. } = descriptor.inspect(id) else { return None };
        if descriptor.written() != Some(source.len as u64) || !descriptor.is_intact(id) {
            return None;
        }
        match placement.space {
            space::HOST_POOL => Some(self.pool_address + placement.offset as usize),
            space::FIRST_REGION.. if !source.on_gpu && self.ranges.covers(source) => Some(source.address),
            _ => None,
        }
    }

    /// Gives the lane's core time to send what it owes and to say goodbye.
    pub(crate) fn await_goodbye(self) {
        let _ = self.closed.recv_timeout(CLOSE_TIMEOUT);
    }
}

/// Makes the endpoint's agent, and the threads that go with it.
fn open_network(
    config: &NixlConfig,
    incarnation: u64,
    gpu: Option<&'static Context>,
    cores: &CpuMask,
) -> Result<Box<dyn Network>> {
    check_range("threads", config.threads, 0..=MAX_THREADS)?;
    let (backend, parameters) = (config.backend.trim(), config.all_parameters());
    let may_wait = may_wait_for_peers(backend, &parameters);
    if may_wait && config.threads > 0 {
        return Err(Error::invalid("threads for NIXL need its UCX backend, with UCX_TCP_CONN_NB left on"));
    }
    let make_agent = |incarnation| Agent::new(&agent_name(incarnation), backend, &parameters, gpu);
    let agent = make_agent(incarnation)?;
    Ok(match config.threads {
        0 if may_wait => Box::new(AgentThread::start(agent, cores)?),
        0 => Box::new(agent),
        threads => {
            let readers = (0..threads).map(|_| make_agent(random::seed()?)).collect::<Result<_>>()?;
            Box::new(ReadThreads::start(agent, readers, cores)?)
        }
    })
}

/// The steps of unregistering, in their order. The lane's caller drives its lane between them.
impl NixlFront {
    /// Asks the core to stop using the ranges in `span`. None if there are none.
    pub(crate) fn begin_unregistering(&self, span: Span) -> Result<Option<Receiver<bool>>> {
        let ranges = self.ranges.overlapping(span);
        if !self.own_ranges.overlapping(span).is_empty() {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "the endpoint's own pools cannot be unregistered"));
        }
        if let Some(Span { address, len, .. }) =
            ranges.iter().map(|range| range.span).find(|&range| !span.contains(range))
        {
            return Err(Error::invalid(format!(
                "{len} bytes at {address:#x} were registered together, so they can only be unregistered together"
            )));
        }
        if ranges.is_empty() {
            return Ok(None);
        }
        if self.agent.with(|state| Ok(state.is_linked_with_first_release()))? {
            let text = "a peer over NIXL is of a release that cannot be told of unregistered memory; close it first";
            return Err(Error::fixed(ErrorKind::Incompatible, text));
        }
        let (answer, is_unused) = crossbeam::channel::bounded(1);
        self.core.post(ToEndpoint::StopUsing(span, answer));
        Ok(Some(is_unused))
    }

    /// The core has agreed. This has it send its peers the ranges that are left.
    pub(crate) fn withdraw(&mut self, span: Span) -> Result<()> {
        self.agent.with(|state| {
            state.withdraw(span);
            self.ranges = Arc::new(state.metadata.ranges.clone());
            self.core.post(ToEndpoint::Registered(self.ranges.clone()));
            Ok(())
        })
    }

    /// How long peers have to confirm.
    pub(crate) fn peer_timeout_ns(&self) -> u64 {
        self.peer_timeout_ns
    }

    /// Lets go of `span`, unless peers may still read it. Returns how many may.
    pub(crate) fn finish_unregistering(&self, span: Span, must_announce: bool) -> Result<usize> {
        // Freeing is slow, so these are dropped outside the lock.
        let mut regions = Vec::new();
        self.agent.with(|state| {
            if state.withdrawn.iter().any(|range| range.span.overlaps(span)) {
                state.poll();
                if let unconfirmed @ 1.. = state.count_unconfirmed(must_announce) {
                    return Ok(unconfirmed);
                }
                state.unregister_withdrawn()?;
            }
            regions.extend(state.regions.values().filter(|region| span.contains(region.memory.span())).cloned());
            regions.iter().for_each(|region| drop(state.regions.remove(&region.id)));
            Ok(0)
        })
    }
}

/// # Safety
/// The memory stays mapped until it is unregistered or the agent is shut.
unsafe fn register_in_parts(state: &mut AgentState, mut rest: Span, gpu: Option<&Context>) -> Result<()> {
    let mut heartbeat_at_ns = now_ns() + HEARTBEAT_NS;
    while rest.len > 0 {
        let len = match gpu.filter(|_| rest.on_gpu) {
            Some(gpu) => gpu.registrable_len(rest.address, rest.len)?,
            None => rest.len.min(MAX_HOST_REGISTRATION_BYTES),
        };
        // SAFETY: the caller vouches for it.
        unsafe { state.register(Span { len, ..rest }) }?;
        (rest.address, rest.len) = (rest.address + len, rest.len - len);
        // No other thread can have the agent meanwhile.
        if now_ns() >= heartbeat_at_ns {
            state.poll();
            state.send_heartbeats();
            heartbeat_at_ns = now_ns() + HEARTBEAT_NS;
        }
    }
    Ok(())
}

impl Drop for NixlFront {
    fn drop(&mut self) {
        self.control.post(ToNixlControl::Stop);
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
        self.agent.shut();
    }
}
