//! The client as its caller has it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use spinlane_ring::fork::Lineage;

use super::connection::{ClientThread, DialSettings};
use super::entries::{Entries, check_key_count};
use super::request::SlotRequest;
use super::shared::{CacheClientShared, LookupReport, ToConnection, closed};
use crate::cache::limits::{MAX_CHUNK_BYTES, check_namespace};
use crate::cache::wire::{ChunkFormat, Key};
use crate::error::{Error, ErrorKind, Result};
use crate::kv::{ChunkMove, KvCache};
use crate::memory::Device;
use crate::net::socket_path;
use crate::sys::cpu::CpuMask;

/// How to make a [`Client`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClientConfig {
    device: Option<Device>,
    allowed_users: Vec<u32>,
}

impl ClientConfig {
    /// A client that only looks up, as a scheduler does. It maps no chunks, and needs no GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets the client load and store too. For a GPU it pins the daemon's memory, on a thread of its own. Until
    /// that is done, copies are [staged](crate::Path::Staged).
    pub fn device(self, device: Device) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Trusts a daemon that runs as this user, besides one of our own.
    pub fn allow_user(mut self, user_id: u32) -> Self {
        self.allowed_users.push(user_id);
        self
    }
}

/// A client of the host's KV cache. It looks entries up by itself, and a lane
/// [stores](crate::Lane::store_blocks) and [loads](crate::Lane::load_blocks) them through it.
///
/// Any number of threads and lanes may use it. It connects on a thread of its own, and again whenever the daemon
/// has been replaced. Meanwhile every look-up misses. Dropping it closes it without waiting.
pub struct Client {
    shared: ManuallyDrop<Arc<CacheClientShared>>,
    thread: ManuallyDrop<Mutex<Option<JoinHandle<()>>>>,
    is_closed: AtomicBool,
    has_device: bool,
    socket: PathBuf,
    lineage: Lineage,
}

impl Client {
    /// A client of whichever daemon listens at `socket`, now or later. It neither waits nor fails for lack of one.
    pub fn new(socket: impl AsRef<Path>, config: &ClientConfig) -> Result<Self> {
        let socket = socket_path(socket.as_ref())?;
        let (cores, has_device) = (CpuMask::current(), config.device.is_some());
        let settings = DialSettings {
            socket: socket.clone(),
            allowed_users: config.allowed_users.clone(),
            wants_arena: has_device,
            gpu: config.device.map(Device::context).transpose()?.flatten(),
            cores,
        };
        let (shared, mail) = CacheClientShared::new()?;
        let connection = ClientThread::new(settings, shared.clone(), mail)?;
        let thread = cores.spawn("spinlane-cache", move || connection.run())?;
        Ok(Self {
            shared: ManuallyDrop::new(shared),
            thread: ManuallyDrop::new(Mutex::new(Some(thread))),
            is_closed: AtomicBool::new(false),
            has_device,
            socket,
            lineage: Lineage::current(),
        })
    }

    fn check_open(&self) -> Result<()> {
        if self.lineage.is_inherited() {
            return Err(Error::fixed(ErrorKind::Forked, "the client was inherited through fork; make a new one"));
        }
        // Relaxed: the flag publishes nothing.
        if self.is_closed.load(Ordering::Relaxed) { Err(closed()) } else { Ok(()) }
    }

    /// Whether a daemon answers, and its memory is mapped and pinned as the client's device needs.
    pub fn is_ready(&self) -> bool {
        self.wait_ready(Some(Duration::ZERO)).is_ok()
    }

    /// Waits until the client [is ready](Self::is_ready), or says why it is not.
    ///
    /// It waits only for a daemon's greeting and for pinning, and fails with `TimedOut` if those take longer. While
    /// no daemon listens, or one has stopped answering, it fails at once with `Unreachable`.
    pub fn wait_ready(&self, timeout: Option<Duration>) -> Result<()> {
        self.check_open()?;
        let (timeout, start) = (timeout.unwrap_or(Duration::MAX), Instant::now());
        if !timeout.is_zero() {
            // A daemon may have come or gone since the thread last looked.
            let (asked, has_looked) = crossbeam::channel::bounded(0);
            self.shared.post(ToConnection::Dial(asked));
            let _ = has_looked.recv_timeout(timeout);
        }
        self.shared.wait_ready(timeout.saturating_sub(start.elapsed()))
    }

    /// How many of the keys, from the first on, have an entry in either tier. Without a daemon, none has.
    ///
    /// It never waits for the daemon. The answer is only a hint, so a load of those entries may yet miss.
    pub fn lookup(&self, namespace: &str, keys: &[Key]) -> Result<usize> {
        self.check_open()?;
        check_namespace(namespace)?;
        check_key_count(keys)?;
        let Some(directory) = self.shared.directory().filter(|_| !keys.is_empty()) else { return Ok(0) };
        let hits = directory.prefix_len(namespace, keys);
        self.shared.report(LookupReport {
            namespace: namespace.into(),
            hits: hits as u32,
            misses: (keys.len() - hits) as u32,
            last_hit: keys[hits.saturating_sub(1)],
        });
        Ok(hits)
    }

    /// Refuses further calls with `Closed`. Operations in flight carry on, and the connection ends after the last.
    /// If there are none, this waits until the daemon's memory has been unpinned and unmapped.
    pub fn close(&self) {
        if self.begin_to_close() {
            let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
            // A panic there has been reported already.
            drop(thread.map(JoinHandle::join));
        }
    }

    /// Says whether the client's thread ends now.
    fn begin_to_close(&self) -> bool {
        !self.lineage.is_inherited() && !self.is_closed.swap(true, Ordering::Relaxed) && self.shared.remove_user()
    }

    /// Checks what a load or a store has beyond its blocks. Nothing is sent yet.
    pub(crate) fn request(&self, way: ChunkMove, cache: &KvCache, entries: &Entries<'_>) -> Result<SlotRequest> {
        self.check_open()?;
        if !self.has_device {
            let text = "the client only looks up; give it a device to load and store";
            return Err(Error::fixed(ErrorKind::InvalidArgument, text));
        }
        entries.check(way)?;
        let (chunk_bytes, digest) = cache.describe_chunks(entries.group);
        if chunk_bytes > MAX_CHUNK_BYTES {
            let name = "the limit of a block's bytes in all its layers";
            return Err(Error::limit(ErrorKind::TooLarge, name, chunk_bytes, MAX_CHUNK_BYTES));
        }
        SlotRequest::new(&self.shared, way, ChunkFormat { chunk_bytes, digest }, entries)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Client").field("socket", &self.socket).finish_non_exhaustive()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // In a child all of it is the parent's, and another thread may have been using it.
        if !self.lineage.is_inherited() {
            self.begin_to_close();
            // SAFETY: neither is used again.
            unsafe { (ManuallyDrop::drop(&mut self.shared), ManuallyDrop::drop(&mut self.thread)) };
        }
    }
}
