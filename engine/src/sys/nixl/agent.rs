//! A NIXL agent with no thread and no lock of its own. It advances only inside calls.

use std::ffi::{CStr, CString};
use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};
use std::slice;

use spinlane_ring::fork::Lineage;

use super::agent_count::AgentPermit;
use super::capi::{self, Handle, IN_PROGRESS, Owned, SUCCESS, Status};
use super::obstacles::{check_descriptors_to_choose_protocols, check_descriptors_to_start, lack_of_descriptors};
use super::ucx::OwnCall;
use super::{MemorySite, backend, library};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::cuda::{Context, Entered};

/// More requests than this at once make the table grow.
const REQUESTS: usize = 4096;

/// A prepared read, which can be posted again and again. It belongs to the agent that made it.
#[derive(Debug)]
pub(crate) struct PreparedRead(pub(crate) u32);

#[derive(Debug)]
struct Slot {
    /// Null while the slot is free.
    raw: Handle,
    /// A hash of the remote agent's name.
    remote: u64,
    /// The request points into metadata that NIXL has freed, so it must not be posted.
    is_stale: bool,
}

#[derive(Debug)]
struct Objects {
    registrations: Vec<((usize, MemorySite), Owned)>,
    notifications: Owned,
    /// Reused by each `prepare_read`: for host and for GPU memory, at each end.
    sources: [Owned; 2],
    destinations: [Owned; 2],
    agent: Owned,
    _counted: AgentPermit,
}

#[derive(Debug)]
pub(crate) struct Agent {
    objects: ManuallyDrop<Objects>,
    slots: Vec<Slot>,
    free_slots: Vec<u32>,
    hasher: RandomState,
    gpu: Option<&'static Context>,
    /// Whether transfers need the GPU's context.
    has_gpu_memory: bool,
    /// Whether there has been a read from each kind of memory into each.
    has_read: [[bool; 2]; 2],
    lineage: Lineage,
}

// SAFETY: NIXL's objects may be used from any thread, by one at a time, and every call takes `&mut`.
unsafe impl Send for Agent {}

fn kind_of(place: MemorySite) -> u32 {
    if place.gpu.is_some() { capi::GPU_MEMORY } else { capi::HOST_MEMORY }
}

/// NIXL looks ranges up by this number too, and UCX finds the device from the address.
fn device_of(place: MemorySite) -> u64 {
    u64::from(place.edition) << 32 | u64::from(place.gpu.unwrap_or(0))
}

impl Agent {
    /// NIXL copies names on most calls, which allocates for those over 15 bytes.
    pub(crate) fn new(
        name: &CStr,
        backend: &str,
        parameters: &[(String, String)],
        gpu: Option<&'static Context>,
    ) -> Result<Self> {
        let counted = AgentPermit::new()?;
        library::load()?;
        check_descriptors_to_start()?;
        let _call = (gpu.map(Context::enter).transpose()?, OwnCall::begin());
        let objects = library::keeping_signal_handlers(|| {
            let objects =
                Objects::new(name, counted).ok_or(Error::fixed(ErrorKind::Unavailable, "NIXL cannot make an agent"))?;
            // SAFETY: the agent is new.
            unsafe { backend::create(objects.agent.raw, backend, parameters, gpu.is_some()) }.map(|()| objects)
        })?;
        Ok(Self {
            objects: ManuallyDrop::new(objects),
            slots: Vec::with_capacity(REQUESTS),
            free_slots: Vec::with_capacity(REQUESTS),
            hasher: RandomState::new(),
            gpu,
            has_gpu_memory: false,
            has_read: Default::default(),
            lineage: Lineage::current(),
        })
    }

    /// Every call starts here. A forked child shares its parent's sockets, and must leave them alone.
    #[inline]
    fn enter(&self) -> Result<(Handle, (Option<Entered>, OwnCall)), ErrorKind> {
        if self.lineage.is_inherited() {
            return Err(ErrorKind::Forked);
        }
        let entered = self.gpu.filter(|_| self.has_gpu_memory).map(Context::enter).transpose();
        Ok((self.objects.agent.raw, (entered.map_err(Error::logged)?, OwnCall::begin())))
    }

