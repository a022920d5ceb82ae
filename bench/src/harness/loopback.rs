//! Keeping UCX off the network when both ends are on this host. Its ports authenticate nobody.

use spinlane::NixlConfig;

/// Without it, UCX listens on every device. It is a parameter too.
pub const DEVICES_VARIABLE: &str = "UCX_NET_DEVICES";

/// The devices that the user has named, or else loopback.
pub fn ucx_devices() -> String {
    std::env::var(DEVICES_VARIABLE).unwrap_or_else(|_| "lo".into())
}

/// A configuration that keeps UCX to [`ucx_devices`].
pub fn local_nixl() -> NixlConfig {
    // The variable would override the parameter, with a warning.
    match std::env::var_os(DEVICES_VARIABLE) {
        Some(_) => NixlConfig::new(),
        None => NixlConfig::new().parameter(DEVICES_VARIABLE, ucx_devices()),
    }
}
