//! The client: its lock, its requests, and the mappings that it can put to sleep and wake.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Access;

use super::lock::GrantedLock;
use super::mapping::Place;
use super::session::{ANSWER_TIMEOUT, Canceller, Session, locate, malformed};
use super::wire::{self, Site};
use super::{Allocation, Entry, Lock, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Device, Owner};
use crate::sys::cuda::{Uuid, gpus};

/// How to connect to a daemon.
#[derive(Clone, Debug, Default)]
pub struct ClientConfig {
    lock: Lock,
    timeout: Option<Duration>,
    device: Option<Device>,
    must_cancel: Option<Canceller>,
}

impl ClientConfig {
    /// A reader that waits for ever.
    pub fn new() -> Self {
        Self::default()
    }

    /// The lock to ask for.
    pub fn lock(self, lock: Lock) -> Self {
        Self { lock, ..self }
    }

    /// How long to wait for the lock. A daemon that does not answer at all gets 2 s more.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The device that will use the mappings. By default it is the daemon's, under whatever
    /// ordinal it has here, or `cuda:0` if the daemon does not say.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Asked after each signal, and five times a second, while the client waits for the daemon. If
    /// it says yes, the call fails with `Cancelled` and the client loses its lock.
    pub fn cancel_when(self, must_cancel: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { must_cancel: Some(Canceller(Arc::new(must_cancel))), ..self }
    }
}

/// A mapping, and how to find its allocation again.
struct Tracked {
    place: Weak<Place>,
    id: String,
    /// In slot order, once the layout is committed. A layout that is built again keeps it.
    position: Option<usize>,
}

/// A connection to a daemon, which holds a lock. Dropping it gives the lock up, and a writer's
/// work is then lost unless it was committed.
pub struct Client {
    path: PathBuf,
    session: Session,
    lock: Lock,
    site: Option<Site>,
    device: Option<Device>,
    /// By address.
    tracked: BTreeMap<usize, Tracked>,
    /// How many were alive at the last count.
    live_count: usize,
    /// Of the layout that the mappings belong to.
    hash: Option<String>,
    /// A reader's allocations, which cannot change under its lock.
    positions: Option<HashMap<String, usize>>,
}

impl Client {
    /// Connects to the daemon at `path`, and waits for the lock. Unless the daemon keeps its last
    /// commit, a writer's entry clears the store.
    pub fn connect(path: impl AsRef<Path>, config: &ClientConfig) -> Result<Self> {
        let (path, start) = (locate(path.as_ref())?, Instant::now());
        if config.lock != Lock::Read {
            // A writer that could not use the memory must find out before it clears the store.
            let mut probe = Session::open(&path, config.timeout, config.must_cancel.clone())?;
            let site = probe.call(&wire::GetRuntimeState {})?.spinlane_site;
            choose_device(site, config.device)?.context()?;
        }
        let time_left = config.timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        let (session, lock, site) = handshake(&path, config.lock, time_left, config.must_cancel.clone())?;
        let (tracked, live_count, hash, positions) = Default::default();
        Ok(Self { path, session, lock, site, device: config.device, tracked, live_count, hash, positions })
    }

    /// The lock that was granted, `Read` or `Write`, until it is given up or found lost.
    pub fn lock(&self) -> Option<Lock> {
        self.session.is_open().then_some(self.lock)
    }

    /// Where the mappings lie.
    pub fn device(&self) -> Result<Device> {
        choose_device(self.site, self.device)
    }

    /// Writer: allocates at least `size` bytes. Out of memory, it waits while the daemon retries.
    pub fn allocate(&mut self, size: usize, tag: &str) -> Result<Allocation> {
        let (made, _) = self.session.call_within(&wire::Allocate { size, tag: Some(tag) }, None)?;
        let wire::Allocated { allocation_id: id, size, aligned_size, layout_slot } = made;
        Ok(Allocation { id, size, aligned_size, tag: tag.into(), layout_slot })
    }

    /// Writer: frees an allocation and its keys. False means that there was none. A mapping of it
    /// keeps the memory until it is dropped or unmapped, and is never remapped.
    pub fn free(&mut self, id: &str) -> Result<bool> {
        Ok(self.session.call(&wire::Free { allocation_id: id })?.success)
    }

