//! What one writer builds: allocations, keys that point into them, and the hash of both.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::AllocationStore;
use super::limits::{KEY_OVERHEAD_BYTES, MAX_KEY_BYTES, MAX_METADATA_BYTES, check_len};
use crate::error::{Error, Result};

/// What a key holds: a place in an allocation, and bytes that say what lies there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The allocation.
    pub allocation_id: String,
    /// The place, from the allocation's start.
    pub offset: usize,
    /// Whatever the writer put.
    pub value: Vec<u8>,
}

/// A key always points into an allocation that exists.
pub(super) struct StoreLayout {
    pub(super) store: AllocationStore,
    entries: BTreeMap<Arc<str>, Entry>,
    /// Each allocation's keys, so that freeing it looks at no others.
    keys_of: HashMap<String, BTreeSet<Arc<str>>>,
    metadata_bytes: usize,
}

fn cost(key: &str, entry: &Entry) -> usize {
    KEY_OVERHEAD_BYTES + key.len() + entry.value.len()
}

impl StoreLayout {
    pub(super) fn new(store: AllocationStore) -> Self {
        Self { store, entries: BTreeMap::new(), keys_of: HashMap::new(), metadata_bytes: 0 }
    }

    pub(super) fn free(&mut self, id: &str) -> bool {
        for key in self.keys_of.remove(id).unwrap_or_default() {
            self.delete(&key);
        }
        self.store.free(id)
    }

    pub(super) fn put(&mut self, key: &str, entry: Entry) -> Result<()> {
        check_len("the key", key.len(), MAX_KEY_BYTES)?;
        let (offset, size) = (entry.offset, self.store.get(&entry.allocation_id)?.aligned_size);
        if offset >= size {
            // Dynamo's tests match "out of range".
            let text = format!("the offset {offset} is out of range: it is outside the allocation's {size} bytes");
            return Err(Error::invalid(text));
        }
        let total = self.metadata_bytes - self.get(key).map_or(0, |old| cost(key, old)) + cost(key, &entry);
        check_len("with this key, the layout's metadata", total, MAX_METADATA_BYTES)?;
        self.delete(key);
        let key = Arc::<str>::from(key);
        self.keys_of.entry(entry.allocation_id.clone()).or_default().insert(key.clone());
        self.entries.insert(key, entry);
        self.metadata_bytes = total;
        Ok(())
    }

    pub(super) fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.get(key)
    }

    pub(super) fn delete(&mut self, key: &str) -> bool {
        let Some(entry) = self.entries.remove(key) else { return false };
        self.metadata_bytes -= cost(key, &entry);
        if let Some(keys) = self.keys_of.get_mut(&entry.allocation_id) {
            keys.remove(key);
        }
        true
    }

    pub(super) fn keys(&self, prefix: &str) -> Vec<String> {
        let from_prefix = self.entries.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        from_prefix.map(|(key, _)| key.to_string()).take_while(|key| key.starts_with(prefix)).collect()
    }

    /// It names allocations by position, so a layout that is built again has the same hash.
    pub(super) fn hash(&self) -> String {
        let (mut hash, mut positions) = (Sha256::new(), HashMap::with_capacity(self.store.len()));
        for (position, allocation) in self.store.list(None).enumerate() {
            hash.update(format!("{position}:{}:{}:{}", allocation.size, allocation.aligned_size, allocation.tag));
            positions.insert(&allocation.id, position);
        }
        for (key, entry) in &self.entries {
            hash.update(format!("{key}:{}:{}:", positions[&entry.allocation_id], entry.offset));
            hash.update(&entry.value);
        }
        hex::encode(hash.finalize())
    }
}
