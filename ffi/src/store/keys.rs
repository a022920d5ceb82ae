//! A store's metadata.

use std::ffi::{c_char, c_void};

use super::{CStringArray, c_string, spl_store};
use crate::argument::{Growable, Output, StructOutput, array, text};
use crate::guard::Opaque;
use crate::status::spl_status;

/// What a key holds: a place in an allocation, and bytes that say what lies there.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_store_entry {
    /// `sizeof(spl_store_entry)`.
    pub size: usize,
    /// The allocation, or null if there is no such key.
    pub allocation_id: *const c_char,
    /// The place, from the allocation's start.
    pub offset: usize,
    /// Whatever the writer put.
    pub value: *const c_void,
    /// Its length in bytes.
    pub len: usize,
}

// SAFETY: it starts with its size, and is integers and pointers with no padding.
unsafe impl Growable for spl_store_entry {
    const NAME: &str = "spl_store_entry";
}

/// Writer: makes `key` hold a place in an allocation, and the `len` bytes at `value`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_put(
    store: *mut spl_store,
    key: *const c_char,
    allocation_id: *const c_char,
    offset: usize,
    value: *const c_void,
    len: usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let (key, id) = (text(key, "key")?, text(allocation_id, "allocation_id")?);
            Ok(state.client.put(key, id, offset, array(value.cast(), len, "value")?)?)
        })
    }
}

/// Says what `key` holds. The entry's pointers last until this is called again or `store` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_get(
    store: *mut spl_store,
    key: *const c_char,
    entry: *mut spl_store_entry,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let output = StructOutput::required(entry, "entry")?;
            let Some(found) = state.client.get(text(key, "key")?)? else { return output.finish(Growable::ZERO) };
            state.entry = (c_string(found.allocation_id)?, found.value);
            let (id, value) = &state.entry;
            output.finish(spl_store_entry {
                size: 0,
                allocation_id: id.as_ptr(),
                offset: found.offset,
                value: value.as_ptr().cast(),
                len: value.len(),
            })
        })
    }
}

/// Writer: deletes a key. `existed`, which may be null, says whether there was one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_delete(store: *mut spl_store, key: *const c_char, existed: *mut bool) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| Output::optional(existed).finish(state.client.delete(text(key, "key")?)?))
    }
}

/// Gives the keys that start with `prefix`, or all if it is null, sorted. They last until this is called
/// again or `store` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_list_keys(
    store: *mut spl_store,
    prefix: *const c_char,
    keys: *mut *const *const c_char,
    count: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let (keys, count) = (Output::required(keys, "keys")?, Output::required(count, "count")?);
            let prefix = if prefix.is_null() { "" } else { text(prefix, "prefix")? };
            state.keys = CStringArray::new(state.client.keys(prefix)?)?;
            state.keys.give(keys, count)
        })
    }
}