    /// Describes an allocation.
    pub fn allocation(&mut self, id: &str) -> Result<Allocation> {
        self.session.call(&wire::GetAllocation { allocation_id: id }).map(Into::into)
    }

    /// The allocations that have `tag`, or all of them, in slot order.
    pub fn allocations(&mut self, tag: Option<&str>) -> Result<Vec<Allocation>> {
        Ok(self
            .session
            .call(&wire::ListAllocations { tag })?
            .allocations
            .into_iter()
            .flatten()
            .map(Into::into)
            .collect())
    }

    /// Writer: makes `key` hold a place in an allocation, and `value`.
    pub fn put(&mut self, key: &str, allocation_id: &str, offset: usize, value: &[u8]) -> Result<()> {
        let stored = self.session.call(&wire::Put { key, allocation_id, offset_bytes: offset, value })?;
        if stored.success { Ok(()) } else { Err(malformed("it refused a key and gave no reason")) }
    }

    /// What `key` holds.
    pub fn get(&mut self, key: &str) -> Result<Option<Entry>> {
        match self.session.call(&wire::Get { key })? {
            wire::Got { found: false, .. } => Ok(None),
            wire::Got { allocation_id: Some(allocation_id), offset_bytes: Some(offset), value, .. } => {
                Ok(Some(Entry { allocation_id, offset, value: value.unwrap_or_default().into_vec() }))
            }
            _ => Err(malformed("it found a key and did not say where it points")),
        }
    }

    /// Writer: deletes a key. False means that there was none.
    pub fn delete(&mut self, key: &str) -> Result<bool> {
        Ok(self.session.call(&wire::Delete { key })?.deleted)
    }

