//! A reader's question and the owner's answer. Integers are little-endian.

use std::ops::Range;

use spinlane_ring::parcel::ParcelId;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::ErrorKind;
use crate::kv::{PullTerms, Rows};
use crate::ops::limits::MAX_KEY_BYTES;

/// What one round of a pull covers at most.
pub(crate) const MAX_ROUND_BLOCKS: usize = 4096;
const MAX_STRETCHES: usize = 474;

pub(crate) mod verb {
    pub(crate) const PULL: u32 = 1;
    pub(crate) const RENEW: u32 = 2;
    pub(crate) const RELEASE: u32 = 3;
}

/// Only the stretches that are in use are sent.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Question {
    pub(crate) verb: u32,
    key_len: u32,
    key: [u8; MAX_KEY_BYTES],
    /// The offer that an earlier answer came from, or 0.
    pub(crate) generation: u64,
    /// Of a renewal.
    pub(crate) duration_ns: u64,
    /// The path that the reader insists on, or 0.
    pub(crate) path: u32,
    pub(crate) reader_is_on_gpu: u32,
    /// The layers of this round, of which the owner sends those that are ready.
    pub(crate) round_layers: [u32; 2],
    fingerprint: u64,
    shape_hash: u64,
    blocks_needed: u64,
    /// Their count (0 for whole pieces), length, offset and pitch.
    rows: [u64; 4],
    layers: [u32; 2],
    group: u32,
    stretch_count: u32,
    /// The first position in the offer, and how many follow each other from there.
    stretches: [[u32; 2]; MAX_STRETCHES],
}

const _: () = assert!(size_of::<Question>() == 4096 && cfg!(target_endian = "little"));

impl Question {
    pub(crate) fn new(verb: u32, key: &[u8]) -> Self {
        let mut question = Self { verb, key_len: key.len() as u32, ..Self::new_zeroed() };
        question.key[..key.len()].copy_from_slice(key);
        question
    }

    pub(crate) fn key(&self) -> Option<&[u8]> {
        self.key.get(..self.key_len as usize)
    }

    pub(crate) fn set_terms(&mut self, terms: &PullTerms) {
        (self.fingerprint, self.shape_hash, self.group) = (terms.fingerprint, terms.shape_hash, terms.group);
        (self.layers, self.blocks_needed) = ([terms.layers.start, terms.layers.end], terms.blocks_needed as u64);
        let rows = terms.rows.unwrap_or_default();
        self.rows = [rows.count, rows.row_bytes, rows.offset, rows.pitch].map(|number| number as u64);
    }

    pub(crate) fn terms(&self) -> PullTerms {
        let [count, row_bytes, offset, pitch] = self.rows.map(|number| number as usize);
        PullTerms {
            fingerprint: self.fingerprint,
            shape_hash: self.shape_hash,
            group: self.group,
            layers: self.layers[0]..self.layers[1],
            rows: (count > 0).then_some(Rows { count, row_bytes, offset, pitch }),
            blocks_needed: self.blocks_needed as usize,
        }
    }

    /// Asks for the first of these positions, as many as fit, and returns how many that is.
    pub(crate) fn set_positions(&mut self, positions: &[u32]) -> usize {
        let positions = &positions[..positions.len().min(MAX_ROUND_BLOCKS)];
        let stretches = positions.chunk_by(|last, next| last.checked_add(1) == Some(*next));
        let mut taken = 0;
        for (entry, stretch) in self.stretches.iter_mut().zip(stretches) {
            *entry = [stretch[0], stretch.len() as u32];
            self.stretch_count += 1;
            taken += stretch.len();
        }
        taken
    }

    /// None if there are too many.
    pub(crate) fn positions(&self) -> Option<impl Iterator<Item = Range<usize>>> {
        let stretches = self.stretches.get(..self.stretch_count as usize)?.iter();
        let ranges = stretches.map(|&[first, count]| first as usize..first as usize + count as usize);
        (ranges.clone().map(|range| range.len()).sum::<usize>() <= MAX_ROUND_BLOCKS).then_some(ranges)
    }

    pub(crate) fn used_bytes(&self) -> &[u8] {
        &self.as_bytes()[..std::mem::offset_of!(Self, stretches) + 8 * self.stretch_count as usize]
    }
}

pub(crate) mod reply {
    pub(crate) const DONE: u32 = 1;
    pub(crate) const PARCEL: u32 = 2;
    pub(crate) const NOT_YET: u32 = 3;
    pub(crate) const FAILED: u32 = 4;
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Answer {
    pub(crate) reply: u32,
    /// With `FAILED`.
    pub(crate) error: u32,
    /// The offer's, or 0 if there is none.
    pub(crate) generation: u64,
    /// The layers below this are ready. With `PARCEL`, the round ends there.
    pub(crate) layers_end: u32,
    /// With `NOT_YET`: ask again once this counter no longer has `count`.
    pub(crate) counter: u32,
    pub(crate) count: u32,
    pub(crate) slot: u32,
    pub(crate) parcel_generation: u64,
    pub(crate) nonce: u64,
}

impl Answer {
    pub(crate) fn of(reply: u32) -> Self {
        Self { reply, ..Self::default() }
    }

    pub(crate) fn failed(reason: ErrorKind) -> Self {
        Self { error: reason.code() as u32, ..Self::of(reply::FAILED) }
    }

    pub(crate) fn with_parcel(self, id: ParcelId) -> Self {
        Self { slot: id.slot.into(), parcel_generation: id.generation, nonce: id.nonce, ..self }
    }

    pub(crate) fn parcel(&self) -> ParcelId {
        ParcelId { slot: self.slot as u16, generation: self.parcel_generation, nonce: self.nonce }
    }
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
            let mut question = Question::new(verb::PULL, b"key");
            let taken = question.set_positions(&positions[received.len()..]);
            let mut copy = Question::new_zeroed();
            copy.as_mut_bytes()[..question.used_bytes().len()].copy_from_slice(question.used_bytes());
            assert_eq!(copy.positions().unwrap().flatten().count(), taken);
            received.extend(copy.positions().unwrap().flatten().map(|position| position as u32));
        }
        assert_eq!(received, positions);
    }

    #[test]
    fn a_question_over_the_limits_has_no_positions_or_key() {
        let mut question = Question::new(verb::PULL, b"key");
        (question.stretch_count, question.stretches[0]) = (1, [0, MAX_ROUND_BLOCKS as u32 + 1]);
        assert!(question.positions().is_none());
        (question.stretch_count, question.key_len) = (u32::MAX, MAX_KEY_BYTES as u32 + 1);
        assert!(question.positions().is_none() && question.key().is_none());
    }
}
