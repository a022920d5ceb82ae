//! Once a lane is warm, copies and leases leave the heap alone.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spinlane::{Buffer, Device, Event, MemoryKind, Offer, Options, Path};
use spinlane_tests::{Driver, Node, WatchedHeap, eventually, isolated, on_both_drivers, patient};

use crate::cache::{Cache, Geometry, Selection};
use crate::cuda::GPU;
use crate::leases::Pair;

on_both_drivers!(copies_do_not_allocate, leases_do_not_allocate, pulls_by_address_do_not_allocate);

/// Of the whole process, so each test has its own.
static HEAP_CALLS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: WatchedHeap = WatchedHeap { on_alloc: count_heap_call, on_free: count_heap_call };

fn count_heap_call() {
    HEAP_CALLS.fetch_add(1, Relaxed);
}

/// The control thread may still be tidying up after the set-up, so one quiet attempt is enough.
#[track_caller]
fn assert_leaves_heap_alone(mut work: impl FnMut()) {
    let calls_of = |work: &mut dyn FnMut()| {
        let before = HEAP_CALLS.load(Relaxed);
        work();
        HEAP_CALLS.load(Relaxed) - before
    };
    assert!(calls_of(&mut || drop(std::hint::black_box(Box::new(0)))) >= 2, "the heap is not being watched");
    let counts = [(); 4].map(|()| calls_of(&mut work));
    assert!(counts[1..].contains(&0), "the attempts called the heap {counts:?} times");
}

/// 256 blocks in 32 layers, several at once.
pub fn check_copies(node: &mut Node, kinds: [MemoryKind; 2], options: &Options) {
    let (geometry, selection) = (Geometry::plain(32, 256, 16), Selection::reversed(0..256));
    let from = Cache::new(&mut node.lane, kinds[0], &geometry, 1);
    let mut targets = [2, 3, 4].map(|seed| Cache::new(&mut node.lane, kinds[1], &geometry, seed));
    assert_leaves_heap_alone(|| {
        for to in &targets {
            node.lane.copy_blocks(0, &from.handle, &to.handle, &selection.blocks(), options).unwrap();
        }
        targets.iter().for_each(|_| drop(node.success(0)));
    });
    targets.iter_mut().for_each(|to| assert_eq!(to.expect(&from.image, &selection), geometry.len()));
}

pub fn check_leases(mut pair: Pair, kind: MemoryKind, path: Path) {
    let (geometry, selection) = (Geometry::plain(8, 64, 1000), Selection::reversed(0..64));
    let shareable = Buffer::shareable(if kind == MemoryKind::Gpu { GPU } else { Device::Cpu }, geometry.len()).unwrap();
    let from = Cache::exported(&mut pair.owner.lane, shareable, &geometry, 1);
    let mut to = Cache::new(&mut pair.reader.lane, kind, &geometry, 2);
    let mut request = 0u64;
    assert_leaves_heap_alone(|| {
        for _ in 0..10 {
            request += 1;
            let (key, offer) = (request.to_le_bytes(), Offer::new(&from.handle, &selection.from_ids).layers_ready(3));
            pair.reader.lane.pull(1, pair.peer, &key, &to.handle, &selection.blocks(), &patient().path(path)).unwrap();
            pair.reader.lane.release_lease(2, pair.peer, &key, &patient()).unwrap();
            let offer = pair.owner.lane.offer(3, pair.owner.endpoint, &key, &offer, &patient()).unwrap();
            pair.owner.lane.offer_layers(4, offer, 8, &patient()).unwrap();
            (1..=4).for_each(|token| pair.succeeds(token));
        }
    });
    to.expect(&from.image, &selection);
}

fn copies_do_not_allocate(driver: Driver) {
    isolated(driver, |_, driver| check_copies(&mut Node::open(driver), [MemoryKind::Host; 2], &patient()));
}

fn leases_do_not_allocate(driver: Driver) {
    isolated(driver, |_, driver| {
        [Path::HostSlot, Path::Direct]
            .into_iter()
            .for_each(|path| check_leases(Pair::new(driver), MemoryKind::Host, path));
    });
}

fn pulls_by_address_do_not_allocate(driver: Driver) {
    isolated(driver, |_, driver| {
        let (mut pair, selection) = (Pair::new(driver), Selection::reversed(0..64));
        let (from, mut to) = pair.caches([MemoryKind::Host; 2], &Geometry::plain(8, 64, 1000));
        let (Pair { owner, reader, .. }, mut events) = (&mut pair, Vec::with_capacity(8));
        let is_success = |event: &Event| matches!(event, Event::Completed(done) if done.status.is_ok());
        assert_leaves_heap_alone(|| {
            for request in 0..10u64 {
                let (key, offer) = (request.to_le_bytes(), Offer::new(&from.handle, &selection.from_ids));
                owner.lane.offer(1, owner.endpoint, &key, &offer, &patient()).unwrap();
                let peer = reader.lane.peer_at(reader.endpoint, &owner.address).unwrap();
                reader.lane.pull(2, peer, &key, &to.handle, &selection.blocks(), &patient()).unwrap();
                reader.lane.release_lease(3, peer, &key, &patient()).unwrap();
                eventually("all three have succeeded", || {
                    owner.lane.poll_all(&mut events).and(reader.lane.poll_all(&mut events)).unwrap();
                    events.iter().filter(|event| is_success(event)).count() == 3
                });
                events.clear();
            }
        });
        to.expect(&from.image, &selection);
    });
}
