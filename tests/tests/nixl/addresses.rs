//! Handles that stand for addresses on the network.

use std::net::SocketAddr;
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
