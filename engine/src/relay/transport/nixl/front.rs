//! Starting an endpoint's NIXL side, and what the lane's caller keeps of it.

#![expect(unsafe_code, reason = "callers vouch for the memory that is registered here")]

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::Receiver;
use spinlane_ring::parcel::{ParcelId, Sighting};

use super::agent::{AgentState, SharedAgent};
use super::config::NixlConfig;
use super::control::{NixlControl, NixlControlSettings};
use super::core::NixlCore;
use super::link::agent_name;
use super::reads::{STAGING_BUFFER_BYTES, STAGING_BUFFERS};
use super::rendezvous::{MetadataListener, secret};
use super::to_control::ToNixlControl;
use crate::copy::StagingPool;
use crate::error::{Error, Result};
use crate::memory::{Locality, Region, Span};
use crate::relay::to_endpoint::{EndpointMailbox, ToEndpoint};
use crate::relay::transport::shm::control::ToControl;
use crate::relay::wire::features::Features;
use crate::relay::wire::metadata::Metadata;
use crate::relay::wire::packet::EndpointProfile;
use crate::relay::wire::parcel_table::{ParcelTable, space};
use crate::relay::wire::ranges::RegisteredRanges;
use crate::sys::cpu::CpuMask;
use crate::sys::cuda::{Context, Residence};
use crate::sys::duration_ns;
use crate::sys::nixl::Agent;
use crate::sys::poll::Waker;
use crate::threads::Mailbox;

const MIN_PEER_TIMEOUT: Duration = Duration::from_secs(1);
/// How long closing waits for a worker to say goodbye for it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct NixlFront {
    core: EndpointMailbox,
    agent: Arc<SharedAgent>,
    control: Arc<Mailbox<ToNixlControl>>,
    thread: Option<JoinHandle<()>>,
    ranges: Arc<RegisteredRanges>,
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
        let network =
            Agent::new(&agent_name(profile.incarnation), config.backend.trim(), &config.all_parameters(), gpu)?;
        let metadata = Metadata {
            profile,
            secret: secret()?,
            gpu: gpu.map_or(0, |gpu| gpu.ordinal),
            pool_address: pool.address,
            ranges: RegisteredRanges::default(),
            nixl: Vec::new(),
            features: Features::OURS,
        };
        let waker = Arc::new(Waker::new()?);
        let control = Arc::new(Mailbox::new(waker.clone()));
        let mut state = AgentState::new(Box::new(network), metadata, arguments.max_peers, control.clone());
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
            cores,
        })?;
        let (thread, gpu) = (Some(cores.spawn("spinlane-nixl", move || thread.run())?), gpu.filter(|_| gpu_direct));
        Ok((Self { core, agent, control, thread, ranges, table, pool_address: pool.address, gpu, closed }, nixl_core))
    }

    pub(crate) fn metadata(&self) -> Result<Vec<u8>> {
        Ok(self.agent.with(AgentState::encoded_metadata)?.to_vec())
    }

    /// Registers memory, and keeps the region that it lies in if that is given.
    ///
    /// # Safety
    /// Otherwise it stays mapped until the endpoint has closed.
    pub(crate) unsafe fn register(&mut self, span: Span, region: Option<&Arc<Region>>) -> Result<()> {
        if self.ranges.covers(span) || (span.on_gpu && self.gpu.is_none()) {
            return Ok(());
        }
        self.agent.with(|state| {
            state.regions.extend(region.cloned());
            let mut rest = span;
            let mut register_next = |rest: &mut Span| {
                // A registration of GPU memory cannot span allocations.
                let len = match self.gpu.filter(|_| rest.on_gpu).map(|gpu| gpu.locate(rest.address)).transpose()? {
                    Some((Residence::Gpu(_), allocation)) => rest.len.min(allocation.end - rest.address),
                    Some(_) => {
                        return Err(Error::invalid(format!("the address {:#x} is not GPU memory", rest.address)));
                    }
                    None => rest.len,
                };
                // SAFETY: the caller vouches for it.
                unsafe { state.register(Span { len, ..*rest }) }?;
                (rest.address, rest.len) = (rest.address + len, rest.len - len);
                Ok(())
            };
            let mut result = Ok(());
            while rest.len > 0 && result.is_ok() {
                result = register_next(&mut rest);
            }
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

impl Drop for NixlFront {
    fn drop(&mut self) {
        self.control.post(ToNixlControl::Stop);
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
        self.agent.shut();
    }
}
