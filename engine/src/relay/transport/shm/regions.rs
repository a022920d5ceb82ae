//! The regions that an endpoint has lent from, and the exports that it has offered blocks of, which its peers may therefore map.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Export, GpuExport, Region};
use crate::relay::limits::MAX_REGIONS;

/// It does not keep the memory, which is the caller's to free.
#[derive(Clone)]
pub(crate) enum Lent {
    Region(Weak<Region>),
    GpuExport(Weak<GpuExport>),
}

impl Lent {
    pub(crate) fn is_freed(&self) -> bool {
        match self {
            Self::Region(region) => region.strong_count() == 0,
            Self::GpuExport(export) => export.strong_count() == 0,
        }
    }
}

/// The lane's caller adds to it, and the control thread looks in it.
#[derive(Default)]
pub(crate) struct RegionDirectory(Mutex<HashMap<u64, Lent>>);

impl RegionDirectory {
    fn regions(&self) -> MutexGuard<'_, HashMap<u64, Lent>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn find(&self, id: u64) -> Option<Lent> {
        self.regions().get(&id).cloned()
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
    pub(crate) fn knows(&self, id: u64) -> bool {
        self.known.binary_search(&id).is_ok()
    }

    #[inline]
    pub(crate) fn register(&mut self, region: &Arc<Region>) -> Result<()> {
        if !self.knows(region.id) {
            self.make_room(1)?;
            self.add(region.id, Lent::Region(Arc::downgrade(region)));
        }
        Ok(())
    }

    /// Room has been made for it.
    pub(crate) fn register_export(&mut self, export: &Export) {
        match export {
            _ if self.knows(export.id()) => {}
            Export::Host(region) => self.add(region.id, Lent::Region(Arc::downgrade(region))),
            Export::Gpu(export) => self.add(export.id, Lent::GpuExport(Arc::downgrade(export))),
        }
    }

    #[cold]
    pub(crate) fn make_room(&mut self, count: usize) -> Result<()> {
        let mut regions = self.directory.regions();
        if regions.len() + count > MAX_REGIONS {
            regions.retain(|_, region| !region.is_freed());
            self.known.retain(|id| regions.contains_key(id));
        }
        if regions.len() + count > MAX_REGIONS {
            let name = "the limit of shareable allocations lent through one endpoint";
            return Err(Error::limit(ErrorKind::Full, name, regions.len() + count, MAX_REGIONS));
        }
        Ok(())
    }

    #[cold]
    fn add(&mut self, id: u64, lent: Lent) {
        self.directory.regions().insert(id, lent);
        self.known.insert(self.known.partition_point(|&other| other < id), id);
    }
}
