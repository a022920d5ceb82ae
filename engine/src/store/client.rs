//! The client: its lock, its requests, and the mappings that it can put to sleep and wake.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use spinlane_ring::fork::Fd;
use spinlane_ring::segment::Access;

use super::connection::{ANSWER_TIMEOUT, CancelCheck, DaemonConnection, malformed};
use super::lock::GrantedLock;
use super::mapping::SharedMapping;
use super::wire::{self, StoreDevice};
use super::{Allocation, Entry, Lock, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buffer, Device, Owner};
use crate::net::socket_path;
use crate::sys::cuda::{Uuid, gpus};

/// How to connect to a daemon.
#[derive(Clone, Debug, Default)]
pub struct ClientConfig {
    lock: Lock,
    timeout: Option<Duration>,
    device: Option<Device>,
    must_cancel: Option<CancelCheck>,
    accepts_views: bool,
    is_copy_on_write: bool,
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

    /// How long to wait for the lock, and before that for a daemon that starts late. Without a timeout, a
    /// daemon that is absent gives `Unreachable` at once. One that does not answer at all gets 2 s more.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The device that will use the mappings. By default it is the daemon's, under whatever
    /// ordinal it has here, or `cuda:0` if the daemon does not say.
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Says that the caller heeds [`Tensor::strides`](super::Tensor::strides), and needs a tensor to be aligned
    /// only for its dtype. Otherwise a model that has such tensors is refused with `Incompatible`.
    pub fn accept_views(self, accepts_views: bool) -> Self {
        Self { accepts_views, ..self }
    }

    /// Maps a reader's host memory as a file is mapped privately, for frameworks that have no read-only
    /// tensors. A write through a pointer then copies its page, which nobody else sees and
    /// [`unmap`](Client::unmap) drops. A forked child can read the memory, and keeps it until it exits.
    #[doc(hidden)]
    pub fn copy_on_write(self, is_copy_on_write: bool) -> Self {
        Self { is_copy_on_write, ..self }
    }

    /// Asked after each signal, and five times a second, while the client waits for the daemon. If
    /// it says yes, the call fails with `Cancelled` and the client loses its lock.
    pub fn cancel_when(self, must_cancel: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { must_cancel: Some(CancelCheck(Arc::new(must_cancel))), ..self }
    }
}

/// A mapping, and how to find its allocation again.
struct TrackedMapping {
    shared: Weak<SharedMapping>,
    id: String,
    /// The allocation's position in slot order, known once the layout is committed. Unlike the id, it is
    /// the same in a layout that is built again.
    position: Option<usize>,
}

/// A connection to a daemon, which holds a lock. Dropping it gives the lock up, and a writer's
/// work is then lost unless it was committed.
pub struct Client {
    path: PathBuf,
    connection: DaemonConnection,
    lock: Lock,
    store_device: Option<StoreDevice>,
    device: Option<Device>,
    pub(super) accepts_views: bool,
    is_copy_on_write: bool,
    /// The mappings that this client has made, by address. Some may have been dropped.
    tracked: BTreeMap<usize, TrackedMapping>,
    /// How many of those were alive when the dropped ones were last removed.
    live_count: usize,
    /// The hash of the layout that the mappings belong to.
    hash: Option<String>,
    /// The position of each of a reader's allocations, which cannot change under its lock.
    positions: Option<HashMap<String, usize>>,
}

impl Client {
    /// Connects to the daemon at `path`, and waits for the lock. Unless the daemon keeps its last
    /// commit, a writer's entry clears the store.
    pub fn connect(path: impl AsRef<Path>, config: &ClientConfig) -> Result<Self> {
        let (path, start) = (socket_path(path.as_ref())?, Instant::now());
        if config.lock != Lock::Read {
            // A writer that could not use the memory must find out before it clears the store.
            let mut probe = DaemonConnection::open_when_listening(&path, config.timeout, config.must_cancel.clone())?;
            let store_device = probe.call(&wire::GetRuntimeStateRequest {})?.spinlane_site;
            choose_device(store_device, config.device)?.context()?;
        }
        let time_left = config.timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        let (connection, lock, store_device) = handshake(&path, config.lock, time_left, config.must_cancel.clone())?;
        let (tracked, live_count, hash, positions) = Default::default();
        let ClientConfig { device, accepts_views, is_copy_on_write, .. } = *config;
        Ok(Self {
            path,
            connection,
            lock,
            store_device,
            device,
            accepts_views,
            is_copy_on_write,
            tracked,
            live_count,
            hash,
            positions,
        })
    }