    /// # Safety
    /// The memory must stay mapped until it is unregistered or the agent drops. Until then, peers can read and write it.
    pub(crate) unsafe fn register(&mut self, address: usize, len: usize, place: MemorySite) -> Result<()> {
        self.has_gpu_memory |= place.gpu.is_some();
        let (agent, _entered) = self.enter()?;
        // SAFETY: the list is made and destroyed as a list for registering; the caller vouches for the memory.
        let registered = unsafe {
            Owned::create(|out| capi::create_reg_dlist(kind_of(place), out), capi::destroy_reg_dlist).filter(|list| {
                capi::reg_dlist_add_desc(list.raw, address, len, device_of(place), null(), 0) == SUCCESS
                    && capi::register_mem(agent, list.raw, null_mut()) == SUCCESS
            })
        };
        self.objects.registrations.push(((address, place), registered.ok_or_else(|| not_registered(len, place))?));
        Ok(())
    }

    /// Undoes the registration that starts at `address`, if there is one.
    ///
    /// # Safety
    /// No read into it is in flight, and no request that was prepared for it is posted again.
    pub(crate) unsafe fn unregister(&mut self, address: usize, place: MemorySite) -> Result<()> {
        let (agent, _entered) = self.enter()?;
        let registrations = &mut self.objects.registrations;
        let Some(position) = registrations.iter().position(|(key, _)| *key == (address, place)) else { return Ok(()) };
        // SAFETY: the list was registered with this agent.
        if unsafe { capi::deregister_mem(agent, registrations[position].1.raw, null_mut()) } != SUCCESS {
            let text = "NIXL cannot unregister the memory; it wrote the cause to standard error";
            return Err(Error::fixed(ErrorKind::System, text));
        }
        registrations.swap_remove(position);
        Ok(())
    }

    /// What a peer needs in order to reach this agent, and all the memory that is registered by now.
    pub(crate) fn metadata(&mut self) -> Result<Vec<u8>> {
        let (agent, _entered) = self.enter()?;
        let (mut bytes, mut len) = (null_mut(), 0);
        // SAFETY: on success NIXL returns `len` bytes from `malloc`, which are ours to free.
        unsafe {
            if capi::get_local_md(agent, &mut bytes, &mut len) != SUCCESS {
                return Err(Error::fixed(ErrorKind::Unavailable, "this NIXL backend cannot reach other processes"));
            }
            let metadata = slice::from_raw_parts(bytes, len).to_vec();
            libc::free(bytes.cast());
            Ok(metadata)
        }
    }

    /// Call this before loading a peer that is not loaded.
    pub(crate) fn check_can_connect(&self) -> Result<()> {
        check_descriptors_to_choose_protocols()
    }

    /// Takes a peer's metadata, or a later version of it, and returns the peer's name.
    /// UCX trusts these bytes, so check first that they are undamaged.
    pub(crate) fn load(&mut self, metadata: &[u8]) -> Result<CString> {
        let (agent, _entered) = self.enter()?;
        let mut name = null_mut();
        // SAFETY: on success NIXL returns a C string from `malloc`, which is ours to free.
        unsafe {
            if capi::load_remote_md(agent, metadata.as_ptr(), metadata.len(), &mut name) != SUCCESS {
                let cause = lack_of_descriptors().unwrap_or(
                    "no network device of this host reaches it (check UCX_NET_DEVICES), it uses another backend, or the \
                     metadata is damaged"
                        .into(),
                );
                return Err(Error::new(
                    ErrorKind::Unreachable,
                    format!("NIXL cannot use the peer's metadata: {cause}"),
                ));
            }
            let remote = CStr::from_ptr(name).to_owned();
            libc::free(name.cast());
            Ok(remote)
        }
    }

    /// Drops a peer's metadata. Its requests must still be released, and cannot be posted again.
    pub(crate) fn forget(&mut self, remote: &CStr) {
        let Ok((agent, _entered)) = self.enter() else { return };
        self.lose(self.hasher.hash_one(remote));
        // SAFETY: the agent is live, and the name is a C string.
        unsafe { capi::invalidate_remote_md(agent, remote.as_ptr()) };
    }

