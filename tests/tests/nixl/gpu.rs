//! GPU tensors and caches between hosts: through pinned buffers, and with NIXL on GPU memory itself.

use std::time::{Duration, Instant};

use spinlane::{Blocks, Buffer, Device, Event, KvLayout, KvRegion, NixlConfig, Offer, Path, Peer};
use spinlane_tests::gpu::cuda::{self, GPU, Gpu, assert_holds, filled};
use spinlane_tests::*;

use crate::hosts::ANY_PORT;

/// Two nodes of one process, on workers of their own.
struct Pair {
    writer: Node,
    reader: Node,
    peers: [Peer; 2],
    gpu_direct: bool,
}

impl Pair {
    /// Takes the writer's setting of `gpu_direct`, and the reader's.
    fn new(settings: [bool; 2]) -> Self {
        Self::with_threads(settings, 0)
    }

    fn with_threads(settings: [bool; 2], threads: usize) -> Self {
        let nixl = NixlConfig::new().parameter("UCX_NET_DEVICES", "lo").threads(threads);
        let config = small_endpoint().pool_bytes(16 << 20).device_pool_bytes(16 << 20).address(ANY_PORT);
        let engine = spinlane::Engine::new().unwrap();
        let [mut writer, mut reader] = settings.map(|gpu_direct| {
            let mut lane = engine.lane(&Driver::Worker.config().device(GPU)).unwrap();
            let endpoint = lane.open(&config.clone().nixl(nixl.clone().gpu_direct(gpu_direct))).unwrap();
            Node { address: lane.endpoint_info(endpoint).unwrap().address, lane, endpoint, unread: Default::default() }
        });
        assert_eq!(writer.info().gpu_direct, settings[0]);
        let peers = [writer.connect(&reader.address), reader.accept()];
        Self { writer, reader, peers, gpu_direct: settings == [true; 2] }
    }

    /// The memory stays allocated for good.
    fn register(node: &mut Node, memory: Buffer) -> Buffer {
        let (start, len, device) = (memory.as_ptr(), memory.len(), memory.device());
        std::mem::forget(memory);
        // SAFETY: nothing frees the memory, and the result is its only user.
        unsafe {
            node.lane.register_memory(node.endpoint, start, len, device).unwrap();
            Buffer::from_raw(start, len, device)
        }
    }

    fn path_into_registered(&self, device: Device) -> Option<Path> {
        Some(if device == Device::Cpu || self.gpu_direct { Path::Nixl } else { Path::NixlStaged })
    }
}

fn on_both_paths(test: fn(&Gpu, &mut Pair)) {
    let gpu = Gpu::start();
    for gpu_direct in [false, true] {
        println!("with gpu_direct({gpu_direct})");
        test(&gpu, &mut Pair::new([gpu_direct; 2]));
    }
}

