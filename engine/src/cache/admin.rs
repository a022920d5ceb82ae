//! Looking at daemons and clearing them, without being a client.

use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use spinlane_ring::fork::Fd;

use super::limits::{MAX_MESSAGE_BYTES, check_namespace};
use super::status::{PAGE_NAME, Status, StatusPage};
use super::wire::{CacheReply, CacheRequest};
use crate::error::{Error, ErrorKind, Result};
use crate::metrics::{memfds_on_host, own_pid};
use crate::net::socket_path;
use crate::sys::poll::wait_readable;
use crate::sys::socket::{Location, Socket};
use crate::sys::{duration_ns, now_ns};

/// Asks the daemon at `path` for its state.
pub fn status(path: impl AsRef<Path>, timeout: Duration) -> Result<Status> {
    let files = ask(path.as_ref(), CacheRequest::Status, timeout)?;
    let page = files.first().and_then(|file| StatusPage::read(file.as_fd()));
    page.map(|(_, status)| status).ok_or(Error::fixed(ErrorKind::Protocol, "the cache's status cannot be read"))
}

/// Has the daemon at `path` remove the entries of one namespace, or of all, from every tier. A namespace may then be
/// stored in another format. Clearing one that is not there succeeds. A clear that fails or times out may still take
/// effect, wholly or in part, so call it again.
pub fn clear(path: impl AsRef<Path>, namespace: Option<&str>, timeout: Duration) -> Result<()> {
    namespace.map(check_namespace).transpose()?;
    ask(path.as_ref(), CacheRequest::Clear { namespace }, timeout).map(drop)
}

/// Reads every daemon on this host whose process the caller may inspect: as a rule those of its own user, or all of
/// them for root. It waits for none of them, and a running daemon's figures are at most a quarter of a second old.
pub fn on_host() -> Result<Vec<Status>> {
    let read = memfds_on_host(PAGE_NAME)?.filter_map(|(pid, file)| {
        // A reader of the page has its descriptor too for a moment, and the page's pid is not that one's.
        let (_, status) = StatusPage::read(file.as_fd()).filter(|&(writer, _)| Some(writer) == own_pid(pid))?;
        Some(Status { pid, ..status })
    });
    let mut daemons = Vec::from_iter(read);
    daemons.sort_by(|a, b| (a.pid, &a.socket).cmp(&(b.pid, &b.socket)));
    daemons.dedup_by(|a, b| (a.pid, &a.socket) == (b.pid, &b.socket));
    Ok(daemons)
}

/// Connects to a daemon, with an error that says what to do.
pub(super) fn dial(path: &Path) -> Result<Socket> {
    Socket::connect(&Location::File(path.into())).map_err(|cause| {
        let unreachable = |text| Error::new(ErrorKind::Unreachable, text);
        match cause {
            Errno::NOENT | Errno::CONNREFUSED | Errno::PROTOTYPE => {
                unreachable(format!("no cache listens at {path:?}; start one with `spinlane cache serve`"))
            }
            Errno::AGAIN => unreachable(format!("the cache at {path:?} takes no more connections")),
            Errno::ACCESS => Error::new(
                ErrorKind::PermissionDenied,
                format!("this user may not open {path:?}; a cache admits other users only with --allow-user"),
            ),
            _ => Error::system(format_args!("connect to {path:?}"), cause),
        }
    })
}

/// Makes one request that gets `Done`, and gives the files that came with that.
fn ask(path: &Path, request: CacheRequest<'_>, timeout: Duration) -> Result<Vec<Fd>> {
    let (socket, deadline_ns) = (dial(&socket_path(path)?)?, now_ns().saturating_add(duration_ns(Some(timeout))));
    match socket.send(&request.encode(1), &[]) {
        // A daemon that has refused the connection has left its reason to be read.
        Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
        Err(cause) => return Err(Error::system(format_args!("ask the cache at {path:?}"), cause)),
    }
    let mut packet = vec![0; MAX_MESSAGE_BYTES];
    loop {
        match socket.receive(&mut packet) {
            Ok((0, _)) => return Err(Error::new(ErrorKind::PeerGone, format!("the cache at {path:?} has hung up"))),
            Ok((len, files)) => {
                return match CacheReply::decode(&packet[..len])?.1 {
                    CacheReply::Done => Ok(files),
                    CacheReply::Failed { kind, reason } => Err(Error::new(kind, reason)),
                    _ => Err(Error::fixed(ErrorKind::Protocol, "the cache answered another request")),
                };
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) if now_ns() < deadline_ns => {
                wait_readable(socket.as_fd(), deadline_ns);
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => {
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format!("the cache at {path:?} was silent for {timeout:?}"),
                ));
            }
            Err(cause) => return Err(Error::system(format_args!("hear the cache at {path:?}"), cause)),
        }
    }
}
