//! What a lane's calls cost on one thread, with no other core involved.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use spinlane::{
    Buffer, Completion, DType, Device, Endpoint, EndpointConfig, Engine, ErrorKind, Event, Label, Lane, LaneConfig,
    Options, Peer, Sender, TensorInfo,
};
use spinlane_bench::harness::timed_options;

const SMALL_BYTES: usize = 64;
const BURST: usize = 32;

/// A lane, its endpoint, and its handles for its peers.
struct Side {
    lane: Lane,
    endpoint: Endpoint,
    peers: Vec<Peer>,
}

/// A side with `count` peers, and theirs.
fn connected(count: usize) -> (Side, Vec<Side>) {
    let engine = Engine::new().unwrap();
    let open = || {
        let mut lane = engine.lane(&LaneConfig::new()).unwrap();
        let endpoint = lane.open(&EndpointConfig::new().pool_bytes(1 << 20)).unwrap();
        Side { lane, endpoint, peers: Vec::new() }
    };
    let mut hub = open();
    let address = hub.lane.endpoint_info(hub.endpoint).unwrap().address;
    let join = |_| {
        let mut other = open();
        other.peers.push(other.lane.connect_blocking(other.endpoint, &address, &timed_options()).unwrap());
        hub.peers.push(hub.lane.accept_blocking(hub.endpoint, None).unwrap());
        other
    };
    let mut others: Vec<_> = (0..count).map(join).collect();
    for side in others.iter_mut().chain([&mut hub]) {
        while side.lane.poll().unwrap().is_some() {}
    }
    (hub, others)
}

fn sender_and_receiver() -> (Side, Side) {
    let (sender, mut others) = connected(1);
    (sender, others.remove(0))
}

fn buffer(len: usize) -> Buffer {
    vec![1; len].into()
}

/// Polls until an operation has completed.
#[inline(always)]
fn completion(lane: &mut Lane) -> Completion {
    loop {
        if let Some(Event::Completed(done)) = lane.poll().unwrap() {
            return done;
        }
    }
}

#[inline(always)]
fn success(lane: &mut Lane) -> Completion {
    let done = completion(lane);
    done.status.unwrap();
    done
}

/// A poll that finds nothing.
fn empty_polls(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("poll");
    for (name, count, receives) in [
        ("no peer", 0, None),
        ("32 idle peers", 32, None),
        ("1 receive waiting", 1, Some(Options::new())),
        ("1 receive waiting with a deadline", 1, Some(Options::new().timeout(Duration::from_secs(3600)))),
        ("32 receives waiting on 32 peers", 32, Some(Options::new())),
    ] {
        let (Side { mut lane, peers, .. }, _others) = connected(count);
        for (peer, options) in peers.into_iter().zip(receives.iter().cycle()) {
            lane.recv(0, peer, buffer(SMALL_BYTES), options).unwrap();
        }
        group.bench_function(name, |bencher| bencher.iter(|| assert!(black_box(&mut lane).poll().unwrap().is_none())));
    }
}

/// Sends, as many receives, and the polls that complete them.
fn messages(criterion: &mut Criterion) {
    let (mut group, options) = (criterion.benchmark_group("message"), timed_options());
    let (mut sender, mut receiver) = sender_and_receiver();
    let (plain, tensor) = (Label::new(0), Label::new(0).tensor(TensorInfo::new(DType::F16, &[4, 8]).unwrap()));
    let (peer, anybody) = (Sender::from(receiver.peers[0]), Sender::from(receiver.endpoint));
    for (name, len, count, label, from) in [
        ("64 B", SMALL_BYTES, 1, plain, peer),
        ("4096 B", 4096, 1, plain, peer),
        ("64 KiB", 64 << 10, 1, plain, peer),
        ("64 B with a dtype and a shape", SMALL_BYTES, 1, tensor, peer),
        ("64 B from any peer", SMALL_BYTES, 1, plain, anybody),
        ("32 of 64 B at once", SMALL_BYTES, BURST, plain, peer),
    ] {
        let [mut sources, mut destinations] = [(); 2].map(|()| Vec::from_iter((0..count).map(|_| buffer(len))));
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                while let Some(source) = sources.pop() {
                    sender.lane.send(0, sender.peers[0], source, label, &options).unwrap();
                }
                while let Some(destination) = destinations.pop() {
                    receiver.lane.recv(0, from, destination, &options).unwrap();
                }
                (0..count).for_each(|_| destinations.push(success(&mut receiver.lane).buffer.unwrap()));
                (0..count).for_each(|_| sources.push(success(&mut sender.lane).buffer.unwrap()));
            })
        });
    }
}

/// A send that is cancelled becomes a full operation. The next message, which is part of the time, clears the ring.
fn cancels(criterion: &mut Criterion) {
    let ((mut sender, mut receiver), options) = (sender_and_receiver(), timed_options());
    let mut buffers = Some((buffer(SMALL_BYTES), buffer(SMALL_BYTES)));
    criterion.bench_function("message/64 B after a cancelled one", |bencher| {
        bencher.iter(|| {
            let (source, destination) = buffers.take().unwrap();
            let send = sender.lane.send(0, sender.peers[0], source, 0, &options).unwrap();
            sender.lane.cancel(send).unwrap();
            let cancelled = completion(&mut sender.lane);
            assert_eq!(cancelled.status, Err(ErrorKind::Cancelled));
            sender.lane.send(0, sender.peers[0], cancelled.buffer.unwrap(), 0, &options).unwrap();
            receiver.lane.recv(0, receiver.peers[0], destination, &options).unwrap();
            let destination = success(&mut receiver.lane).buffer.unwrap();
            buffers = Some((success(&mut sender.lane).buffer.unwrap(), destination));
        })
    });
}

fn tickets(criterion: &mut Criterion) {
    let ((mut owner, mut reader), options) = (sender_and_receiver(), timed_options());
    let mut buffers = Some((buffer(SMALL_BYTES), buffer(SMALL_BYTES)));
    criterion.bench_function("message/64 B by ticket", |bencher| {
        bencher.iter(|| {
            let (source, destination) = buffers.take().unwrap();
            let (_, ticket) = owner.lane.put(0, owner.endpoint, source, &options).unwrap();
            reader.lane.get(0, reader.endpoint, &ticket, destination, &options).unwrap();
            let destination = success(&mut reader.lane).buffer.unwrap();
            buffers = Some((success(&mut owner.lane).buffer.unwrap(), destination));
        })
    });
}

/// A publish, a borrow and a release.
fn loans(criterion: &mut Criterion) {
    let ((mut sender, mut receiver), options) = (sender_and_receiver(), timed_options());
    let mut reservation = sender.lane.reserve_blocking(sender.endpoint, Device::Cpu, SMALL_BYTES, &options).ok();
    criterion.bench_function("message/in place", |bencher| {
        bencher.iter(|| {
            sender.lane.publish(0, sender.peers[0], reservation.take().unwrap(), 0, &options).unwrap();
            receiver.lane.borrow(0, receiver.peers[0], &options).unwrap();
            let loan = success(&mut receiver.lane).loan.unwrap();
            receiver.lane.release(0, loan, &options).unwrap();
            success(&mut receiver.lane);
            reservation = success(&mut sender.lane).buffer;
        })
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1)).nresamples(10_000);
    targets = empty_polls, messages, cancels, tickets, loans
}
criterion_main!(benches);
