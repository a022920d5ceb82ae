//! Tickets and the channel over NIXL: every size, by every path.

use spinlane::{Buffer, DType, EndpointConfig, ErrorKind, Label, Path, TensorInfo};
use spinlane_tests::*;

use crate::hosts::{Host, registered, visitor};

on_both_drivers!(
    a_get_reports_whether_it_was_staged,
    the_channel_carries_every_size_in_order,
    a_ticket_works_once_and_can_be_declined,
    registered_memory_is_sent_from_where_it_lies,
);

const SIZES: [usize; 8] = [0, 1, 192, 193, 4096, 4097, 100_001, POOL_BYTES];

fn a_get_reports_whether_it_was_staged(driver: Driver) {
    let (mut owner, mut reader) = (Host::any().open(Driver::Worker), Host::any().open(driver));
    let mut direct = registered(&mut reader, POOL_BYTES);
    for (seed, len) in (0..).zip(SIZES) {
        // This ticket is handed over before the copy, and the next one after it.
        let (_, ticket) = owner.lane.put(seed, owner.endpoint, payload(seed, len).into(), &patient()).unwrap();
        reader.lane.get(seed, reader.endpoint, &ticket, direct, &patient()).unwrap();
        let completion = reader.success(seed);
        assert_payload(received(&completion), seed, len);
        assert_eq!((completion.path, owner.success(seed).len), (Some(Path::Nixl), len));
        direct = completion.buffer.unwrap();

        let ticket = owner.lane.put_blocking(owner.endpoint, &payload(!seed, len), &patient()).unwrap();
        let mut bytes = vec![0; len];
        let completion = reader.lane.get_blocking(reader.endpoint, &ticket, &mut bytes, &patient()).unwrap();
        assert_payload(&bytes, !seed, len);
        assert_eq!(completion.path, Some(Path::NixlStaged));
    }
    owner.await_credit(0);
}

fn the_channel_carries_every_size_in_order(driver: Driver) {
    let mut reader = Host::any().open(driver);
    let mut sender = Host::any().open(Driver::Worker);
    let peer = sender.connect(&reader.address);
    let sizes = || (0..).zip(SIZES.into_iter().chain([3 * POOL_BYTES + 1]).cycle().take(18));
    for (seed, len) in sizes() {
        let tensor = TensorInfo::new(DType::U8, &[len as u64]).unwrap();
        sender.lane.send(seed, peer, payload(seed, len).into(), Label::from(seed).tensor(tensor), &patient()).unwrap();
    }
    let mut direct = Some(registered(&mut reader, 4 * POOL_BYTES));
    for (seed, len) in sizes() {
        let destination = direct.take_if(|_| seed % 2 == 0).unwrap_or_else(|| vec![0; len].into());
        reader.lane.recv(seed, reader.endpoint, destination, &patient()).unwrap();
        let completion = reader.success(seed);
        assert_payload(received(&completion), seed, len);
        assert_eq!((completion.tag, completion.tensor.unwrap().size_bytes()), (seed, len as u64));
        direct = direct.or(completion.buffer);
        sender.success(seed);
    }
    sender.await_credit(0);
}

fn a_ticket_works_once_and_can_be_declined(driver: Driver) {
    let mut owner = Host::any().open(Driver::Worker);
    let (mut first, mut second) = (Host::any().open(driver), Host::any().open(driver));
    let ticket = owner.lane.put_blocking(owner.endpoint, &payload(1, 5000), &patient()).unwrap();
    assert_payload(&first.get(&ticket).unwrap(), 1, 5000);
    // The same place now has another message.
    owner.await_credit(0);
    let (_, next) = owner.lane.put(2, owner.endpoint, payload(2, 5000).into(), &patient()).unwrap();
    assert_eq!((first.get(&ticket), second.get(&ticket)), (Err(ErrorKind::Stale), Err(ErrorKind::Stale)));
    second.lane.decline_blocking(second.endpoint, &next, &patient()).unwrap();
    assert_eq!(owner.completion(2).status, Err(ErrorKind::Declined));
    assert_eq!(first.get(&next), Err(ErrorKind::Stale));
}

fn registered_memory_is_sent_from_where_it_lies(driver: Driver) {
    let mut memory = payload(3, 5 * POOL_BYTES);
    let mut reader = Host::any().open(driver);
    let (mut sender, peer, _) = visitor(&mut reader);
    let (pointer, len, device) = (memory.as_mut_ptr(), memory.len(), spinlane::Device::Cpu);
    // SAFETY: the memory outlives the sender, and nothing writes it.
    let source = || unsafe { Buffer::from_raw(pointer, len, device) };
    let refused = sender.lane.publish_ticket(1, sender.endpoint, source(), &patient()).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::PathUnavailable);
    // SAFETY: as above.
    unsafe { sender.lane.register_memory(sender.endpoint, pointer, len, device) }.unwrap();

    sender.lane.send(1, peer, source(), 3, &patient()).unwrap();
    reader.expect_payload(reader.endpoint, 3, len);
    assert_eq!(sender.success(1).path, Some(Path::Nixl));
    let (_, ticket) = sender.lane.publish_ticket(2, sender.endpoint, source(), &patient()).unwrap();
    assert_payload(&reader.get(&ticket).unwrap(), 3, len);
    assert_eq!(sender.success(2).path, Some(Path::Nixl));
}

