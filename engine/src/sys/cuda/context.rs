//! Loading the driver, finding GPUs, and working in a GPU's primary context as a guest.

use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUstreamCaptureMode};
use spinlane_ring::fork::Lineage;

use super::{Abilities, call};
use crate::error::{Error, ErrorKind, Result};

pub(crate) const MAX_GPUS: usize = 64;

/// Names a GPU in every process, whatever its ordinal there.
pub(crate) type Uuid = [u8; 16];

fn load_driver() -> Result<()> {
    static DRIVER: OnceLock<Result<Lineage>> = OnceLock::new();
    let unavailable = |text: String| Error::new(ErrorKind::Unavailable, text);
    // SAFETY: the library is looked for before it is used, and `cuInit` takes no pointers.
    let loaded = DRIVER.get_or_init(|| unsafe {
        if !sys::is_culib_present() {
            return Err(unavailable(
                "the NVIDIA driver (libcuda.so.1) was not found; install it, or give the container a GPU".into(),
            ));
        }
        // `cudarc` panics on a missing function. This one, of CUDA 11.4, is the newest that we need.
        if sys::culib().get::<fn()>(b"cuDeviceGetUuid_v2").is_err() {
            return Err(unavailable("the NVIDIA driver is too old; upgrade it to version 525 or later".into()));
        }
        call!(cuInit(0))
            .map_err(|error| unavailable(format!("{error}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")))?;
        Ok(Lineage::current())
    });
    if loaded.clone()?.is_inherited() {
        return Err(Error::fixed(ErrorKind::Forked, "CUDA cannot be used after a fork; spawn the process instead"));
    }
    Ok(())
}

/// The newest CUDA that the driver runs, if there is a driver. This does not start it.
#[cfg(feature = "nixl")]
pub(crate) fn driver_major_version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: the library is looked for before it is used, and writes one integer.
    unsafe { sys::is_culib_present() && call!(cuDriverGetVersion(&mut version)).is_ok() }
        .then_some(version as u32 / 1000)
}

fn devices() -> Result<Vec<CUdevice>> {
    load_driver()?;
    let mut count = 0;
    // SAFETY: the driver is loaded, and writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count)) }?;
    let device_at = |ordinal| {
        let mut device = 0;
        // SAFETY: as above.
        unsafe { call!(cuDeviceGet(&mut device, ordinal)) }.map(|()| device)
    };
    (0..count.min(MAX_GPUS as i32)).map(device_at).collect()
}

pub(super) fn device_numbered(ordinal: u32) -> Result<CUdevice> {
    let devices = devices()?;
    devices.get(ordinal as usize).copied().ok_or_else(|| {
        let count = devices.len();
        Error::invalid(format!(
            "there is no cuda:{ordinal}: this process sees {count} GPU(s); check CUDA_VISIBLE_DEVICES"
        ))
    })
}

fn uuid_of(device: CUdevice) -> Result<Uuid> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: the driver writes one UUID.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, device)) }?;
    Ok(uuid.bytes.map(|byte| byte as _))
}

/// A GPU that this process does not see is out of reach, whatever the hardware could do.
fn has_peer_access(device: CUdevice, uuid: Uuid) -> bool {
    let reaches = |other| {
        let mut answer = 0;
        // SAFETY: the driver writes one integer.
        unsafe { call!(cuDeviceCanAccessPeer(&mut answer, device, other)) }.is_ok() && answer != 0
    };
    devices().unwrap_or_default().into_iter().any(|other| uuid_of(other) == Ok(uuid) && reaches(other))
}

/// [`Context::can_read`], without the cost of a context.
pub(crate) fn can_read(ordinal: u32, uuid: Uuid) -> Result<bool> {
    let device = device_numbered(ordinal)?;
    Ok(uuid == uuid_of(device)? || has_peer_access(device, uuid))
}

/// A GPU that this process can see.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The `N` of `cuda:N` in this process.
    pub ordinal: u32,
    /// The product name.
    pub name: String,
    /// The same in every process.
    pub uuid: [u8; 16],
    /// Its memory.
    pub memory_bytes: u64,
}

/// Lists the GPUs. Without a working NVIDIA driver, the error says what to do.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    let describe = |(device, ordinal)| {
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the driver writes at most 255 bytes of name, and one size.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let name = std::ffi::CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(GpuInfo { ordinal, name, uuid: uuid_of(device)?, memory_bytes: memory_bytes as u64 })
    };
    devices()?.into_iter().zip(0..).map(describe).collect()
}

/// A GPU's primary context: the one that the CUDA runtime and torch use. It is kept for the life
/// of the process, as they keep it.
#[derive(Debug)]
pub(crate) struct Context {
    raw: CUcontext,
    pub(super) device: CUdevice,
    pub(crate) ordinal: u32,
    pub(crate) uuid: Uuid,
    pub(crate) abilities: Abilities,
    lineage: Lineage,
}

// SAFETY: a context may be used from any thread, and from several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn get(ordinal: u32) -> Result<&'static Self> {
        static CONTEXTS: [OnceLock<Context>; MAX_GPUS] = [const { OnceLock::new() }; MAX_GPUS];
        load_driver()?;
        if let Some(context) = CONTEXTS.get(ordinal as usize).and_then(OnceLock::get) {
            return Ok(context);
        }
        let device = device_numbered(ordinal)?;
        let mut raw = null_mut();
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        let (uuid, abilities) = (uuid_of(device)?, Abilities::of_device(device));
        let context = Self { raw, device, ordinal, uuid, abilities, lineage: Lineage::current() };
        Ok(CONTEXTS[ordinal as usize].get_or_init(|| context))
    }

    /// Whether this GPU can read the memory of the GPU `uuid`.
    pub(crate) fn can_read(&self, uuid: Uuid) -> bool {
        uuid == self.uuid || has_peer_access(self.device, uuid)
    }

    /// Makes the context current until the guard drops. Meanwhile this thread's calls cannot
    /// invalidate a graph that another thread is capturing.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked.into());
        }
        let mut current = null_mut();
        let mut capture_mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is never released, and the driver writes one value in each call.
        unsafe {
            call!(cuCtxGetCurrent(&mut current))?;
            call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode))?;
            let mut entered = Entered { pushed: false, capture_mode, _same_thread: std::marker::PhantomData };
            if current != self.raw {
                call!(cuCtxPushCurrent_v2(self.raw))?;
                entered.pushed = true;
            }
            Ok(entered)
        }
    }

    /// Whether this process came by the context through a fork, and so cannot use it.
    pub(crate) fn is_inherited(&self) -> bool {
        self.lineage.is_inherited()
    }

    /// Runs a clean-up call. After a fork, or once the driver has shut down, there is nothing
    /// left to clean up.
    pub(super) fn clean_up(&self, call: impl FnOnce() -> Result<()>) {
        if let Ok(_entered) = self.enter()
            && let Err(error) = call()
            // The process may have begun to exit since, on another thread.
            && self.enter().is_ok()
        {
            tracing::warn!(%error, "a CUDA resource was not freed");
        }
    }
}

/// Puts back the thread's context and capture mode.
pub(crate) struct Entered {
    pushed: bool,
    capture_mode: CUstreamCaptureMode,
    _same_thread: std::marker::PhantomData<*const ()>,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            if self.pushed {
                sys::cuCtxPopCurrent_v2(&mut null_mut());
            }
            sys::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
        }
    }
}
