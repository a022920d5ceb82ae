//! A protection domain, and the memory that is registered there.

use std::net::IpAddr;
use std::sync::Arc;

use rdma_mummy_sys as sys;
use rustix::process::{Resource, getrlimit};

use super::device::RdmaDevice;
use super::gids::list_gids;
use super::object::VerbsObject;
use super::{MessageLimits, QueuePair, RdmaGid, RdmaOptions, Writer};
use crate::error::{Error, Result};

/// A handle, which clones share. Fields drop in their order, users first.
///
/// A key is good on every queue pair of its domain. So each connection has a domain of its own, and no
/// peer can write memory that was registered for another.
#[derive(Clone)]
pub(crate) struct Domain {
    pub(super) protection: Arc<VerbsObject<sys::ibv_pd>>,
    pub(super) device: Arc<RdmaDevice>,
    pub(super) gid: RdmaGid,
    pub(super) traffic_class: u8,
    pub(super) service_level: u8,
    message_limits: MessageLimits,
}

impl Domain {
    /// Makes a domain on the device that has the address `local`.
    pub(crate) fn open(options: &RdmaOptions, local: IpAddr) -> Result<Arc<Self>> {
        let gids = list_gids().map_err(|cause| Error::system("list the RDMA devices", cause))?;
        let gid = options.choose(&gids, local)?.clone();
        let device = RdmaDevice::shared(&gid.device, gid.port)?;
        let message_limits = MessageLimits::new(device.port(gid.port)?.max_msg_sz, device.is_soft_roce()?);
        let library = device.library;
        // SAFETY: the context is open, and drops after the domain.
        let protection = unsafe {
            VerbsObject::new("ibv_alloc_pd", (library.ibv_alloc_pd)(device.context.get()), library.ibv_dealloc_pd)
        }?;
        let RdmaOptions { traffic_class, service_level, .. } = *options;
        Ok(Arc::new(Self {
            protection: Arc::new(protection),
            device,
            gid,
            traffic_class,
            service_level,
            message_limits,
        }))
    }

    pub(crate) fn message_limits(&self) -> MessageLimits {
        self.message_limits
    }

    /// # Safety
    /// The range stays mapped until the registration drops, and `writer` may write it meanwhile.
    pub(crate) unsafe fn register(&self, address: usize, len: usize, writer: Writer) -> Result<Registration> {
        let mut access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        if writer == Writer::Peer {
            access |= sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        }
        // SAFETY: the caller vouches for the range, and the registration keeps the domain.
        let region = unsafe {
            let library = self.device.library;
            let raw = (library.ibv_reg_mr)(self.protection.get(), address as *mut _, len, access.0 as _);
            VerbsObject::new("ibv_reg_mr", raw, library.ibv_dereg_mr)
        };
        let region = region.map_err(|error| {
            let cure = match getrlimit(Resource::Memlock).current {
                Some(limit) => format!("; RLIMIT_MEMLOCK is {limit} bytes, and `ulimit -l` raises it"),
                None => String::new(),
            };
            Error::new(error.kind(), format!("cannot register {len} bytes for RDMA: {error}{cure}"))
        })?;
        Ok(Registration { region, _domain: self.clone() })
    }

    /// Makes a queue pair with room for so many work requests. Receives may be posted at once.
    pub(crate) fn queue_pair(&self, sends: u32, receives: u32) -> Result<QueuePair> {
        QueuePair::new(self.clone(), sends, receives)
    }
}

/// Keeps memory pinned and reachable by the NIC.
pub(crate) struct Registration {
    region: VerbsObject<sys::ibv_mr>,
    _domain: Domain,
}

impl Registration {
    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        // SAFETY: the region lives, and its keys never change.
        unsafe { (*self.region.get()).lkey }
    }

    #[inline]
    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.region.get()).rkey }
    }
}
