//! Whether UCX gets the wrappers of `sockets.rs`, and what came of that.

use std::ffi::{CStr, CString, c_uint};
use std::sync::OnceLock;

use super::imports::{for_each_library, is_library, redirect_imports};
use super::{UcxSettings, sockets};
use crate::sys::diagnosis::UcxPatch;

const SWITCH: &str = "SPINLANE_PATCH_UCX";
/// A test shows that this version needs the wrappers. No release is known that does without them,
/// and the price of a wrong guess is an abort, so a newer one gets them too, with a warning.
const NEWEST_CHECKED: (u32, u32) = (1, 23);

static STATE: OnceLock<UcxPatch> = OnceLock::new();

/// Call this once UCX is loaded, and before an agent with these settings opens its sockets.
pub(in crate::sys::nixl) fn apply_patch(settings: &UcxSettings) {
    // Every fault that the wrappers cure is in UCX's transport over TCP.
    if !settings.allows_transport(&["tcp"]) {
        return;
    }
    STATE.get_or_init(|| {
        let is_wanted = crate::sys::switch(SWITCH);
        // SAFETY: each wrapper is declared as the function that it wraps.
        let is_applied = is_wanted && unsafe { redirect_imports(sockets::wrapper_of) };
        let version = newest_loaded_version();
        let is_checked = version.is_some_and(|version| version <= NEWEST_CHECKED);
        let version = version.map_or("of unknown version".into(), |(major, minor)| format!("{major}.{minor}"));
        if is_wanted && !is_applied {
            tracing::warn!("cannot patch UCX {version}, so a peer that dies in a read over TCP may abort this process");
        } else if is_applied && !is_checked {
            tracing::warn!("spinlane's patch has not been tested with UCX {version}; {SWITCH}=0 leaves it out");
        }
        UcxPatch { version, is_applied, is_checked }
    });
}

/// None until an agent has needed the patch.
pub(in crate::sys::nixl) fn patch_state() -> Option<UcxPatch> {
    STATE.get().cloned()
}

fn newest_loaded_version() -> Option<(u32, u32)> {
    let mut paths = Vec::new();
    for_each_library(&mut |path, _| paths.extend(is_library(path.to_bytes(), b"libucp").then(|| CString::from(path))));
    paths.iter().filter_map(|path| version_of(path)).max()
}

fn version_of(libucp: &CStr) -> Option<(u32, u32)> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is loaded already, and the function has this signature in every version.
    unsafe {
        let library = std::ptr::NonNull::new(libc::dlopen(libucp.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let get_version: Option<GetVersion> =
            std::mem::transmute(libc::dlsym(library.as_ptr(), c"ucp_get_version".as_ptr()));
        get_version?(&mut major, &mut minor, &mut 0);
    }
    Some((major, minor))
}
