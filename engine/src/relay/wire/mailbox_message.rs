//! A reader's question and the owner's answer, as they lie in the lease mailbox. Integers are little-endian.

use spinlane_ring::parcel::ParcelId;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::lease_message::MAX_ROUND_BLOCKS;
use crate::kv::{PullTerms, Rows};
use crate::ops::limits::MAX_KEY_BYTES;

pub(crate) const MAX_STRETCHES: usize = 474;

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
    pub(crate) shape_hash: u64,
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
        (self.fingerprint, self.group) = (terms.fingerprint, terms.group);
        (self.layers, self.blocks_needed) = ([terms.layers.start, terms.layers.end], terms.blocks_needed as u64);
        let rows = terms.rows.unwrap_or_default();
        self.rows = [rows.count, rows.row_bytes, rows.offset, rows.pitch].map(|number| number as u64);
    }

    pub(crate) fn terms(&self) -> PullTerms {
        let [count, row_bytes, offset, pitch] = self.rows.map(|number| number as usize);
        PullTerms {
            fingerprint: self.fingerprint,
            group: self.group,
            layers: self.layers[0]..self.layers[1],
            rows: (count > 0).then_some(Rows { count, row_bytes, offset, pitch }),
            blocks_needed: self.blocks_needed as usize,
        }
    }

    /// Takes as many stretches as fit.
    pub(crate) fn set_stretches(&mut self, bytes: &[u8]) {
        self.stretch_count = (bytes.len() / 8).min(MAX_STRETCHES) as u32;
        let len = 8 * self.stretch_count as usize;
        self.stretches.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    }

    /// None if they are too many, or have too many positions.
    pub(crate) fn stretches(&self) -> Option<&[u8]> {
        let stretches = self.stretches.get(..self.stretch_count as usize)?;
        (stretches.iter().map(|&[_, count]| count as usize).sum::<usize>() <= MAX_ROUND_BLOCKS)
            .then(|| stretches.as_bytes())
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
    fn a_question_over_the_limits_has_no_positions_or_key() {
        let mut question = Question::new(verb::PULL, b"key");
        (question.stretch_count, question.stretches[0]) = (1, [0, MAX_ROUND_BLOCKS as u32 + 1]);
        assert!(question.stretches().is_none());
        (question.stretch_count, question.key_len) = (u32::MAX, MAX_KEY_BYTES as u32 + 1);
        assert!(question.stretches().is_none() && question.key().is_none());
    }
}
