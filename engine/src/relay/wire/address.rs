//! Where an endpoint listens.

use std::net::Ipv6Addr;
use std::str::FromStr;
use std::{fmt, io};

use arrayvec::ArrayString;

use crate::error::{Error, ErrorKind, Result};
use crate::ops::limits::MAX_ADDRESS_BYTES;
use crate::sys::socket::Location;

const SHM: &str = "shm://";
const NIXL: &str = "nixl://";
const AUTO: &str = "auto://";
const NAME_PREFIX: &str = "spinlane/";
/// What `sockaddr_un` has room for.
const MAX_PATH_BYTES: usize = 107;
const MAX_NAME_BYTES: usize = MAX_PATH_BYTES - NAME_PREFIX.len();

/// A checked address: `shm://NAME`, an abstract socket; `shm:///PATH`, a socket file; or
/// `nixl://HOST:PORT` or `auto://HOST:PORT`, a listener on the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address(ArrayString<MAX_ADDRESS_BYTES>);

fn split_port(place: &str) -> Option<(&str, u16)> {
    let (host, port) = place.rsplit_once(':')?;
    let is_name = |host: &str| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').filter(|host| host.parse::<Ipv6Addr>().is_ok())?,
        None => Some(host).filter(|host| !host.is_empty() && is_name(host))?,
    };
    Some((host, port.parse().ok()?))
}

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

    pub(crate) fn host_and_port(&self) -> Option<(&str, u16)> {
        self.is_on_network().then(|| split_port(self.scheme_and_place().1))?
    }

    /// The same scheme at another host, which may bring its own port.
    pub(crate) fn with_host(&self, host: &str, port: u16) -> Result<Self> {
        let (scheme, host) = (self.scheme_and_place().0, host.trim());
        match host {
            _ if split_port(host).is_some() => format!("{scheme}{host}"),
            _ if host.parse::<Ipv6Addr>().is_ok() => format!("{scheme}[{host}]:{port}"),
            _ => format!("{scheme}{host}:{port}"),
        }
        .parse()
    }

    pub(crate) fn cannot_listen(&self, cause: io::Error) -> Error {
        match cause.kind() {
            io::ErrorKind::AddrInUse => {
                let other = if self.is_on_network() { "port" } else { "name" };
                let text = format!("{self} is in use; stop what holds it, or choose another {other}");
                Error::new(ErrorKind::AddressInUse, text)
            }
            io::ErrorKind::AddrNotAvailable => {
                Error::invalid(format!("cannot listen at {self}: this host has no such address"))
            }
            _ => Error::system(format_args!("listen at {self}"), cause),
        }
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
                split_port(place).ok_or_else(|| bad("give HOST:PORT, with an IPv6 host in brackets"))?;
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
        assert_eq!(address(" NIXL://Decode-0.test:7/ ").unwrap().host_and_port(), Some(("Decode-0.test", 7)));
        assert_eq!(address("auto://[::1]:0").unwrap().host_and_port(), Some(("::1", 0)));
        assert_eq!(address("shm://name:7").unwrap().host_and_port(), None);
        for place in ["host", "host:", ":7", "host:65536", "::1:7", "[host]:7", "a b:7", "host:7/path"] {
            assert!(address(&format!("nixl://{place}")).is_err(), "{place}");
        }
        let listener = address("auto://0.0.0.0:0").unwrap();
        for (host, advertised) in [("a", "a:7"), ("a:8", "a:8"), ("::1", "[::1]:7"), ("[::1]", "[::1]:7")] {
            assert_eq!(listener.with_host(host, 7).unwrap().as_str(), format!("auto://{advertised}"));
        }
    }
}
