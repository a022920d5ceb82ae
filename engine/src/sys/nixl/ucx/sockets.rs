//! Wrappers of the calls that UCX makes on TCP sockets. They cure three faults that no setting avoids:
//!
//! - UCX answers a read by sending the bytes, and aborts if that send fails. It does cope with a full
//!   socket, and with a broken one that it finds while polling. So a broken socket is reported as full
//!   for a while.
//! - It closes its listener for good when `accept` lacks a descriptor. So that is reported as "nobody yet",
//!   and so is a connection that would leave it too few to go on with.
//! - Its sockets stay open in a child process, which keeps a dead parent alive in the eyes of its peers.
//!   So they close at `exec` and at `fork`.
//!
//! All this holds only for the sockets of spinlane's own agents. The host program's pass through unchanged.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, Once, PoisonError};
use std::time::Duration;

use spinlane_ring::fork::NoFork;

use super::imports::Wrapper;
use crate::sys::nixl::obstacles::check_descriptors_to_choose_protocols;

/// Some of UCX's loops send until they get an answer, so they must get the truth in the end.
const HIDDEN_FAILURES: u32 = 16;
const BROKEN_CONNECTION: [c_int; 10] = [
    libc::EPIPE,
    libc::ECONNRESET,
    libc::ECONNABORTED,
    libc::ECONNREFUSED,
    libc::ENOTCONN,
    libc::ETIMEDOUT,
    libc::EHOSTUNREACH,
    libc::EHOSTDOWN,
    libc::ENETUNREACH,
    libc::ENETDOWN,
];
const SHORTAGE: [c_int; 4] = [libc::EMFILE, libc::ENFILE, libc::ENOBUFS, libc::ENOMEM];
/// The listener stays ready during a shortage, so UCX's thread would otherwise spin on it.
const SHORTAGE_NAP: Duration = Duration::from_millis(1);

/// The inode of each of our agents' sockets, by descriptor. UCX closes them without telling us, so
/// an entry counts only while its descriptor still has that inode. It is locked only under [`NoFork`].
static OWN_SOCKETS: Mutex<BTreeMap<c_int, u64>> = Mutex::new(BTreeMap::new());

thread_local! {
    static IS_IN_OWN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// While this lives, the sockets that UCX opens on this thread are those of one of our agents.
pub(in crate::sys::nixl) struct OwnCall(std::marker::PhantomData<*const ()>);

impl OwnCall {
    #[inline]
    pub(in crate::sys::nixl) fn begin() -> Self {
        IS_IN_OWN_CALL.set(true);
        Self(std::marker::PhantomData)
    }
}

impl Drop for OwnCall {
    #[inline]
    fn drop(&mut self) {
        IS_IN_OWN_CALL.set(false);
    }
}

/// For each call, the wrapper that was there before ours, or zero.
static EARLIER_SOCKET: AtomicUsize = AtomicUsize::new(0);
static EARLIER_ACCEPT: AtomicUsize = AtomicUsize::new(0);
static EARLIER_SEND: AtomicUsize = AtomicUsize::new(0);
static EARLIER_SENDMSG: AtomicUsize = AtomicUsize::new(0);

pub(super) fn wrapper_of(import: &[u8]) -> Option<Wrapper> {
    let (address, original, earlier) = match import {
        b"socket" => (socket as *const (), libc::socket as *const (), &EARLIER_SOCKET),
        b"accept" => (accept as *const (), libc::accept as *const (), &EARLIER_ACCEPT),
        b"send" => (send as *const (), libc::send as *const (), &EARLIER_SEND),
        b"sendmsg" => (sendmsg as *const (), libc::sendmsg as *const (), &EARLIER_SENDMSG),
        _ => return None,
    };
    Some(Wrapper { address: address as usize, original: original as usize, earlier })
}

/// The function that a wrapper passes its call on to.
///
/// # Safety
/// `F` is the type of a pointer to the function that `earlier` is for.
unsafe fn next<F>(earlier: &AtomicUsize, original: F) -> F {
    match earlier.load(Ordering::Relaxed) {
        0 => original,
        // SAFETY: the address was in the slot of that function's import.
        address => unsafe { std::mem::transmute_copy(&address) },
    }
}

fn errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

fn set_errno(code: c_int) {
    // SAFETY: `errno` is this thread's.
    unsafe { *libc::__errno_location() = code };
}

fn inode_of(fd: c_int) -> Option<u64> {
    // SAFETY: zero is valid in every field, and the call only fills the struct.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut status) == 0 && status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
    }
}

/// The socket's inode, if it is ours.
fn own_inode(fd: c_int) -> Option<u64> {
    let _no_fork = NoFork::enter();
    let known = OWN_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner).get(&fd).copied();
    known.filter(|&inode| inode_of(fd) == Some(inode))
}

/// Makes a socket with `open`, which must not block, and records it as ours.
fn open_own(open: impl FnOnce() -> c_int) -> Result<c_int, c_int> {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler calls only what is safe after a fork.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
    let _no_fork = NoFork::enter();
    let fd @ 0.. = open() else { return Err(errno()) };
    OWN_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner).extend(inode_of(fd).map(|inode| (fd, inode)));
    Ok(fd)
}

