//! Connecting over TCP. It blocks, so it runs on a thread of its own.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

use rustix::event::PollFlags;
use rustix::io::Errno;

use crate::sys::tcp::TcpStream;
use crate::sys::{now_ns, poll};

/// How soon a dial notices that it has been given up.
const CHECK_PERIOD_NS: u64 = 10_000_000;

/// Connects to the first of `remotes` that answers within `timeout_ns`, from `local` if that is given.
///
/// The error is the last address's, or `CANCELED` once `is_wanted` says no, or `AFNOSUPPORT` if no
/// address is of the family of `local`.
pub(crate) fn dial(
    remotes: &[SocketAddr],
    local: Option<IpAddr>,
    timeout_ns: u64,
    is_wanted: impl Fn() -> bool,
) -> Result<TcpStream, Errno> {
    let connect = |remote| {
        let (stream, deadline_ns) = (TcpStream::start_connecting(remote, local)?, now_ns().saturating_add(timeout_ns));
        while !poll::wait_for(stream.as_fd(), PollFlags::OUT, deadline_ns.min(now_ns() + CHECK_PERIOD_NS)) {
            if !is_wanted() {
                return Err(Errno::CANCELED);
            }
            if now_ns() >= deadline_ns {
                return Err(Errno::TIMEDOUT);
            }
        }
        stream.finish_connecting().map(|()| stream)
    };
    let mut result = Err(Errno::AFNOSUPPORT);
    for &remote in remotes.iter().filter(|remote| local.is_none_or(|local| local.is_ipv4() == remote.is_ipv4())) {
        result = connect(remote);
        if matches!(result, Ok(_) | Err(Errno::CANCELED)) {
            break;
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use rustix::net::{self, AddressFamily, SocketType};

    use super::*;
    use crate::net::listen;
    use crate::sys::NEVER;

    /// A socket that holds a port, so that no other test can take it.
    fn bound() -> (std::os::fd::OwnedFd, SocketAddr) {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let address = net::getsockname(&socket).unwrap().try_into().unwrap();
        (socket, address)
    }

    #[test]
    fn tries_each_address_of_the_right_family() {
        let ((_held, closed), open) = (bound(), listen(&[([127, 0, 0, 1], 0).into()]).unwrap());
        let try_all = |remotes: &[_], local| dial(remotes, local, NEVER, || true).map(drop);
        assert_eq!(try_all(&[closed], None), Err(Errno::CONNREFUSED));
        assert_eq!(try_all(&[closed, open.address(), closed], None), Ok(()));
        assert_eq!(try_all(&[open.address()], Some(std::net::Ipv6Addr::LOCALHOST.into())), Err(Errno::AFNOSUPPORT));
    }

    #[test]
    fn a_silent_address_is_given_up() {
        // A listener whose backlog is full answers nobody.
        let (socket, silent) = bound();
        net::listen(&socket, 0).unwrap();
        let _in_backlog = dial(&[silent], None, NEVER, || true).unwrap();
        assert!(poll::wait_for(socket.as_fd(), PollFlags::IN, NEVER));
        assert_eq!(dial(&[silent], None, 1_000_000, || true).map(drop), Err(Errno::TIMEDOUT));
        assert_eq!(dial(&[silent], None, NEVER, || false).map(drop), Err(Errno::CANCELED));
    }
}
