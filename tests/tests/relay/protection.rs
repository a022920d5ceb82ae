//! Who may connect, and what an admitted peer may write.

use std::os::fd::AsFd;

use rustix::fs::{FallocateFlags, fallocate, ftruncate};
use rustix::mm::{MprotectFlags, mprotect};
use spinlane::{Buffer, Device, ErrorKind};
use spinlane_ring::segment::{Access, Segment};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::impostor::{Impostor, WANT_REGION, packet};

on_both_drivers!(
    a_loan_cannot_be_made_writable,
    a_peer_can_write_nothing_but_the_claims,
    #[ignore = "needs root"]
    another_user_needs_the_consent_of_both_sides,
    #[ignore = "needs root"]
    an_allowed_user_reaches_a_socket_file,
);

fn a_loan_cannot_be_made_writable(driver: Driver) {
    let (mut node, peer, child) = pair(driver, (), |node, peer, _, ()| {
        for _ in 0..3 {
            let loan = borrow(node, peer);
            let page = loan.as_ptr().map_addr(|address| address & !(rustix::param::page_size() - 1));
            // SAFETY: the call changes no contents, and nothing writes there if it succeeds.
            let result = unsafe { mprotect(page.cast_mut().cast(), 1, MprotectFlags::READ | MprotectFlags::WRITE) };
            assert_eq!(result, Err(rustix::io::Errno::ACCESS));
        }
    });
    let memfd =
        rustix::fs::memfd_create("adopted", rustix::fs::MemfdFlags::ALLOW_SEALING | rustix::fs::MemfdFlags::CLOEXEC)
            .unwrap();
    ftruncate(&memfd, 5000).unwrap();
    // SAFETY: nothing else has the memfd.
    let adopted = unsafe { Buffer::from_fd(memfd, 5000, Device::Cpu) }.unwrap();
    for buffer in [reserved(&mut node, 1, 5000), shareable(1, 5000), adopted] {
        node.lane.publish(1, peer, buffer, 1, &patient()).unwrap();
        node.success(1);
    }
    node.finish(child);
}

fn a_peer_can_write_nothing_but_the_claims(driver: Driver) {
    let mut node = Node::open(driver);
    let (impostor, peer) = Impostor::join(&mut node);
    node.lane.publish(1, peer, shareable(1, 5000), 1, &FOREVER).unwrap();
    node.catch_up();
    impostor.send(&packet(WANT_REGION, &[impostor.region_in_frame(0)]), &[]);
    let region = impostor.receive().1.remove(0);

    let [descriptors, claims, pool, link] = &impostor.theirs[..] else { panic!("{:?}", impostor.theirs) };
    for fd in [descriptors, pool, link, &region] {
        assert!(Segment::join(fd.as_fd(), 4096, Access::Read).is_ok());
        assert!(Segment::join(fd.as_fd(), 4096, Access::ReadWrite).is_err());
        assert!(rustix::io::pwrite(fd, b"x", 0).is_err());
        assert!(fallocate(fd, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 4096).is_err());
    }
    // The owner would crash if any of them shrank.
    for fd in [descriptors, claims, pool, link, &region] {
        assert!(ftruncate(fd, 0).is_err());
    }
}

/// A child of another user that connects to `address` and, if it is let in, runs [`echo`].
fn visit_as_nobody(driver: Driver, address: &str, trusts_root: bool) -> Child {
    Child::spawn((driver, address.to_owned(), trusts_root), |parent, (driver, address, trusts_root)| {
        become_user(NOBODY);
        let config = if trusts_root { small_endpoint().allow_user(0) } else { small_endpoint() };
        let mut node = Node::with(&driver.config(), &config);
        let connected = node.lane.connect_blocking(node.endpoint, &address, &patient());
        parent.tell(connected.as_ref().map(drop).map_err(spinlane::Error::kind));
        match connected {
            Ok(peer) => echo(&mut node, peer, parent, ()),
            refused => {
                assert_fails(refused, ErrorKind::PermissionDenied, &["user"]);
                assert_eq!(procfs::mappings(std::process::id(), "spinlane-pool").len(), 1, "only its own pool");
            }
        }
    })
}

fn another_user_needs_the_consent_of_both_sides(driver: Driver) {
    for (allowed_user, trusts_root) in [(NOBODY - 1, true), (NOBODY, false), (NOBODY, true)] {
        let mut node = Node::with(&driver.config(), &small_endpoint().allow_user(allowed_user));
        let mut child = visit_as_nobody(driver, &node.address, trusts_root);
        if (allowed_user, trusts_root) == (NOBODY, true) {
            assert_eq!(child.hear::<Result<(), ErrorKind>>(), Ok(()));
            let peer = node.accept();
            assert_echoes(&mut node, peer, 1);
        } else {
            assert_eq!(child.hear::<Result<(), ErrorKind>>(), Err(ErrorKind::PermissionDenied));
            assert_eq!((node.refusal(), node.info().peers), (ErrorKind::PermissionDenied, 0));
            child.finish();
        }
    }
}

fn an_allowed_user_reaches_a_socket_file(driver: Driver) {
    use std::os::unix::fs::PermissionsExt;
    let scratch = Scratch::new();
    std::fs::set_permissions(&scratch.0, PermissionsExt::from_mode(0o755)).unwrap();
    let mut node = Node::with(&driver.config(), &small_endpoint().address(scratch.socket().1).allow_user(NOBODY));
    let _child = visit_as_nobody(driver, &node.address, true);
    let peer = node.accept();
    assert_echoes(&mut node, peer, 1);
}

#[test]
#[ignore = "needs root"]
fn two_unmapped_users_are_not_taken_for_one() {
    // The users of the two sides, and whether each allows the overflow user.
    for (listener, caller, expected) in [
        ((61_001, true), (61_002, false), Err(ErrorKind::PermissionDenied)),
        ((61_001, false), (61_002, true), Err(ErrorKind::PermissionDenied)),
        ((61_001, true), (61_002, true), Ok(())),
        ((61_001, false), (61_001, false), Ok(())),
    ] {
        let mut listener = Child::spawn(listener, |parent, account| {
            let mut node = node_of_nobody(account);
            parent.tell(node.address.clone());
            node.hear::<()>(parent);
        });
        let mut caller = Child::spawn((caller, listener.hear::<String>()), |parent, (account, address)| {
            let mut node = node_of_nobody(account);
            let connected = node.lane.connect_blocking(node.endpoint, &address, &patient());
            parent.tell(connected.map(drop).map_err(|error| error.kind()));
        });
        assert_eq!(caller.hear::<Result<(), ErrorKind>>(), expected);
    }
}

fn node_of_nobody((user_id, allows_nobody): (u32, bool)) -> Node {
    become_nobody_in_a_namespace(user_id);
    let config = if allows_nobody { small_endpoint().allow_user(OVERFLOW_USER) } else { small_endpoint() };
    Node::with(&Driver::Caller.config(), &config)
}
