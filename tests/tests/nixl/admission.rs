//! Who gets in: late listeners, tokens and metadata. Whoever is turned away harms no other peer.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use spinlane::{ErrorKind, LaneConfig, Options, Path, Peer};
use spinlane_tests::*;

use crate::hosts::{Host, Owner};

fn with_token(driver: Driver, token: &str) -> Node {
    Node::with(&driver.config(), &Host::any().endpoint().nixl(Host::any().nixl().token(token)))
}

/// `sender` is on a worker.
#[track_caller]
fn assert_flows(sender: &mut Node, to: Peer, receiver: &mut Node) {
    sender.lane.send(0, to, payload(1, 50_000).into(), 1, &patient()).unwrap();
    receiver.expect_payload(receiver.endpoint, 1, 50_000);
    sender.success(0);
}

#[test]
fn a_sender_waits_for_a_receiver_that_starts_late() {
    // No other test uses this address, so none takes the port in between.
    let address = Host::at("nixl://127.0.0.103:0").open(Driver::Caller).address;
    let mut sender = Host::any().open(Driver::Worker);
    let error = sender.lane.connect_blocking(sender.endpoint, &address, &hasty()).unwrap_err();
    assert!(error.kind() == ErrorKind::TimedOut && error.to_string().contains(&address), "{error}");
    sender.lane.connect(1, sender.endpoint, &address, &patient()).unwrap();
    let start = Instant::now();
    sender.drive_until("it has tried a few times", |_| start.elapsed() > Duration::from_millis(200));
    assert!(sender.unread.is_empty());
    let mut receiver = Host::at(&address).open(Driver::Caller);
    let peer = sender.success(1).peer.unwrap();
    assert_flows(&mut sender, peer, &mut receiver);
}

#[test]
fn a_wrong_token_is_refused_by_name() {
    let (mut listener, mut friend) = (with_token(Driver::Caller, "right"), with_token(Driver::Worker, "right"));
    let peer = friend.connect(&listener.address);
    let ticket = listener.lane.put_blocking(listener.endpoint, b"secret", &patient()).unwrap();
    for token in ["wrong", ""] {
        let mut stranger = with_token(Driver::Caller, token);
        let error = stranger.lane.connect_blocking(stranger.endpoint, &listener.address, &patient()).unwrap_err();
        assert!(error.kind() == ErrorKind::PermissionDenied && error.to_string().contains("token"), "{error}");
        assert_eq!(stranger.get(&ticket), Err(ErrorKind::PermissionDenied));
        assert_eq!([listener.refusal(), listener.refusal()], [ErrorKind::PermissionDenied; 2]);
        // Nor does a caller that has a token trust a listener that lacks it.
        let error = friend.lane.connect_blocking(friend.endpoint, &stranger.address, &patient()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        assert_flows(&mut friend, peer, &mut listener);
    }
    assert_eq!(listener.info().peers, 1);
}

#[test]
fn the_listener_keeps_to_its_address_and_outlasts_other_programs() {
    let mut listener = Host::at("nixl://127.0.0.104:0").open(Driver::Caller);
    let place = listener.address.trim_start_matches("nixl://").to_owned();
    // The port is free at another address only if the listener has not taken them all.
    drop(std::net::TcpListener::bind(place.replace(".104:", ".105:")).unwrap());
    let _silent = TcpStream::connect(&place).unwrap();
    let mut browser = TcpStream::connect(&place).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(listener.refusal(), ErrorKind::Protocol);
    let mut answer = Vec::new();
    // It may end with a reset.
    let _ = browser.read_to_end(&mut answer);
    assert!(answer.len() <= 22, "more than a greeting came: {answer:?}");
    let mut friend = Host::any().open(Driver::Worker);
    let peer = friend.connect(&listener.address);
    assert_flows(&mut friend, peer, &mut listener);
}

#[test]
fn damaged_metadata_is_refused_by_name() {
    let (mut owner, mut caller) = (Host::any().open(Driver::Caller), Host::any().open(Driver::Worker));
    let (metadata, by_nixl) = (owner.lane.metadata(owner.endpoint).unwrap(), patient().path(Path::Nixl));
    let peer = caller.lane.connect_by_metadata_blocking(caller.endpoint, &metadata, &by_nixl).unwrap();
    for index in 0..metadata.len() {
        let mut flipped = metadata.clone();
        flipped[index] ^= 1 << (index % 8);
        for damaged in [&flipped[..], &metadata[..index]] {
            let error = caller.lane.connect_by_metadata(1, caller.endpoint, damaged, &by_nixl).unwrap_err();
            let is_clear = matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Incompatible);
            assert!(is_clear && error.to_string().contains("metadata"), "byte {index}: {error}");
        }
    }
    assert_flows(&mut caller, peer, &mut owner);
}

#[test]
fn the_metadata_of_an_endpoint_that_is_gone_fails_in_bounded_time() {
    let (mut caller, mut other) = (Host::any().impatient().open(Driver::Caller), Owner::start(Host::any()));
    other.assert_reachable(&mut caller, 1);
    let mut gone = Node::with(&LaneConfig::new(), &Host::any().endpoint());
    let metadata = gone.lane.metadata(gone.endpoint).unwrap();
    drop(gone);
    let error = caller.lane.connect_by_metadata_blocking(caller.endpoint, &metadata, &Options::new()).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::PeerGone), "{error}");
    other.assert_reachable(&mut caller, 2);
}

#[test]
fn the_environment_gives_the_default_token_and_every_source_is_trimmed() {
    isolated((), |_, ()| {
        // SAFETY: there is one thread.
        unsafe { std::env::set_var("SPINLANE_TOKEN", " right\n") };
        let file = std::env::temp_dir().join(unique_name());
        std::fs::write(&file, "\u{feff}right\r\n").unwrap();
        let (nixl, listener) = (Host::any().nixl(), Host::any().open(Driver::Worker));
        let from_file = nixl.clone().token_file(&file).unwrap();
        std::fs::remove_file(&file).unwrap();
        let connect = |nixl| {
            let mut caller = Node::with(&LaneConfig::new(), &small_endpoint().nixl(nixl));
            caller.lane.connect_blocking(caller.endpoint, &listener.address, &patient()).err().map(|error| error.kind())
        };
        for nixl in [nixl.clone(), nixl.clone().token("right"), nixl.clone().token("right\t"), from_file] {
            assert_eq!(connect(nixl), None);
        }
        for token in ["", "\n", "wrong\n"] {
            assert_eq!(connect(nixl.clone().token(token)), Some(ErrorKind::PermissionDenied));
        }
    });
}

#[test]
fn a_blank_variable_is_not_taken_for_no_token() {
    isolated((), |_, ()| {
        // SAFETY: there is one thread.
        unsafe { std::env::set_var("SPINLANE_TOKEN", "\n") };
        let error = Node::open(Driver::Caller).lane.open(&Host::any().endpoint()).unwrap_err();
        assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::InvalidArgument, "SPINLANE_TOKEN is empty"));
    });
}
