//! A child of a process that has a NIXL endpoint keeps none of its connections.

use std::process::{Command, Stdio};

use spinlane::{Engine, ErrorKind};
use spinlane_tests::*;

use crate::hosts::{Host, Owner, visitor};

fn sockets() -> Vec<String> {
    procfs::descriptors().into_iter().filter(|target| target.starts_with("socket:")).collect()
}

/// Runs `check` in a forked child, which must not panic.
fn in_forked_child(check: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child only makes calls that must work after a fork, and ends with `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            check();
            libc::_exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

#[test]
fn no_socket_stays_open_in_a_forked_or_executed_child() {
    isolated((), |_, ()| {
        // Where there is a GPU, UCX starts CUDA, which keeps a socket of its own.
        drop(Host::any().open(Driver::Caller));
        let (before, mut node) = (sockets(), Host::any().reading_with(1).open(Driver::Worker));
        let (mut visitor, host, guest) = visitor(&mut node);
        // The thread's agent connects for this.
        visitor.lane.send(2, host, payload(2, 1 << 20).into(), 2, &patient()).unwrap();
        node.expect_payload(guest, 2, 1 << 20);
        let ours: Vec<_> = sockets().into_iter().filter(|socket| !before.contains(socket)).collect();
        in_forked_child(|| assert_eq!(sockets(), before));

        let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).stdin(Stdio::null()).output().unwrap().stdout;
        let listing = String::from_utf8(listing).unwrap();
        assert!(listing.contains("/dev/null") && !ours.iter().any(|socket| listing.contains(socket)), "{listing}");

        visitor.lane.send(1, host, payload(1, 5000).into(), 1, &patient()).unwrap();
        node.expect_payload(guest, 1, 5000);
    });
}

#[test]
fn a_forked_child_is_refused_an_endpoint_only_if_its_parent_had_one_open() {
    isolated((), |_, ()| {
        let node = Host::any().open(Driver::Caller);
        in_forked_child(|| {
            let mut lane = Engine::new().unwrap().lane(&Driver::Caller.config()).unwrap();
            let error = lane.open(&Host::any().endpoint()).unwrap_err();
            assert!(error.kind() == ErrorKind::Forked && error.to_string().contains("spawn"), "{error}");
            lane.open(&small_endpoint()).unwrap();
        });
        drop(node);
        let mut owner = Owner::start(Host::any());
        let ticket = owner.put(1, 5000);
        in_forked_child(|| {
            let mut node = Host::any().open(Driver::Worker);
            assert_payload(&node.get(&ticket).unwrap(), 1, 5000);
            visitor(&mut node);
        });
    });
}
