//! NIXL, loaded at run time. Without the feature `nixl` the same calls exist, and no [`Agent`] can be made.

#[cfg(not(feature = "nixl"))]
mod absent;
#[cfg(feature = "nixl")]
mod agent;
#[cfg(feature = "nixl")]
mod agent_count;
#[cfg(feature = "nixl")]
mod backend;
#[cfg(feature = "nixl")]
mod capi;
mod gpu_direct;
#[cfg(feature = "nixl")]
mod library;
#[cfg(feature = "nixl")]
mod obstacles;
#[cfg(feature = "nixl")]
mod parameters;
#[cfg(feature = "nixl")]
mod search;
#[cfg(all(test, feature = "nixl"))]
mod tests;
mod ucx;

#[cfg(not(feature = "nixl"))]
pub(crate) use absent::{Agent, PreparedRead};
#[cfg(feature = "nixl")]
pub(crate) use agent::{Agent, PreparedRead};
pub(crate) use gpu_direct::{gpu_direct_obstacle, has_gpu_direct};

/// What NIXL knows a registration by, beside its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemorySite {
    /// None on the host. Otherwise the GPU's ordinal in the process that registered the memory.
    pub(crate) gpu: Option<u32>,
    /// It tells a registration from earlier ones of the same addresses. A NIXL agent never drops a
    /// range of a peer's, and drops the whole peer if a range comes again with another key.
    pub(crate) edition: u32,
}

impl MemorySite {
    /// Host memory that is never unregistered.
    pub(crate) const HOST: Self = Self { gpu: None, edition: 0 };
}

/// Loads NIXL, and tells which `libnixl_capi.so` that took. The error says how to get it.
///
/// That is the one at `SPINLANE_NIXL_LIB` if the variable is set. Otherwise it is the first that
/// loads of: the NIXL that the process has loaded already, a system install, and a `nixl` wheel.
/// Among wheels it takes the one for the CUDA that the process uses.
pub fn nixl_library() -> crate::error::Result<std::path::PathBuf> {
    #[cfg(feature = "nixl")]
    return library::load();
    #[cfg(not(feature = "nixl"))]
    Err(absent::not_built())
}

/// Whether a call of an agent with these settings may wait for a peer. LIBFABRIC's do so for ever if that has died.
pub(crate) fn may_wait_for_peers(backend: &str, parameters: &[(String, String)]) -> bool {
    !ucx::is_ucx(backend) || ucx::UcxSettings::new(parameters).is_off("TCP_CONN_NB")
}

pub(super) fn ucx_patch() -> Option<super::diagnosis::UcxPatch> {
    #[cfg(feature = "nixl")]
    return ucx::patch_state();
    #[cfg(not(feature = "nixl"))]
    None
}
