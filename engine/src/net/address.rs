//! `HOST:PORT`, as it is written in every service's addresses.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};

use crate::error::{Error, ErrorKind, Result};

/// A host and a port. It is shown as it is parsed, with an IPv6 address in brackets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostPort<'a> {
    /// A name or an IP address, without brackets.
    pub(crate) host: &'a str,
    pub(crate) port: u16,
}

impl<'a> HostPort<'a> {
    /// The error is a clause for the caller's sentence about the whole address.
    pub(crate) fn parse(text: &'a str) -> Result<Self, String> {
        let (host, port) = text.rsplit_once(':').ok_or("it has no port")?;
        let port = port.parse().map_err(|_| format!("its port is {port:?}, which is not a number up to 65535"))?;
        let is_in_name = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) if host.parse::<Ipv6Addr>().is_ok() => Ok(Self { host, port }),
            None if !host.is_empty() && host.bytes().all(is_in_name) => Ok(Self { host, port }),
            _ => Err("its host is not a name, an IPv4 address, or an IPv6 address in brackets".into()),
        }
    }

    /// The host's addresses. For a name this waits for DNS, so no lane and no control thread may call it.
    pub(crate) fn resolve(self) -> Result<Vec<SocketAddr>> {
        let found = (self.host, self.port).to_socket_addrs().map(Vec::from_iter);
        found.map_err(|cause| Error::new(ErrorKind::Unreachable, format!("cannot resolve {}: {cause}", self.host)))
    }
}

impl fmt::Display for HostPort<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shows_what_it_has_parsed() {
        for (text, host, port) in
            [("Decode_0.test:7", "Decode_0.test", 7), ("192.0.2.1:65535", "192.0.2.1", 65535), ("[::1]:0", "::1", 0)]
        {
            let parsed = HostPort::parse(text).unwrap();
            assert_eq!((parsed, parsed.to_string().as_str()), (HostPort { host, port }, text));
        }
    }

    #[test]
    fn says_which_half_is_wrong() {
        for text in ["host", "host:", "host:65536", "host:7/path", "[::1]"] {
            assert!(HostPort::parse(text).unwrap_err().contains("port"), "{text}");
        }
        for text in [":7", "::1:7", "[host]:7", "[::1:7", "a b:7", "a/b:7", "a\x1bb:7"] {
            assert!(HostPort::parse(text).unwrap_err().contains("its host"), "{text}");
        }
    }
}
