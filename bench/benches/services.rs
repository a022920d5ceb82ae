//! What the other services' steps cost on one thread.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use spinlane::{
    Blocks, Device, EndpointConfig, Engine, Event, KvLayout, KvShape, Lane, LaneConfig, NixlConfig, Options,
};
use zerocopy::{FromBytes, IntoBytes};

// The codec is private to the engine, so its source is compiled here, with the two things that it imports.
#[allow(dead_code, unused_imports)]
#[path = "../../engine/src/rpc/wire.rs"]
mod wire;
use spinlane::rpc::MAX_RANGES;
mod error {
    pub use spinlane::ErrorKind;

    pub type Result<T> = std::result::Result<T, Error>;

    #[derive(Debug)]
    pub struct Error;

    impl Error {
        pub fn fixed(_: ErrorKind, _: &str) -> Self {
            Self
        }
    }
}

const PLAIN: Options = Options::new();

fn lane() -> Lane {
    Engine::new().unwrap().lane(&LaneConfig::new()).unwrap()
}

/// Checking 256 scattered blocks of 32 layers, and making their plan. The copy is not timed.
fn descriptors(criterion: &mut Criterion) {
    let (mut lane, shape) = (lane(), KvShape { block_count: 1024, piece_bytes: 8 });
    let mut memory = [(); 2].map(|()| vec![0u8; 1024 * 32 * 2 * 8]);
    let [from, to] = memory.each_mut().map(|memory| {
        // SAFETY: the memory outlives each copy, and nothing else touches it.
        unsafe { lane.register(&KvLayout::contiguous(Device::Cpu, memory.as_mut_ptr(), 32, shape).unwrap()) }.unwrap()
    });
    let [source_ids, destination_ids] =
        [389, 613].map(|step| (0..256).map(|id| id * step % 1024).collect::<Vec<u32>>());
    let blocks = Blocks::new(&source_ids, &destination_ids);
    let mut submit = || {
        // The second of two copies waits its turn, so its call moves no byte.
        lane.copy_blocks(0, &from, &to, &blocks, &PLAIN).unwrap();
        let start = Instant::now();
        lane.copy_blocks(1, &from, &to, black_box(&blocks), &PLAIN).unwrap();
        let time = start.elapsed();
        (0..2)
            .for_each(|_| assert!(matches!(lane.wait(None), Ok(Some(Event::Completed(done))) if done.status.is_ok())));
        time
    };
    criterion.bench_function("descriptors/256 blocks of 32 layers", |bencher| {
        bencher.iter_custom(|count| (0..count).map(|_| submit()).sum())
    });
}

fn ofl_codec(criterion: &mut Criterion) {
    use wire::{Header, MessageKind, RemoteRange};
    criterion.bench_function("ofl/a request and its response", |bencher| {
        bencher.iter(|| {
            let request = Header::new(MessageKind::Request, black_box(64));
            let received = Header::ref_from_bytes(black_box(request.as_bytes())).unwrap();
            received.check_stream_request(64).unwrap();
            let response = received.response(0, 0, 1);
            Header::ref_from_bytes(black_box(response.as_bytes())).unwrap().check_response(&request).unwrap();
        })
    });
    let mut header = Header::new(MessageKind::Request, 0);
    (header.ranges, header.capacity) = (16.into(), 16.into());
    let ranges = [RemoteRange { address: 0.into(), key: 0.into(), len: 1.into() }; MAX_RANGES];
    let message = [header.as_bytes(), ranges.as_bytes()].concat();
    criterion.bench_function("ofl/an RDMA request of 16 ranges", |bencher| {
        bencher.iter(|| wire::parse_rdma_request(black_box(&message), 0).unwrap())
    });
}

/// A poll that finds nothing, on a lane that has a peer over NIXL.
fn nixl_poll(criterion: &mut Criterion) {
    if let Err(error) = spinlane::nixl_library() {
        return println!("poll/NIXL skipped: {error}");
    }
    let config =
        EndpointConfig::new().address("nixl://127.0.0.1:0").nixl(NixlConfig::new().parameter("UCX_NET_DEVICES", "lo"));
    let (mut lane, mut other) = (lane(), lane());
    let (endpoint, theirs) = (lane.open(&config).unwrap(), other.open(&config).unwrap());
    lane.connect_blocking(endpoint, &other.endpoint_info(theirs).unwrap().address, &PLAIN).unwrap();
    criterion.bench_function("poll/NIXL", |bencher| bencher.iter(|| assert!(lane.poll().unwrap().is_none())));
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1)).nresamples(10_000);
    targets = descriptors, ofl_codec, nixl_poll
}
criterion_main!(benches);
