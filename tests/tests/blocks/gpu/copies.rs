//! Every path gives the reference's bytes.

use spinlane::MemoryKind::{Gpu, Host, Pinned};
use spinlane::{Buffer, Device, ErrorKind, Path};
use spinlane_tests::{Driver, Node, assert_refused, gpu_tests, patient};

use super::{DIRECT, METHODS, STAGED, caches};
use crate::cache::{Cache, Geometry, Selection};
use crate::copies::{Way, check_random_layouts, check_random_pieces};
use crate::cuda::{self, GPU};
use crate::harness::{case, endpoint_config, gpu_node, lane_config, pairs};

gpu_tests!(
    random_layouts_match_the_reference,
    random_pieces_match_the_reference,
    copies_that_need_many_launches_match_the_reference,
    the_engine_chooses_by_size_count_and_direction,
    a_cache_may_span_allocations_or_share_one,
    memory_that_is_elsewhere_is_refused,
);

/// The two drivers get different seeds, and so does each way.
fn for_every_way(driver: Driver, seeds_each: u64, check: fn(&mut spinlane::Lane, Way, std::ops::Range<u64>)) {
    let direct = DIRECT.into_iter().flat_map(|kinds| {
        let insisting = METHODS.map(|path| Way(kinds, patient().path(path), Some(path)));
        let one_sm = Way(kinds, patient().path(Path::Kernel).max_sms(1).background(), Some(Path::Kernel));
        insisting.into_iter().chain([one_sm, Way(kinds, patient(), None)])
    });
    let staged = STAGED.map(|kinds| Way(kinds, patient(), Some(Path::Staged)));
    let by_cpu = [[Pinned, Host], [Pinned, Pinned]].map(|kinds| Way(kinds, patient(), Some(Path::Cpu)));
    let mut node = gpu_node(driver);
    for (way, index) in direct.chain(staged).chain(by_cpu).zip(100 * driver as u64..) {
        case(way);
        check(&mut node.lane, way, index * seeds_each..(index + 1) * seeds_each);
    }
}

fn random_layouts_match_the_reference(driver: Driver) {
    for_every_way(driver, 25, check_random_layouts);
}

fn random_pieces_match_the_reference(driver: Driver) {
    for_every_way(driver, 5, check_random_pieces);
}

/// With the smallest pool and the default one: many layers, many blocks, and long pieces.
fn copies_that_need_many_launches_match_the_reference(driver: Driver) {
    for config in [lane_config(driver, GPU).block_copies(1, 16), lane_config(driver, GPU)] {
        let mut node = Node::with(&config, &endpoint_config(GPU));
        for (layers, blocks, piece_bytes) in [(1700, 3, 48), (2, 4200, 33), (64, 256, 64), (1, 2, 9 << 20 | 1)] {
            for kinds in DIRECT.into_iter().chain(STAGED) {
                case((&config, layers, blocks, kinds));
                let (from, mut to) = caches(&mut node, kinds, &Geometry::plain(layers, blocks, piece_bytes));
                let (selection, options) = (Selection::reversed(0..blocks as u32), patient().background());
                let options = if kinds.contains(&Host) { options } else { options.path(Path::Kernel) };
                node.lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &options).unwrap();
                to.expect(&from.image, &selection);
            }
        }
    }
}

