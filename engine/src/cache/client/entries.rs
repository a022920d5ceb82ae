//! What a caller asks to have loaded or stored.

use std::ops::Range;

use crate::cache::limits::{MAX_OPEN_KEYS, check_namespace};
use crate::cache::wire::Key;
use crate::error::{Error, ErrorKind, Result};
use crate::kv::ChunkMove;

const ALL_LAYERS: Range<u32> = 0..u32::MAX;

/// Which entries to load or store, and their blocks.
#[derive(Clone, Debug)]
#[must_use]
pub struct Entries<'a> {
    pub(super) namespace: &'a str,
    pub(super) keys: &'a [Key],
    pub(super) parent: Option<&'a Key>,
    pub(crate) ids: &'a [u32],
    pub(crate) group: u32,
    pub(crate) layers: Range<u32>,
}

impl<'a> Entries<'a> {
    /// A chain of at most 2^20 keys, each with the block of group 0 that stands beside it in `ids`.
    pub fn new(namespace: &'a str, keys: &'a [Key], ids: &'a [u32]) -> Self {
        Self { namespace, keys, parent: None, ids, group: 0, layers: ALL_LAYERS }
    }

    /// The group whose ids these are. Each group needs a namespace of its own.
    pub fn group(self, group: u32) -> Self {
        Self { group, ..self }
    }

    /// Loads only the group's layers in this range, of which there must be one at least.
    pub fn layers(self, layers: Range<u32>) -> Self {
        Self { layers, ..self }
    }

    /// Tells a store which key comes before its first in their chain, so that the chain is evicted from its end.
    pub fn parent(self, parent: &'a Key) -> Self {
        Self { parent: Some(parent), ..self }
    }

    pub(super) fn check(&self, way: ChunkMove) -> Result<()> {
        check_namespace(self.namespace)?;
        check_key_count(self.keys)?;
        let (keys, ids) = (self.keys.len(), self.ids.len());
        if keys != ids {
            return Err(Error::new(ErrorKind::Mismatch, format!("there are {keys} keys, but {ids} block ids")));
        }
        if way == ChunkMove::Store && self.layers != ALL_LAYERS {
            return Err(Error::fixed(ErrorKind::InvalidArgument, "a store takes all the layers of its blocks"));
        }
        Ok(())
    }
}

pub(super) fn check_key_count(keys: &[Key]) -> Result<()> {
    if keys.len() > MAX_OPEN_KEYS {
        return Err(Error::limit(ErrorKind::TooLarge, "the limit of keys in one call", keys.len(), MAX_OPEN_KEYS));
    }
    Ok(())
}
