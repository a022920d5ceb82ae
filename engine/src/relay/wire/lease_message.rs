//! What a reader and an owner say about leases, on a link that has the feature `LEASE_STREAM`. Integers are
//! little-endian, and bytes follow their 32-bit length.
//!
//! A question has a tag, which its one answer repeats. Answers may come in any order.

use spinlane_ring::parcel::ParcelId;

use super::codec::{Decoder, Field, fields, tagged_enum};
use crate::kv::{PullTerms, Rows};

/// How many pulls of one link may be asked about, or be read from parcels, at once.
pub(crate) const PULL_TURNS: usize = 16;
/// How many questions there may be in all. Renewals and releases have the rest to themselves.
pub(crate) const TURNS: usize = 80;
/// What one round of a pull covers at most.
pub(crate) const MAX_ROUND_BLOCKS: usize = 4096;

fields! {
    /// What every question starts with.
    pub(crate) struct Asking<'a> {
        tag: u8,
        key: &'a [u8],
        /// The reader's name for the key, by which it hears of a change.
        key_token: u64,
        /// The offer that an earlier answer came from, or 0.
        generation: u64,
    }
}

fields! {
    /// What a pull asks for in one round.
    pub(crate) struct RoundRequest<'a> {
        fingerprint: u64,
        group: u32,
        layers: (u32, u32),
        /// Of the owner's pieces: their count (0 for whole pieces), length, offset and pitch.
        rows: (usize, usize, usize, usize),
        blocks_needed: usize,
        /// The layers of this round, of which the owner sends those that are ready.
        round_layers: (u32, u32),
        /// The path that the reader insists on, or 0.
        path: u8,
        /// Bits of [`wish`].
        wishes: u8,
        /// How many other pulls of the link are ready to move.
        rivals: u8,
        /// Or 0 for no limit.
        max_sms: u32,
        /// The shapes of the reader's regions in `layers`.
        regions: &'a [u8],
        /// Pairs of 32-bit numbers: a position in the offer, and how many follow each other from there.
        stretches: &'a [u8],
    }
}

pub(crate) mod wish {
    /// The reader's cache is on a GPU.
    pub(crate) const ON_GPU: u8 = 1;
    pub(crate) const BACKGROUND: u8 = 2;
    /// It can copy straight out of a cache in the host, or on a GPU.
    pub(crate) const DIRECT_FROM_HOST: u8 = 4;
    pub(crate) const DIRECT_FROM_GPU: u8 = 8;
    /// It has lost a round by being slow, and wants no more of a pool than its quota.
    pub(crate) const WITHIN_QUOTA: u8 = 16;
}

fields! {
    /// The part of a pull that an answer grants.
    pub(crate) struct Round {
        /// The offer's.
        generation: u64,
        /// The parcel that has the bytes. For a direct round, the descriptor that is open for as long as the offer is.
        parcel: ParcelId,
        is_direct: bool,
        /// Whether the owner's cache is on a GPU.
        on_gpu: bool,
        layers_end: u32,
        /// How many of the positions it covers, from the first.
        positions: u32,
        /// How many blocks the offer has in the group, and the owner's cache.
        offered_blocks: u32,
        cache_blocks: u32,
    }
}

