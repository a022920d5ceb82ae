//! The allocation store: physical memory with ids, tags and layout slots.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use spinlane_ring::fork::Lineage;

use super::limits::{MAX_ALLOCATIONS, MAX_TAG_BYTES, check_len, quoted};
use super::physical::{PhysicalMemory, PhysicalPool};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Device;
use crate::sys::{duration_ns, now_ns, random};

/// Where a store's memory lies, how much it may take, and how long it waits for more.
#[derive(Clone, Debug)]
pub struct StoreConfig {
    device: Device,
    capacity_bytes: usize,
    retry_interval: Duration,
    retry_timeout: Option<Duration>,
}

impl Default for StoreConfig {
    fn default() -> Self {
        let (retry_interval, retry_timeout) = (Duration::from_millis(500), Some(Duration::from_secs(60)));
        Self { device: Device::Cpu, capacity_bytes: usize::MAX, retry_interval, retry_timeout }
    }
}

impl StoreConfig {
    /// All of the host's memory, and retries every half second for a minute.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the memory lies.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The most that all allocations may take together, after rounding.
    pub fn capacity_bytes(self, capacity_bytes: usize) -> Self {
        Self { capacity_bytes, ..self }
    }

    /// The pause before an allocation that found no memory is tried again. It must not be zero.
    pub fn retry_interval(self, retry_interval: Duration) -> Self {
        Self { retry_interval, ..self }
    }

    /// How long such an allocation is retried. `None` is for ever, and zero not at all.
    pub fn retry_timeout(self, retry_timeout: Option<Duration>) -> Self {
        Self { retry_timeout, ..self }
    }
}

/// A description of one allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// A UUID.
    pub id: String,
    /// The bytes that were asked for.
    pub size: usize,
    /// The bytes that it has: `size`, rounded up to the device's granularity.
    pub aligned_size: usize,
    /// The writer's name for a group of allocations.
    pub tag: String,
    /// Rises from 0 with each allocation, and starts again when the store is cleared.
    pub layout_slot: u64,
}

/// Allocations that other processes can map: CUDA VMM memory, or memfds on the host. The store
/// never maps them, and creates no CUDA context. Memory that is freed here lives on until its last
/// mapping and descriptor have gone.
pub struct AllocationStore {
    config: StoreConfig,
    pub(super) pool: Arc<PhysicalPool>,
    by_slot: BTreeMap<u64, (Allocation, PhysicalMemory)>,
    slots: HashMap<String, u64>,
    next_slot: u64,
    lineage: Lineage,
}

impl AllocationStore {
    /// An empty store.
    pub fn new(config: &StoreConfig) -> Result<Self> {
        if config.retry_interval.is_zero() {
            return Err(Error::invalid("the retry interval must be more than zero"));
        }
        Ok(Self::over(Arc::new(PhysicalPool::new(config.device, config.capacity_bytes)?), config))
    }

    /// An empty store that shares this one's capacity.
    pub(super) fn sibling(&self) -> Self {
        Self::over(self.pool.clone(), &self.config)
    }

    fn over(pool: Arc<PhysicalPool>, config: &StoreConfig) -> Self {
        let (by_slot, slots) = Default::default();
        Self { config: config.clone(), pool, by_slot, slots, next_slot: 0, lineage: Lineage::current() }
    }

    /// Allocates at least `size` bytes. Out of memory, it tries again at the interval, until the
    /// timeout passes or `keep_waiting`, which is asked before each pause, says no.
    pub fn allocate(&mut self, size: usize, tag: &str, mut keep_waiting: impl FnMut() -> bool) -> Result<Allocation> {
        let started_ns = now_ns();
        loop {
            let error = match self.try_allocate(size, tag) {
                Ok(allocation) => return Ok(allocation),
                Err(error) => error,
            };
            let next_ns = self.retry_at(&error, started_ns, now_ns())?;
            if !keep_waiting() {
                return Err(error);
            }
            std::thread::sleep(Duration::from_nanos(next_ns.saturating_sub(now_ns())));
        }
    }

