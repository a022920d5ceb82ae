//! How the owner turns a pull's question into a round: which blocks and layers, and by which path.

use std::ops::Range;

use spinlane_ring::parcel::ParcelId;
use zerocopy::IntoBytes;

use super::messages::send;
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{BlockCursor, KvCache, MemoryKind, PeerRegions, Plan, put_shapes};
use crate::ops::Path;
use crate::relay::context::LinkContext;
use crate::relay::link::Link;
use crate::relay::parcel::pools::{Account, Pools};
use crate::relay::wire::lease_message::{LeaseMessage, Round, RoundRequest, wish};

/// A round through a smaller window streams, since each round costs a question.
const MIN_POOLED_ROUND_BYTES: usize = 1 << 20;
/// Over NIXL, a round that is read in place ends here, so that other pulls get their turn.
const MAX_IN_PLACE_ROUND_BYTES: usize = 256 << 20;

/// A round that has been planned, and what its answer needs.
#[derive(Clone)]
pub(super) struct PlannedRound {
    pub(super) tag: u8,
    pub(super) offer: u16,
    pub(super) round: Round,
    pub(super) path: Path,
    pub(super) len: usize,
    /// The most of a pool that it passes through, unless that is left to the link's quota.
    pub(super) window_bytes: Option<usize>,
    /// The link's other rounds have all that it may take of the pool.
    pub(super) must_wait: bool,
    group: u32,
    layers: Range<u32>,
}

/// Its memory is reused from one question to the next.
#[derive(Default)]
pub(super) struct RoundPlanner {
    /// The blocks of the last round that was planned.
    pub(super) source: BlockCursor,
    readers_regions: PeerRegions,
    answer: Vec<u8>,
}

/// What the owner knows when it plans a round.
pub(super) struct RoundContext<'a> {
    pub(super) link: (u16, &'a Link),
    pub(super) pools: &'a mut Pools,
    pub(super) offer: (u16, &'a Plan),
    /// Names the offer's descriptor.
    pub(super) id: ParcelId,
    pub(super) layers_ready: u32,
}

impl RoundPlanner {
    /// Checks a question against its offer. None means that no layer which it asks for is ready.
    pub(super) fn plan(
        &mut self,
        at: RoundContext<'_>,
        tag: u8,
        request: &RoundRequest<'_>,
    ) -> Result<Option<PlannedRound>> {
        let RoundContext { link: (link_index, link), pools, offer: (offer, plan), id, layers_ready } = at;
        let (terms, lease, source) = (request.terms(), &plan.lease, &mut self.source);
        let layers = request.round_layers.0.max(terms.layers.start)
            ..request.round_layers.1.min(terms.layers.end).min(layers_ready);
        let units = if link.has_lease_stream() {
            self.readers_regions.read_shapes(request.regions).ok_or(ErrorKind::Protocol)?;
            lease.accept(&terms, self.readers_regions.as_slice(), layers.clone(), source)?
        } else {
            let hash = request.regions.first_chunk().map_or(0, |&hash| u64::from_le_bytes(hash));
            lease.accept_by_hash((&terms, hash), layers.clone(), source)?
        };
        if source.strips.is_empty() {
            return Ok(None);
        }
        let (cache, insisted) = (lease.cache(), Path::from_code(request.path.into()));
        let on_gpu = cache.memory_kind() == MemoryKind::Gpu;
        let select = |max_bytes, source: &mut _| {
            lease.select_offered((terms.group, units), request.positions(), max_bytes, source)
        };
        let mut selected = select(
            if link.has_lease_stream() && link.transport.nixl().is_some() {
                MAX_IN_PLACE_ROUND_BYTES
            } else {
                usize::MAX
            },
            source,
        )?;
        let fits_device_pool =
            on_gpu && request.wishes & wish::ON_GPU != 0 && pools.span(true).is_ok() && link.reads_device_pool;
        let path = match obstacle_to_direct(link, cache, request.wishes) {
            None if insisted.is_none_or(|path| path == Path::Direct) => Path::Direct,
            Some(text) if insisted == Some(Path::Direct) => return Err(Error::fixed(ErrorKind::PathUnavailable, text)),
            _ => link.transport.path_of_blocks(source, insisted, fits_device_pool)?,
        };
        // A reader of the first release takes the whole of what it asked for as one round.
        let (mut window_bytes, mut must_wait) = (None, false);
        if matches!(path, Path::HostSlot | Path::DeviceSlot) && link.has_lease_stream() {
            let account = Account { link: link_index, on_gpu: path == Path::DeviceSlot, is_lease: true };
            let keeps_to_quota = request.wishes & wish::WITHIN_QUOTA != 0;
            window_bytes = pools.window_for_round(account, selected.1, request.rivals.into(), keeps_to_quota);
            match window_bytes.map(|window| window.max(MIN_POOLED_ROUND_BYTES)) {
                Some(max_bytes) if selected.1 > max_bytes => selected = select(max_bytes, source)?,
                max_bytes => must_wait = max_bytes.is_none(),
            }
        }
        let round = Round {
            is_direct: path == Path::Direct,
            on_gpu,
            positions: selected.0 as u32,
            offered_blocks: lease.offered(terms.group).len() as u32,
            cache_blocks: cache.block_count(terms.group) as u32,
            ..Round::in_parcel(id, id.generation, layers.end)
        };
        Ok(Some(PlannedRound {
            tag,
            offer,
            round,
            path,
            len: selected.1,
            window_bytes,
            must_wait,
            group: terms.group,
            layers,
        }))
    }

    /// Answers with a round, whose blocks are those of `serve`, or without one those that were planned last.
    pub(super) fn grant(&mut self, cx: &mut LinkContext<'_>, link: u16, grant: &PlannedRound, serve: Option<u16>) {
        let (cache, answer) = (cx.lane.ops.plan(grant.offer).lease.cache(), &mut self.answer);
        let (regions, is_fetched) =
            (cache.regions(grant.group, grant.layers.clone()), matches!(grant.path, Path::Direct | Path::InPlace));
        answer.clear();
        put_shapes(regions, answer);
        let shapes_len = answer.len();
        cache.put_places(if is_fetched { regions } else { &[] }, grant.round.is_direct, answer);
        let (regions, places) = answer.split_at(shapes_len);
        let source = serve.map_or(&self.source, |serve| &cx.lane.ops.plan(serve).source);
        let ids = if is_fetched { source.ids.as_bytes() } else { &[] };
        send(cx.links, link, &LeaseMessage::Granted { tag: grant.tag, round: grant.round, regions, places, ids });
    }
}

fn obstacle_to_direct(link: &Link, cache: &KvCache, wishes: u8) -> Option<&'static str> {
    let needed = if cache.memory_kind() == MemoryKind::Gpu { wish::DIRECT_FROM_GPU } else { wish::DIRECT_FROM_HOST };
    if link.transport.shm().is_none() {
        Some("a direct pull needs a peer on this host, connected by shared memory")
    } else if cache.exports().is_empty() {
        Some("the owner has not registered its cache for direct pulls")
    } else if wishes & needed == 0 {
        Some("this reader cannot copy straight out of the kind of memory that the owner's cache lies in")
    } else {
        None
    }
}
