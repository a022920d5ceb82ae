//! Where the two sides meet, which decides what else they can reach of each other.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};

use crate::transfer::is_network;

const LOOPBACK: &str = "127.0.0.1";

/// What follows the scheme. The engine judges the rest of it.
pub(super) enum Address {
    /// `shm://NAME`. The sides have one network namespace.
    Name(String),
    /// `shm:///PATH`. They may be containers that have only a volume in common.
    File(String),
    Network {
        host: String,
        port: String,
    },
}

impl Address {
    /// `auto://` counts as `nixl://`, since the address must tell which transport is being checked.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let hint = || format!("{text:?} is not an address: use nixl://HOST:PORT, shm://NAME or shm:///PATH");
        let (scheme, place) = text.trim().split_once("://").with_context(hint)?;
        if is_network(text) {
            let (host, port) = place.rsplit_once(':').with_context(hint)?;
            return Ok(Self::Network { host: host.into(), port: port.into() });
        }
        ensure!(scheme.eq_ignore_ascii_case("shm"), hint());
        Ok(if place.starts_with('/') { Self::File(place.into()) } else { Self::Name(place.into()) })
    }

    pub(super) fn of_relay(&self) -> String {
        match self {
            Self::Name(place) | Self::File(place) => format!("shm://{place}"),
            Self::Network { host, port } => format!("nixl://{host}:{port}"),
        }
    }

    /// The name or the path, unless the sides meet on the network.
    pub(super) fn shm_place(&self) -> Option<&str> {
        match self {
            Self::Name(place) | Self::File(place) => Some(place),
            Self::Network { .. } => None,
        }
    }

    /// The listener's host, if the sides are known to have a network in common.
    pub(super) fn host(&self) -> Option<&str> {
        match self {
            Self::Name(_) => Some(LOOPBACK),
            Self::File(_) => None,
            Self::Network { host, .. } => Some(host),
        }
    }

    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.host()?.trim_matches(['[', ']']).parse().ok()
    }

    pub(super) fn stays_on_this_host(&self) -> bool {
        self.host().is_none_or(|host| host.eq_ignore_ascii_case("localhost"))
            || self.ip().is_some_and(|ip| ip.is_loopback())
    }
}
