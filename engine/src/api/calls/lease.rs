//! The calls of the relay's lease form.

use std::time::Duration;

use crate::api::lane::LaneState;
use crate::api::submit::Draft;
use crate::api::{Completion, Lane, Operation, Options};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{Blocks, KvCache, MemoryKind, Plan};
use crate::memory::Span;
use crate::ops::limits::MAX_KEY_BYTES;
use crate::ops::{Action, Endpoint, LeaseOptions, Peer, Subject};
use crate::sys::duration_ns;

/// Blocks of a cache, for readers to [`pull`](Lane::pull).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Offer<'a> {
    cache: &'a KvCache,
    ids: Ids<'a>,
    readers: u32,
    layers_ready: u32,
    is_once: bool,
}

#[derive(Clone, Copy, Debug)]
enum Ids<'a> {
    FirstGroup(&'a [u32]),
    ByGroup(&'a [&'a [u32]]),
}

impl<'a> Offer<'a> {
    /// These blocks of group 0, with every layer ready, for one reader.
    pub fn new(cache: &'a KvCache, block_ids: &'a [u32]) -> Self {
        Self { cache, ids: Ids::FirstGroup(block_ids), readers: 1, layers_ready: u32::MAX, is_once: false }
    }

    /// The same with a list of blocks for each group, from group 0 on.
    pub fn by_group(cache: &'a KvCache, block_ids: &'a [&'a [u32]]) -> Self {
        Self { ids: Ids::ByGroup(block_ids), ..Self::new(cache, &[]) }
    }

    /// How many peers must release it before it completes, unless they [say](Options::readers) that they are more.
    pub fn readers(self, readers: u32) -> Self {
        Self { readers, ..self }
    }

    /// Only the layers below this one may be read, until [`offer_layers`](Lane::offer_layers) says more.
    pub fn layers_ready(self, layers_ready: u32) -> Self {
        Self { layers_ready, ..self }
    }

    /// Retires the key when the offer ends. A later pull then fails at once with `Stale`, rather than
    /// wait for the key's next offer, and a later offer fails with `KeyInUse`.
    pub fn once(self, is_once: bool) -> Self {
        Self { is_once, ..self }
    }
}

/// Leases: blocks of a KV cache, under a key of at most 192 bytes that both sides know.
impl Lane {
    /// Lets the endpoint's peers pull blocks. This lane answers them, so it must be polled.
    ///
    /// The offer completes when its readers have released it, with the bytes that they pulled as
    /// its `len`; until then the blocks' ready layers must not change. Its timeout is the length
    /// of the lease. A reader that dies counts as a release, and the offer then ends with `PeerGone`.
    pub fn offer(
        &mut self,
        token: u64,
        endpoint: Endpoint,
        key: &[u8],
        offer: &Offer<'_>,
        options: &Options,
    ) -> Result<Operation> {
        let Offer { cache, ids, readers, layers_ready, is_once } = *offer;
        if readers == 0 {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "an offer needs one reader at least"));
        }
        self.0.check_alive()?;
        self.0.front(endpoint)?.make_room_for(cache.exports())?;
        let (key, span) = (checked_key(key)?, self.0.check_lease(cache, options)?);
        let mut draft = self.0.draft_planned(options, |plan, _| {
            match ids {
                Ids::FirstGroup(ids) => plan.lease.offer(cache, &[ids]),
                Ids::ByGroup(groups) => plan.lease.offer(cache, groups),
            }?;
            set_gpu_share(plan, options);
            Ok((Action::Offer { endpoint, readers, layers_ready }, span))
        })?;
        self.0.set_lease_arguments(&mut draft, key, options);
        self.0.arguments(&draft).lease.is_once = is_once;
        // Only an offer that is accepted exposes the cache.
        if let Ok(front) = self.0.front(endpoint) {
            front.register_exports(cache.exports());
        }
        Ok(self.0.submit(token, draft))
    }

    /// Makes an offer's layers below `layers_ready` readable, [`after`](Options::after) the kernels
    /// that write them. It fails with `Stale` if the offer has ended.
    pub fn offer_layers(
        &mut self,
        token: u64,
        offer: Operation,
        layers_ready: u32,
        options: &Options,
    ) -> Result<Operation> {
        let action = Action::OfferLayers { offer: offer.op(), generation: offer.generation(), layers_ready };
        let draft = self.0.draft(action, Span::default(), options)?;
        Ok(self.0.submit(token, draft))
    }

    /// Copies blocks of the peer's offer into `cache`. The source ids of `blocks` are positions in
    /// the offer's list. It waits for the offer, and takes each layer as soon as it is ready.
    ///
    /// Between caches with [named dimensions](crate::KvView::dims) it copies the heads that both have, and
    /// counts positions in blocks of `cache`.
    ///
    /// It fails with `Stale` if the offer has expired, with `Mismatch` if the caches differ in
    /// fingerprint, dtype or shape, and with `InvalidArgument` if a position is past the offer's end.
    pub fn pull(
        &mut self,
        token: u64,
        peer: Peer,
        key: &[u8],
        cache: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_pull(peer, key, cache, blocks, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`pull`](Self::pull), waiting for its completion.
    pub fn pull_blocking(
        &mut self,
        peer: Peer,
        key: &[u8],
        cache: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Completion> {
        self.0.run(options, |state, options| state.draft_pull(peer, key, cache, blocks, options))
    }

    /// Keeps the peer's offer from expiring for `duration` from now.
    pub fn renew(
        &mut self,
        token: u64,
        peer: Peer,
        key: &[u8],
        duration: Duration,
        options: &Options,
    ) -> Result<Operation> {
        let draft = self.0.draft_ask(renewal(peer, duration), key, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`renew`](Self::renew), waiting for its completion.
    pub fn renew_blocking(&mut self, peer: Peer, key: &[u8], duration: Duration, options: &Options) -> Result<()> {
        self.0.run(options, |state, options| state.draft_ask(renewal(peer, duration), key, options)).map(drop)
    }

    /// Tells the peer that this reader is done with an offer, whether or not it has read any of
    /// it. It waits for the offer, and for the pulls under the same key that were made before.
    /// Pulls that are made after it wait for it, so they read the key's next offer.
    pub fn release_lease(&mut self, token: u64, peer: Peer, key: &[u8], options: &Options) -> Result<Operation> {
        let draft = self.0.draft_ask(Action::EndLease(peer), key, options)?;
        Ok(self.0.submit(token, draft))
    }

    /// [`release_lease`](Self::release_lease), waiting for its completion.
    pub fn release_lease_blocking(&mut self, peer: Peer, key: &[u8], options: &Options) -> Result<()> {
        self.0.run(options, |state, options| state.draft_ask(Action::EndLease(peer), key, options)).map(drop)
    }
}

fn renewal(peer: Peer, duration: Duration) -> Action {
    Action::Renew { peer, duration_ns: duration_ns(Some(duration)) }
}

/// Notes how much of the GPU the copies of an offer or a pull may take.
fn set_gpu_share(plan: &mut Plan, options: &Options) {
    (plan.max_sms, plan.is_background) = (options.max_sms, options.is_background);
}

fn checked_key(key: &[u8]) -> Result<Subject> {
    let too_long =
        |_| Error::limit(ErrorKind::InvalidArgument, "the limit of a key's length", key.len(), MAX_KEY_BYTES);
    key.try_into().map(Subject::Key).map_err(too_long)
}

impl LaneState {
    /// Checks what an offer and a pull have in common, and returns an empty span where the cache lies.
    fn check_lease(&self, cache: &KvCache, options: &Options) -> Result<Span> {
        cache.check_usable_on(self.slots.device)?;
        options.check_max_sms()?;
        if options.then.is_some() {
            return Err(Error::fixed(
                ErrorKind::InvalidArgument,
                "no stream can wait for a lease; wait for its completion",
            ));
        }
        Ok(Span { on_gpu: cache.memory_kind() == MemoryKind::Gpu, ..Span::default() })
    }

    fn set_lease_arguments(&mut self, draft: &mut Draft, key: Subject, options: &Options) {
        let is_request = !matches!(draft.command.action, Action::Offer { .. });
        let timeouts_ns =
            options.offer_timeout_ns.filter(|_| is_request).map(|offer_ns| (offer_ns, options.timeout_ns));
        if let Some((offer_ns, _)) = timeouts_ns {
            draft.command.timeout_ns = offer_ns;
        }
        let arguments = self.arguments(draft);
        arguments.subject = key;
        arguments.lease = LeaseOptions { timeouts_ns, readers: options.readers, ..LeaseOptions::default() };
    }

    fn draft_pull(
        &mut self,
        peer: Peer,
        key: &[u8],
        cache: &KvCache,
        blocks: &Blocks<'_>,
        options: &Options,
    ) -> Result<Draft> {
        let (key, span) = (checked_key(key)?, self.check_lease(cache, options)?);
        let mut draft = self.draft_planned(options, |plan, seen| {
            plan.bytes = plan.lease.pull(cache, blocks, seen)?;
            set_gpu_share(plan, options);
            Ok((Action::Pull(peer), Span { len: plan.bytes, ..span }))
        })?;
        self.set_lease_arguments(&mut draft, key, options);
        Ok(draft)
    }

    fn draft_ask(&mut self, action: Action, key: &[u8], options: &Options) -> Result<Draft> {
        let key = checked_key(key)?;
        if options.readers == Some(0) {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "readers is 0, but this release is one of them"));
        }
        let mut draft = self.draft(action, Span::default(), options)?;
        self.set_lease_arguments(&mut draft, key, options);
        Ok(draft)
    }
}
