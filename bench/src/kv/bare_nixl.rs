//! The floor over NIXL: one READ of all pieces, made from prepared lists as vLLM makes it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nixl_sys::{
    Agent, AgentConfig, MemType, NotificationMap, OptArgs, RegistrationHandle, XferDescList, XferDlistHandle, XferOp,
    XferStatus,
};
use spinlane::Device;

use super::cache::{Cache, PIECE_BYTES, Pairs, REGIONS};
use super::owner::Order;
use super::reader::Reader;
use crate::harness::spin_until;
use crate::nixl::floor::{Memory, engine_config};

/// NIXL's own 1,024 would leave the smaller reads to one thread.
const MIN_PIECES_PER_THREAD: usize = 128;

/// An agent that has registered a cache, which must outlive it.
pub(super) struct BareAgent {
    _registration: RegistrationHandle,
    agent: Agent,
}

impl BareAgent {
    pub(super) fn new(name: &str, cache: &Cache, threads: usize) -> Result<Self> {
        let agent = Agent::new_configured(name, &AgentConfig { enable_prog_thread: false, ..AgentConfig::default() })?;
        let (_, mut parameters) = agent.get_plugin_params("UCX")?;
        parameters.set("engine_config", &engine_config())?;
        if threads > 1 {
            parameters.set("num_threads", &threads.to_string())?;
            parameters.set("split_batch_size", &MIN_PIECES_PER_THREAD.to_string())?;
        }
        agent.create_backend("UCX", &parameters)?;
        let memory = Memory { address: cache.address() as usize, len: cache.memory.len(), device: Device::Cpu };
        let _registration = agent.register_memory(&memory, None).context("NIXL cannot register the cache")?;
        Ok(Self { _registration, agent })
    }

    pub(super) fn metadata(&self) -> Result<Vec<u8>> {
        Ok(self.agent.get_local_md()?)
    }

    /// Serves reads until one has ended.
    pub(super) fn await_notification(&self) -> Result<()> {
        let mut notifications = NotificationMap::new()?;
        Ok(spin_until(|| {
            let is_empty =
                self.agent.get_notifications(&mut notifications, None).and_then(|()| notifications.is_empty());
            is_empty.map(|is_empty| (!is_empty).then_some(())).transpose()
        })??)
    }
}

pub(super) struct BareReader {
    /// Every piece of the reader's cache, and of the owner's. They go before the agent.
    local: XferDlistHandle,
    remote: XferDlistHandle,
    agent: BareAgent,
    options: OptArgs,
    block_count: usize,
}

impl BareReader {
    /// The reader must outlive it.
    pub(super) fn new(reader: &Reader, threads: usize) -> Result<Self> {
        let cache = &reader.node.cache;
        let agent = BareAgent::new("reader", cache, threads)?;
        let (metadata, remote_address): (Vec<u8>, u64) = reader.tell(&Order::OpenBareNixl)?;
        let owner = agent.agent.load_remote_md(&metadata)?;
        let prepare = |name: &str, address: u64| {
            let mut list = XferDescList::new(MemType::Dram)?;
            for piece in 0..REGIONS * cache.block_count {
                list.add_desc(address as usize + piece * PIECE_BYTES, PIECE_BYTES, 0);
            }
            agent.agent.prepare_xfer_dlist(name, &list, None)
        };
        // The empty name stands for this agent.
        let (local, remote) = (prepare("", cache.address())?, prepare(&owner, remote_address)?);
        let mut options = OptArgs::new()?;
        options.set_has_notification(true)?;
        options.set_notification_message(b"read")?;
        Ok(Self { local, remote, agent, options, block_count: cache.block_count })
    }

    pub(super) fn time_read(&self, pairs: &Pairs) -> Result<Duration> {
        let [local, remote] = [&pairs.to, &pairs.from].map(|ids| {
            let pieces_of = |region| ids.iter().map(move |&id| (region * self.block_count + id as usize) as i32);
            (0..REGIONS).flat_map(pieces_of).collect::<Vec<_>>()
        });
        let (agent, start) = (&self.agent.agent, Instant::now());
        let read =
            agent.make_xfer_req(XferOp::Read, &self.local, &local, &self.remote, &remote, Some(&self.options))?;
        if agent.post_xfer_req(&read, None)? {
            let has_ended = |status: &Result<_, _>| !matches!(status, Ok(XferStatus::InProgress));
            spin_until(|| Some(agent.get_xfer_status(&read)).filter(has_ended))??;
        }
        Ok(start.elapsed())
    }
}
