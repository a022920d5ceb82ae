//! libibverbs, which is loaded when the first device is opened.
//!
//! `rdma-mummy-sys` gives the types, and the calls that go through a device's own table of operations.
//! Its other functions must not be called: naming one links in a constructor that loads libibverbs
//! into every process that has spinlane.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use rdma_mummy_sys::{self as sys, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_mr, ibv_pd, ibv_qp};

use crate::error::{Error, ErrorKind, Result};

pub(super) const INSTALL_CURE: &str =
    "install libibverbs and its providers (rdma-core), and give the container /dev/infiniband";

/// Declares each function as its symbol, the binding that must have the same type, and that type.
macro_rules! functions {
    ($($symbol:ident as $binding:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct VerbsLibrary {
            $(pub(super) $symbol: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: libloading::Library,
        }

        // A constant without a name is checked, and links nothing.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = sys::$binding;)*

        impl VerbsLibrary {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: libibverbs may be loaded at any time, and each type has been checked above.
                unsafe {
                    let library = libloading::Library::new("libibverbs.so.1")?;
                    Ok(Self { $($symbol: *library.get(stringify!($symbol).as_bytes())?,)* _library: library })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list as ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list as ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name as ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device as ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device as ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device as ibv_query_device(*mut ibv_context, *mut sys::ibv_device_attr) -> c_int;
    ibv_query_port as ibv_query_port_compat(*mut ibv_context, u8, *mut sys::_compat_ibv_port_attr) -> c_int;
    ibv_alloc_pd as ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd as ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr as ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr as ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel as ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel as ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq as ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq as ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event as ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events as ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp as ibv_create_qp(*mut ibv_pd, *mut sys::ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp as ibv_modify_qp(*mut ibv_qp, *mut sys::ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp as ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str as ibv_wc_status_str(sys::ibv_wc_status::Type) -> *const c_char;
}

impl VerbsLibrary {
    /// A failure is not kept, since a shortage of descriptors passes.
    pub(super) fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<VerbsLibrary> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        // It is loaded outside the cell, so that a fork meanwhile leaves the child no cell that is locked.
        let library = Self::load().map_err(|error| {
            // The loader's own text, which names the file or the symbol, is the source.
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            Error::new(ErrorKind::Unavailable, format!("cannot load libibverbs: {cause}; {INSTALL_CURE}"))
        })?;
        Ok(LOADED.get_or_init(|| library))
    }
}
