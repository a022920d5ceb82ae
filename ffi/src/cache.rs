//! The client of the host's KV cache.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

use spinlane::cache::{Client, ClientConfig, Entries, Key};

use crate::argument::{Growable, Output, array, null_error, text, timeout};
use crate::blocks::cache::{read_required, spl_kv_cache};
use crate::blocks::copy::layer_range;
use crate::event::{ResultOutput, complete_on, spl_event};
use crate::guard::{Opaque, Result, guard};
use crate::lane::{spl_lane, spl_operation, start_on};
use crate::memory::{spl_device, to_device};
use crate::options::{read_options, spl_options};
use crate::status::spl_status;

/// The length of an entry's key. Since ABI 2, as is all of the cache's client.
pub const SPL_CACHE_KEY_BYTES: usize = 32;

const _: () = assert!(SPL_CACHE_KEY_BYTES == size_of::<Key>());

/// A client of the host's KV cache (`spinlane cache serve`). Any number of threads and lanes may use it.
pub struct spl_cache_client;

impl Opaque for spl_cache_client {
    type Value = Client;
    const NAME: &str = "client";
}

/// How to make a client of the host's KV cache.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_cache_client_config {
    /// `sizeof(spl_cache_client_config)`.
    pub size: usize,
    /// The device whose blocks it loads and stores. For a GPU it pins the daemon's memory, on a thread of
    /// its own. With null it only looks up.
    pub device: *const spl_device,
    /// The users besides this process's own whose daemon it trusts.
    pub allowed_users: *const u32,
    /// How many those are.
    pub allowed_user_count: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_cache_client_config {
    const NAME: &str = "spl_cache_client_config";
}

/// Which entries to load or store, and their blocks. The arrays may be reused once the call returns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_cache_entries {
    /// `sizeof(spl_cache_entries)`.
    pub size: usize,
    /// The namespace, of 1 to 255 bytes.
    pub namespace_name: *const c_char,
    /// A chain of keys, end to end, each of `SPL_CACHE_KEY_BYTES`.
    pub keys: *const u8,
    /// The block of each key. A load may not have one twice.
    pub ids: *const u32,
    /// How many keys and ids there are, at most 2^20.
    pub count: usize,
    /// For a store: the key before the first one, or null at the start of a chain.
    pub parent: *const u8,
    /// The group whose ids these are.
    pub group: u32,
    /// For a load: the first layer to copy.
    pub first_layer: u32,
    /// For a load: how many layers from there on, or all unless set.
    pub layer_count: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_cache_entries {
    const NAME: &str = "spl_cache_entries";
}

/// # Safety
/// The pointer and its arrays keep the header's conventions during `'a`.
unsafe fn read_entries<'a>(entries: *const spl_cache_entries) -> Result<Entries<'a>> {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let given = read_required(entries, "entries")?;
        let (keys, ids) = (array(given.keys.cast(), given.count, "keys")?, array(given.ids, given.count, "ids")?);
        let entries = Entries::new(text(given.namespace_name, "namespace_name")?, keys, ids).group(given.group);
        let entries = entries.layers(layer_range(given.first_layer, given.layer_count));
        Ok(given.parent.cast::<Key>().as_ref().into_iter().fold(entries, Entries::parent))
    }
}

/// Makes a client of the daemon whose socket is `path`. It does not wait for one: it connects on a thread
/// of its own, and again whenever the daemon has been replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_client_new(
    path: *const c_char,
    config: *const spl_cache_client_config,
    client: *mut *mut spl_cache_client,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    guard(|| unsafe {
        let (output, given) = (Output::required(client, "client")?, spl_cache_client_config::read(config)?);
        let path = CStr::from_ptr(path.as_ref().map(|_| path).ok_or_else(|| null_error("path"))?);
        let users = array(given.allowed_users, given.allowed_user_count, "allowed_users")?;
        let mut settings = users.iter().copied().fold(ClientConfig::new(), ClientConfig::allow_user);
        if let Some(&device) = given.device.as_ref() {
            settings = settings.device(to_device(device)?);
        }
        output.finish(spl_cache_client::create(Client::new(OsStr::from_bytes(path.to_bytes()), &settings)?))
    })
}