#[test]
fn a_message_that_cannot_go_as_asked_stays_readable() {
    let mut reader = Host::any().open(Driver::Caller);
    let (mut sender, peer, from) = visitor(&mut reader);
    sender.lane.send(1, peer, payload(1, 5000).into(), 1, &patient()).unwrap();
    let direct = patient().path(Path::Nixl);
    let failures = [
        reader.lane.borrow_blocking(from, &patient()),
        reader.lane.recv_blocking(from, &mut vec![0; 5000], &direct),
        reader.lane.recv_blocking(from, &mut vec![0; 4999], &patient()),
    ];
    let kinds = failures.map(|failure| failure.unwrap_err().kind());
    assert_eq!(kinds, [ErrorKind::PathUnavailable, ErrorKind::PathUnavailable, ErrorKind::TooSmall]);
    reader.expect_payload(from, 1, 5000);
}

#[test]
fn a_send_that_times_out_is_taken_back() {
    let mut reader = Host::any().open(Driver::Caller);
    let (mut sender, peer, from) = visitor(&mut reader);
    for len in [8, 5000] {
        let error = sender.lane.send_blocking(peer, &payload(1, len), 1, &hasty()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    }
    // Notifications keep their order, so the reader hears of both before this is over.
    let ticket = sender.lane.put_blocking(sender.endpoint, b"later", &patient()).unwrap();
    reader.get(&ticket).unwrap();
    sender.lane.send(2, peer, payload(2, 8).into(), 2, &patient()).unwrap();
    reader.expect_payload(from, 2, 8);
}

#[test]
fn the_same_host_uses_shared_memory_unless_told_otherwise() {
    let mut owner = Host::at("auto://127.0.0.1:0").open(Driver::Worker);
    let metadata = owner.lane.metadata(owner.endpoint).unwrap();
    for (by_metadata, options, path) in [
        (false, patient(), Path::HostSlot),
        (true, patient(), Path::HostSlot),
        (false, patient().path(Path::Nixl), Path::NixlStaged),
        (true, patient().path(Path::Nixl), Path::NixlStaged),
    ] {
        let mut node = Node::with(&Driver::Caller.config(), &small_endpoint().nixl(Host::any().nixl()));
        let peer = match by_metadata {
            true => node.lane.connect_by_metadata_blocking(node.endpoint, &metadata, &options),
            false => node.lane.connect_blocking(node.endpoint, &owner.address, &options),
        };
        let to = owner.accept();
        owner.lane.send(1, to, payload(1, 5000).into(), 1, &patient()).unwrap();
        assert_eq!(node.expect_payload(peer.unwrap(), 1, 5000).path, Some(path));
        drop(node);
        owner.departure(to);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let (mut far, mut near) = (Host::any().open(Driver::Caller), Node::open(Driver::Caller));
    let ticket = far.lane.put_blocking(far.endpoint, b"far", &patient()).unwrap();
    assert_eq!(near.get(&ticket), Err(ErrorKind::Unavailable));
    let kinds = [
        near.lane.connect_blocking(near.endpoint, &far.address, &patient()).unwrap_err(),
        near.lane.metadata(near.endpoint).unwrap_err(),
        near.lane.open(&EndpointConfig::new().address(&far.address)).unwrap_err(),
        near.lane.open(&Host::any().endpoint().address(unique_address())).unwrap_err(),
        far.lane.open(&Host::any().endpoint()).unwrap_err(),
        far.lane.register_buffer(far.endpoint, &vec![0; 8].into()).unwrap_err(),
    ]
    .map(|error| error.kind());
    use ErrorKind::{AddressInUse, Full, InvalidArgument, Unavailable};
    assert_eq!(kinds, [Unavailable, Unavailable, AddressInUse, InvalidArgument, Full, InvalidArgument]);
    far.lane.close(far.endpoint).unwrap();
    far.lane.open(&Host::at(&far.address).endpoint()).unwrap();
}

#[test]
fn memory_that_is_only_registered_cannot_be_published_on_one_host() {
    let mut bytes = vec![7u8; 4096];
    let [mut owner, mut reader] = [(); 2].map(|()| Host::at("auto://127.0.0.1:0").open(Driver::Worker));
    reader.connect(&owner.address);
    let (peer, device) = (owner.accept(), spinlane::Device::Cpu);
    // SAFETY: the bytes outlive both lanes.
    let [first, second] = unsafe {
        owner.lane.register_memory(owner.endpoint, bytes.as_mut_ptr(), bytes.len(), device).unwrap();
        [(); 2].map(|()| Buffer::from_raw(bytes.as_mut_ptr(), bytes.len(), device))
    };
    owner.lane.publish(1, peer, first, 0, &patient()).unwrap();
    assert_eq!(owner.completion(1).status, Err(ErrorKind::PathUnavailable));
    let (_, ticket) = owner.lane.publish_ticket(2, owner.endpoint, second, &patient()).unwrap();
    assert_eq!(reader.get(&ticket), Err(ErrorKind::PathUnavailable));
}
