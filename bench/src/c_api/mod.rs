//! The C API, through the functions that `libspinlane.so` exports. That library has an engine of its own.

pub(crate) mod header;

use std::ffi::CStr;
use std::path::PathBuf;
use std::ptr::null_mut;

use anyhow::{Result, anyhow};

use crate::harness::{Library, Report, TIMEOUT};
use header::{Event, Functions, Handle, LaneConfig, Options, Status};

/// Calls a function of the C API, and makes a `Result` of its status.
macro_rules! call_c {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        $api.check(($api.functions.$function)($($argument),*))
    };
}
pub(crate) use call_c;

/// The option `--libspinlane`.
#[derive(Debug, clap::Args)]
pub(crate) struct CLibraryOption {
    /// The library for the rows whose names end with -c [default: the one that was built or packaged with this program]
    #[arg(long, value_name = "FILE")]
    libspinlane: Option<PathBuf>,
}

impl CLibraryOption {
    /// None if no library is given and none is found. Call it before pinning, since it makes an engine.
    pub(crate) fn open(&self) -> Result<Option<CApi>> {
        let Some(library) = Library::find(self.libspinlane.as_deref(), "lib", "libspinlane.so")? else {
            return Ok(None);
        };
        let (api, mut engine) =
            (CApi { functions: Box::leak(Box::new(Functions::of(library)?)), engine: null_mut() }, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call_c!(api, spl_engine_new(&mut engine)) }?;
        Ok(Some(CApi { engine, ..api }))
    }
}

/// Says that the rows of the C API are skipped, if they are.
pub(crate) fn note_absence(api: Option<CApi>, report: &mut Report) -> Result<()> {
    match api {
        None => report.skip("The C API", "there is no libspinlane.so beside this program; give --libspinlane"),
        Some(_) => Ok(()),
    }
}

/// The library's functions, and an engine. Both last as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct CApi {
    pub(crate) functions: &'static Functions,
    pub(crate) engine: Handle,
}

impl CApi {
    #[inline(always)]
    pub(crate) fn check(self, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(self.last_error()) }
    }

    #[cold]
    fn last_error(self) -> anyhow::Error {
        // SAFETY: it gives a C string, which lasts until this thread's next failure.
        anyhow!("the C API failed: {}", unsafe { CStr::from_ptr((self.functions.spl_last_error)()) }.to_string_lossy())
    }
}

/// A lane, with the options of its calls and room for its events.
pub(crate) struct CLane {
    pub(crate) api: CApi,
    pub(crate) handle: Handle,
    pub(crate) options: Options,
    event: Event,
}

impl CLane {
    pub(crate) fn new(api: CApi, config: &LaneConfig) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the engine is live, and it writes one handle.
        unsafe { call_c!(api, spl_lane_new(api.engine, config, &mut handle)) }?;
        let options = Options { timeout_ns: TIMEOUT.as_nanos() as u64, ..Options::default() };
        Ok(Self { api, handle, options, event: Event::default() })
    }

    /// Waits for the next operation to succeed.
    #[inline(always)]
    pub(crate) fn complete(&mut self) -> Result<()> {
        // SAFETY: the lane is live, and the event has its size.
        unsafe { call_c!(self.api, spl_wait(self.handle, header::FOREVER, &mut self.event)) }?;
        if (self.event.kind, self.event.status) == (header::EVENT_COMPLETED, 0) { Ok(()) } else { Err(self.failure()) }
    }

    #[cold]
    fn failure(&self) -> anyhow::Error {
        // SAFETY: the lane is live.
        let cause = unsafe { call_c!(self.api, spl_lane_last_failure(self.handle)) }.err();
        let text = format!("the lane gave an event of kind {} with status {}", self.event.kind, self.event.status);
        cause.map_or_else(|| anyhow!(text.clone()), |cause| cause.context(text.clone()))
    }
}

impl Drop for CLane {
    fn drop(&mut self) {
        // SAFETY: the lane is ours, and is not used again.
        unsafe { (self.api.functions.spl_lane_free)(self.handle) }
    }
}
