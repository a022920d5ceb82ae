//! The bulk traffic: KV blocks that a lane keeps pulling or copying.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Result, bail, ensure};
use spinlane::{Blocks, Buffer, Device, Event, Idle, KvCache, KvLayout, KvShape, LaneConfig, Offer, Options};

use super::Case;
use crate::harness::pin;
use crate::relay::Pair;
use crate::relay::link::Link;

/// 128 MiB: 64 blocks of a model with 32 layers.
const SHAPE: KvShape = KvShape { block_count: 64, piece_bytes: 32 << 10 };
const LAYERS: u32 = 32;
const PAGE_BYTES: usize = 4096;
const KEY: &[u8] = b"cache";
/// Tokens.
pub(super) const SMALL: u64 = 0;
const BULK: u64 = 1;

/// A link whose first process may keep filling its cache, from the second's or from another of its own.
pub(super) struct LoadedLink {
    pub(super) link: Link,
    cache: KvCache,
    local_source: Option<KvCache>,
    ids: Vec<u32>,
    is_loaded: bool,
    is_moving: bool,
    moved_bytes: u64,
    _memory: Vec<Buffer>,
}

impl LoadedLink {
    pub(super) fn new(pair: &Pair<'_>, device: Device, case: Case) -> Result<Self> {
        let mut memory = Vec::new();
        let mut link = Link::new(pair, &LaneConfig::new().device(device).idle(Idle::Spin))?;
        let mut new_cache = || {
            let mut buffer = Buffer::zeroed(device, SHAPE.block_count * LAYERS as usize * 2 * SHAPE.piece_bytes)?;
            // Pages of zeros that were never written would all be one page.
            buffer.as_mut_slice().unwrap_or_default().iter_mut().step_by(PAGE_BYTES).for_each(|byte| *byte = 1);
            let layout = KvLayout::contiguous(device, buffer.as_ptr(), LAYERS, SHAPE)?;
            memory.push(buffer);
            // SAFETY: the memory outlives the lane, and nothing else touches it.
            unsafe { link.lane.register(&layout) }
        };
        let (cache, local_source) =
            (new_cache()?, (case == Case::Copies && pair.is_sender).then(new_cache).transpose()?);
        let ids: Vec<u32> = (0..SHAPE.block_count as u32).rev().collect();
        if !pair.is_sender {
            // It stays open for the whole case.
            link.lane.offer(BULK, link.endpoint, KEY, &Offer::new(&cache, &ids), &Options::new())?;
        }
        Ok(Self { link, cache, local_source, ids, is_loaded: false, is_moving: false, moved_bytes: 0, _memory: memory })
    }

    /// Says whether a small operation has completed.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> Result<bool> {
        if self.is_loaded && !std::mem::replace(&mut self.is_moving, true) {
            let (link, blocks) = (&mut self.link, Blocks::new(&self.ids, &self.ids));
            match &self.local_source {
                Some(source) => link.lane.copy_blocks(BULK, source, &self.cache, &blocks, &link.options)?,
                None => link.lane.pull(BULK, link.peer, KEY, &self.cache, &blocks, &link.options)?,
            };
        }
        match self.link.lane.poll()? {
            Some(Event::Completed(done)) => {
                done.error().map_or(Ok(()), Err)?;
                if done.token == BULK {
                    (self.is_moving, self.moved_bytes) = (false, self.moved_bytes + done.len as u64);
                }
                Ok(done.token == SMALL)
            }
            Some(Event::PeerLeft { reason, .. }) => bail!(reason),
            _ => Ok(false),
        }
    }

    pub(super) fn complete(&mut self) -> Result<()> {
        while !self.poll()? {}
        Ok(())
    }

    /// Lets the blocks in flight arrive, turns the load on or off, and returns the bytes that it has moved.
    pub(super) fn set_load(&mut self, is_loaded: bool) -> Result<u64> {
        self.is_loaded = false;
        while self.is_moving {
            self.poll()?;
        }
        self.is_loaded = is_loaded;
        Ok(self.moved_bytes)
    }
}

/// What the two threads of a process share.
#[derive(Default)]
pub(super) struct ThreadFlags {
    is_wanted: AtomicBool,
    is_moving: AtomicBool,
    is_over: AtomicBool,
    moved_bytes: AtomicU64,
}

/// Ends the other thread, or its wait, however this one ends.
pub(super) struct StopOnDrop<'a>(pub(super) &'a ThreadFlags);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::SeqCst);
    }
}

impl ThreadFlags {
    pub(super) fn drive(&self, link: &mut LoadedLink, core: usize) -> Result<()> {
        let _stop = StopOnDrop(self);
        pin(core)?;
        while !self.is_over.load(Ordering::SeqCst) {
            link.is_loaded = self.is_wanted.load(Ordering::SeqCst);
            link.poll()?;
            self.moved_bytes.store(link.moved_bytes, Ordering::SeqCst);
            self.is_moving.store(link.is_loaded || link.is_moving, Ordering::SeqCst);
        }
        Ok(())
    }

    /// As [`LoadedLink::set_load`], for the thread that drives.
    pub(super) fn set_load(&self, is_wanted: bool) -> Result<u64> {
        self.is_wanted.store(is_wanted, Ordering::SeqCst);
        while self.is_moving.load(Ordering::SeqCst) != is_wanted {
            ensure!(!self.is_over.load(Ordering::SeqCst), "the bulk traffic has failed");
        }
        Ok(self.moved_bytes.load(Ordering::SeqCst))
    }
}