fn assert_silent(node: &mut Node) {
    let start = Instant::now();
    node.drive_until("a moment has passed", |_| start.elapsed() > Duration::from_millis(100));
    assert!(!node.unread.iter().any(|event| matches!(event, Event::Completed(_))), "{:?}", node.unread);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn tensors_cross_between_any_two_devices() {
    isolated((), |_, ()| {
        on_both_paths(|_, pair| {
            let mut seed = 0;
            for (from, to) in [(GPU, GPU), (GPU, Device::Cpu), (Device::Cpu, GPU)] {
                for (len, is_registered, by_ticket) in [
                    (100, false, false),
                    (100, true, true),
                    (5_000_003, false, true),
                    (5_000_003, true, true),
                    (20_000_001, false, false),
                    (20_000_001, true, false),
                ] {
                    seed += 1;
                    let (mut source, mut destination) = (filled(from, seed, len), Buffer::zeroed(to, len).unwrap());
                    if is_registered {
                        source = Pair::register(&mut pair.writer, source);
                        destination = Pair::register(&mut pair.reader, destination);
                    }
                    let Pair { writer, reader, peers, .. } = pair;
                    if by_ticket {
                        let (_, ticket) = writer.lane.put(seed, writer.endpoint, source, &patient()).unwrap();
                        reader.lane.get(seed, reader.endpoint, &ticket, destination, &patient()).unwrap();
                    } else {
                        writer.lane.send(seed, peers[0], source, 0, &patient()).unwrap();
                        reader.lane.recv(seed, peers[1], destination, &patient()).unwrap();
                    }
                    let (completion, _) = (reader.success(seed), writer.success(seed));
                    assert_holds(&completion.buffer.unwrap(), seed, len);
                    let path = if is_registered { pair.path_into_registered(to) } else { Some(Path::NixlStaged) };
                    assert!(len == 100 && !by_ticket || completion.path == path, "case {seed}: {:?}", completion.path);
                }
            }
        });
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn both_sides_wait_for_their_kernels() {
    const LEN: usize = 700_001;
    isolated((), |_, ()| {
        on_both_paths(|gpu, Pair { writer, reader, peers, .. }| {
            let (stream, fresh, seen) = (gpu.stream(), filled(GPU, 1, LEN), Buffer::zeroed(GPU, LEN).unwrap());
            let source = Pair::register(writer, filled(GPU, 8, LEN));
            let destination = Pair::register(reader, filled(GPU, 9, LEN));
            let after = patient().after(stream.handle());

            let stall = stream.stall();
            stream.copy(source.as_ptr(), fresh.as_ptr(), LEN);
            writer.lane.send(1, peers[0], source, 0, &after).unwrap();
            reader.lane.recv(1, peers[1], destination, &patient()).unwrap();
            assert_silent(reader);
            stall.open();
            let (source, destination) = (writer.success(1).buffer.unwrap(), reader.success(1).buffer.unwrap());
            assert_holds(&destination, 1, LEN);

            let source = cuda::refill(source, 2, LEN);
            let stall = stream.stall();
            stream.copy(seen.as_ptr(), destination.as_ptr(), LEN);
            let (_, ticket) = writer.lane.put(2, writer.endpoint, source, &patient()).unwrap();
            reader.lane.get(2, reader.endpoint, &ticket, destination, &after).unwrap();
            assert_silent(reader);
            stall.open();
            assert_holds(&reader.success(2).buffer.unwrap(), 2, LEN);
            assert_holds(&seen, 1, LEN);
        });
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pages_cross_from_a_cache_that_spans_allocations() {
    const ALLOCATION_BYTES: usize = 2 << 20;
    const LEN: usize = 3 * ALLOCATION_BYTES;
    isolated((), |_, ()| {
        on_both_paths(|gpu, pair| {
            // The larger pages straddle the allocations' borders.
            for page_bytes in [48 << 10, 3 << 10] {
                // SAFETY: the mapping is never undone.
                let source = unsafe { Buffer::from_raw(gpu.map_allocations(3, ALLOCATION_BYTES), LEN, GPU) };
                let ids: Vec<u32> = (0..(LEN / page_bytes) as u32).rev().collect();
                let positions: Vec<u32> = ids.iter().rev().copied().collect();
                let cache = |node: &mut Node, memory| {
                    let memory = Pair::register(node, memory);
                    let region = KvRegion::new(memory.as_ptr(), page_bytes, page_bytes, ids.len());
                    // SAFETY: the memory is never freed, and only the lease uses it.
                    (unsafe { node.lane.register(&KvLayout::new(GPU, [region]).unwrap()) }.unwrap(), memory)
                };
                let expected =
                    if page_bytes > 16 << 10 { pair.path_into_registered(GPU) } else { Some(Path::NixlStaged) };
                let Pair { writer, reader, peers, .. } = pair;
                let (theirs, _) = cache(writer, cuda::refill(source, 5, LEN));
                let (ours, destination) = cache(reader, Buffer::zeroed(GPU, LEN).unwrap());
                let key = page_bytes.to_le_bytes();
                writer.lane.offer(1, writer.endpoint, &key, &Offer::new(&theirs, &ids), &patient()).unwrap();
                reader.lane.pull(2, peers[1], &key, &ours, &Blocks::new(&positions, &ids), &patient()).unwrap();
                assert_eq!(reader.success(2).path, expected);
                assert_holds(&destination, 5, LEN);
                reader.lane.release_lease_blocking(peers[1], &key, &patient()).unwrap();
                writer.success(1);
            }
        });
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn gpu_memory_is_staged_unless_both_sides_have_gpu_direct_or_a_call_insists() {
    const LEN: usize = 700_001;
    isolated((), |_, ()| {
        let _gpu = Gpu::start();
        for settings in [[true, false], [false, true], [true, true]] {
            let Pair { mut writer, mut reader, peers, gpu_direct } = Pair::new(settings);
            let mut source = Pair::register(&mut writer, filled(GPU, 0, LEN));
            let mut destination = Pair::register(&mut reader, filled(GPU, 0, LEN));
            for (seed, insists) in [(1, false), (2, settings[1])] {
                let options = if insists { patient().path(Path::Nixl) } else { patient() };
                writer.lane.send(seed, peers[0], cuda::refill(source, seed, LEN), 0, &patient()).unwrap();
                reader.lane.recv(seed, peers[1], destination, &options).unwrap();
                let (sent, received) = (writer.success(seed), reader.success(seed));
                let path = |is_direct| Some(if is_direct { Path::Nixl } else { Path::NixlStaged });
                assert_eq!([sent.path, received.path], [path(gpu_direct), path(gpu_direct || insists)], "{settings:?}");
                (source, destination) = (sent.buffer.unwrap(), received.buffer.unwrap());
                assert_holds(&destination, seed, LEN);
            }
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_reservation_with_more_mappings_than_the_limit_of_registrations_is_registered() {
    const MAPPINGS: usize = 4200;
    const MAPPING_BYTES: usize = 2 << 20;
    const LEN: usize = 2 * MAPPING_BYTES + 1;
    isolated((), |_, ()| {
        let (gpu, Pair { mut writer, mut reader, peers, .. }) = (Gpu::start(), Pair::new([true; 2]));
        let start = gpu.map_allocations(MAPPINGS, MAPPING_BYTES);
        // SAFETY: the mappings are never undone, and the two buffers lie apart within them.
        let [source, destination] = unsafe {
            for node in [&mut writer, &mut reader] {
                node.lane.register_memory(node.endpoint, start, MAPPINGS * MAPPING_BYTES, GPU).unwrap();
            }
            [MAPPINGS - 4, MAPPINGS / 2]
                .map(|mapping| Buffer::from_raw(start.add(mapping * MAPPING_BYTES + 5), LEN, GPU))
        };
        writer.lane.send(1, peers[0], cuda::refill(source, 1, LEN), 0, &patient()).unwrap();
        reader.lane.recv(1, peers[1], destination, &patient()).unwrap();
        let (sent, received) = (writer.success(1), reader.success(1));
        assert_eq!([sent.path, received.path], [Some(Path::Nixl); 2]);
        assert_holds(&received.buffer.unwrap(), 1, LEN);
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn caches_are_unregistered_freed_and_replaced_with_and_without_threads() {
    const PAGE_BYTES: usize = 64 << 10;
    const LEN: usize = 128 * PAGE_BYTES;
    isolated((), |_, ()| {
        let (_gpu, ids) = (Gpu::start(), Vec::from_iter((0..128).rev()));
        for (gpu_direct, threads) in [(true, 0), (true, 2), (false, 2)] {
            let mut pair = Pair::with_threads([gpu_direct; 2], threads);
            let expected = pair.path_into_registered(GPU);
            let Pair { writer, reader, peers, .. } = &mut pair;
            for seed in 0..3 {
                let (source, destination) = (filled(GPU, seed, LEN), Buffer::zeroed(GPU, LEN).unwrap());
                let [theirs, ours] = [(&mut *writer, &source), (&mut *reader, &destination)].map(|(node, memory)| {
                    let region = KvRegion::new(memory.as_ptr(), PAGE_BYTES, PAGE_BYTES, ids.len());
                    // SAFETY: the memory is freed only once it has been unregistered.
                    unsafe {
                        node.lane.register_memory(node.endpoint, memory.as_ptr(), LEN, GPU).unwrap();
                        node.lane.register(&KvLayout::new(GPU, [region]).unwrap()).unwrap()
                    }
                });
                writer.lane.offer(1, writer.endpoint, b"key", &Offer::new(&theirs, &ids), &patient()).unwrap();
                let positions = Vec::from_iter(0..128);
                reader.lane.pull(2, peers[1], b"key", &ours, &Blocks::new(&positions, &ids), &patient()).unwrap();
                assert_eq!(reader.success(2).path, expected, "with {threads} threads, in round {seed}");
                assert_holds(&destination, seed, LEN);
                reader.lane.release_lease_blocking(peers[1], b"key", &patient()).unwrap();
                writer.success(1);
                writer.lane.unregister_memory(writer.endpoint, source.as_ptr(), LEN).unwrap();
                reader.lane.unregister_memory(reader.endpoint, destination.as_ptr(), LEN).unwrap();
            }
        }
    });
}