    /// NIXL drops a peer's metadata by itself when it finds the connection broken.
    #[cold]
    fn lose(&mut self, remote: u64) -> ErrorKind {
        self.slots.iter_mut().filter(|slot| slot.remote == remote).for_each(|slot| slot.is_stale = true);
        ErrorKind::PeerGone
    }

    /// Success means that the bytes are queued, not that they arrived.
    #[inline]
    pub(crate) fn notify(&mut self, remote: &CStr, bytes: &[u8]) -> Result<(), ErrorKind> {
        let (agent, _entered) = self.enter()?;
        // SAFETY: NIXL copies the name and the bytes.
        match unsafe { capi::gen_notif(agent, remote.as_ptr(), bytes.as_ptr(), bytes.len(), null_mut()) } {
            SUCCESS | IN_PROGRESS => Ok(()),
            _ => Err(self.lose(self.hasher.hash_one(remote))),
        }
    }

    /// Makes progress, which is also what serves peers' reads over TCP.
    #[inline]
    pub(crate) fn take_notifications(&mut self, mut each: impl FnMut(&[u8])) {
        let Ok((agent, entered)) = self.enter() else { return };
        let (map, mut senders) = (self.objects.notifications.raw, 0);
        // SAFETY: the names and bytes belong to the map, which nothing changes until it is cleared.
        unsafe {
            capi::get_notifs(agent, map, null_mut());
            drop(entered);
            capi::notif_map_size(map, &mut senders);
            for sender in 0..senders {
                let (mut name, mut count) = (null(), 0);
                capi::notif_map_get_agent_at(map, sender, &mut name);
                capi::notif_map_get_notifs_size(map, name, &mut count);
                for index in 0..count {
                    let (mut bytes, mut len) = (null(), 0);
                    if capi::notif_map_get_notif(map, name, index, &mut bytes, &mut len) == SUCCESS {
                        each(slice::from_raw_parts(bytes, len));
                    }
                }
            }
            if senders > 0 {
                capi::notif_map_clear(map);
            }
        }
    }

    /// Each run is `[from, to, len]`. The error is `Protocol` if a run is not within one
    /// registration at each end, or the peer is not loaded: NIXL does not tell these apart.
    /// It is `System` if the process is short of descriptors.
    pub(crate) fn prepare_read(
        &mut self,
        remote: &CStr,
        from: MemorySite,
        to: MemorySite,
        runs: &[[usize; 3]],
    ) -> Result<PreparedRead, ErrorKind> {
        let (agent, _entered) = self.enter()?;
        let has_read = &mut self.has_read[usize::from(from.gpu.is_some())][usize::from(to.gpu.is_some())];
        if !*has_read {
            check_descriptors_to_choose_protocols().map_err(|error| error.kind())?;
            *has_read = true;
        }
        let far = self.objects.sources[kind_of(from) as usize].raw;
        let local = self.objects.destinations[kind_of(to) as usize].raw;
        let mut raw = null_mut();
        // SAFETY: the lists are ours, NIXL copies them, and no memory is touched until the post.
        unsafe {
            capi::xfer_dlist_clear(far);
            capi::xfer_dlist_clear(local);
            for &[source, destination, len] in runs {
                // NIXL's own check of the bounds would wrap around.
                source.max(destination).checked_add(len).ok_or(ErrorKind::Protocol)?;
                if capi::xfer_dlist_add_desc(far, source, len, device_of(from)) != SUCCESS
                    || capi::xfer_dlist_add_desc(local, destination, len, device_of(to)) != SUCCESS
                {
                    return Err(ErrorKind::OutOfMemory);
                }
            }
            if capi::create_xfer_req(agent, capi::READ, local, far, remote.as_ptr(), &mut raw, null_mut()) != SUCCESS {
                return Err(ErrorKind::Protocol);
            }
        }
        let slot = Slot { raw, remote: self.hasher.hash_one(remote), is_stale: false };
        let Some(index) = self.free_slots.pop() else {
            self.slots.push(slot);
            return Ok(PreparedRead(self.slots.len() as u32 - 1));
        };
        self.slots[index as usize] = slot;
        Ok(PreparedRead(index))
    }

