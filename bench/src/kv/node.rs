//! A lane with one endpoint and one cache, as owners and readers have it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use spinlane::{
    Blocks, Completion, Device, Endpoint, EndpointConfig, Engine, Event, KvCache, Lane, LaneConfig, Offer, Options,
    Path, Peer,
};

use super::cache::Cache;
use super::{Job, PathKind};
use crate::harness::local_nixl;

/// Far longer than any step of a run takes.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
const MAX_OPERATIONS: usize = 32_768;
const MAX_PEERS: usize = 16_384;

/// A timeout is part of a request's cost. It is long, since a pull of the case `waiting` may wait for the whole run.
fn request_options() -> Options {
    Options::new().timeout(Duration::from_secs(3600))
}

/// What a reader needs in order to connect.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Contact {
    Address(String),
    Metadata(Vec<u8>),
}

pub(super) struct Node {
    /// First, so that it has stopped when the memory is freed.
    pub(super) lane: Lane,
    pub(super) endpoint: Endpoint,
    pub(super) registered: KvCache,
    pub(super) cache: Cache,
    path: PathKind,
    /// From 0 on, for as many blocks as the cache has.
    positions: Vec<u32>,
}

impl Node {
    /// Every setting that the job does not name is the default, but for two limits.
    pub(super) fn new(engine: &Engine, config: LaneConfig, job: Job, cache: Cache) -> Result<Self> {
        let device = cache.memory.device();
        let mut lane = engine.lane(&config.device(device).copy_threads(job.threads).max_operations(MAX_OPERATIONS))?;
        let mut config = EndpointConfig::new().max_peers(MAX_PEERS);
        if job.path == PathKind::Nixl {
            // One thread is the lane's own.
            let threads = if job.threads > 1 { job.threads } else { 0 };
            config = config.nixl(local_nixl().threads(threads));
        }
        let endpoint = lane.open(&config)?;
        // SAFETY: the cache outlives the lane, and its blocks are left alone while an operation has them.
        let registered = unsafe {
            if job.path == PathKind::Nixl {
                lane.register_memory(endpoint, cache.memory.as_ptr(), cache.memory.len(), device)?;
            }
            lane.register(&cache.layout()?.direct(job.path == PathKind::Direct))?
        };
        let positions = (0..cache.block_count as u32).collect();
        Ok(Self { lane, endpoint, registered, cache, path: job.path, positions })
    }

    pub(super) fn contact(&mut self) -> Result<Contact> {
        Ok(match self.path {
            PathKind::Nixl => Contact::Metadata(self.lane.metadata(self.endpoint)?),
            _ => Contact::Address(self.lane.endpoint_info(self.endpoint)?.address),
        })
    }

    pub(super) fn connect(&mut self, contact: &Contact) -> Result<Peer> {
        let options = Options::new().timeout(PATIENCE);
        Ok(match contact {
            Contact::Address(address) => self.lane.connect_blocking(self.endpoint, address, &options)?,
            Contact::Metadata(metadata) => {
                self.lane.connect_by_metadata_blocking(self.endpoint, metadata, &options.path(Path::Nixl))?
            }
        })
    }

    /// Each of these three calls has its key as its token.
    #[inline]
    pub(super) fn offer(&mut self, key: u64, ids: &[u32]) -> Result<()> {
        let offer = Offer::new(&self.registered, ids);
        self.lane.offer(key, self.endpoint, &key.to_le_bytes(), &offer, &request_options())?;
        Ok(())
    }

    /// Pulls a whole offer by the job's path.
    #[inline]
    pub(super) fn pull(&mut self, peer: Peer, key: u64, ids: &[u32]) -> Result<()> {
        let options = match self.path {
            PathKind::Direct => request_options().path(Path::Direct),
            PathKind::Pooled if self.cache.memory.device() == Device::Cpu => request_options().path(Path::HostSlot),
            PathKind::Pooled => request_options().path(Path::DeviceSlot),
            PathKind::Nixl => request_options(),
        };
        let blocks = Blocks::new(&self.positions[..ids.len()], ids);
        self.lane.pull(key, peer, &key.to_le_bytes(), &self.registered, &blocks, &options)?;
        Ok(())
    }

    #[inline]
    pub(super) fn release(&mut self, peer: Peer, key: u64) -> Result<()> {
        self.lane.release_lease(key, peer, &key.to_le_bytes(), &request_options())?;
        Ok(())
    }

    /// Waits for the next operation to succeed.
    #[inline]
    pub(super) fn complete(&mut self) -> Result<Completion> {
        loop {
            let event = self.lane.wait(Some(PATIENCE))?.context("an operation does not complete")?;
            if let Some(completion) = success_in(Some(event))? {
                return Ok(completion);
            }
        }
    }
}

/// The completion in an event, if there is one. A failed operation or a lost peer is an error.
#[inline]
pub(super) fn success_in(event: Option<Event>) -> Result<Option<Completion>> {
    match event {
        Some(Event::Completed(completion)) => Ok(completion.error().map_or(Ok(Some(completion)), Err)?),
        Some(Event::PeerLeft { reason, .. }) => bail!("a peer has left: {reason}"),
        _ => Ok(None),
    }
}
