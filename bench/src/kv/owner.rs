//! The owner's process, whose lane has a worker. Its first thread does as the reader tells it.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use spinlane::{Device, Engine, LaneConfig};

use super::cache::{Cache, PIECE_BYTES};
use super::node::Node;
use super::{Job, kernels};
use crate::harness::ControlSocket;
use crate::relay::gpu::while_busy;

/// What the reader tells the owner. Each is answered once, with `()` unless it says otherwise.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Offer each list of blocks, under the keys from this one on.
    Offer { first_key: u64, lists: Vec<Vec<u32>> },
    /// Wait for this many offers to succeed.
    AwaitOffers(usize),
    /// Answer with the cache's CUDA IPC handle.
    Export,
    /// Run kernels back to back from now on.
    StartKernels,
    /// Stop them, and answer with how many ran.
    StopKernels,
    /// Make a bare agent, and answer with its metadata and the cache's address.
    #[cfg(feature = "nixl")]
    OpenBareNixl,
    /// Answer, and then poll that agent until a read has notified it.
    #[cfg(feature = "nixl")]
    ServeBareNixl,
}

struct Owner<'a> {
    /// First, since it has registered the node's memory.
    #[cfg(feature = "nixl")]
    bare_nixl: Option<super::bare_nixl::BareAgent>,
    node: Node,
    reader: &'a ControlSocket,
    cores: &'a [usize],
}

/// The life of an owner, which first sends its contact, and is killed in the end.
pub(super) fn serve(
    reader: &ControlSocket,
    device: Device,
    job: Job,
    block_count: usize,
    cores: &[usize],
) -> Result<()> {
    let cache = Cache::filled(device, block_count, PIECE_BYTES)?;
    let mut node = Node::new(&Engine::new()?, LaneConfig::new().worker_on(cores[1]), job, cache)?;
    reader.send(&node.contact()?)?;
    Owner {
        #[cfg(feature = "nixl")]
        bare_nixl: None,
        node,
        reader,
        cores,
    }
    .obey()
}

impl Owner<'_> {
    /// Returns at `StopKernels`, before its answer.
    fn obey(&mut self) -> Result<()> {
        loop {
            match self.reader.recv()? {
                Order::Offer { first_key, lists } => {
                    (first_key..).zip(&lists).try_for_each(|(key, ids)| self.node.offer(key, ids))?;
                    self.reader.send(&())?;
                }
                Order::AwaitOffers(count) => {
                    (0..count).try_for_each(|_| self.node.complete().map(drop))?;
                    self.reader.send(&())?;
                }
                Order::Export => self.reader.send(&kernels::export(self.node.cache.address())?)?,
                Order::StartKernels => {
                    let Device::Cuda(ordinal) = self.node.cache.memory.device() else { bail!("there is no GPU") };
                    let core = self.cores[2.min(self.cores.len() - 1)];
                    let ((), kernels) = while_busy(ordinal, core, || self.reader.send(&()).and_then(|()| self.obey()))?;
                    self.reader.send(&kernels)?;
                }
                Order::StopKernels => return Ok(()),
                #[cfg(feature = "nixl")]
                Order::OpenBareNixl => {
                    let agent = self.bare_nixl.insert(super::bare_nixl::BareAgent::new("owner", &self.node.cache, 1)?);
                    self.reader.send(&(agent.metadata()?, self.node.cache.address()))?;
                }
                #[cfg(feature = "nixl")]
                Order::ServeBareNixl => {
                    let Some(agent) = &self.bare_nixl else { bail!("there is no bare agent") };
                    self.reader.send(&())?;
                    agent.await_notification()?;
                }
            }
        }
    }
}
