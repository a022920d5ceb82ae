//! Many messages at once, full tables and pools, and peers that hold things up.

use std::time::Duration;

use spinlane::{Buffer, Device, ErrorKind, Options, Path, Ticket};
use spinlane_tests::*;

use crate::hosts::{Host, Owner, registered, visitor};

on_both_drivers!(a_thousand_puts_are_read_in_random_order, a_flood_arrives_once_and_in_order);

const PUTS: usize = 1000;

fn a_thousand_puts_are_read_in_random_order(driver: Driver) {
    let (mut owner, mut random) = (Host::any().open(driver), Rng::new(4));
    let mut put = |seed: usize| {
        let source = payload(seed as u64, 1 + seed).into();
        (seed, owner.lane.put(seed as u64, owner.endpoint, source, &patient()).unwrap().1)
    };
    let mut tickets: Vec<_> = (0..PUTS).map(&mut put).collect();
    (1..PUTS).for_each(|index| tickets.swap(index, random.below(index + 1)));
    let together = tickets.split_off(PUTS / 10);
    let mut reader = Child::spawn((tickets.clone(), together.clone()), |parent, (singly, together)| {
        let mut node = Host::any().settle();
        for (seed, ticket) in singly {
            assert_payload(&node.get(&ticket).unwrap(), seed as u64, 1 + seed);
            node.hear::<()>(parent);
        }
        for (seed, ticket) in &together {
            node.lane.get(*seed as u64, node.endpoint, ticket, vec![0; PUTS].into(), &patient()).unwrap();
        }
        for _ in together {
            let completion = node.next_completion();
            assert_payload(received(&completion), completion.token, 1 + completion.token as usize);
        }
    });
    // Each get ends its own put, and no other.
    for (seed, _) in tickets {
        let completion = owner.next_completion();
        assert_eq!((completion.token, completion.status), (seed as u64, Ok(())));
        reader.tell(());
    }
    together.iter().for_each(|&(seed, _)| drop(owner.success(seed as u64)));
    owner.finish(reader);
    owner.await_credit(0);
}

