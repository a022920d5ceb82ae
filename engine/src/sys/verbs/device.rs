//! Open devices. Opening one is slow and takes descriptors and doorbell pages, so all the connections
//! of a process share one context of each.

use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rdma_mummy_sys as sys;
use spinlane_ring::fork::NoFork;

use super::library::{INSTALL_CURE, VerbsLibrary};
use super::object::{VerbsObject, check};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::check_spare_descriptors;

/// libibverbs loads its providers only once, and lists no device ever after if that lacked descriptors.
const DESCRIPTORS_TO_OPEN: usize = 8;

/// A device's context. It closes with its last user.
pub(super) struct RdmaDevice {
    pub(super) library: &'static VerbsLibrary,
    pub(super) context: VerbsObject<sys::ibv_context>,
}

/// Runs `work` on the open devices, by name. No fork happens meanwhile, or the child could never take the lock.
fn with_open_devices<T>(work: impl FnOnce(&mut Vec<(String, Weak<RdmaDevice>)>) -> T) -> T {
    static OPEN: Mutex<Vec<(String, Weak<RdmaDevice>)>> = Mutex::new(Vec::new());
    let _no_fork = NoFork::enter();
    work(&mut OPEN.lock().unwrap_or_else(PoisonError::into_inner))
}

impl RdmaDevice {
    /// The context that this process has of the device, or else a new one.
    pub(super) fn shared(name: &str, port: u8) -> Result<Arc<Self>> {
        let known = with_open_devices(|open| open.iter().find(|(other, _)| other == name)?.1.upgrade());
        // A context from before a reset of the device fails every call, though its users still hold it.
        if let Some(device) = known.filter(|device| !device.context.is_inherited() && device.port(port).is_ok()) {
            return Ok(device);
        }
        let device = Arc::new(Self::open(name)?);
        with_open_devices(|open| {
            open.retain(|(other, _)| other != name);
            open.push((name.into(), Arc::downgrade(&device)));
        });
        Ok(device)
    }

    fn open(name: &str) -> Result<Self> {
        check_kernel()?;
        check_spare_descriptors(DESCRIPTORS_TO_OPEN)
            .map_err(|cause| Error::system(format_args!("open {name}"), cause))?;
        let (library, mut count) = (VerbsLibrary::get()?, 0);
        // SAFETY: the list has `count` devices with C names, and one that is open outlives the list.
        let context = unsafe {
            let list = (library.ibv_get_device_list)(&mut count);
            let devices = if list.is_null() { &[] } else { std::slice::from_raw_parts(list, count as usize) };
            let is_named = |&&device: &&_| CStr::from_ptr((library.ibv_get_device_name)(device)).to_str() == Ok(name);
            let context = devices.iter().find(is_named).map(|&device| {
                VerbsObject::new("ibv_open_device", (library.ibv_open_device)(device), library.ibv_close_device)
            });
            if !list.is_null() {
                (library.ibv_free_device_list)(list);
            }
            context
        };
        let unlisted =
            || Error::new(ErrorKind::Unavailable, format!("libibverbs does not list {name}; {INSTALL_CURE}"));
        Ok(Self { library, context: context.ok_or_else(unlisted)?? })
    }

    pub(super) fn is_soft_roce(&self) -> Result<bool> {
        const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
        // SAFETY: zero is valid in every field, and the call writes one struct.
        unsafe {
            let mut attributes: sys::ibv_device_attr = std::mem::zeroed();
            check("ibv_query_device", (self.library.ibv_query_device)(self.context.get(), &mut attributes))?;
            Ok(attributes.vendor_id == SOFT_ROCE_VENDOR)
        }
    }

    /// A port's state and limits. The fields after `link_layer` are not filled in.
    pub(super) fn port(&self, port: u8) -> Result<sys::ibv_port_attr> {
        // SAFETY: zero is valid in every field, and the call writes an older struct that ours starts with.
        unsafe {
            let mut attributes: sys::ibv_port_attr = std::mem::zeroed();
            let status = (self.library.ibv_query_port)(self.context.get(), port, (&raw mut attributes).cast());
            check("ibv_query_port", status).map(|()| attributes)
        }
    }
}

/// After a fork, an older kernel gives the parent new pages, while the NIC goes on writing the old ones.
fn check_kernel() -> Result<()> {
    let name = rustix::system::uname();
    let mut version =
        name.release().to_str().unwrap_or_default().split(['.', '-']).map(|part| part.parse::<u32>().ok());
    let is_told_to_guard = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some());
    if (version.next().flatten(), version.next().flatten()) < (Some(5), Some(12)) && !is_told_to_guard {
        return Err(Error::fixed(
            ErrorKind::Unavailable,
            "before Linux 5.12, RDMA is safe from fork only with RDMAV_FORK_SAFE=1; set it",
        ));
    }
    Ok(())
}
