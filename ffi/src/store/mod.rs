//! A client of the weight store: its connection and its lock.

pub mod allocations;

pub mod keys;

pub mod mappings;

pub mod weights;

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use spinlane::ErrorKind;
use spinlane::store::{Client, ClientConfig, Lock};

use crate::argument::{Growable, Output, StructOutput, null_error, timeout, unknown_value};
use crate::guard::{Failure, Opaque, Result, guard};
use crate::memory::{from_device, spl_device, to_device};
use crate::status::spl_status;

/// What a store's client may do. Its connection is the lock, so a client that dies holds none.
pub type spl_lock = u32;

/// None: the lock was given up or lost.
pub const SPL_LOCK_NONE: spl_lock = 0;
/// Map what was committed, read-only, beside other readers.
pub const SPL_LOCK_READ: spl_lock = 1;
/// Build a new layout, alone.
pub const SPL_LOCK_WRITE: spl_lock = 2;
/// Asks for `SPL_LOCK_WRITE` if nothing is committed, and otherwise for `SPL_LOCK_READ`.
pub const SPL_LOCK_WRITE_IF_EMPTY: spl_lock = 3;

/// A connection to the daemon of a weight store (`spinlane store serve`). One thread at a time uses it.
pub struct spl_store;

impl Opaque for spl_store {
    type Value = StoreState;
    const NAME: &str = "store";
}

/// The client, and the answers that the caller was given pointers into.
pub(crate) struct StoreState {
    client: Client,
    ids: CStringArray,
    keys: CStringArray,
    entry: (CString, Vec<u8>),
    hash: CString,
}

/// An array of C strings.
#[derive(Default)]
struct CStringArray {
    owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
    fn new(texts: impl IntoIterator<Item = String>) -> Result<Self> {
        let owned = texts.into_iter().map(c_string).collect::<Result<Vec<_>>>()?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), owned })
    }

    fn give(&self, start: Output<*const *const c_char>, count: Output<usize>) -> Result {
        start.finish(self.pointers.as_ptr()).and(count.finish(self.owned.len()))
    }
}

/// Cut at a zero byte, a name could be taken for another.
fn c_string(text: String) -> Result<CString> {
    CString::new(text).map_err(|cause| {
        let text = String::from_utf8_lossy(&cause.into_vec()).into_owned();
        Failure::new(ErrorKind::Incompatible, format_args!("a name in the store has a zero byte: {text:?}"))
    })
}

/// How to connect to a store.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_store_config {
    /// `sizeof(spl_store_config)`.
    pub size: usize,
    /// The device that will use the mappings. Null means the daemon's, under whatever ordinal it has
    /// here, or `cuda:0` if the daemon does not say.
    pub device: *const spl_device,
}

// SAFETY: it is a size and a pointer.
unsafe impl Growable for spl_store_config {
    const NAME: &str = "spl_store_config";
}

/// A client's state.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_store_info {
    /// `sizeof(spl_store_info)`.
    pub size: usize,
    /// The lock that it holds.
    pub lock: spl_lock,
    /// Where its mappings lie.
    pub device: spl_device,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_store_info {
    const NAME: &str = "spl_store_info";
}

/// Connects to the daemon whose socket is `path`, and waits for `lock` for `timeout_ns`, which may be 0
/// or `SPL_FOREVER`. A timeout other than `SPL_FOREVER` also waits for a daemon that starts late.
/// Unless the daemon keeps its last commit, a writer's entry clears the store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_connect(
    path: *const c_char,
    lock: spl_lock,
    timeout_ns: u64,
    config: *const spl_store_config,
    store: *mut *mut spl_store,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe {
        let output = Output::required(store, "store")?;
        let path = CStr::from_ptr(path.as_ref().map(|_| path).ok_or_else(|| null_error("path"))?);
        let mut settings = ClientConfig::new().lock(match lock {
            SPL_LOCK_READ => Lock::Read,
            SPL_LOCK_WRITE => Lock::Write,
            SPL_LOCK_WRITE_IF_EMPTY => Lock::WriteIfEmpty,
            _ => return Err(unknown_value("lock", lock)),
        });
        settings = timeout(timeout_ns).into_iter().fold(settings, ClientConfig::timeout);
        if let Some(&device) = spl_store_config::read(config)?.device.as_ref() {
            settings = settings.device(to_device(device)?);
        }
        let client = Client::connect(OsStr::from_bytes(path.to_bytes()), &settings)?;
        let (ids, keys, entry, hash) = Default::default();
        output.finish(spl_store::create(StoreState { client, ids, keys, entry, hash }))
    })
}

/// Gives up the lock and frees the client, or ignores null. A writer's work is lost unless it was
/// committed. Mappings stay as they are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_free(store: *mut spl_store) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_store::free(store) }
}

/// Says which lock the client holds, and where its mappings lie.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_get_info(store: *const spl_store, info: *mut spl_store_info) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with(store, |StoreState { client, .. }| {
            let lock = match client.lock() {
                None => SPL_LOCK_NONE,
                Some(Lock::Write) => SPL_LOCK_WRITE,
                Some(_) => SPL_LOCK_READ,
            };
            let output = StructOutput::required(info, "info")?;
            output.finish(spl_store_info { size: 0, lock, device: from_device(client.device()?) })
        })
    }
}

/// Gives the hash of the allocations' sizes and tags and of all keys and values, but not of the
/// memory's contents. It is empty for a writer, and lasts until this is called again or `store` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_layout_hash(store: *mut spl_store, hash: *mut *const c_char) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let output = Output::required(hash, "hash")?;
            state.hash = c_string(state.client.layout_hash()?)?;
            output.finish(state.hash.as_ptr())
        })
    }
}

/// Writer: publishes the layout, and gives up the lock. It unmaps first, so that nothing can write
/// under the readers; `spl_store_remap` then makes this client one of them. GPU work on the memory
/// must have finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_commit(store: *mut spl_store) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_store::with_mut(store, |state| Ok(state.client.commit()?)) }
}