fn the_engine_chooses_by_size_count_and_direction(driver: Driver) {
    let mut node = gpu_node(driver);
    for (kinds, piece_bytes, selection, path) in [
        ([Gpu, Pinned], 4096, Selection::reversed(0..16), Path::Kernel),
        ([Gpu, Pinned], 4096, Selection::reversed(0..1), Path::CopyEngine),
        ([Gpu, Pinned], 4096, Selection::reversed(0..4), Path::CopyEngine),
        ([Gpu, Pinned], 32 << 10, Selection::reversed(0..16), Path::Kernel),
        // Neighbours merge into one piece.
        ([Pinned, Gpu], 4096, Selection::new(0..15, 1..16), Path::CopyEngine),
        ([Pinned, Gpu], 1 << 20, Selection::reversed(0..16), Path::CopyEngine),
        ([Gpu, Gpu], 1 << 20, Selection::reversed(0..16), Path::Kernel),
    ] {
        case((kinds, piece_bytes, &selection));
        let (from, mut to) = caches(&mut node, kinds, &Geometry::plain(1, 16, piece_bytes));
        let completion = node.lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient());
        assert_eq!(completion.unwrap().path, Some(path));
        to.expect(&from.image, &selection);
    }
    // With the driver's batched call, which came with CUDA 12.8, an offload takes no SM.
    let ((from, mut to), selection) =
        (caches(&mut node, [Gpu, Pinned], &Geometry::plain(1, 16, 32 << 10)), Selection::reversed(0..16));
    let completion =
        node.lane.copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient().background());
    let mut version = 0;
    // SAFETY: the driver writes one number.
    unsafe { cuda::cuda!(cuDriverGetVersion(&mut version)) };
    assert_eq!(completion.unwrap().path, Some(if version >= 12080 { Path::CopyEngine } else { Path::Kernel }));
    to.expect(&from.image, &selection);
}

/// As torch's expandable segments and its caching allocator make them.
fn a_cache_may_span_allocations_or_share_one(driver: Driver) {
    const ALLOCATION_BYTES: usize = 2 << 20;
    let (gpu, mut node, geometry) = (cuda::Gpu::start(), gpu_node(driver), Geometry::plain(2, 16, 150_000));
    let start = gpu.map_allocations(5, ALLOCATION_BYTES);
    let [mut first, mut second] = [0, 1].map(|index| {
        // SAFETY: the two caches follow each other in the mapping, which is never freed.
        let buffer = unsafe { Buffer::from_raw(start.wrapping_add(index * geometry.len()), geometry.len(), GPU) };
        Cache::within(&mut node.lane, buffer, &geometry, index as u64)
    });
    let mut host = Cache::new(&mut node.lane, Pinned, &geometry, 2);
    for (seed, (path, is_merged)) in pairs(&METHODS, &[false, true]).into_iter().enumerate() {
        case((path, is_merged));
        let selection = if is_merged { Selection::new(0..16, 0..16) } else { Selection::reversed(0..16) };
        let mut copy = |from: &Cache, to: &mut Cache| {
            node.lane
                .copy_blocks_blocking(&from.handle, &to.handle, &selection.blocks(), &patient().path(path))
                .unwrap();
            to.expect(&from.image, &selection);
        };
        host.refill(10 + seed as u64);
        copy(&host, &mut first);
        copy(&first, &mut second);
        host.refill(3);
        copy(&second, &mut host);
    }
}

fn memory_that_is_elsewhere_is_refused(driver: Driver) {
    let (mut node, geometry) = (gpu_node(driver), Geometry::plain(1, 4, 1000));
    let (on_gpu, on_host) = caches(&mut node, [Gpu, Host], &geometry);
    for (geometry, device, cache) in
        [(&geometry, GPU, &on_host), (&geometry, Device::Cpu, &on_gpu), (&Geometry::plain(1, 4, 1 << 30), GPU, &on_gpu)]
    {
        // SAFETY: it is refused.
        let registered = unsafe { node.lane.register(&geometry.layout(device, cache.buffer.as_ptr())) };
        assert_refused(registered, ErrorKind::InvalidArgument, &format!("which is not on {device}"));
    }
    let one = Selection::new([0], [0]);
    let by_kernel =
        node.lane.copy_blocks(0, &on_gpu.handle, &on_host.handle, &one.blocks(), &patient().path(Path::Kernel));
    assert_refused(by_kernel, ErrorKind::PathUnavailable, "from Gpu to Host");
    let without_gpu =
        Node::open(driver).lane.copy_blocks(0, &on_gpu.handle, &on_host.handle, &one.blocks(), &patient());
    assert_refused(without_gpu, ErrorKind::InvalidArgument, "registered for cuda:0");
    on_host.verify("after the refusals");
}