fn fail_with(cause: c_int) -> c_int {
    set_errno(cause);
    -1
}

extern "C" fn close_in_child() {
    let Ok(mut sockets) = OWN_SOCKETS.try_lock() else { return };
    for (&fd, _) in sockets.iter().filter(|&(&fd, &inode)| inode_of(fd) == Some(inode)) {
        // SAFETY: the socket is that of an inherited agent, which a child never calls.
        unsafe { libc::close(fd) };
    }
    // The allocator may be unusable until its own fork handler has run.
    std::mem::forget(std::mem::take(&mut *sockets));
}

extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    type Call = unsafe extern "C" fn(c_int, c_int, c_int) -> c_int;
    // SAFETY: the type is that of `socket`, which takes no pointer.
    let open = |kind| unsafe { next::<Call>(&EARLIER_SOCKET, libc::socket)(domain, kind, protocol) };
    if IS_IN_OWN_CALL.get() {
        open_own(|| open(kind | libc::SOCK_CLOEXEC)).unwrap_or_else(fail_with)
    } else {
        open(kind)
    }
}

unsafe extern "C" fn accept(listener: c_int, address: *mut libc::sockaddr, len: *mut libc::socklen_t) -> c_int {
    type Call = unsafe extern "C" fn(c_int, *mut libc::sockaddr, *mut libc::socklen_t) -> c_int;
    if own_inode(listener).is_none() {
        // SAFETY: the type is that of `accept`, and the arguments are passed on as they came.
        return unsafe { next::<Call>(&EARLIER_ACCEPT, libc::accept)(listener, address, len) };
    }
    // SAFETY: the arguments are passed on as they came. UCX's listeners do not block.
    let accept = || unsafe { libc::accept4(listener, address, len, libc::SOCK_CLOEXEC) };
    let has_room = check_descriptors_to_choose_protocols().map_err(|_| libc::EMFILE);
    has_room.and_then(|()| open_own(accept)).unwrap_or_else(|cause| {
        if !SHORTAGE.contains(&cause) {
            return fail_with(cause);
        }
        std::thread::sleep(SHORTAGE_NAP);
        fail_with(libc::EAGAIN)
    })
}

unsafe extern "C" fn send(socket: c_int, bytes: *const c_void, len: usize, flags: c_int) -> isize {
    type Call = unsafe extern "C" fn(c_int, *const c_void, usize, c_int) -> isize;
    // SAFETY: the type is that of `send`, and the arguments are passed on as they came.
    hide_broken_connection(socket, unsafe { next::<Call>(&EARLIER_SEND, libc::send)(socket, bytes, len, flags) })
}

unsafe extern "C" fn sendmsg(socket: c_int, message: *const libc::msghdr, flags: c_int) -> isize {
    type Call = unsafe extern "C" fn(c_int, *const libc::msghdr, c_int) -> isize;
    // SAFETY: as above, for `sendmsg`.
    hide_broken_connection(socket, unsafe { next::<Call>(&EARLIER_SENDMSG, libc::sendmsg)(socket, message, flags) })
}

#[inline]
fn hide_broken_connection(socket: c_int, sent: isize) -> isize {
    if sent < 0 {
        set_errno(cause_to_report(socket, errno()));
    }
    sent
}

fn cause_to_report(socket: c_int, cause: c_int) -> c_int {
    thread_local! {
        /// The inode of the last socket to fail, and how often it has.
        static FAILING: Cell<(u64, u32)> = const { Cell::new((0, 0)) };
    }
    let Some(inode) = BROKEN_CONNECTION.contains(&cause).then(|| own_inode(socket)).flatten() else { return cause };
    let (last_inode, failures) = FAILING.get();
    let failures = if last_inode == inode { failures.saturating_add(1) } else { 1 };
    FAILING.set((inode, failures));
    if failures <= HIDDEN_FAILURES { libc::EAGAIN } else { cause }
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

    use super::*;

    #[test]
    fn only_a_broken_connection_of_our_own_is_hidden_and_not_for_ever() {
        // SAFETY: the descriptor is new.
        let open = || unsafe { OwnedFd::from_raw_fd(socket(libc::AF_INET, libc::SOCK_STREAM, 0)) };
        let foreign = open();
        let own = (OwnCall::begin(), open()).1;
        // SAFETY: the byte lies there. Neither socket is connected.
        let send_on =
            |fd: &OwnedFd| (unsafe { send(fd.as_raw_fd(), c"".as_ptr().cast(), 1, libc::MSG_NOSIGNAL) }, errno());
        assert_eq!(send_on(&foreign), (-1, libc::EPIPE));
        for cause in [libc::EFAULT, libc::EINVAL, libc::ENOMEM] {
            assert_eq!(cause_to_report(own.as_raw_fd(), cause), cause);
        }
        (0..HIDDEN_FAILURES).for_each(|_| assert_eq!(send_on(&own), (-1, libc::EAGAIN)));
        assert_eq!(send_on(&own), (-1, libc::EPIPE));
    }
}
