//! The C functions that `nixl-sys` links. Its Rust methods allocate and lock on every call, and keep the
//! agent's handle to themselves, so all that takes that handle is declared here. `declarations.rs` checks
//! this file against the crate's header. Each function aborts unless `library::load` has succeeded.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

pub(super) type Handle = *mut c_void;
pub(super) type Status = c_int;

pub(super) const SUCCESS: Status = nixl_sys::NIXL_CAPI_SUCCESS;
pub(super) const IN_PROGRESS: Status = nixl_sys::NIXL_CAPI_IN_PROG;
pub(super) const HOST_MEMORY: c_uint = nixl_sys::MemType::Dram as c_uint;
pub(super) const GPU_MEMORY: c_uint = nixl_sys::MemType::Vram as c_uint;
pub(super) const READ: c_uint = nixl_sys::XferOp::Read as c_uint;

#[cfg(test)]
mod declarations;

/// All zero, it asks for no threads, no locks and no telemetry.
#[derive(Default)]
#[repr(C)]
pub(super) struct AgentConfig {
    enable_prog_thread: bool,
    enable_listen_thread: bool,
    listen_port: c_int,
    thread_sync: c_uint,
    num_workers: c_uint,
    pthr_delay_us: u64,
    lthr_delay_us: u64,
    capture_telemetry: bool,
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        unsafe extern "C" {
            $(#[link_name = concat!("nixl_capi_", stringify!($name))]
            pub(super) fn $name($($argument: $type),*) -> Status;)*
        }

        /// What the library must have, each ending in a zero byte.
        pub(super) const SYMBOLS: &[&str] = &[$(concat!("nixl_capi_", stringify!($name), "\0")),*];

        #[cfg(test)]
        const SIGNATURES: &[(&str, &[u64])] = &[$((stringify!($name), &[$(<$type as declarations::Shape>::CODE),*])),*];
    };
}

functions! {
    create_configured_agent(name: *const c_char, config: *const AgentConfig, agent: *mut Handle);
    destroy_agent(agent: Handle);

    get_plugin_params(agent: Handle, plugin: *const c_char, kinds: *mut Handle, params: *mut Handle);
    destroy_mem_list(kinds: Handle);
    params_add(params: Handle, key: *const c_char, value: *const c_char);
    destroy_params(params: Handle);
    create_backend(agent: Handle, plugin: *const c_char, params: Handle, backend: *mut Handle);
    destroy_backend(backend: Handle);

    create_reg_dlist(kind: c_uint, list: *mut Handle);
    reg_dlist_add_desc(list: Handle, address: usize, len: usize, device: u64, extra: *const u8, extra_len: usize);
    destroy_reg_dlist(list: Handle);
    register_mem(agent: Handle, list: Handle, options: Handle);
    deregister_mem(agent: Handle, list: Handle, options: Handle);

    get_local_md(agent: Handle, bytes: *mut *mut u8, len: *mut usize);
    load_remote_md(agent: Handle, bytes: *const u8, len: usize, name: *mut *mut c_char);
    invalidate_remote_md(agent: Handle, remote: *const c_char);

    gen_notif(agent: Handle, remote: *const c_char, bytes: *const u8, len: usize, options: Handle);
    get_notifs(agent: Handle, map: Handle, options: Handle);
    create_notif_map(map: *mut Handle);
    notif_map_size(map: Handle, senders: *mut usize);
    notif_map_get_agent_at(map: Handle, index: usize, sender: *mut *const c_char);
    notif_map_get_notifs_size(map: Handle, sender: *const c_char, count: *mut usize);
    notif_map_get_notif(map: Handle, sender: *const c_char, index: usize, bytes: *mut *const u8, len: *mut usize);
    notif_map_clear(map: Handle);
    destroy_notif_map(map: Handle);

    create_xfer_dlist(kind: c_uint, list: *mut Handle);
    xfer_dlist_add_desc(list: Handle, address: usize, len: usize, device: u64);
    xfer_dlist_clear(list: Handle);
    destroy_xfer_dlist(list: Handle);
    create_xfer_req(
        agent: Handle, operation: c_uint, local: Handle, far: Handle, remote: *const c_char, request: *mut Handle,
        options: Handle
    );
    post_xfer_req(agent: Handle, request: Handle, options: Handle);
    get_xfer_status(agent: Handle, request: Handle);
    release_xfer_req(agent: Handle, request: Handle);
    destroy_xfer_req(request: Handle);
}

/// An object of NIXL's, which is destroyed when this drops.
#[derive(Debug)]
pub(super) struct Owned {
    pub(super) raw: Handle,
    destroy: unsafe extern "C" fn(Handle) -> Status,
}

impl Owned {
    /// # Safety
    /// When `create` succeeds, it must have written an object that `destroy` takes.
    pub(super) unsafe fn create(
        create: impl FnOnce(*mut Handle) -> Status,
        destroy: unsafe extern "C" fn(Handle) -> Status,
    ) -> Option<Self> {
        let mut raw = null_mut();
        (create(&mut raw) == SUCCESS).then(|| Self { raw, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `create`'s contract.
        unsafe { (self.destroy)(self.raw) };
    }
}
