//! The strips of the last block copy, since the next is usually between the same caches and layers.
//!
//! Pairing costs about 300 instructions for each region, which is more than copying a few small pieces of it does.

use std::ops::Range;

use super::cursor::Strip;
use super::{Blocks, KvCache, Plan};

/// More strips than this are not kept, so that keeping them never allocates.
const MAX_STRIPS: usize = 512;

/// All that the strips of a copy without a slice depend on.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct PairingKey {
    caches: [u64; 2],
    group: u32,
    layers: Range<u32>,
}

impl PairingKey {
    pub(super) fn of(from: &KvCache, to: &KvCache, blocks: &Blocks<'_>) -> Option<Self> {
        let (caches, group, layers) = ([from.serial(), to.serial()], blocks.group, blocks.layers.clone());
        blocks.slice.is_none().then_some(Self { caches, group, layers })
    }
}

#[derive(Default)]
pub(crate) struct LastPairing {
    key: Option<PairingKey>,
    source: Vec<Strip>,
    destination: Vec<Strip>,
}

impl LastPairing {
    pub(super) fn warm(&mut self) {
        for strips in [&mut self.source, &mut self.destination] {
            strips.reserve(MAX_STRIPS - strips.len());
        }
    }

    /// Gives a plan that has no strips those of `key`, and says whether it had them.
    pub(super) fn recall(&self, key: &Option<PairingKey>, plan: &mut Plan) -> bool {
        let is_known = key.is_some() && self.key == *key;
        if is_known {
            plan.source.strips.extend_from_slice(&self.source);
            plan.destination.strips.extend_from_slice(&self.destination);
        }
        is_known
    }

    pub(super) fn keep(&mut self, key: Option<PairingKey>, plan: &Plan) {
        if key.is_some() && plan.source.strips.len() <= MAX_STRIPS {
            self.key = key;
            self.source.clone_from(&plan.source.strips);
            self.destination.clone_from(&plan.destination.strips);
        }
    }
}
