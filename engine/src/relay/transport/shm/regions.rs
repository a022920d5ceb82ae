//! The regions that an endpoint has lent from, which its peers may therefore map.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::Region;
use crate::relay::limits::MAX_REGIONS;

/// The lane's caller adds to it, and the control thread looks in it.
#[derive(Default)]
pub(crate) struct RegionDirectory(Mutex<HashMap<u64, Weak<Region>>>);

impl RegionDirectory {
    fn regions(&self) -> MutexGuard<'_, HashMap<u64, Weak<Region>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn find(&self, id: u64) -> Option<Arc<Region>> {
        self.regions().get(&id)?.upgrade()
    }
}

/// The caller's side, which takes the lock only for a region that is new.
#[derive(Default)]
pub(crate) struct RegionRegistrar {
    pub(crate) directory: Arc<RegionDirectory>,
    /// The directory's keys, sorted.
    known: Vec<u64>,
}

impl RegionRegistrar {
    #[inline]
    pub(crate) fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        if self.known.binary_search(&region.id).is_ok() { Ok(()) } else { self.add(region) }
    }

    #[cold]
    fn add(&mut self, region: &Arc<Region>) -> Result<()> {
        let mut regions = self.directory.regions();
        if regions.len() >= MAX_REGIONS {
            regions.retain(|_, region| region.strong_count() > 0);
            self.known.retain(|id| regions.contains_key(id));
        }
        if regions.len() >= MAX_REGIONS {
            let name = "the limit of shareable allocations lent through one endpoint";
            return Err(Error::limit(ErrorKind::Full, name, regions.len() + 1, MAX_REGIONS));
        }
        regions.insert(region.id, Arc::downgrade(region));
        self.known.insert(self.known.partition_point(|&id| id < region.id), region.id);
        Ok(())
    }
}
