//! Two hosts with a real link between them, which is cut and mended. `tools/test` runs these where
//! it can make network namespaces.

use std::time::{Duration, Instant};

use spinlane::{ErrorKind, Options, Path};
use spinlane_tests::network::{FAR_HOST, NEAR_HOST, Network};
use spinlane_tests::*;

use crate::hosts::{Host, LONG_BYTES, Owner, await_first_byte, long_message, registered};

/// The near host and the far one, which would use shared memory if they could.
fn hosts(network: &Network) -> [Host; 2] {
    [NEAR_HOST, FAR_HOST].map(|host| Host::at(&format!("auto://{host}:7700")).in_namespace(network.far_host()))
}

/// Cuts the link in the middle of a get, which has the token 1.
fn cut_mid_transfer(network: &Network, reader: &mut Node, owner: &mut Owner) {
    let destination = registered(reader, LONG_BYTES);
    let start = destination.as_ptr();
    reader.lane.get(1, reader.endpoint, &owner.put_long(), destination, &patient()).unwrap();
    await_first_byte(reader, start);
    network.cut();
    assert!(network.received_bytes() < LONG_BYTES as u64);
}

#[test]
#[ignore = "needs network namespaces"]
fn a_brief_cut_only_delays_a_transfer() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let [near, far] = hosts(&network);
        let (mut owner, mut reader) = (Owner::start(far), near.open(Driver::Caller));
        cut_mid_transfer(&network, &mut reader, &mut owner);
        let start = Instant::now();
        reader.drive_until("a moment has passed", |_| start.elapsed() > Duration::from_millis(500));
        network.heal();
        let completion = reader.completion(1);
        assert!(received(&completion) == long_message() && completion.path == Some(Path::Nixl));
        assert!(network.received_bytes() > LONG_BYTES as u64);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn an_endpoint_without_nixl_does_not_call_another_host() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let [_, far] = hosts(&network);
        let (owner, mut reader) = (Owner::start(far), Node::open(Driver::Caller));
        // A call would now wait for its time-out.
        network.cut();
        let error = reader.lane.connect_blocking(reader.endpoint, &owner.address, &patient()).unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("another host"), "{error}");
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn a_partition_ends_in_errors_and_heals() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let [near, far] = hosts(&network).map(Host::impatient);
        let (mut owner, mut reader) = (Owner::start(far), near.open(Driver::Caller));
        cut_mid_transfer(&network, &mut reader, &mut owner);
        let peer = reader.accept();
        reader.lane.send(2, peer, vec![1; QUOTA_BYTES].into(), 0, &patient()).unwrap();
        let [get, send] = [1, 2].map(|token| reader.completion(token));
        assert_eq!((get.status, get.held, send.status), (Err(ErrorKind::PeerGone), true, Err(ErrorKind::PeerGone)));
        assert_eq!(reader.departure(peer), ErrorKind::PeerGone);
        reader.await_credit(0);
        let brief = Options::new().timeout(Duration::from_millis(300));
        let error = reader.lane.connect_blocking(reader.endpoint, &owner.address, &brief).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);

        network.heal();
        reader.connect(&owner.address);
        owner.assert_reachable(&mut reader, 3);
        assert!(reader.released(1).is_some());
        owner.assert_reachable(&mut reader, 4);
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn a_link_that_stays_cut_gives_a_held_buffer_back() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let [near, far] = hosts(&network).map(Host::impatient);
        let (mut owner, mut reader) = (Owner::start(far), near.open(Driver::Caller));
        cut_mid_transfer(&network, &mut reader, &mut owner);
        assert!(reader.completion(1).held && reader.released(1).is_some());
        network.heal();
        reader.connect(&owner.address);
        owner.assert_reachable(&mut reader, 2);
    });
}

#[test]
#[ignore = "needs to make namespaces"]
fn an_unusable_dev_shm_is_done_without_or_named() {
    for options in ["ro", "size=32m"] {
        isolated(options.to_owned(), |_, options| {
            let _private_mounts = Network::enter();
            let mut mount = std::process::Command::new("mount");
            assert!(mount.args(["-t", "tmpfs", "-o", &options, "none", "/dev/shm"]).status().unwrap().success());
            std::fs::write("/dev/shm/filling", vec![1; 33 << 20]).unwrap_err();
            let nixl = spinlane::NixlConfig::new().parameter("UCX_NET_DEVICES", "lo");
            let config = small_endpoint().address(crate::hosts::ANY_PORT);
            let [mut writer, mut reader] =
                [(); 2].map(|()| Node::with(&Driver::Worker.config(), &config.clone().nixl(nixl.clone())));
            let ticket = writer.lane.put_blocking(writer.endpoint, &payload(1, 5000), &patient()).unwrap();
            assert_payload(&reader.get(&ticket).unwrap(), 1, 5000);

            // A UCX of today does without a full one by itself.
            let insistent = config.nixl(nixl.parameter("UCX_TLS", "all"));
            match Node::open(Driver::Caller).lane.open(&insistent) {
                Ok(_) => assert_ne!(options, "ro"),
                Err(error) => assert!(error.to_string().contains("/dev/shm"), "{error}"),
            }
        });
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn a_listener_on_every_address_gives_out_one_that_peers_reach() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let mut reader = hosts(&network)[0].open(Driver::Caller);
        for wildcard in ["0.0.0.0", "[::]"] {
            let mut owner = Owner::start(Host::at(&format!("nixl://{wildcard}:7700")).in_namespace(network.far_host()));
            assert_eq!(owner.address, format!("nixl://{FAR_HOST}:7700"));
            owner.assert_reachable(&mut reader, 1);
        }
    });
}

/// No name server can be reached from that network.
#[test]
#[ignore = "needs network namespaces"]
fn a_host_that_does_not_resolve_is_named_by_a_get_and_a_connect() {
    isolated((), |_, ()| {
        let network = Network::enter();
        let [near, _] = hosts(&network);
        let config = near.endpoint().nixl(near.nixl().advertise("prefill-0.invalid"));
        let mut owner = Node::with(&Driver::Worker.config(), &config);
        let ticket = owner.lane.put_blocking(owner.endpoint, b"unread", &patient()).unwrap();
        let mut reader = Node::with(&Driver::Caller.config(), &small_endpoint().nixl(near.nixl()));
        let (address, options) = ("nixl://prefill-0.invalid:7700", Options::new().timeout(Duration::from_secs(2)));
        reader.lane.get(1, reader.endpoint, &ticket, vec![0; 6].into(), &patient().path(Path::NixlStaged)).unwrap();
        reader.lane.connect(2, reader.endpoint, address, &options).unwrap();
        for (token, kind) in [(1, ErrorKind::Unreachable), (2, ErrorKind::TimedOut)] {
            let error = reader.completion(token).error().unwrap();
            assert!(error.kind() == kind && error.to_string().contains("cannot resolve prefill-0.invalid"), "{error}");
        }
    });
}