fn a_flood_arrives_once_and_in_order(driver: Driver) {
    let len_of = |seed: u64| [8, 192, 193, 3000][seed as usize % 4];
    let mut sender = Host::any().open(driver);
    let (mut receiver, from, to) = visitor(&mut sender);
    let mut sent = 0;
    let refusal = loop {
        match sender.lane.send(sent, to, payload(sent, len_of(sent)).into(), sent, &patient()) {
            Ok(_) => sent += 1,
            Err(refused) => break refused.error,
        }
    };
    assert_eq!((refusal.kind(), sent), (ErrorKind::Full, 2048));
    for seed in 0..sent {
        receiver.lane.recv(seed, from, vec![0; 3000].into(), &patient()).unwrap();
    }
    (0..sent).for_each(|seed| drop(sender.success(seed)));
    for seed in 0..sent {
        let completion = receiver.next_completion();
        assert_eq!((completion.token, completion.tag), (seed, seed));
        assert_payload(received(&completion), seed, len_of(seed));
    }
    assert_eq!(receiver.lane.recv_blocking(from, &mut [0; 3000], &hasty()).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn ten_pools_of_time_outs_and_cancellations_keep_no_credit() {
    const LEN: usize = QUOTA_BYTES / 2;
    let mut sender = Host::any().open(Driver::Caller);
    let (mut receiver, from, to) = visitor(&mut sender);
    let brief = Options::new().timeout(Duration::from_millis(1));
    for token in 0..(10 * POOL_BYTES / LEN) as u64 {
        let (source, cancels) = (vec![1; LEN].into(), token % 4 < 2);
        let options = if cancels { patient() } else { brief };
        let operation = match token % 2 {
            0 => sender.lane.send(token, to, source, 0, &options).unwrap(),
            _ => sender.lane.put(token, sender.endpoint, source, &options).unwrap().0,
        };
        if cancels {
            sender.unread.extend(sender.lane.poll().unwrap());
            sender.lane.cancel(operation).unwrap();
        }
        let reason = if cancels { ErrorKind::Cancelled } else { ErrorKind::TimedOut };
        assert_eq!(sender.completion(token).status, Err(reason));
    }
    sender.await_credit(0);
    // A receive would take a message whose withdrawal is still on its way, and fail. Notifications keep their order,
    // so the receiver has heard of every withdrawal once this get is over.
    let ticket = sender.lane.put(0, sender.endpoint, b"later".to_vec().into(), &patient()).unwrap().1;
    receiver.lane.get(0, receiver.endpoint, &ticket, vec![0; 5].into(), &patient()).unwrap();
    sender.success(0);
    receiver.success(0);
    receiver.lane.recv(0, from, vec![0; 3 * POOL_BYTES].into(), &patient()).unwrap();
    sender.send_payload(to, 7, 3 * POOL_BYTES);
    assert_payload(received(&receiver.completion(0)), 7, 3 * POOL_BYTES);
}

#[test]
fn a_stopped_consumer_holds_up_no_other_and_is_then_dropped() {
    let mut sender = Host::any().impatient().open(Driver::Caller);
    let (mut flowing, from, to_flowing) = visitor(&mut sender);
    let stopped = Child::spawn(sender.address.clone(), |parent, address| {
        let mut node = Host::any().settle();
        let peer = node.connect(&address);
        node.expect_payload(peer, 0, 5000);
        node.hear::<()>(parent);
    });
    let to_stopped = sender.accept();
    sender.send_payload(to_stopped, 0, 5000);
    stopped.stop();
    for token in 0..8 {
        sender.lane.send(token, to_stopped, vec![1; QUOTA_BYTES].into(), 0, &patient()).unwrap();
    }
    for seed in 0..20 {
        flowing.lane.recv(seed, from, vec![0; QUOTA_BYTES].into(), &patient()).unwrap();
        sender.send_payload(to_flowing, seed, QUOTA_BYTES);
        assert_payload(received(&flowing.completion(seed)), seed, QUOTA_BYTES);
    }
    assert_eq!(sender.departure(to_stopped), ErrorKind::PeerGone);
    (0..8).for_each(|token| assert_eq!(sender.completion(token).status, Err(ErrorKind::PeerGone)));
    sender.await_credit(0);
}

#[test]
fn a_stopped_owner_holds_up_no_other_owners_reads() {
    let mut reader = Host::any().open(Driver::Caller);
    let [mut stopped, mut flowing] = [(); 2].map(|()| Owner::start(Host::any()));
    stopped.assert_reachable(&mut reader, 0);
    let tickets: Vec<Ticket> = (0..100).map(|seed| stopped.put(seed, 2000)).collect();
    stopped.child.stop();
    for (seed, ticket) in (0..).zip(&tickets) {
        reader.lane.get(seed, reader.endpoint, ticket, vec![0; 2000].into(), &patient()).unwrap();
    }
    (0..20).for_each(|seed| flowing.assert_reachable(&mut reader, seed));
    stopped.child.resume();
    (0..100).for_each(|seed| assert_payload(received(&reader.completion(seed)), seed, 2000));
}

#[test]
fn more_stopped_peers_than_staging_buffers_hold_up_no_other() {
    const LINKS: u64 = 100;
    let (mut reader, mut flowing) = (Host::any().open(Driver::Caller), Owner::start(Host::any()));
    let mut stopped = Child::spawn(reader.address.clone(), |parent, address| {
        let mut node = Host::any().settle();
        let peers: Vec<_> = (0..LINKS).map(|_| node.connect(&address)).collect();
        for (token, &peer) in (0..).zip(&peers) {
            node.lane.send(token, peer, b"first".to_vec().into(), 0, &patient()).unwrap();
            node.lane.send(token, peer, payload(1, 2000).into(), 0, &patient()).unwrap();
        }
        (0..LINKS).for_each(|token| drop(node.success(token)));
        parent.tell(());
        node.hear::<()>(parent);
    });
    let peers: Vec<_> = (0..LINKS).map(|_| reader.accept()).collect();
    peers.iter().for_each(|&peer| drop(reader.lane.recv_blocking(peer, &mut [0; 5], &patient()).unwrap()));
    // Each second message has been announced by now, and its read takes a buffer.
    reader.hear::<()>(&mut stopped);
    stopped.stop();
    for (token, &peer) in (0..).zip(&peers) {
        reader.lane.recv(token, peer, vec![0; 2000].into(), &patient()).unwrap();
    }
    (0..20).for_each(|seed| flowing.assert_reachable(&mut reader, seed));
    stopped.resume();
    (0..LINKS).for_each(|token| assert_payload(received(&reader.success(token)), 1, 2000));
}

#[test]
fn repeated_registrations_do_not_pile_up() {
    let mut node = Host::any().open(Driver::Caller);
    let buffer = registered(&mut node, 8192);
    let metadata = node.lane.metadata(node.endpoint).unwrap();
    for offset in 0..8192 {
        node.lane.register_buffer(node.endpoint, &buffer).unwrap();
        // SAFETY: the endpoint keeps the buffer's memory.
        unsafe { node.lane.register_memory(node.endpoint, buffer.as_ptr().add(offset), 1, Device::Cpu) }.unwrap();
    }
    assert!(node.lane.metadata(node.endpoint).unwrap() == metadata);
}

#[test]
fn every_byte_is_in_place_at_the_instant_of_completion() {
    const LEN: usize = 3 << 20;
    const ROUNDS: usize = 200;
    let mut reader = Host::any().open(Driver::Caller);
    let (mut sender, to, from) = visitor(&mut reader);
    let noise = payload(1, LEN + ROUNDS);
    let mut source = registered(&mut sender, LEN);
    let mut destinations = vec![registered(&mut reader, LEN), vec![0; LEN].into()];
    for round in 0..ROUNDS {
        let expected = &noise[round..][..LEN];
        source.write(0, expected).unwrap();
        sender.lane.send(0, to, source, 0, &patient()).unwrap();
        reader.lane.recv(0, from, destinations.remove(0), &patient()).unwrap();
        let completion = reader.completion(0);
        // The end first, since it lands last.
        assert!(received(&completion)[LEN - 64..] == expected[LEN - 64..] && received(&completion) == expected);
        assert_eq!(completion.path, Some([Path::Nixl, Path::NixlStaged][round % 2]));
        destinations.extend(completion.buffer);
        source = sender.success(0).buffer.unwrap();
    }
}

#[test]
fn one_past_each_limit_is_refused_by_name() {
    const REGISTRATIONS: usize = 4096;
    let memory = Buffer::zeroed(Device::Cpu, 2 * REGISTRATIONS).unwrap();
    let mut node = Host::any().open(Driver::Caller);
    let refused = node.lane.put(0, node.endpoint, vec![0; POOL_BYTES + 1].into(), &patient()).unwrap_err();
    assert!(refused.error.kind() == ErrorKind::TooLarge && refused.to_string().contains("1048576"), "{refused}");
    // SAFETY: the memory outlives the node.
    let mut register = |index: usize| unsafe {
        node.lane.register_memory(node.endpoint, memory.as_ptr().add(2 * index), 1, Device::Cpu)
    };
    let error = (0..REGISTRATIONS).find_map(|index| register(index).err()).unwrap();
    assert!(error.kind() == ErrorKind::Full && error.to_string().contains("registrations is 4096"), "{error}");
    // Its metadata is now as long as it gets.
    let (mut reader, from, to) = visitor(&mut node);
    reader.lane.recv(0, from, vec![0; 5000].into(), &patient()).unwrap();
    node.send_payload(to, 1, 5000);
    assert_payload(received(&reader.completion(0)), 1, 5000);
}