    /// The keys that start with `prefix`, sorted.
    pub fn keys(&mut self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.session.call(&wire::ListKeys { prefix: Some(prefix) })?.keys.unwrap_or_default())
    }

    /// The hash of the allocations' sizes and tags and of all keys and values, but not of the
    /// memory's contents. It is empty for a writer.
    pub fn layout_hash(&mut self) -> Result<String> {
        Ok(self.session.call(&wire::GetLayoutHash {})?.memory_layout_hash)
    }

    /// Maps an allocation at new addresses.
    pub fn map(&mut self, id: &str) -> Result<Mapping> {
        if self.lock == Lock::Read && self.positions.is_none() {
            // Now, since the daemon may be gone by the time of `unmap`.
            self.hash = Some(self.layout_hash()?);
            self.positions = Some(self.list_positions()?);
        }
        let (allocation, fd) = export(&mut self.session, id)?;
        let device = *self.device.insert(self.device()?);
        let place = Arc::new(Place::reserve(device, allocation.aligned_size)?);
        place.map(fd.as_fd(), self.access())?;
        if self.tracked.len() > 2 * self.live_count {
            self.tracked.retain(|_, tracked| tracked.place.strong_count() > 0);
            self.live_count = self.tracked.len();
        }
        let position = self.positions.as_ref().and_then(|positions| positions.get(id).copied());
        self.tracked.insert(place.span.address, Tracked { place: Arc::downgrade(&place), id: id.into(), position });
        Ok(Mapping(place))
    }

    /// A shareable buffer over `len` bytes of one of this client's mappings, which the relay can
    /// send, or lend in place. A peer that is lent any part can read the whole allocation. While
    /// the buffer lives the memory does too, and `unmap` and `commit` are refused.
    ///
    /// # Safety
    /// A reader's buffer is read-only: it is never a destination, and is not written. While a
    /// writer's buffer is in flight, or a slice of it lives, nothing else writes its bytes, or
    /// reads them if they are being written.
    pub unsafe fn buffer(&mut self, start: *const u8, len: usize) -> Result<Buffer> {
        let address = start as usize;
        let below =
            self.tracked.range(..=address).rev().find_map(|(_, tracked)| Some((tracked.place.upgrade()?, tracked)));
        let Some((place, tracked)) =
            below.filter(|(place, _)| place.span.part(address - place.span.address, len).is_some())
        else {
            return Err(Error::invalid(format!(
                "{len} bytes at {start:p} are not inside one of the client's mappings"
            )));
        };
        let gpu = gpu_of(self.site).or(place.device.context()?.map(|context| context.uuid));
        let region = place.region(gpu, || Ok(export(&mut self.session, &tracked.id)?.1))?;
        Ok(Buffer::new(address, len, place.device, Owner::Region(region)))
    }

    /// Writer: publishes the layout, and gives up the lock. It unmaps first, so that nothing can
    /// write under the readers; [`remap`](Self::remap) then makes this client one of them. GPU
    /// work on the memory must have finished.
    pub fn commit(&mut self) -> Result<()> {
        if self.lock() == Some(Lock::Read) {
            return Err(Error::fixed(ErrorKind::PermissionDenied, "only the writer may commit"));
        }
        let positions = self.list_positions()?;
        self.unmap_all()?;
        let committed = self.session.call(&wire::Commit {})?;
        self.session.close();
        if !committed.success {
            return Err(malformed("it refused the commit and gave no reason"));
        }
        for tracked in self.tracked.values_mut() {
            tracked.position = positions.get(&tracked.id).copied();
        }
        (self.lock, self.hash) = (Lock::Read, committed.spinlane_layout_hash);
        Ok(())
    }

    /// Takes the memory out of every mapping, and keeps the addresses. Nothing may touch them
    /// until [`remap`](Self::remap), so GPU work on them must have finished. A reader also gives
    /// up its lock, which lets a writer in. A writer keeps its own.
    pub fn unmap(&mut self) -> Result<()> {
        self.unmap_all()?;
        if self.lock == Lock::Read {
            self.session.close();
        }
        Ok(())
    }

    /// Puts memory back at every mapping's addresses, so pointers and captured CUDA graphs stay
    /// valid. A client without a lock first waits up to `timeout` for a reader's.
    ///
    /// It gets the contents of the latest commit. If that has another layout, it fails with
    /// `Stale` and changes nothing. After any failure it may be tried again.
    pub fn remap(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.session.check_process()?;
        if self.session.is_open() {
            return self.map_again_within(timeout, false);
        }
        if self.lock == Lock::Write {
            return Err(Error::fixed(ErrorKind::Stale, "the writer lost its connection, and with it its layout"));
        }
        let (session, _, site) = handshake(&self.path, Lock::Read, timeout, self.session.must_cancel.clone())?;
        if gpu_of(site) != gpu_of(self.site) {
            return Err(Error::fixed(ErrorKind::Stale, "the store now lies on another device"));
        }
        (self.session, self.positions) = (session, None);
        self.map_again_within(timeout, true).inspect_err(|_| self.session.close())
    }

    fn map_again_within(&mut self, timeout: Option<Duration>, is_new_session: bool) -> Result<()> {
        self.session.timeout = timeout;
        let result = self.map_again(is_new_session);
        self.session.timeout = None;
        result
    }

    fn map_again(&mut self, is_new_session: bool) -> Result<()> {
        let (hash, allocations) = (self.layout_hash()?, self.allocations(None)?);
        let (positions, mut pairs) = (positions_of(&allocations), Vec::new());
        for (&address, tracked) in &self.tracked {
            let Some(place) = tracked.place.upgrade() else { continue };
            // With no hash, as after a commit to another daemon, only the very same allocation will do.
            let is_known = self.hash.as_ref() == Some(&hash);
            let position = if is_known { tracked.position } else { positions.get(&tracked.id).copied() };
            match position.and_then(|position| allocations.get(position)) {
                Some(allocation) if allocation.aligned_size == place.span.len => {
                    pairs.push((address, place, allocation))
                }
                // The writer freed it.
                None if tracked.position.is_none() => {}
                _ => {
                    let text = "the store's layout has changed since it was mapped; connect and map it afresh";
                    return Err(Error::fixed(ErrorKind::Stale, text));
                }
            }
        }
        if is_new_session {
            // After a lost connection, they still hold the memory of a daemon that has gone.
            self.unmap_all()?;
        }
        for (address, place, allocation) in pairs.into_iter().filter(|(_, place, _)| !place.is_mapped()) {
            place.map(export(&mut self.session, &allocation.id)?.1.as_fd(), self.access())?;
            self.tracked.entry(address).and_modify(|tracked| tracked.id.clone_from(&allocation.id));
        }
        if self.lock == Lock::Read {
            (self.hash, self.positions) = (Some(hash), Some(positions));
        }
        Ok(())
    }

    fn unmap_all(&mut self) -> Result<()> {
        self.session.check_process()?;
        let places: Vec<_> = self.tracked.values().filter_map(|tracked| tracked.place.upgrade()).collect();
        places.iter().try_for_each(|place| place.check_no_buffers())?;
        places.iter().try_for_each(|place| place.unmap())
    }

    fn list_positions(&mut self) -> Result<HashMap<String, usize>> {
        Ok(positions_of(&self.allocations(None)?))
    }

    fn access(&self) -> Access {
        if self.lock == Lock::Write { Access::ReadWrite } else { Access::Read }
    }
}

