//! Who may share memory with us. Anyone can take an abstract socket's name or connect to it, so both
//! ends of a Unix socket ask the kernel for the other's user.
//!
//! In a user namespace the kernel reports every user that has no mapping there as one number, the
//! overflow user. That number alone therefore never shows that a peer is our own user.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::io::Errno;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::socket::Socket;

/// The overflow user, unless the administrator has set another.
const NOBODY: u32 = 65_534;

/// Admits a peer that runs as our own user, or as one of `allowed_users`. Listing the overflow user
/// admits every unmapped one.
///
/// `cure` is given the peer's user, and says how to admit it, such as "list it with allow_user".
pub(crate) fn check_peer_user(socket: &Socket, allowed_users: &[u32], cure: impl FnOnce(u32) -> String) -> Result<()> {
    let peer = socket.peer_user().map_err(|cause| Error::system("learn the peer's user", cause))?;
    let own = rustix::process::geteuid().as_raw();
    let fault = match peer {
        _ if allowed_users.contains(&peer) => return Ok(()),
        _ if peer != own => format!("the peer runs as user {peer}, whom user {own} has not allowed"),
        _ if peer != overflow_user() || maps_every_user() || is_truly_our_user(socket)? => return Ok(()),
        _ => format!("the peer runs as user {peer}, which in this user namespace stands for any unmapped user"),
    };
    Err(Error::new(ErrorKind::PermissionDenied, format!("{fault}; {}", cure(peer))))
}

/// It is kept once it has been read, since reading needs a descriptor.
fn overflow_user() -> u32 {
    const UNKNOWN: u32 = u32::MAX;
    static KNOWN: AtomicU32 = AtomicU32::new(UNKNOWN);
    // Relaxed: the number publishes nothing else.
    if KNOWN.load(Ordering::Relaxed) == UNKNOWN {
        let text = std::fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
        let Ok(user) = text.trim().parse() else { return NOBODY };
        KNOWN.store(user, Ordering::Relaxed);
    }
    KNOWN.load(Ordering::Relaxed)
}

/// Whether no user is unmapped here, as outside any user namespace. In doubt, some are.
fn maps_every_user() -> bool {
    match std::fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => count_mapped_users(&map) == u64::from(u32::MAX),
        // A kernel without user namespaces has no such file.
        Err(cause) => cause.kind() == std::io::ErrorKind::NotFound && std::path::Path::new("/proc/self").exists(),
    }
}

/// Each line of a map is the first user inside, the first outside, and a count.
fn count_mapped_users(map: &str) -> u64 {
    map.lines().filter_map(|line| line.split_whitespace().nth(2)?.parse::<u64>().ok()).sum()
}

/// The kernel compares the real users when it decides who may signal whom. So two processes of one
/// container still connect, though both run as its `nobody`.
fn is_truly_our_user(socket: &Socket) -> Result<bool> {
    match socket.test_signal_peer() {
        Ok(()) => Ok(true),
        Err(cause @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(Error::system("learn the peer's user", cause)),
        Err(_) => Ok(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_the_users_of_a_map() {
        assert_eq!(count_mapped_users("         0          0 4294967295\n"), u64::from(u32::MAX));
        assert_eq!(count_mapped_users("0 1000 1\n1 100000 65536\n"), 65_537);
        assert_eq!(count_mapped_users(""), 0);
    }
}
