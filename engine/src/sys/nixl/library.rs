//! Loading NIXL, as a guest in someone else's process.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, mem, ptr};

use super::capi;
use super::obstacles::lack_of_descriptors;
use super::search::{self, LIBRARY};
use super::ucx::is_libucs;
use crate::error::{Error, ErrorKind, Result};

const VARIABLE: &str = "SPINLANE_NIXL_LIB";

/// Once this has succeeded, no function in `capi` can abort. A failure is not remembered.
pub(super) fn load() -> Result<PathBuf> {
    static LOADED: OnceLock<PathBuf> = OnceLock::new();
    if let Some(path) = LOADED.get() {
        return Ok(path.clone());
    }
    // The wheel has its own libnl. If the system's verbs come in after it, the process crashes at exit.
    let _ = open(Path::new("libibverbs.so.1"));
    open_any().map_err(|error| lack_of_descriptors().map_or(error, cannot_load))?;
    let path = check_functions()?;
    Ok(LOADED.get_or_init(|| path).clone())
}

fn cannot_load(cause: String) -> Error {
    Error::new(ErrorKind::Unavailable, format!("cannot load NIXL: {cause}"))
}

fn unavailable(problem: String) -> Error {
    let cure = format!("install NIXL with `pip install nixl`, or set {VARIABLE} to the path of {LIBRARY}");
    Error::new(ErrorKind::Unavailable, format!("{problem}; {cure}"))
}

fn open_any() -> Result<()> {
    if let Some(given) = env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        let given = std::path::absolute(&given).unwrap_or(given.into());
        let path = if given.is_dir() { given.join(LIBRARY) } else { given };
        return open(&path).map(drop).map_err(|cause| unavailable(format!("{VARIABLE} does not load: {cause}")));
    }
    let mut broken = None;
    for path in search::candidates() {
        match open(&path) {
            Ok(_) => return Ok(()),
            Err(cause) if cause.starts_with(LIBRARY) => {}
            Err(cause) => broken = broken.or(Some(format!("{} does not load: {cause}", path.display()))),
        }
    }
    Err(unavailable(broken.unwrap_or(format!("{LIBRARY} is neither installed nor in a wheel that python3 sees"))))
}

/// The library is never closed.
fn open(path: &Path) -> Result<*mut c_void, String> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
    // SAFETY: the path is a C string, and after a failure the loader has a text for this thread.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if library.is_null() { Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into()) } else { Ok(library) }
    }
}

/// Looks the library up by name, as `nixl-sys` will, and returns its path.
fn check_functions() -> Result<PathBuf> {
    let library = open(Path::new(LIBRARY)).map_err(|_| unavailable(format!("{VARIABLE} names some other library")))?;
    let mut address = 0;
    for symbol in capi::SYMBOLS {
        // SAFETY: the library is open, and the name ends in a zero byte.
        address = unsafe { libc::dlsym(library, symbol.as_ptr().cast()) } as usize;
        if address == 0 {
            return Err(unavailable(format!("{LIBRARY} is too old: it lacks {}", symbol.trim_end_matches('\0'))));
        }
    }
    if nixl_sys::is_stub() {
        return Err(unavailable(format!("this process looked for {LIBRARY} earlier, and did not find it")));
    }
    Ok(search::file_at(address).unwrap_or(LIBRARY.into()))
}

/// Runs a call that may load UCX, and takes out the signal handlers that UCX installs as it loads.
/// With them, the process would ignore SIGHUP.
pub(super) fn keeping_signal_handlers<T>(call: impl FnOnce() -> T) -> T {
    let action_of = |signal| {
        // SAFETY: all zeros is a valid `sigaction`, and the call only fills it.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action
        }
    };
    let before: Vec<_> = (1..32).map(|signal| (signal, action_of(signal))).collect();
    let result = call();
    let is_in_ucx = |handler| search::file_at(handler).is_some_and(|file| is_libucs(file.as_os_str().as_bytes()));
    // Whoever sets these wants the handlers.
    if env::var_os("UCX_HANDLE_ERRORS").is_none() && env::var_os("UCX_DEBUG_SIGNO").is_none() {
        for (signal, action) in before {
            if is_in_ucx(action_of(signal).sa_sigaction) && !is_in_ucx(action.sa_sigaction) {
                // SAFETY: this is the action that the process had.
                unsafe { libc::sigaction(signal, &action, ptr::null_mut()) };
            }
        }
    }
    result
}
