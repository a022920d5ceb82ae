//! Handles that stand for addresses on the network.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};
use spinlane::{ErrorKind, Path};
use spinlane_tests::*;

use crate::by_address::{self, *};
use crate::hosts::{ANY_PORT, Host};

on_both_drivers!(
    waiting_operations_share_one_connection_and_keep_their_order,
    a_dead_owner_fails_at_once_and_a_restarted_one_is_reached,
    a_waiting_operation_ends_alone,
    the_time_to_find_an_offer_starts_once_there_is_somebody_to_ask,
    a_silent_owner_fails_the_requests_that_limit_the_wait_for_an_offer,
    a_dial_outlasts_the_operation_that_began_it,
    disconnecting_and_closing_end_what_waits,
    a_thousand_dead_addresses_hold_up_no_live_one,
    a_connect_need_not_wait_for_a_listener,
    the_scheme_chooses_the_transport,
    an_endpoint_without_nixl_reaches_auto_on_its_own_host,
    a_connect_without_nixl_does_not_wait_for_a_listener,
    an_owner_that_answers_late_is_silent_no_longer,
    a_waiting_connect_reaches_the_successor_of_an_owner_that_dies_in_the_handshake,
    an_owner_that_dies_after_its_answer_is_not_taken_for_another_host,
);

pub fn any_address() -> String {
    ANY_PORT.into()
}

pub fn node_at(driver: Driver, address: &str) -> Node {
    Host::at(address).open(driver)
}

/// A port at which nothing listens, and a socket that keeps others from taking it.
fn closed_port() -> (u16, OwnedFd) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    (SocketAddr::try_from(net::getsockname(&socket).unwrap()).unwrap().port(), socket)
}

#[test]
fn a_death_that_only_the_heartbeats_have_met_fails_nothing() {
    a_death_that_the_lane_has_not_seen_fails_nothing(Duration::from_secs(3));
}

fn a_thousand_dead_addresses_hold_up_no_live_one(driver: Driver) {
    let (port, _held) = closed_port();
    let on_loopback = |index| format!("nixl://127.0.{}.{}:{port}", index / 250, 1 + index % 250);
    dead_addresses_hold_up_no_live_one(driver, &Vec::from_iter((0..1000).map(on_loopback)));
}

fn a_connect_need_not_wait_for_a_listener(driver: Driver) {
    let (port, _held) = closed_port();
    by_address::a_connect_need_not_wait_for_a_listener(driver, &format!("auto://127.0.0.1:{port}"));
}

fn the_scheme_chooses_the_transport(driver: Driver) {
    let mut reader = Side::reader(driver);
    for (seed, address, path) in [(1, ANY_PORT, Path::NixlStaged), (2, "auto://127.0.0.1:0", Path::HostSlot)] {
        let owner = Prefiller::start(address, seed);
        let peer = reader.peer_at(&owner.address);
        reader.pull(1, peer, &patient());
        assert_eq!(reader.expect_blocks(1, seed).path, Some(path));
    }
}

fn an_endpoint_without_nixl_reaches_auto_on_its_own_host(driver: Driver) {
    let new_reader = || Side::new(Node::open(driver), 0);
    let (mut reader, owner) = (new_reader(), Prefiller::start("auto://127.0.0.1:0", 1));
    let peer = reader.peer_at(&owner.address);
    reader.pull(1, peer, &patient());
    assert_eq!(reader.expect_blocks(1, 1).path, Some(Path::HostSlot));
    reader.node.lane.connect_blocking(reader.node.endpoint, &owner.address, &patient()).unwrap();

    let (port, _held) = closed_port();
    let dead = reader.peer_at(&format!("auto://127.0.0.1:{port}"));
    reader.pull(2, dead, &patient());
    reader.expect_failure(2, ErrorKind::Unreachable, "nothing listens");
    let Node { lane, endpoint, .. } = &mut reader.node;
    let refusals = [
        lane.peer_at(*endpoint, &owner.address.replace("auto:", "nixl:")),
        lane.connect_blocking(*endpoint, &owner.address, &patient().path(Path::Nixl)),
    ];
    assert_eq!(refusals.map(|refusal| refusal.unwrap_err().kind()), [ErrorKind::Unavailable; 2]);
    check_silent_owner(new_reader(), "auto://127.0.0.1:0");
}

fn a_connect_without_nixl_does_not_wait_for_a_listener(driver: Driver) {
    let ((port, _held), mut node) = (closed_port(), Node::open(driver));
    for (host, options) in [("127.0.0.1", patient()), ("localhost", patient().wait_for_listener(false))] {
        let address = format!("auto://{host}:{port}");
        let error = node.lane.connect_blocking(node.endpoint, &address, &options).unwrap_err();
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::Unavailable && text.contains(&address) && text.contains("NIXL"), "{error}");
    }
}

/// Passes handshakes over TCP on to owners, at the pace of the test.
struct Proxy {
    listener: TcpListener,
    address: String,
}