tagged_enum! {
    LeaseMessage:
    1 Pull { asking: Asking<'a>, request: RoundRequest<'a> }
    2 Renew { asking: Asking<'a>, duration_ns: u64 }
    /// `readers` is how many releases the offer gets in all, or 0 if the reader does not say.
    3 Release { asking: Asking<'a>, readers: u32 }
    /// A direct round has been copied. It has no answer.
    4 Pulled { offer: ParcelId, bytes: u64 }

    16 Done { tag: u8 }
    /// The offer, whose generation is 0 if there is none, lacks the layers. `Changed` will say when to ask again.
    17 NotYet { tag: u8, generation: u64 }
    18 Failed { tag: u8, reason: u8, cause: &'a [u8] }
    /// `regions` has the shapes of the owner's in the round's layers. If the reader is to fetch the pieces itself,
    /// `places` says where those lie, and `ids` has the 32-bit number of each unit of the round.
    19 Granted { tag: u8, round: Round, regions: &'a [u8], places: &'a [u8], ids: &'a [u8] }
    /// The owner can gather no more rounds for now. `Resume` will say when it can.
    20 Busy { tag: u8 }
    21 Resume {}
    22 Changed { key_token: u64 }
    /// The owner has forgotten which keys the reader waits for.
    23 AllChanged {}
    /// The offer is there, though the round must wait. The answer is still to come.
    24 Found { tag: u8, generation: u64 }
}

impl LeaseMessage<'_> {
    pub(crate) fn is_for_owner(&self) -> bool {
        matches!(self, Self::Pull { .. } | Self::Renew { .. } | Self::Release { .. } | Self::Pulled { .. })
    }

    /// The tag of the question that it answers, if it is an answer.
    pub(crate) fn answered_tag(&self) -> Option<u8> {
        match *self {
            Self::Done { tag }
            | Self::NotYet { tag, .. }
            | Self::Failed { tag, .. }
            | Self::Granted { tag, .. }
            | Self::Busy { tag } => Some(tag),
            _ => None,
        }
    }

    /// None unless the bytes are exactly one message.
    pub(crate) fn parse(bytes: &[u8]) -> Option<LeaseMessage<'_>> {
        let mut decoder = Decoder(bytes);
        LeaseMessage::decode(&mut decoder).filter(|_| decoder.0.is_empty())
    }
}

impl Round {
    /// One that says nothing of its blocks.
    pub(crate) fn in_parcel(parcel: ParcelId, generation: u64, layers_end: u32) -> Self {
        Self {
            generation,
            parcel,
            is_direct: false,
            on_gpu: false,
            layers_end,
            positions: 0,
            offered_blocks: 0,
            cache_blocks: 0,
        }
    }
}

impl RoundRequest<'_> {
    /// One for no layers and no blocks.
    pub(crate) fn on(terms: &PullTerms) -> Self {
        let Rows { count, row_bytes, offset, pitch } = terms.rows.unwrap_or_default();
        Self {
            fingerprint: terms.fingerprint,
            group: terms.group,
            layers: (terms.layers.start, terms.layers.end),
            rows: (count, row_bytes, offset, pitch),
            blocks_needed: terms.blocks_needed,
            round_layers: (0, 0),
            path: 0,
            wishes: 0,
            rivals: 0,
            max_sms: 0,
            regions: &[],
            stretches: &[],
        }
    }

    pub(crate) fn terms(&self) -> PullTerms {
        let (count, row_bytes, offset, pitch) = self.rows;
        PullTerms {
            fingerprint: self.fingerprint,
            group: self.group,
            layers: self.layers.0..self.layers.1,
            rows: (count > 0).then_some(Rows { count, row_bytes, offset, pitch }),
            blocks_needed: self.blocks_needed,
        }
    }

    /// As many as a round can cover.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> {
        let mut stretches = Decoder(self.stretches);
        let stretches = std::iter::from_fn(move || stretches.take::<(u32, u32)>());
        stretches.flat_map(|(first, count)| first as usize..first as usize + count as usize).take(MAX_ROUND_BLOCKS)
    }
}

/// Appends the stretches of as many positions as a round can cover, and returns how many that is.
pub(crate) fn put_stretches(positions: &[u32], max_stretches: usize, out: &mut Vec<u8>) -> usize {
    let stretches =
        positions[..positions.len().min(MAX_ROUND_BLOCKS)].chunk_by(|last, next| last.checked_add(1) == Some(*next));
    stretches.take(max_stretches).inspect(|stretch| (stretch[0], stretch.len() as u32).put(out)).map(<[u32]>::len).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_survive_in_as_many_rounds_as_they_need() {
        let scattered = (0..3000).map(|index| index * 7 % 3001);
        let positions: Vec<u32> = (5..6000).chain(scattered).chain([u32::MAX, 0]).collect();
        let mut received = Vec::new();
        while received.len() < positions.len() {
            let mut stretches = Vec::new();
            let taken = put_stretches(&positions[received.len()..], 474, &mut stretches);
            let request = RoundRequest { stretches: &stretches, ..RoundRequest::on(&PullTerms::default()) };
            assert_eq!(request.positions().count(), taken);
            received.extend(request.positions().map(|position| position as u32));
        }
        assert_eq!(received, positions);
    }
}