    /// Starts the read, and tells whether it is done already.
    ///
    /// # Safety
    /// The request must not be in flight. Its destination may be written until it is done or has
    /// failed, or else until the agent drops: neither `release` nor `forget` stops a read.
    #[inline]
    pub(crate) unsafe fn post(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        let (agent, _entered) = self.enter()?;
        let slot = &self.slots[request.0 as usize];
        if slot.is_stale {
            return Err(ErrorKind::PeerGone);
        }
        // SAFETY: the request is live, and the caller vouches for its destination.
        self.outcome(request, unsafe { capi::post_xfer_req(agent, slot.raw, null_mut()) })
    }

    /// Makes progress too. Once the peer is forgotten, a read in flight fails here but may go on.
    #[inline]
    pub(crate) fn is_done(&mut self, request: &PreparedRead) -> Result<bool, ErrorKind> {
        let (agent, _entered) = self.enter()?;
        // SAFETY: the request is live.
        self.outcome(request, unsafe { capi::get_xfer_status(agent, self.slots[request.0 as usize].raw) })
    }

    #[inline]
    fn outcome(&mut self, request: &PreparedRead, status: Status) -> Result<bool, ErrorKind> {
        match status {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            _ => Err(self.lose(self.slots[request.0 as usize].remote)),
        }
    }

    pub(crate) fn release(&mut self, request: PreparedRead) {
        let Ok((agent, _entered)) = self.enter() else { return };
        if self.slots[request.0 as usize].release(agent) {
            self.free_slots.push(request.0);
        }
    }
}

impl Slot {
    /// A backend may refuse while the read is in flight.
    fn release(&mut self, agent: Handle) -> bool {
        // SAFETY: the request is this agent's, and is destroyed once.
        unsafe {
            let is_released = !self.raw.is_null() && capi::release_xfer_req(agent, self.raw) == SUCCESS;
            if is_released {
                capi::destroy_xfer_req(std::mem::take(&mut self.raw));
            }
            is_released
        }
    }
}

impl Objects {
    fn new(name: &CStr, counted: AgentPermit) -> Option<Self> {
        let config = capi::AgentConfig::default();
        // SAFETY: the library is loaded, and each object is destroyed by the function that goes with it.
        unsafe {
            let list = |kind| Owned::create(|out| capi::create_xfer_dlist(kind, out), capi::destroy_xfer_dlist);
            let lists = || Some([list(capi::HOST_MEMORY)?, list(capi::GPU_MEMORY)?]);
            Some(Self {
                registrations: Vec::new(),
                notifications: Owned::create(|out| capi::create_notif_map(out), capi::destroy_notif_map)?,
                sources: lists()?,
                destinations: lists()?,
                agent: Owned::create(
                    |out| capi::create_configured_agent(name.as_ptr(), &config, out),
                    capi::destroy_agent,
                )?,
                _counted: counted,
            })
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.lineage.is_inherited() {
            return;
        }
        let _entered = self.gpu.map(Context::enter);
        let agent = self.objects.agent.raw;
        for slot in &mut self.slots {
            slot.release(agent);
        }
        // SAFETY: each list was registered with this agent, and the objects are not used again.
        unsafe {
            for (_, list) in &self.objects.registrations {
                capi::deregister_mem(agent, list.raw, null_mut());
            }
            ManuallyDrop::drop(&mut self.objects);
        }
    }
}

#[cold]
fn not_registered(len: usize, place: MemorySite) -> Error {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    let cause = match (place.gpu, limit) {
        (Some(gpu), _) => {
            format!("of cuda:{gpu}; check that its backend has CUDA support, and that UCX_TLS allows cuda_copy")
        }
        (None, Some(limit)) => format!(
            "of host memory; the locked-memory limit (RLIMIT_MEMLOCK) is {limit} bytes for all registrations together: \
             raise it with `ulimit -l` or Docker's `--ulimit memlock=-1`, or use a smaller pool"
        ),
        (None, None) => "of host memory; it wrote the cause to standard error".into(),
    };
    Error::new(ErrorKind::System, format!("NIXL cannot register {len} bytes {cause}"))
}