impl Proxy {
    const GREETING_BYTES: usize = 22;
    const REQUEST_BYTES: usize = 54;

    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { address: format!("auto://{}", listener.local_addr().unwrap()), listener }
    }

    /// Takes the reader's next call as far as the owner's reply, which is returned and not passed on.
    fn hold_reply(&self, reader: &mut Node, owner: &Prefiller) -> (TcpStream, Vec<u8>) {
        let mut caller = None;
        reader.drive_until("the reader calls", |_| {
            caller = self.listener.accept().ok();
            caller.is_some()
        });
        let mut caller = caller.unwrap().0;
        let mut callee = TcpStream::connect(owner.address.trim_start_matches("auto://")).unwrap();
        let (mut greeting, mut request, mut reply) = ([0; Self::GREETING_BYTES], [0; Self::REQUEST_BYTES], Vec::new());
        callee.read_exact(&mut greeting).unwrap();
        caller.write_all(&greeting).unwrap();
        caller.read_exact(&mut request).unwrap();
        callee.write_all(&request).unwrap();
        callee.read_to_end(&mut reply).unwrap();
        (caller, reply)
    }

    fn pass_on(&self, reader: &mut Node, owner: &Prefiller) {
        let (mut caller, reply) = self.hold_reply(reader, owner);
        caller.write_all(&reply).unwrap();
    }
}

fn owner_on_this_host(seed: u64) -> Prefiller {
    Prefiller::start("auto://127.0.0.1:0", seed)
}

fn an_owner_that_answers_late_is_silent_no_longer(driver: Driver) {
    let (mut reader, owner, proxy) = (Side::reader(driver), owner_on_this_host(1), Proxy::new());
    let (peer, at_once) = (reader.peer_at(&proxy.address), patient().offer_timeout(Duration::ZERO));
    reader.pull(1, peer, &at_once);
    reader.expect_failure(1, ErrorKind::TimedOut, &proxy.address);
    let (mut caller, reply) = proxy.hold_reply(&mut reader.node, &owner);
    reader.node.catch_up();
    reader.pull(2, peer, &at_once);
    // Once this one has timed out, the other's time to find an offer has passed too.
    reader.pull(3, peer, &hasty());
    reader.expect_failure(3, ErrorKind::TimedOut, &proxy.address);
    caller.write_all(&reply).unwrap();
    reader.expect_blocks(2, 1);
}

fn a_waiting_connect_reaches_the_successor_of_an_owner_that_dies_in_the_handshake(driver: Driver) {
    let (successor, proxy) = (owner_on_this_host(2), Proxy::new());
    // Each connection that waits at a Unix socket is listed under that socket's name.
    let has_caller = |owner: &Prefiller| {
        let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", owner.child.id())).unwrap();
        let files = Vec::from_iter(descriptors.filter_map(|entry| entry.ok()?.path().read_link().ok()));
        let name = sockets.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [.., inode, name] if name.starts_with("@spinlane/~") => {
                files.contains(&format!("socket:[{inode}]").into()).then_some(name)
            }
            _ => None,
        });
        // The listener, the reader's look at who listens, and its connection.
        name.is_some_and(|name| sockets.matches(name).count() >= 3)
    };
    for mut reader in [Node::open(driver), node_at(driver, ANY_PORT)] {
        let mut owner = owner_on_this_host(1);
        reader.lane.connect(1, reader.endpoint, &proxy.address, &patient()).unwrap();
        let (mut caller, reply) = proxy.hold_reply(&mut reader, &owner);
        owner.child.stop();
        caller.write_all(&reply).unwrap();
        reader.drive_until("the reader has connected to the owner's socket", |_| has_caller(&owner));
        owner.child.kill();
        proxy.pass_on(&mut reader, &successor);
        reader.success(1);
    }
}

fn an_owner_that_dies_after_its_answer_is_not_taken_for_another_host(driver: Driver) {
    let (mut reader, mut owner, proxy) = (Side::new(Node::open(driver), 0), owner_on_this_host(1), Proxy::new());
    let peer = reader.peer_at(&proxy.address);
    reader.pull(1, peer, &patient());
    let (mut caller, reply) = proxy.hold_reply(&mut reader.node, &owner);
    owner.child.kill();
    drop(proxy);
    caller.write_all(&reply).unwrap();
    reader.expect_failure(1, ErrorKind::Unreachable, "nothing listens");
}

/// Taking a handle looks nothing up and connects to nothing.
#[test]
fn an_address_has_one_handle() {
    let spellings: [&[&str]; 4] = [
        &["nixl://localhost:7", " NIXL://LocalHost:007/ "],
        &["nixl://localhost:8"],
        &["auto://localhost:7"],
        &["nixl://[::1]:7", "nixl://[0:0:0:0:0:0:0:0001]:7"],
    ];
    assert_one_handle_for_each(&mut Side::reader(Driver::Caller), &spellings);
}
