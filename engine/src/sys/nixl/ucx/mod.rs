//! What is particular to UCX, NIXL's default backend.

#[cfg(feature = "nixl")]
mod imports;
#[cfg(feature = "nixl")]
mod patch;
mod settings;
#[cfg(feature = "nixl")]
mod sockets;

#[cfg(feature = "nixl")]
pub(super) use imports::is_libucs;
#[cfg(feature = "nixl")]
pub(super) use patch::{apply_patch, patch_state};
#[cfg(feature = "nixl")]
pub(super) use settings::ENGINE_CONFIG;
pub(super) use settings::{UcxSettings, is_ucx};
#[cfg(feature = "nixl")]
pub(super) use sockets::OwnCall;
