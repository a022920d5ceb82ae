//! Handles that stand for addresses, on one host.

use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use spinlane::ErrorKind::{Full, InvalidArgument, PeerGone, Unreachable};
use spinlane::{EndpointConfig, LaneConfig, MemoryKind, Offer};
pub use spinlane_tests::node_at;
use spinlane_tests::*;

use crate::by_address::{self, *};
use crate::cache::{Cache, Geometry};

on_both_drivers!(
    waiting_operations_share_one_connection_and_keep_their_order,
    a_dead_owner_fails_at_once_and_a_restarted_one_is_reached,
    a_waiting_operation_ends_alone,
    the_time_to_find_an_offer_starts_once_there_is_somebody_to_ask,
    a_silent_owner_fails_the_requests_that_limit_the_wait_for_an_offer,
    a_dial_outlasts_the_operation_that_began_it,
    disconnecting_and_closing_end_what_waits,
    a_thousand_dead_addresses_hold_up_no_live_one,
    a_thousand_owners_each_answer_at_their_own_address,
    a_connect_need_not_wait_for_a_listener,
    an_operation_does_not_fail_with_a_dial_that_is_older,
    only_unused_addresses_are_forgotten,
    a_table_of_addresses_in_use_is_full,
    messages_need_a_connection,
);

const MAX_ADDRESSES: usize = 4096;

pub fn any_address() -> String {
    unique_address()
}

#[test]
fn a_death_in_unread_mail_fails_nothing() {
    a_death_that_the_lane_has_not_seen_fails_nothing(Duration::from_millis(500));
}

fn a_thousand_dead_addresses_hold_up_no_live_one(driver: Driver) {
    dead_addresses_hold_up_no_live_one(driver, &Vec::from_iter((0..1000).map(|_| unique_address())));
}

fn a_connect_need_not_wait_for_a_listener(driver: Driver) {
    by_address::a_connect_need_not_wait_for_a_listener(driver, &unique_address());
    by_address::a_connect_need_not_wait_for_a_listener(driver, &format!("shm:///{}/socket", unique_name()));
}

fn a_thousand_owners_each_answer_at_their_own_address(driver: Driver) {
    isolated(driver, |_, driver| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let (mut reader, mut addresses) = (Node::open(driver), Vec::new());
        let config = LaneConfig::new().worker_unpinned().max_operations(1).max_offers(250);
        let mut owners = [(); 4].map(|()| {
            let mut owner = Node::with(&config, &small_endpoint());
            let cache = Cache::new(&mut owner.lane, MemoryKind::Host, &Geometry::plain(1, 1, 100), 1);
            for _ in 0..250 {
                let endpoint = owner.lane.open(&EndpointConfig::new().pool_bytes(4096)).unwrap();
                let address = owner.lane.endpoint_info(endpoint).unwrap().address;
                // Each is the only one to have an offer under its address.
                owner
                    .lane
                    .offer(0, endpoint, address.as_bytes(), &Offer::new(&cache.handle, &[0]), &patient())
                    .unwrap();
                addresses.push(address);
            }
            (owner, cache)
        });
        for address in &addresses {
            let peer = reader.lane.peer_at(reader.endpoint, address).unwrap();
            reader.lane.renew(0, peer, address.as_bytes(), PATIENCE, &patient()).unwrap();
            reader.lane.release_lease(0, peer, address.as_bytes(), &patient()).unwrap();
        }
        (0..2000).for_each(|_| drop(reader.success(0)));
        owners.iter_mut().for_each(|(owner, _)| (0..250).for_each(|_| drop(owner.success(0))));
        assert_eq!(reader.info().peers, 1000);
    });
}

fn an_operation_does_not_fail_with_a_dial_that_is_older(driver: Driver) {
    let path = std::env::temp_dir().join(unique_name());
    let address = format!("shm://{}", path.display());
    let (mut reader, mut old) = (Side::reader(driver), Prefiller::start(&address, 1));
    let peer = reader.peer_at(&address);
    old.child.stop();
    reader.pull(1, peer, &patient());
    // The control thread dials in order, so after this one it has reached the old owner.
    let (endpoint, once) = (reader.node.endpoint, patient().wait_for_listener(false));
    reader.node.lane.connect_blocking(endpoint, &unique_address(), &once).unwrap_err();

    std::fs::remove_file(&path).unwrap();
    let _new = Prefiller::start(&address, 2);
    reader.pull(2, peer, &patient());
    reader.node.catch_up();
    old.child.kill();
    reader.expect_failure(1, Unreachable, &address);
    reader.expect_blocks(2, 2);
    std::fs::remove_file(&path).unwrap();
}