fn positions_of(allocations: &[Allocation]) -> HashMap<String, usize> {
    allocations.iter().map(|allocation| allocation.id.clone()).zip(0..).collect()
}

fn handshake(
    path: &Path,
    lock_type: Lock,
    timeout: Option<Duration>,
    must_cancel: Option<Canceller>,
) -> Result<(Session, Lock, Option<Site>)> {
    let mut session = Session::open(path, timeout, must_cancel)?;
    let timeout_ms = timeout.and_then(|timeout| u32::try_from(timeout.as_nanos().div_ceil(1_000_000)).ok());
    let request = wire::Handshake { lock_type: lock_type.into(), timeout_ms: timeout_ms.map(u64::from) };
    let (greeting, _) = session.call_within(&request, None)?;
    session.timeout = None;
    let obstacle = match (greeting.success, greeting.granted_lock_type, lock_type) {
        (true, Some(GrantedLock::Read), Lock::Read | Lock::WriteIfEmpty) => {
            return Ok((session, Lock::Read, greeting.spinlane_site));
        }
        (true, Some(GrantedLock::Write), Lock::Write | Lock::WriteIfEmpty) => {
            return Ok((session, Lock::Write, greeting.spinlane_site));
        }
        (true, ..) => return Err(malformed("it granted a lock that was not asked for")),
        (false, _, Lock::Write) => "readers or another writer hold it",
        (false, _, Lock::Read) if !greeting.committed => "nothing is committed",
        (false, ..) => "a writer holds it or waits for it",
    };
    Err(Error::new(ErrorKind::TimedOut, format!("timed out waiting for the store at {path:?}: {obstacle}")))
}

fn export(session: &mut Session, id: &str) -> Result<(Allocation, Fd)> {
    match session.call_within(&wire::Export { allocation_id: id }, Some(ANSWER_TIMEOUT))? {
        (exported, Some(fd)) if exported.allocation_id == id => Ok((exported.into(), fd)),
        _ => Err(malformed("it did not send the allocation's descriptor")),
    }
}

fn gpu_of(site: Option<Site>) -> Option<Uuid> {
    site?.gpu_uuid.map(|uuid| uuid.into_array())
}

fn choose_device(site: Option<Site>, wanted: Option<Device>) -> Result<Device> {
    let mismatch = |lies, device| Err(Error::invalid(format!("the store's memory lies {lies}, not on {device}")));
    match (site.map(|_| gpu_of(site)), wanted) {
        (None, _) => Ok(wanted.unwrap_or(Device::Cuda(0))),
        (Some(None), None | Some(Device::Cpu)) => Ok(Device::Cpu),
        (Some(None), Some(device)) => mismatch("in the host", device),
        (Some(Some(uuid)), Some(device)) => match device.context()? {
            Some(context) if context.can_read(uuid) => Ok(device),
            Some(_) => mismatch("on another GPU, without peer access", device),
            None => mismatch("on a GPU", device),
        },
        (Some(Some(uuid)), None) => {
            let same = gpus()?.into_iter().find(|gpu| gpu.uuid == uuid).map(|gpu| Device::Cuda(gpu.ordinal));
            let text = "this process cannot see the store's GPU; check CUDA_VISIBLE_DEVICES";
            same.ok_or(Error::fixed(ErrorKind::Unavailable, text))
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Client").field("path", &self.path).field("lock", &self.lock()).finish_non_exhaustive()
    }
}
