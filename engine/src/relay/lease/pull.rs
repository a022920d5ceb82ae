//! How far one pull has come, what it asks for next, and what an answer makes of its cursors.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, ErrorKind, Result};
use crate::kv::{MemoryKind, PeerRegions, Plan, RegionPlace, put_shapes};
use crate::memory::SharedMemory;
use crate::ops::Path;
use crate::relay::link::Link;
use crate::relay::wire::lease_message::{MAX_ROUND_BLOCKS, Round, RoundRequest, put_stretches, wish};
use crate::relay::wire::mailbox_message::MAX_STRETCHES;

/// What an answer says of its round's blocks.
#[derive(Clone, Copy)]
pub(super) struct Granted<'a> {
    pub(super) round: Round,
    pub(super) regions: &'a [u8],
    pub(super) places: &'a [u8],
    pub(super) ids: &'a [u8],
}

#[derive(Clone, Copy, Default)]
pub(super) struct PullProgress {
    /// Bits of [`wish`].
    pub(super) wishes: u8,
    /// The first layer that it lacks.
    layer: u32,
    /// Where the rounds from that layer end, once the first of them has been answered.
    layers_end: Option<u32>,
    first_block: usize,
    /// How many blocks it has asked for, and then how many its round has.
    block_count: usize,
    pub(super) round_bytes: usize,
    pub(super) pulled_bytes: usize,
}

impl PullProgress {
    pub(super) fn new(plan: &Plan, pins_peers_memory: bool) -> Self {
        let wishes = match plan.lease.memory_kind() {
            MemoryKind::Gpu if pins_peers_memory => wish::ON_GPU | wish::DIRECT_FROM_GPU | wish::DIRECT_FROM_HOST,
            MemoryKind::Gpu => wish::ON_GPU | wish::DIRECT_FROM_GPU,
            MemoryKind::Pinned => wish::DIRECT_FROM_GPU | wish::DIRECT_FROM_HOST,
            MemoryKind::Host => wish::DIRECT_FROM_HOST,
        };
        let wishes = if plan.is_background { wishes | wish::BACKGROUND } else { wishes };
        Self { wishes, layer: plan.lease.next_layer(0).unwrap_or(0), ..Self::default() }
    }

    /// The question for the next round, whose lists it writes into `scratch`.
    pub(super) fn request<'a>(
        &mut self,
        plan: &Plan,
        path: Option<Path>,
        has_stream: bool,
        scratch: &'a mut Vec<u8>,
    ) -> RoundRequest<'a> {
        let lease = &plan.lease;
        scratch.clear();
        match has_stream {
            true => put_shapes(lease.regions(), scratch),
            false => scratch.extend_from_slice(&lease.shape_hash().to_le_bytes()),
        }
        let (shapes_len, max_stretches) = (scratch.len(), if has_stream { MAX_ROUND_BLOCKS } else { MAX_STRETCHES });
        self.block_count = put_stretches(&lease.positions[self.first_block..], max_stretches, scratch);
        let (regions, stretches) = scratch.split_at(shapes_len);
        RoundRequest {
            round_layers: (self.layer, self.layers_end.unwrap_or(lease.terms.layers.end)),
            path: path.map_or(0, |path| path as u8),
            wishes: self.wishes,
            max_sms: plan.max_sms.unwrap_or(0),
            regions,
            stretches,
            ..RoundRequest::on(&lease.terms)
        }
    }

    /// Checks that a round lies within what was asked for, and returns its layers and blocks.
    fn take_on(&mut self, plan: &Plan, layers_end: u32, blocks: usize) -> Result<(Range<u32>, Range<usize>)> {
        let is_in_range = self.layers_end.map_or(layers_end <= plan.lease.terms.layers.end, |end| end == layers_end);
        if !is_in_range || layers_end <= self.layer || !(1..=self.block_count).contains(&blocks) {
            return Err(ErrorKind::Protocol.into());
        }
        (self.layers_end, self.block_count) = (Some(layers_end), blocks);
        Ok((self.layer..layers_end, self.first_block..self.first_block + blocks))
    }

    /// Starts the plan's cursors on a round. The source has no ids unless the answer says where the blocks lie: in
    /// `exports`, which are sorted by their ids, or without any at the owner's own addresses.
    pub(super) fn begin_round(
        &mut self,
        plan: &mut Plan,
        granted: &Granted<'_>,
        exports: &[(u64, Arc<SharedMemory>)],
        owners_regions: &mut PeerRegions,
    ) -> Result<()> {
        let Granted { round, regions, places, ids } = *granted;
        let (selected, cache_blocks) =
            (self.take_on(plan, round.layers_end, round.positions as usize)?, round.cache_blocks as usize);
        let locate = |place: RegionPlace, len| {
            if !round.is_direct {
                return Some(place.offset as usize);
            }
            let (_, export) = &exports[exports.binary_search_by_key(&place.memory, |(id, _)| *id).ok()?];
            export
                .span()
                .part(place.offset as usize, len)
                .filter(|span| span.on_gpu == round.on_gpu)
                .map(|span| span.address)
        };
        let has_places = round.is_direct || !places.is_empty();
        owners_regions.read_shapes(regions).ok_or(ErrorKind::Protocol)?;
        if has_places {
            owners_regions.read_places(places, cache_blocks, locate).ok_or(ErrorKind::Protocol)?;
        }
        let Plan { lease, source, destination, .. } = plan;
        // The owner has checked the same, so only nonsense fails here.
        let (units, bytes) = lease
            .select_round(selected, (owners_regions.as_slice(), round.offered_blocks as usize), [source, destination])
            .map_err(|error| if error.kind() == ErrorKind::TooLarge { error } else { ErrorKind::Protocol.into() })?;
        source.ids.clear();
        if has_places {
            source.ids.extend(ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)));
            let is_in_cache = |&id: &u32| ((id / units.source) as usize) < cache_blocks;
            if source.ids.len() != destination.ids.len() || !source.ids.iter().all(is_in_cache) {
                return Err(ErrorKind::Protocol.into());
            }
            source.start(if round.on_gpu { MemoryKind::Gpu } else { MemoryKind::Host }, units.source);
        }
        self.round_bytes = bytes;
        Ok(())
    }

    /// The same for an owner of the first release.
    pub(super) fn begin_round_alike(&mut self, plan: &mut Plan, link: &mut Link, layers_end: u32) -> Result<()> {
        let (layers, blocks) = self.take_on(plan, layers_end, self.block_count)?;
        self.round_bytes = plan.lease.select_round_alike(layers, blocks, &mut plan.destination);
        plan.source.ids.clear();
        link.transport.nixl_mut().into_iter().for_each(|nixl| nixl.take_pages(self.round_bytes, &mut plan.source));
        Ok(())
    }

    /// The round's bytes are in place. Says whether the pull needs another.
    pub(super) fn end_round(&mut self, plan: &Plan) -> bool {
        self.pulled_bytes += self.round_bytes;
        self.first_block += self.block_count;
        if self.first_block == plan.lease.positions.len() {
            let Some(layer) = self.layers_end.take().and_then(|end| plan.lease.next_layer(end)) else { return false };
            (self.layer, self.first_block) = (layer, 0);
        }
        true
    }

    /// The owner's cache cannot be mapped. The pull goes on through a pool, unless it insists.
    pub(super) fn give_up_direct(&mut self, insisted: Option<Path>, cause: Error) -> Result<()> {
        self.wishes &= !(wish::DIRECT_FROM_HOST | wish::DIRECT_FROM_GPU);
        if insisted == Some(Path::Direct) { Err(cause) } else { Ok(()) }
    }
}