#[test]
fn an_address_has_one_handle_for_each_endpoint() {
    let mut reader = Side::reader(Driver::Caller);
    let spellings: [&[&str]; 4] = [
        &["shm://name", " SHM://name\n"],
        &["shm://Name"],
        &["shm:///name"],
        &["shm:///run/name", "shm:////run//name", "shm:///run/./name"],
    ];
    assert_one_handle_for_each(&mut reader, &spellings);
    let (first, lane) = (reader.peer_at("shm://name"), &mut reader.node.lane);
    let other = lane.open(&small_endpoint()).unwrap();
    assert_ne!(lane.peer_at(other, "shm://name").unwrap(), first);
    assert_refused(lane.peer_at(other, "name"), InvalidArgument, "is not an address");
    assert!(lane.peer_at(other, "nixl://127.0.0.1:1").unwrap_err().to_string().contains("NIXL"));
}

fn only_unused_addresses_are_forgotten(driver: Driver) {
    let mut reader = Side::reader(driver);
    let [linked, silent, mut dead] = [1, 2, 3].map(|seed| Prefiller::start(&any_address(), seed));
    let [linked_peer, silent_peer, dead_peer] = [&linked, &silent, &dead].map(|owner| reader.peer_at(&owner.address));
    reader.renew(1, linked_peer);
    reader.node.success(1);
    reader.renew(1, dead_peer);
    let connection = reader.node.success(1).peer.unwrap();
    dead.child.kill();
    reader.node.departure(connection);
    silent.child.stop();
    reader.pull(2, silent_peer, &patient());

    let recent = unique_address();
    let recent_peer = reader.peer_at(&recent);
    for _ in 0..3 * MAX_ADDRESSES {
        reader.peer_at(&unique_address());
        assert_eq!(reader.peer_at(&recent), recent_peer);
    }
    assert_eq!([&linked, &silent].map(|owner| reader.peer_at(&owner.address)), [linked_peer, silent_peer]);
    silent.child.resume();
    reader.expect_blocks(2, 2);

    // Its place has gone to another address, which the old handle must not reach.
    let _restarted = Prefiller::start(&dead.address, 4);
    reader.pull(3, dead_peer, &patient());
    reader.expect_failure(3, PeerGone, "call peer_at again");
    let new_peer = reader.peer_at(&dead.address);
    reader.pull(4, new_peer, &patient());
    reader.node.lane.disconnect(dead_peer).unwrap();
    reader.expect_blocks(4, 4);
}

fn a_table_of_addresses_in_use_is_full(driver: Driver) {
    let mut reader = Side::new(Node::with(&driver.config().max_operations(MAX_ADDRESSES), &small_endpoint()), 0);
    for _ in 0..2 {
        for _ in 0..MAX_ADDRESSES {
            let peer = reader.peer_at(&unique_address());
            reader.renew(1, peer);
        }
        assert_refused(reader.node.lane.peer_at(reader.node.endpoint, &unique_address()), Full, "4096");
        (0..MAX_ADDRESSES).for_each(|_| reader.expect_failure(1, Unreachable, "nothing listens"));
    }
}

fn messages_need_a_connection(driver: Driver) {
    let (mut reader, mut owner) = (Side::reader(driver), Node::open(Driver::Worker));
    let (peer, lane) = (reader.peer_at(&owner.address), &mut reader.node.lane);
    assert_refused(lane.send_blocking(peer, b"hello", 0, &patient()), InvalidArgument, "use connect");
    assert_refused(lane.recv_blocking(peer, &mut [], &patient()), InvalidArgument, "use connect");

    // The connection that a request makes is one like any other.
    reader.renew(1, peer);
    let (ours, theirs) = (reader.node.accept(), owner.accept());
    owner.lane.send(1, theirs, payload(1, 100).into(), 1, &patient()).unwrap();
    reader.node.expect_payload(ours, 1, 100);
}