/// Frees a client, or ignores null. Its operations carry on. If it has none, this waits until the daemon's
/// memory is unpinned and unmapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_client_free(client: *mut spl_cache_client) {
    if client.is_null() {
        return;
    }
    // SAFETY: the header's conventions cover the pointer.
    unsafe {
        spl_cache_client::with(client, |client| {
            client.close();
            Ok(())
        });
        spl_cache_client::free(client);
    }
}

/// Waits until a daemon answers and its memory is mapped and pinned, for `timeout_ns`, which may be 0 or
/// `SPL_FOREVER`. While no daemon listens, it fails at once with `SPL_ERROR_UNREACHABLE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_wait_ready(client: *const spl_cache_client, timeout_ns: u64) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_cache_client::with(client, |client| Ok(client.wait_ready(timeout(timeout_ns))?)) }
}

/// Says how many of `count` keys, which lie end to end, are there from the first on: none without a daemon.
/// It never waits, and the answer is only a hint, so a load of those entries may yet miss.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_lookup(
    client: *const spl_cache_client,
    namespace_name: *const c_char,
    keys: *const u8,
    count: usize,
    found: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_cache_client::with(client, |client| {
            let (output, keys) = (Output::required(found, "found")?, array(keys.cast(), count, "keys")?);
            output.finish(client.lookup(text(namespace_name, "namespace_name")?, keys)?)
        })
    }
}

/// Stores blocks, each as one entry with all the layers of its group. Every other copy may overtake it.
/// Its `len` is the bytes copied, which leaves out the entries that were there.
///
/// It completes with `SPL_ERROR_FULL` if some entries found no room, with `SPL_ERROR_MISMATCH` if the
/// namespace holds another layout or fingerprint, with `SPL_ERROR_UNREACHABLE` if no daemon answers, and
/// with `SPL_ERROR_PEER_GONE` if the daemon goes away meanwhile. `options.then` is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_store(
    lane: *mut spl_lane,
    token: u64,
    client: *const spl_cache_client,
    cache: *const spl_kv_cache,
    entries: *const spl_cache_entries,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (client, cache) = (spl_cache_client::get(client)?, spl_kv_cache::get(cache)?);
            Ok(state.lane.store_blocks(key, client, cache, &read_entries(entries)?, &read_options(options)?)?)
        })
    }
}

/// `spl_cache_store`, waiting for its completion. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_store_blocking(
    lane: *mut spl_lane,
    client: *const spl_cache_client,
    cache: *const spl_kv_cache,
    entries: *const spl_cache_entries,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (client, cache) = (spl_cache_client::get(client)?, spl_kv_cache::get(cache)?);
            Ok(state.lane.store_blocks_blocking(client, cache, &read_entries(entries)?, &read_options(options)?)?)
        })
    }
}

/// Loads entries into blocks, with the bytes copied as its `len`. It completes with `SPL_ERROR_STALE` unless
/// all of them are there, and otherwise fails as a store does. After a failure, the blocks may hold anything.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_load(
    lane: *mut spl_lane,
    token: u64,
    client: *const spl_cache_client,
    cache: *const spl_kv_cache,
    entries: *const spl_cache_entries,
    options: *const spl_options,
    operation: *mut spl_operation,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        start_on(lane, token, operation, |state, key| {
            let (client, cache) = (spl_cache_client::get(client)?, spl_kv_cache::get(cache)?);
            Ok(state.lane.load_blocks(key, client, cache, &read_entries(entries)?, &read_options(options)?)?)
        })
    }
}

/// `spl_cache_load`, waiting for its completion. `result` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_cache_load_blocking(
    lane: *mut spl_lane,
    client: *const spl_cache_client,
    cache: *const spl_kv_cache,
    entries: *const spl_cache_entries,
    options: *const spl_options,
    result: *mut spl_event,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        complete_on(lane, ResultOutput::Maybe(result), |state| {
            let (client, cache) = (spl_cache_client::get(client)?, spl_kv_cache::get(cache)?);
            Ok(state.lane.load_blocks_blocking(client, cache, &read_entries(entries)?, &read_options(options)?)?)
        })
    }
}
