//! Taking all events at once, and how long each operation took.

use std::time::{Duration, Instant};

use spinlane::{ErrorKind, Event, MemoryKind, Offer};
use spinlane_tests::{Driver, Node, PATIENCE, eventually, hasty, on_both_drivers, patient, payload};

use crate::cache::{Cache, Geometry, Selection};
use crate::leases::{Pair, first_ids};

on_both_drivers!(one_call_takes_every_event_in_order, leases_copies_and_connects_have_a_duration);

const HOST: MemoryKind = MemoryKind::Host;
const PAUSE: Duration = Duration::from_millis(50);

fn tokens(events: &[Event]) -> Vec<u64> {
    events
        .iter()
        .map(|event| if let Event::Completed(done) = event { done.token } else { panic!("{event:?}") })
        .collect()
}

fn one_call_takes_every_event_in_order(driver: Driver) {
    let (mut node, mut events) = (Node::open(driver), Vec::new());
    assert_eq!(node.lane.poll_all(&mut events), Ok(0));
    let operations = Vec::from_iter((0..2000).map(|token| node.lane.skip(token, node.endpoint, &patient()).unwrap()));
    // A blocking call sets the first half aside, and the second is still with the core.
    operations[..1000].iter().for_each(|&operation| node.lane.cancel(operation).unwrap());
    node.catch_up();
    operations[1000..].iter().for_each(|&operation| node.lane.cancel(operation).unwrap());
    let count = node.lane.poll_all(&mut events).unwrap();
    assert!(count == 2000 || (driver == Driver::Worker && count >= 1000), "{count}");

    // This one ends only in a pass.
    node.lane.skip(2000, node.endpoint, &hasty()).unwrap();
    eventually("the time-out is reported", || {
        let before = events.len();
        assert_eq!(node.lane.poll_all(&mut events).unwrap(), events.len() - before);
        events.len() > 2000
    });
    assert_eq!(tokens(&events), Vec::from_iter(0..=2000));
}

fn leases_copies_and_connects_have_a_duration(driver: Driver) {
    let (mut pair, all) = (Pair::new(driver), Selection::reversed(0..4));
    let ((from, to), ids) = (pair.caches([HOST; 2], &Geometry::plain(2, 4, 100)), first_ids(4));
    let start = Instant::now();
    pair.pull(1, "key", &to, &all, &patient());
    pair.reader.lane.renew(2, pair.peer, b"key", PATIENCE, &patient()).unwrap();
    pair.release(3, "key");
    std::thread::sleep(PAUSE);
    let offer = pair.offer(4, "key", &Offer::new(&from.handle, &ids).layers_ready(0), &patient());
    std::thread::sleep(PAUSE);
    pair.owner.lane.offer_layers(5, offer, 2, &patient()).unwrap();
    for (token, pauses) in [(1, 2), (2, 1), (3, 2), (4, 1), (5, 0)] {
        let duration = pair.completion(token).duration().unwrap();
        assert!((PAUSE * pauses..start.elapsed()).contains(&duration), "{token} took {duration:?}");
    }

    let (node, other) = (&mut pair.reader, &pair.owner.address);
    let spare = Cache::new(&mut node.lane, HOST, &to.image.geometry, 3);
    let copied = node.lane.copy_blocks_blocking(&to.handle, &spare.handle, &all.blocks(), &patient()).unwrap();
    assert!(copied.duration().is_some());
    node.lane.connect(6, node.endpoint, other, &patient()).unwrap();
    assert!(node.success(6).duration().is_some());
    node.lane.renew(7, pair.peer, b"never offered", PAUSE, &patient().timeout(PAUSE)).unwrap();
    let failed = node.completion(7);
    assert!(failed.status == Err(ErrorKind::TimedOut) && failed.duration() >= Some(PAUSE), "{failed:?}");

    // It takes a slot that has just had a duration.
    node.lane.send(8, pair.peer, payload(1, 8).into(), 0, &hasty()).unwrap();
    assert_eq!(node.completion(8).duration(), None);
}

#[test]
fn a_duration_ends_when_the_core_is_done_and_not_when_the_caller_looks() {
    let (mut node, geometry) = (Node::open(Driver::Worker), Geometry::plain(2, 4, 100));
    let [from, to] = [1, 2].map(|seed| Cache::new(&mut node.lane, HOST, &geometry, seed));
    let start = Instant::now();
    node.lane.copy_blocks(1, &from.handle, &to.handle, &Selection::reversed(0..4).blocks(), &patient()).unwrap();
    eventually("the worker has counted the copy", || node.lane.stats().succeeded == 1);
    let at_most = start.elapsed();
    std::thread::sleep(PAUSE);
    assert!(node.success(1).duration().unwrap() <= at_most);
}
