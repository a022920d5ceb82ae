//! Loads from the host's KV cache, and stores to it.

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Completion, Lane, Operation, Options};
use crate::cache::{Client, Entries};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{ChunkMove, KvCache, MemoryKind};
use crate::memory::Span;
use crate::ops::{Action, Flags, Subject};

/// Copies between a registered cache and the [host's KV cache](crate::cache).
///
/// Only wrong arguments are refused. Whatever depends on the daemon is in the completion:
///
/// | Status | Means |
/// |---|---|
/// | `Stale` | A load has missed: one of its entries is not there |
/// | `Full` | A store has found no room for some of its entries. It has stored the others |
/// | `Mismatch` | The namespace holds blocks of another layout or fingerprint |
/// | `Unreachable` | No daemon listens, or it has stopped answering |
/// | `PeerGone` | The daemon went away during the operation |
///
/// The copy can wait [`after`](Options::after) a stream. No stream can wait for it, since it may yet fail.
impl Lane {
    /// Stores blocks, each as one entry with all the layers of its group. Every other copy may overtake it.
    ///
    /// It succeeds once the entries are visible. Its `len` is the bytes copied, which leaves out the entries that
    /// were there. One store may take half of the cache's capacity at most.
    pub fn store_blocks(
        &mut self,
        token: u64,
        client: &Client,
        cache: &KvCache,
        entries: &Entries<'_>,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_chunks(ChunkMove::Store, client, cache, entries, options)?;
        // SAFETY: whoever registered the cache vouches for its memory.
        Ok(unsafe { self.0.submit_unowned(token, draft) }?)
    }

    /// [`store_blocks`](Self::store_blocks), waiting for its completion.
    pub fn store_blocks_blocking(
        &mut self,
        client: &Client,
        cache: &KvCache,
        entries: &Entries<'_>,
        options: &Options,
    ) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_chunks(ChunkMove::Store, client, cache, entries, options))
    }

    /// Loads entries into blocks, with the bytes copied as its `len`. It succeeds only if all of them were
    /// loaded. After a failure, the blocks may hold anything.
    pub fn load_blocks(
        &mut self,
        token: u64,
        client: &Client,
        cache: &KvCache,
        entries: &Entries<'_>,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_chunks(ChunkMove::Load, client, cache, entries, options)?;
        // SAFETY: whoever registered the cache vouches for its memory.
        Ok(unsafe { self.0.submit_unowned(token, draft) }?)
    }

    /// [`load_blocks`](Self::load_blocks), waiting for its completion.
    pub fn load_blocks_blocking(
        &mut self,
        client: &Client,
        cache: &KvCache,
        entries: &Entries<'_>,
        options: &Options,
    ) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_chunks(ChunkMove::Load, client, cache, entries, options))
    }
}

impl LaneState {
    fn draft_chunks(
        &mut self,
        way: ChunkMove,
        client: &Client,
        cache: &KvCache,
        entries: &Entries<'_>,
        options: &Options,
    ) -> Result<Draft> {
        self.check_alive()?;
        options.check_max_sms()?;
        cache.check_usable_on(self.slots.device)?;
        if options.then.is_some() {
            let text = "no stream can wait for a load or a store, since it may yet fail; wait for its completion";
            return Err(Error::fixed(ErrorKind::InvalidArgument, text));
        }
        let request = client.request(way, cache, entries)?;
        let mut draft = self.draft_planned(options, |plan, seen| {
            plan.select_for_chunks(way, cache, (entries.group, entries.layers.clone()), entries.ids, seen)?;
            plan.max_sms = options.max_sms;
            Ok((Action::Cache, Span { address: 0, len: plan.bytes, on_gpu: cache.memory_kind() == MemoryKind::Gpu }))
        })?;
        if options.is_background || way == ChunkMove::Store {
            draft.flag(Flags::BACKGROUND);
        }
        self.arguments(&draft).subject = Subject::Opaque(Box::new(request));
        Ok(draft)
    }
}
