//! The engine, and the library's versions.

use std::ffi::c_char;

use spinlane::Engine;

use crate::argument::Output;
use crate::guard::{Opaque, guard};
use crate::status::spl_status;

/// The ABI that this header describes. It rises when functions or fields are added; none is ever
/// changed or removed.
pub const SPL_ABI_VERSION: u32 = 2;

/// Makes lanes, and runs the control thread that does their slow work.
pub struct spl_engine;

impl Opaque for spl_engine {
    type Value = Engine;
    const NAME: &str = "engine";
}

/// The library's `SPL_ABI_VERSION`. It serves programs that were built against that or a lower one.
#[unsafe(no_mangle)]
pub extern "C" fn spl_abi_version() -> u32 {
    SPL_ABI_VERSION
}

/// The library's release, such as "0.1.0". The text lasts for ever.
#[unsafe(no_mangle)]
pub extern "C" fn spl_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes an engine. Its control thread sleeps unless peers come or go.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_engine_new(engine: *mut *mut spl_engine) -> spl_status {
    // SAFETY: the header's conventions cover the pointer.
    guard(|| unsafe { Output::required(engine, "engine") }?.finish(spl_engine::create(Engine::new()?)))
}

/// Frees an engine, or ignores null. Its lanes carry on, and the control thread ends with the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spl_engine_free(engine: *mut spl_engine) {
    // SAFETY: the header's conventions cover the pointer.
    unsafe { spl_engine::free(engine) }
}
