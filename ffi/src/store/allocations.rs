//! A store's allocations.

use std::ffi::c_char;

use spinlane::ErrorKind;
use spinlane::store::Allocation;

use super::{CStringArray, c_string, spl_store};
use crate::argument::{Growable, Output, StructOutput, text};
use crate::guard::{Failure, Opaque, Result};
use crate::status::spl_status;

/// One allocation of a store.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct spl_allocation_info {
    /// `sizeof(spl_allocation_info)`.
    pub size: usize,
    /// The bytes that were asked for.
    pub len: usize,
    /// The bytes that it has: `len`, rounded up to the device's granularity.
    pub aligned_len: usize,
    /// Rises from 0 with each allocation, and starts again when the store is cleared.
    pub layout_slot: u64,
    /// A UUID.
    pub id: [c_char; 64],
    /// The writer's name for a group of allocations.
    pub tag: [c_char; 256],
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for spl_allocation_info {
    const NAME: &str = "spl_allocation_info";
}

/// Only another program's daemon gives text that does not fit.
fn whole<const BYTES: usize>(text: String, name: &str) -> Result<[c_char; BYTES]> {
    let bytes = c_string(text)?.into_bytes();
    if bytes.len() >= BYTES {
        let text = format_args!("the allocation's {name} has {} bytes, and the limit is {}", bytes.len(), BYTES - 1);
        return Err(Failure::new(ErrorKind::TooLarge, text));
    }
    Ok(std::array::from_fn(|at| bytes.get(at).map_or(0, |byte| *byte as c_char)))
}

fn describe(allocation: Allocation) -> Result<spl_allocation_info> {
    let Allocation { id, size: len, aligned_size: aligned_len, tag, layout_slot, .. } = allocation;
    Ok(spl_allocation_info { size: 0, len, aligned_len, layout_slot, id: whole(id, "id")?, tag: whole(tag, "tag")? })
}

/// Writer: allocates at least `len` bytes. A null `tag` is "default". Out of memory, it waits while the
/// daemon retries.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_allocate(
    store: *mut spl_store,
    len: usize,
    tag: *const c_char,
    info: *mut spl_allocation_info,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let output = StructOutput::required(info, "info")?;
            let tag = if tag.is_null() { "default" } else { text(tag, "tag")? };
            output.finish(describe(state.client.allocate(len, tag)?)?)
        })
    }
}

/// Writer: frees an allocation and its keys. `existed`, which may be null, says whether there was one.
/// A mapping of it keeps the memory until it is freed or unmapped, and is never remapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_deallocate(
    store: *mut spl_store,
    id: *const c_char,
    existed: *mut bool,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe { spl_store::with_mut(store, |state| Output::optional(existed).finish(state.client.free(text(id, "id")?)?)) }
}

/// Describes an allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_get_allocation(
    store: *mut spl_store,
    id: *const c_char,
    info: *mut spl_allocation_info,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            StructOutput::required(info, "info")?.finish(describe(state.client.allocation(text(id, "id")?)?)?)
        })
    }
}

/// Gives the ids of the allocations that have `tag`, or of all if it is null, in slot order. They last
/// until this is called again or `store` is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_store_list_allocations(
    store: *mut spl_store,
    tag: *const c_char,
    ids: *mut *const *const c_char,
    count: *mut usize,
) -> spl_status {
    // SAFETY: the header's conventions cover the pointers.
    unsafe {
        spl_store::with_mut(store, |state| {
            let (ids, count) = (Output::required(ids, "ids")?, Output::required(count, "count")?);
            let tag = if tag.is_null() { None } else { Some(text(tag, "tag")?) };
            state.ids = CStringArray::new(state.client.allocations(tag)?.into_iter().map(|allocation| allocation.id))?;
            state.ids.give(ids, count)
        })
    }
}
