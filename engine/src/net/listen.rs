//! Starting to listen.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;
use rustix::net::SocketType;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::socket::{Location, MAX_PATH_BYTES, UnixListener, is_socket};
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

/// Makes a socket's path absolute where that fits, so that it outlasts a change of directory.
pub(crate) fn socket_path(path: &Path) -> Result<PathBuf> {
    let fits = |path: &Path| (1..=MAX_PATH_BYTES).contains(&path.as_os_str().len());
    match std::path::absolute(path) {
        Ok(absolute) if fits(&absolute) => Ok(absolute),
        _ if fits(path) => Ok(path.into()),
        _ => Err(Error::invalid(format!("a socket's path has 1 to {MAX_PATH_BYTES} bytes, which {path:?} has not"))),
    }
}

/// Listens at a daemon's `path`. It replaces a socket that nobody listens on, and nothing else.
pub(crate) fn listen_at_path(kind: SocketType, path: &Path, open_to_all: bool) -> Result<UnixListener> {
    let path = socket_path(path)?;
    UnixListener::bind_as(kind, &Location::File(path.clone()), open_to_all).map_err(|cause| {
        if cause.kind() != io::ErrorKind::AddrInUse {
            return Error::system(format_args!("listen at {path:?}"), cause);
        }
        let reason = if is_socket(&path) { "another process listens there" } else { "it exists, and is not a socket" };
        Error::new(ErrorKind::AddressInUse, format!("cannot listen at {path:?}: {reason}"))
    })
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
