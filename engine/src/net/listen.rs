//! Starting to listen.

use std::net::SocketAddr;
use std::{fmt, io};

use rustix::io::Errno;

use crate::error::{Error, ErrorKind};
use crate::sys::tcp::TcpListener;

/// Listens at the first of `addresses` that this host has. One that is in use is an error, since a
/// client that tries them in order would reach the other listener.
pub(crate) fn listen(addresses: &[SocketAddr]) -> Result<TcpListener, Errno> {
    let mut attempts = addresses.iter().map(|&address| TcpListener::bind(address));
    let is_ours = |attempt: &Result<_, _>| !matches!(attempt, Err(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT));
    attempts.find(is_ours).unwrap_or(Err(Errno::ADDRNOTAVAIL))
}

/// Why a TCP or Unix socket cannot listen at `address`, which is as the user wrote it.
pub(crate) fn cannot_listen(address: impl fmt::Display, cause: impl Into<io::Error>) -> Error {
    let cause = cause.into();
    match cause.kind() {
        io::ErrorKind::AddrInUse => Error::new(
            ErrorKind::AddressInUse,
            format!("{address} is in use already; stop what holds it, or choose another name or port"),
        ),
        io::ErrorKind::AddrNotAvailable => {
            Error::invalid(format!("cannot listen at {address}: it is not an address of this host"))
        }
        _ => Error::system(format_args!("listen at {address}"), cause),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_in_use_is_not_passed_over() {
        let any_port = SocketAddr::from(([127, 0, 0, 1], 0));
        let first = listen(&[any_port]).unwrap();
        let cause = listen(&[first.address(), any_port]).map(drop).unwrap_err();
        assert_eq!(cannot_listen("there", cause).kind(), ErrorKind::AddressInUse);
    }
}