    /// The lock that was granted, `Read` or `Write`, until it is given up or found lost.
    pub fn lock(&self) -> Option<Lock> {
        self.connection.is_open().then_some(self.lock)
    }

    /// Where the mappings lie.
    pub fn device(&self) -> Result<Device> {
        choose_device(self.store_device, self.device)
    }

    /// Writer: allocates at least `size` bytes. Out of memory, it waits while the daemon retries.
    pub fn allocate(&mut self, size: usize, tag: &str) -> Result<Allocation> {
        let (made, _) = self.connection.call_within(&wire::AllocateRequest { size, tag: Some(tag) }, None)?;
        let wire::AllocateResponse { allocation_id: id, size, aligned_size, layout_slot } = made;
        Ok(Allocation { id, size, aligned_size, tag: tag.into(), layout_slot })
    }

    /// Writer: frees an allocation and its keys. False means that there was none. A mapping of it
    /// keeps the memory until it is dropped or unmapped, and is never remapped.
    pub fn free(&mut self, id: &str) -> Result<bool> {
        Ok(self.connection.call(&wire::FreeAllocationRequest { allocation_id: id })?.success)
    }

    /// Describes an allocation.
    pub fn allocation(&mut self, id: &str) -> Result<Allocation> {
        self.connection.call(&wire::GetAllocationRequest { allocation_id: id }).map(Into::into)
    }

    /// The allocations that have `tag`, or all of them, in slot order.
    pub fn allocations(&mut self, tag: Option<&str>) -> Result<Vec<Allocation>> {
        Ok(self
            .connection
            .call(&wire::ListAllocationsRequest { tag })?
            .allocations
            .into_iter()
            .flatten()
            .map(Into::into)
            .collect())
    }

    /// Writer: makes `key` hold a place in an allocation, and `value`.
    pub fn put(&mut self, key: &str, allocation_id: &str, offset: usize, value: &[u8]) -> Result<()> {
        let stored =
            self.connection.call(&wire::MetadataPutRequest { key, allocation_id, offset_bytes: offset, value })?;
        if stored.success { Ok(()) } else { Err(malformed("it refused a key and gave no reason")) }
    }

    /// What `key` holds.
    pub fn get(&mut self, key: &str) -> Result<Option<Entry>> {
        match self.connection.call(&wire::MetadataGetRequest { key })? {
            wire::MetadataGetResponse { found: false, .. } => Ok(None),
            wire::MetadataGetResponse {
                allocation_id: Some(allocation_id), offset_bytes: Some(offset), value, ..
            } => Ok(Some(Entry { allocation_id, offset, value: value.unwrap_or_default().into_vec() })),
            _ => Err(malformed("it found a key and did not say where it points")),
        }
    }

    /// Writer: deletes a key. False means that there was none.
    pub fn delete(&mut self, key: &str) -> Result<bool> {
        Ok(self.connection.call(&wire::MetadataDeleteRequest { key })?.deleted)
    }

    /// The keys that start with `prefix`, sorted.
    pub fn keys(&mut self, prefix: &str) -> Result<Vec<String>> {
        Ok(self.connection.call(&wire::MetadataListRequest { prefix: Some(prefix) })?.keys.unwrap_or_default())
    }

    /// The hash of the allocations' sizes and tags and of all keys and values, but not of the
    /// memory's contents. It is empty for a writer.
    pub fn layout_hash(&mut self) -> Result<String> {
        Ok(self.connection.call(&wire::GetMemoryLayoutHashRequest {})?.memory_layout_hash)
    }

