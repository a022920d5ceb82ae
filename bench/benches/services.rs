//! What the other services' steps cost. All but the calls run on one thread.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use spinlane::rpc::{Call, ClientConfig, OP_ECHO, ServerConfig};
use spinlane::{
    Blocks, Buffer, Completion, Device, EndpointConfig, Engine, Event, Idle, KvLayout, KvShape, Lane, LaneConfig,
    MemoryKind, NixlConfig, Options, Pieces,
};
use spinlane_bench::harness::{choose_cores, pin, timed_options};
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

fn success(lane: &mut Lane) -> Completion {
    match lane.wait(None) {
        Ok(Some(Event::Completed(done))) if done.status.is_ok() => done,
        other => panic!("the lane gave {other:?}"),
    }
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
        (0..2).for_each(|_| drop(success(&mut lane)));
        time
    };
    criterion.bench_function("descriptors/256 blocks of 32 layers", |bencher| {
        bencher.iter_custom(|count| (0..count).map(|_| submit()).sum())
    });
}

/// 512 scattered pieces of 512 B, which stay in the cache.
fn host_copies(criterion: &mut Criterion) {
    const PIECES: usize = 512;
    let (mut group, options) = (criterion.benchmark_group("host copy"), timed_options());
    let (mut lane, shape) = (lane(), KvShape { block_count: 2 * PIECES, piece_bytes: 512 });
    let mut memory = [(); 2].map(|()| vec![1u8; shape.block_count * shape.piece_bytes]);
    let bases = memory.each_mut().map(|memory| memory.as_mut_ptr());
    // SAFETY: the memory outlives each copy, and nothing else touches it.
    let [from, to] =
        bases.map(|base| unsafe { lane.register(&KvLayout::mla(Device::Cpu, &[base], shape).unwrap()) }.unwrap());
    let ids = Vec::from_iter((0..PIECES).map(|number| (number * 389 % shape.block_count) as u32));
    let copy_blocks =
        |lane: &mut Lane| lane.copy_blocks_blocking(&from, &to, &Blocks::new(&ids, &ids), &options).unwrap();
    group.bench_function("blocks", |bencher| bencher.iter(|| copy_blocks(&mut lane)));

    let piece_in = |base: *mut u8| ids.iter().map(move |&id| base.wrapping_add(id as usize * shape.piece_bytes));
    let pieces = Pieces {
        sources: &Vec::from_iter(piece_in(bases[0]).map(<*mut u8>::cast_const)),
        destinations: &Vec::from_iter(piece_in(bases[1])),
        lengths: &[shape.piece_bytes; PIECES],
        source_kind: MemoryKind::Host,
        destination_kind: MemoryKind::Host,
    };
    group.bench_function("pieces", |bencher| {
        // SAFETY: the pieces are those of the blocks.
        bencher.iter(|| unsafe { lane.copy_pieces_blocking(&pieces, &options) }.unwrap())
    });

    // A lane that also carries messages copies in shorter steps. The put and its get are part of the time.
    let (endpoint, mut reader) = (lane.open(&EndpointConfig::new().pool_bytes(1 << 20)).unwrap(), self::lane());
    let theirs = reader.open(&EndpointConfig::new().pool_bytes(1 << 20)).unwrap();
    group.bench_function("blocks after a message", |bencher| {
        bencher.iter(|| {
            let ticket = lane.put_blocking(endpoint, &[0u8; 64][..], &options).unwrap();
            reader.get_blocking(theirs, &ticket, &mut [0u8; 64][..], &options).unwrap();
            let done = copy_blocks(&mut lane);
            while lane.poll().unwrap().is_some() {}
            done
        })
    });
}

/// An echo of 64 B over shared memory, from a worker on another core. It pins this thread, so it runs last.
fn calls(criterion: &mut Criterion) {
    let [ours, theirs, ..] = choose_cores(&[]).unwrap()[..] else { return println!("call skipped: it needs 2 cores") };
    let (mut group, options) = (criterion.benchmark_group("call"), timed_options());
    let (url, mut lane) = (format!("o1shm://criterion-{}", std::process::id()), lane());
    let config = ServerConfig::new(&url, "bench").workers_on([theirs]).idle(Idle::Spin);
    let server = Engine::new().unwrap().rpc_server(&config).unwrap();
    server.start(drop).unwrap();
    let client = lane.rpc_open(&ClientConfig::new(&url, "bench")).unwrap();
    lane.rpc_connect_blocking(client, &options).unwrap();
    pin(ours).unwrap();
    let (request, mut reply) = ([1u8; 64], Some(Buffer::from(vec![0; 64])));
    group.bench_function("nonblocking", |bencher| {
        bencher.iter(|| {
            lane.rpc_call(0, client, Call::new(OP_ECHO).part(&request[..]), reply.take().unwrap(), &options).unwrap();
            reply = success(&mut lane).buffer;
        })
    });
    for (name, part_bytes) in [("blocking", 64), ("blocking, in two parts", 32)] {
        let (mut call, mut reply) = (Call::new(OP_ECHO), [0u8; 64]);
        request.chunks(part_bytes).fold(&mut call, |call, part| call.part(part));
        group.bench_function(name, |bencher| {
            bencher.iter(|| lane.rpc_call_blocking(client, &call, &mut reply[..], &options).unwrap())
        });
    }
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
    targets = descriptors, host_copies, ofl_codec, nixl_poll, calls
}
criterion_main!(benches);
