//! Names and socket files.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};

use spinlane::ErrorKind;
use spinlane_tests::*;

use crate::fixtures::*;

on_both_drivers!(
    a_name_in_use_is_refused_and_its_owner_is_unharmed,
    an_address_is_free_as_soon_as_it_is_closed,
    a_socket_file_carries_traffic_and_is_removed,
    a_stale_socket_file_is_replaced,
);

fn a_name_in_use_is_refused_and_its_owner_is_unharmed(driver: Driver) {
    let scratch = Scratch::new();
    for address in [unique_address(), scratch.socket().1] {
        let mut node = node_at(driver, &address);
        isolated((driver, address), |_, (driver, address)| {
            let opened = Node::open(driver).lane.open(&small_endpoint().address(&address));
            assert_fails(opened, ErrorKind::AddressInUse, &[&address, "another name"]);
        });
        assert_serves_newcomer(&mut node);
    }
}

fn an_address_is_free_as_soon_as_it_is_closed(driver: Driver) {
    // Here a child that another test is spawning would have the socket until it executes.
    isolated(driver, |_, driver| {
        let (address, mut node) = (unique_address(), Node::open(driver));
        let config = small_endpoint().pool_bytes(4096).address(&address);
        // More often than a lane has places for endpoints, and with no poll.
        for _ in 0..300 {
            let endpoint = node.lane.open(&config).unwrap();
            node.lane.close(endpoint).unwrap();
        }
        (0..10).for_each(|_| drop(node_at(driver, &address)));
    });
}

fn a_socket_file_carries_traffic_and_is_removed(driver: Driver) {
    let scratch = Scratch::new();
    let (path, address) = scratch.socket();
    let mut node = node_at(driver, &address);
    let file = path.metadata().unwrap();
    assert!(file.file_type().is_socket());
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
    assert_serves_newcomer(&mut node);
    let (_, ticket) = put(&mut node, 1, 1000, &patient());
    assert_eq!(Reader::spawn(driver).get(&mut node, ticket, 1), Ok(()));
    drop(node);
    assert_eq!(scratch.0.path().read_dir().unwrap().count(), 0);
}

fn a_stale_socket_file_is_replaced(driver: Driver) {
    let scratch = Scratch::new();
    let (path, address) = scratch.socket();
    let mut child = Child::spawn((driver, address.clone()), |parent, (driver, address)| {
        let _node = node_at(driver, &address);
        parent.tell(());
        parent.hear::<()>();
    });
    child.hear::<()>();
    child.kill();
    assert!(path.exists());
    assert_serves_newcomer(&mut node_at(driver, &address));
}

#[test]
fn a_file_that_is_no_socket_is_never_replaced() {
    let scratch = Scratch::new();
    let (path, address) = scratch.socket();
    std::fs::write(&path, "precious").unwrap();
    let mut node = Node::open(Driver::Caller);
    assert_fails(node.lane.open(&small_endpoint().address(&address)), ErrorKind::AddressInUse, &[&address]);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "precious");

    let nowhere = format!("shm://{}/missing/socket", scratch.0.path().display());
    assert_fails(node.lane.open(&small_endpoint().address(&nowhere)), ErrorKind::System, &[&nowhere, "No such"]);
}

#[test]
fn ordinary_variations_of_a_name_work() {
    let mut reader = Reader::spawn(Driver::Caller);
    for name in [format!("{} é 名/x", unique_name()), format!("{:x<98}", unique_name())] {
        let mut node = node_at(Driver::Caller, &format!(" SHM://{name}\n"));
        assert_eq!(node.address, format!("shm://{name}"));
        Node::open(Driver::Caller).connect(&format!("Shm://{name} "));
        let (_, ticket) = put(&mut node, 1, 8, &patient());
        assert_eq!(reader.get(&mut node, ticket, 1), Ok(()));
    }
}

#[test]
fn a_bad_address_is_explained() {
    let mut node = Node::open(Driver::Caller);
    for (address, words) in [
        (String::new(), "shm://NAME"),
        ("shm://".into(), "shm://NAME"),
        ("name".into(), "shm://NAME"),
        ("shm:é".into(), "shm://NAME"),
        ("shm://red\x1b[31m".into(), "red\\u{1b}[31m"),
        ("shm://a\0b".into(), "control character"),
        (format!("shm://{}", "n".repeat(99)), "limit is 98"),
        (format!("shm:///{}", "p".repeat(107)), "limit is 107"),
    ] {
        assert_fails(node.lane.open(&small_endpoint().address(&address)), ErrorKind::InvalidArgument, &[words]);
        assert_fails(node.lane.connect(1, node.endpoint, &address, &FOREVER), ErrorKind::InvalidArgument, &[words]);
    }
}