    /// Maps an allocation at new addresses.
    pub fn map(&mut self, id: &str) -> Result<Mapping> {
        if self.lock == Lock::Read && self.positions.is_none() {
            // A remap needs these. They are fetched now, since the daemon may be gone by the time of `unmap`.
            self.hash = Some(self.layout_hash()?);
            self.positions = Some(self.list_positions()?);
        }
        let (allocation, fd) = export(&mut self.connection, id)?;
        let device = *self.device.insert(self.device()?);
        let shared = Arc::new(SharedMapping::reserve(device, allocation.aligned_size, self.is_copy_on_write)?);
        shared.map(fd.as_fd(), self.access())?;
        if self.tracked.len() > 2 * self.live_count {
            self.tracked.retain(|_, tracked| tracked.shared.strong_count() > 0);
            self.live_count = self.tracked.len();
        }
        let position = self.positions.as_ref().and_then(|positions| positions.get(id).copied());
        self.tracked
            .insert(shared.span.address, TrackedMapping { shared: Arc::downgrade(&shared), id: id.into(), position });
        Ok(Mapping(shared))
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
            self.tracked.range(..=address).rev().find_map(|(_, tracked)| Some((tracked.shared.upgrade()?, tracked)));
        let Some((shared, tracked)) =
            below.filter(|(shared, _)| shared.span.part(address - shared.span.address, len).is_some())
        else {
            return Err(Error::invalid(format!(
                "{len} bytes at {start:p} are not inside one of the client's mappings"
            )));
        };
        let gpu = gpu_of(self.store_device).or(shared.device.context()?.map(|context| context.uuid));
        let region = shared.region(gpu, || Ok(export(&mut self.connection, &tracked.id)?.1))?;
        Ok(Buffer::new(address, len, shared.device, Owner::Region(region)))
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
        let committed = self.connection.call(&wire::CommitRequest {})?;
        self.connection.close();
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
            self.connection.close();
        }
        Ok(())
    }

    /// Puts memory back at every mapping's addresses, so pointers and captured CUDA graphs stay
    /// valid. A client without a lock first waits up to `timeout` for a daemon and for a reader's lock.
    ///
    /// It gets the contents of the latest commit. If that has another layout, it fails with
    /// `Stale` and changes nothing. After any failure it may be tried again.
    pub fn remap(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.connection.check_process()?;
        if self.connection.is_open() {
            return self.map_again_within(timeout, false);
        }
        if self.lock == Lock::Write {
            return Err(Error::fixed(ErrorKind::Stale, "the writer lost its connection, and with it its layout"));
        }
        let (connection, _, store_device) =
            handshake(&self.path, Lock::Read, timeout, self.connection.must_cancel.clone())?;
        if gpu_of(store_device) != gpu_of(self.store_device) {
            return Err(Error::fixed(ErrorKind::Stale, "the store now lies on another device"));
        }
        (self.connection, self.positions) = (connection, None);
        self.map_again_within(timeout, true).inspect_err(|_| self.connection.close())
    }

    fn map_again_within(&mut self, timeout: Option<Duration>, is_new_connection: bool) -> Result<()> {
        self.connection.timeout = timeout;
        let result = self.map_again(is_new_connection);
        self.connection.timeout = None;
        result
    }

    fn map_again(&mut self, is_new_connection: bool) -> Result<()> {
        let (hash, allocations) = (self.layout_hash()?, self.allocations(None)?);
        let (positions, mut pairs) = (positions_of(&allocations), Vec::new());
        for (&address, tracked) in &self.tracked {
            let Some(shared) = tracked.shared.upgrade() else { continue };
            // With no hash, as after a commit to another daemon, only the very same allocation will do.
            let is_known = self.hash.as_ref() == Some(&hash);
            let position = if is_known { tracked.position } else { positions.get(&tracked.id).copied() };
            match position.and_then(|position| allocations.get(position)) {
                Some(allocation) if allocation.aligned_size == shared.span.len => {
                    pairs.push((address, shared, allocation))
                }
                // The writer freed it.
                None if tracked.position.is_none() => {}
                _ => {
                    let text = "the store's layout has changed since it was mapped; connect and map it afresh";
                    return Err(Error::fixed(ErrorKind::Stale, text));
                }
            }
        }
        if is_new_connection {
            // After a lost connection, the mappings still hold the memory of a daemon that has gone.
            self.unmap_all()?;
        }
        for (address, shared, allocation) in pairs.into_iter().filter(|(_, shared, _)| !shared.is_mapped()) {
            shared.map(export(&mut self.connection, &allocation.id)?.1.as_fd(), self.access())?;
            self.tracked.entry(address).and_modify(|tracked| tracked.id.clone_from(&allocation.id));
        }
        if self.lock == Lock::Read {
            (self.hash, self.positions) = (Some(hash), Some(positions));
        }
        Ok(())
    }

    fn unmap_all(&mut self) -> Result<()> {
        self.connection.check_process()?;
        let mappings: Vec<_> = self.tracked.values().filter_map(|tracked| tracked.shared.upgrade()).collect();
        mappings.iter().try_for_each(|shared| shared.check_no_buffers())?;
        mappings.iter().try_for_each(|shared| shared.unmap())
    }

    pub(super) fn check_writer(&self) -> Result<()> {
        match self.lock() {
            Some(Lock::Write) => Ok(()),
            Some(_) => Err(Error::fixed(ErrorKind::PermissionDenied, "only the writer may load a model")),
            None => self.connection.check_open(),
        }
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
    must_cancel: Option<CancelCheck>,
) -> Result<(DaemonConnection, Lock, Option<StoreDevice>)> {
    let mut connection = DaemonConnection::open_when_listening(path, timeout, must_cancel)?;
    let timeout_ms = connection.timeout.and_then(|timeout| u32::try_from(timeout.as_nanos().div_ceil(1_000_000)).ok());
    let request = wire::HandshakeRequest { lock_type: lock_type.into(), timeout_ms: timeout_ms.map(u64::from) };
    let (response, _) = connection.call_within(&request, None)?;
    connection.timeout = None;
    let obstacle = match (response.success, response.granted_lock_type, lock_type) {
        (true, Some(GrantedLock::Read), Lock::Read | Lock::WriteIfEmpty) => {
            return Ok((connection, Lock::Read, response.spinlane_site));
        }
        (true, Some(GrantedLock::Write), Lock::Write | Lock::WriteIfEmpty) => {
            return Ok((connection, Lock::Write, response.spinlane_site));
        }
        (true, ..) => return Err(malformed("it granted a lock that was not asked for")),
        (false, _, Lock::Write) => "readers or another writer hold it",
        (false, _, Lock::Read) if !response.committed => "nothing is committed",
        (false, ..) => "a writer holds it or waits for it",
    };
    Err(Error::new(ErrorKind::TimedOut, format!("timed out waiting for the store at {path:?}: {obstacle}")))
}

fn export(connection: &mut DaemonConnection, id: &str) -> Result<(Allocation, Fd)> {
    match connection.call_within(&wire::ExportAllocationRequest { allocation_id: id }, Some(ANSWER_TIMEOUT))? {
        (exported, Some(fd)) if exported.allocation_id == id => Ok((exported.into(), fd)),
        _ => Err(malformed("it did not send the allocation's descriptor")),
    }
}

pub(super) fn gpu_of(store_device: Option<StoreDevice>) -> Option<Uuid> {
    store_device?.gpu_uuid.map(|uuid| uuid.into_array())
}

fn choose_device(store_device: Option<StoreDevice>, wanted: Option<Device>) -> Result<Device> {
    let mismatch = |lies, device| Err(Error::invalid(format!("the store's memory lies {lies}, not on {device}")));
    match (store_device.map(|_| gpu_of(store_device)), wanted) {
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
