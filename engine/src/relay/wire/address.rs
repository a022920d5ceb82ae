//! Where an endpoint listens.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use arrayvec::ArrayString;

use crate::error::{Error, Result};
use crate::net::HostPort;
use crate::ops::limits::MAX_ADDRESS_BYTES;
use crate::sys::socket::Location;
use crate::sys::socket::MAX_PATH_BYTES;

const SHM: &str = "shm://";
const NIXL: &str = "nixl://";
const AUTO: &str = "auto://";
const NAME_PREFIX: &str = "spinlane/";
const MAX_NAME_BYTES: usize = MAX_PATH_BYTES - NAME_PREFIX.len();

/// A checked address: `shm://NAME`, an abstract socket; `shm:///PATH`, a socket file; or
/// `nixl://HOST:PORT` or `auto://HOST:PORT`, a listener on the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address(ArrayString<MAX_ADDRESS_BYTES>);

impl Address {
    /// The address of an endpoint that was given none, or one on the network.
    pub(crate) fn anonymous(incarnation: u64) -> Result<Self> {
        format!("{SHM}~{incarnation:016x}").parse()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self> {
        std::str::from_utf8(bytes).map_err(|_| Error::invalid("the address is not UTF-8"))?.parse()
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    fn scheme_and_place(&self) -> (&str, &str) {
        self.0.split_at(if self.0.starts_with(SHM) { SHM.len() } else { NIXL.len() })
    }

    /// The socket of an address that is not on the network.
    pub(crate) fn location(&self) -> Location {
        match self.scheme_and_place().1 {
            path if path.starts_with('/') => Location::File(path.into()),
            name => Location::Abstract(format!("{NAME_PREFIX}{name}").into()),
        }
    }

    pub(crate) fn is_on_network(&self) -> bool {
        !self.0.starts_with(SHM)
    }

    pub(crate) fn allows_shm(&self) -> bool {
        !self.0.starts_with(NIXL)
    }

    /// # Panics
    /// It may, unless the address is on the network.
    pub(crate) fn host_port(&self) -> HostPort<'_> {
        HostPort::parse(self.scheme_and_place().1).expect("an address on the network has been checked")
    }

    /// The same scheme at another host, which may bring its own port.
    pub(crate) fn with_host(&self, host: &str, port: u16) -> Result<Self> {
        let (scheme, host) = (self.scheme_and_place().0, host.trim());
        match host {
            _ if HostPort::parse(host).is_ok() => format!("{scheme}{host}"),
            _ if host.parse::<Ipv6Addr>().is_ok() => format!("{scheme}{}", HostPort { host, port }),
            _ => format!("{scheme}{host}:{port}"),
        }
        .parse()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad = |why: &str| Error::invalid(format!("{text:?} is not an address: {why}"));
        let under = |scheme: &'static str| {
            let (start, place) = text.trim().split_at_checked(scheme.len())?;
            (start.eq_ignore_ascii_case(scheme) && !place.is_empty()).then_some((scheme, place))
        };
        let Some((scheme, mut place)) = [SHM, NIXL, AUTO].into_iter().find_map(under) else {
            return Err(bad("use shm://NAME, shm:///PATH, nixl://HOST:PORT or auto://HOST:PORT"));
        };
        let (what, limit) = match scheme {
            SHM if place.starts_with('/') => ("path", MAX_PATH_BYTES),
            SHM => ("name", MAX_NAME_BYTES),
            _ => {
                place = place.trim_end_matches('/');
                HostPort::parse(place).map_err(|why| bad(&format!("{why}; give HOST:PORT")))?;
                ("HOST:PORT", MAX_ADDRESS_BYTES - scheme.len())
            }
        };
        if place.len() > limit {
            return Err(bad(&format!("its {what} has {} bytes, and the limit is {limit}", place.len())));
        }
        // Addresses come from tickets too, and end up in logs and terminals.
        if place.contains(char::is_control) {
            return Err(bad("it has a control character"));
        }
        let mut address = ArrayString::new();
        address.push_str(scheme);
        address.push_str(place);
        Ok(Self(address))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_addresses_have_a_host_and_a_port() {
        let address = |text: &str| text.parse::<Address>();
        assert_eq!(
            address(" NIXL://Decode-0.test:7/ ").unwrap().host_port(),
            HostPort { host: "Decode-0.test", port: 7 }
        );
        assert_eq!(address("auto://[::1]:0").unwrap().host_port(), HostPort { host: "::1", port: 0 });
        assert!(!address("shm://name:7").unwrap().is_on_network());
        for place in ["host", "host:", ":7", "host:65536", "::1:7", "[host]:7", "a b:7", "host:7/path"] {
            assert!(address(&format!("nixl://{place}")).is_err(), "{place}");
        }
        let listener = address("auto://0.0.0.0:0").unwrap();
        for (host, advertised) in [("a", "a:7"), ("a:8", "a:8"), ("::1", "[::1]:7"), ("[::1]", "[::1]:7")] {
            assert_eq!(listener.with_host(host, 7).unwrap().as_str(), format!("auto://{advertised}"));
        }
    }
}