    /// `TooLarge` means that the store could never hold it.
    pub(super) fn try_allocate(&mut self, size: usize, tag: &str) -> Result<Allocation> {
        super::check_process(self.lineage)?;
        if size == 0 {
            return Err(Error::invalid("an allocation's size must be more than zero"));
        }
        check_len("the tag", tag.len(), MAX_TAG_BYTES).map_err(|error| Error::invalid(error.to_string()))?;
        if self.len() == MAX_ALLOCATIONS {
            return Err(Error::limit(ErrorKind::Full, "the most allocations", self.len() + 1, MAX_ALLOCATIONS));
        }
        let capacity = self.pool.store_device.capacity_bytes;
        if size > capacity {
            let text = format!("out of memory: {size} bytes can never fit in the store's capacity of {capacity}");
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        let (id, aligned_size) = (new_uuid()?, size.next_multiple_of(self.pool.granularity));
        let memory = self.pool.allocate(aligned_size)?;
        let allocation = Allocation { id, size, aligned_size, tag: tag.into(), layout_slot: self.next_slot };
        self.slots.insert(allocation.id.clone(), self.next_slot);
        self.by_slot.insert(self.next_slot, (allocation.clone(), memory));
        self.next_slot += 1;
        Ok(allocation)
    }

    /// When to try again after `error`, or the error to give up with. The last try is at the
    /// timeout itself.
    pub(super) fn retry_at(&self, error: &Error, started_ns: u64, now_ns: u64) -> Result<u64> {
        let deadline_ns = started_ns.saturating_add(duration_ns(self.config.retry_timeout));
        if error.kind() != ErrorKind::OutOfMemory {
            return Err(error.clone());
        }
        if now_ns >= deadline_ns {
            let seconds = (now_ns - started_ns) as f64 / 1e9;
            return Err(Error::new(
                error.kind(),
                format!("timed out after {seconds:.1} s waiting for memory: {error}"),
            ));
        }
        Ok(now_ns.saturating_add(duration_ns(Some(self.config.retry_interval))).min(deadline_ns))
    }

    /// The allocation that has this id.
    pub fn get(&self, id: &str) -> Result<&Allocation> {
        Ok(&self.find(id)?.0)
    }

    /// A new descriptor of an allocation, for [`Buffer::from_fd`](crate::Buffer::from_fd), `mmap`
    /// or `cuMemImportFromShareableHandle`.
    pub fn export(&self, id: &str) -> Result<OwnedFd> {
        super::check_process(self.lineage)?;
        self.find(id)?.1.export()
    }

    /// The allocations that have `tag`, or all of them, in slot order.
    pub fn list(&self, tag: Option<&str>) -> impl Iterator<Item = &Allocation> {
        let all = self.by_slot.values().map(|(allocation, _)| allocation);
        all.filter(move |allocation| tag.is_none_or(|tag| allocation.tag == tag))
    }

    /// Frees an allocation. False means that there was none with this id.
    pub fn free(&mut self, id: &str) -> bool {
        self.slots.remove(id).and_then(|slot| self.by_slot.remove(&slot)).is_some()
    }

    /// Frees every allocation, starts the slots again at 0, and says how many there were.
    pub fn clear(&mut self) -> usize {
        let cleared = self.len();
        (self.by_slot, self.slots, self.next_slot) = Default::default();
        cleared
    }

    /// How many allocations there are.
    pub fn len(&self) -> usize {
        self.by_slot.len()
    }

    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.by_slot.is_empty()
    }

    pub(super) fn seal(&self) -> Result<()> {
        self.by_slot.values().try_for_each(|(_, memory)| memory.seal())
    }

    fn find(&self, id: &str) -> Result<&(Allocation, PhysicalMemory)> {
        let found = self.slots.get(id).and_then(|slot| self.by_slot.get(slot));
        // Dynamo's tests match "Unknown allocation", with its capital.
        let cause = "Unknown allocations were freed, or belong to another layout";
        found.ok_or_else(|| Error::invalid(format!("unknown allocation {}. {cause}", quoted(id))))
    }
}

impl fmt::Debug for AllocationStore {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("AllocationStore")
            .field("config", &self.config)
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

/// Version 4: random, but for six bits.
fn new_uuid() -> Result<String> {
    let (high, low) = (random::seed()? & !0xf000 | 0x4000, random::seed()? >> 2 | 1 << 63);
    let hex = format!("{high:016x}{low:016x}");
    Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allocation_succeeds_once_memory_frees() {
        let config = StoreConfig::new().capacity_bytes(1 << 20).retry_interval(Duration::from_millis(1));
        let mut store = AllocationStore::new(&config.retry_timeout(None)).unwrap();
        let mut hog = store.sibling();
        hog.try_allocate(1 << 20, "").unwrap();
        let mut pauses = 0;
        let keep_waiting = || {
            pauses += 1;
            pauses < 3 || hog.clear() == 1
        };
        assert_eq!(store.allocate(1, "", keep_waiting).unwrap().layout_slot, 0);
        assert_eq!(pauses, 3);
    }
}
