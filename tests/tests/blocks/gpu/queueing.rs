//! Descriptors are reused only after their copy has run, and a full pool is back-pressure.

use spinlane::MemoryKind::{Gpu, Pinned};
use spinlane::{Blocks, ErrorKind, Path};
use spinlane_tests::{Driver, Node, assert_refused, gpu_tests, patient};

use super::{DIRECT, METHODS, STAGED, caches};
use crate::cache::{Geometry, Selection};
use crate::cuda::{self, GPU};
use crate::harness::{assert_silent, case, endpoint_config, gpu_node, lane_config, pairs};
use crate::{heap, queueing};

gpu_tests!(
    more_batches_than_descriptors_wait_behind_a_stalled_stream,
    copies_queued_on_a_stalled_stream_meet_back_pressure_and_hold_up_no_other,
    a_copy_too_large_for_a_stream_to_wait_for_is_refused,
    a_million_pieces_complete_once,
    an_urgent_copy_overtakes_a_background_one,
    copies_do_not_allocate,
);

/// More than travel with a launch, so that the kernel reads them from the pool.
const BLOCKS_EACH: u32 = 600;

fn batch(index: u64) -> Selection {
    Selection::reversed(index as u32 * BLOCKS_EACH..(index as u32 + 1) * BLOCKS_EACH)
}

fn node_with_pool(driver: Driver, concurrency: usize) -> Node {
    Node::with(&lane_config(driver, GPU).block_copies(concurrency, 1024), &endpoint_config(GPU))
}

fn more_batches_than_descriptors_wait_behind_a_stalled_stream(driver: Driver) {
    const COPIES: u64 = 40;
    let (gpu, mut node) = (cuda::Gpu::start(), node_with_pool(driver, 1));
    let stream = gpu.stream();
    for kinds in DIRECT.into_iter().chain(STAGED) {
        case(kinds);
        let (from, mut to) = caches(&mut node, kinds, &Geometry::plain(2, COPIES as usize * BLOCKS_EACH as usize, 48));
        let (stall, options) = (stream.stall(), patient().after(stream.handle()));
        for token in 0..COPIES {
            node.lane.copy_blocks(token, &from.handle, &to.handle, &batch(token).blocks(), &options).unwrap();
        }
        assert_silent(&mut node, 0);
        to.verify("during the stall");
        stall.open();
        (0..COPIES).for_each(|token| assert_eq!(node.success(token).len, to.image.take(&from.image, &batch(token))));
        to.verify("after the stall");
    }
}

fn copies_queued_on_a_stalled_stream_meet_back_pressure_and_hold_up_no_other(driver: Driver) {
    const MAX_COPIES: u64 = 300;
    let gpu = cuda::Gpu::start();
    let stream = gpu.stream();
    let ways = [(Path::Kernel, BLOCKS_EACH), (Path::Kernel, 2), (Path::CopyEngine, 1), (Path::CopyEngine, 50)];
    for (concurrency, (path, blocks)) in pairs(&[2, 512], &ways) {
        case((concurrency, path, blocks));
        let mut node = node_with_pool(driver, concurrency);
        let geometry = Geometry::plain(1, (MAX_COPIES as usize + 2) * BLOCKS_EACH as usize, 16);
        let (from, mut to) = caches(&mut node, [Pinned, Gpu], &geometry);
        let part = |index: u64| Selection::reversed(index as u32 * BLOCKS_EACH..index as u32 * BLOCKS_EACH + blocks);
        let (stall, options) = (stream.stall(), patient().after(stream.handle()).then(stream.handle()).path(path));
        let mut submit =
            |token| node.lane.copy_blocks(token, &from.handle, &to.handle, &part(token).blocks(), &options);
        let (accepted, error) =
            (0..MAX_COPIES).find_map(|token| Some((token, submit(token).err()?))).expect("back-pressure");
        assert!(accepted >= 4 && error.kind() == ErrorKind::Full, "after {accepted}: {error}");

        for (index, options) in [(MAX_COPIES, patient()), (MAX_COPIES + 1, patient().background())] {
            node.lane.copy_blocks_blocking(&from.handle, &to.handle, &batch(index).blocks(), &options).unwrap();
            to.image.take(&from.image, &batch(index));
        }
        assert!(node.lane.poll().unwrap().is_none());
        stall.open();
        (0..accepted).for_each(|token| assert_eq!(node.success(token).len, to.image.take(&from.image, &part(token))));
        node.lane.copy_blocks(accepted, &from.handle, &to.handle, &part(accepted).blocks(), &options).unwrap();
        node.success(accepted);
        to.expect(&from.image, &part(accepted));
    }
}

fn a_copy_too_large_for_a_stream_to_wait_for_is_refused(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), node_with_pool(driver, 1));
    let (from, mut to) = caches(&mut node, [Gpu, Gpu], &Geometry::plain(1, 2049, 16));
    let (all, options) = (Selection::reversed(0..2049), patient().then(gpu.stream().handle()));
    for (path, cause) in METHODS.into_iter().zip(["raise the lane's block_copies", "is 256"]) {
        let submitted = node.lane.copy_blocks(0, &from.handle, &to.handle, &all.blocks(), &options.path(path));
        assert_refused(submitted, ErrorKind::TooLarge, cause);
    }
    to.verify("after the refusals");
    let blocks = Blocks::new(&all.from_ids[1..], &all.to_ids[1..]);
    node.lane.copy_blocks(1, &from.handle, &to.handle, &blocks, &options).unwrap();
    node.success(1);
    to.expect(&from.image, &Selection::new(1..2049, (0..2048).rev()));
}

fn a_million_pieces_complete_once(driver: Driver) {
    let mut node = gpu_node(driver);
    for kinds in [DIRECT[driver as usize], STAGED[driver as usize]] {
        case(kinds);
        queueing::check_a_million_pieces(&mut node, kinds);
    }
}

/// A worker could finish the first copy before the second is submitted, so both rounds drive the lane.
fn an_urgent_copy_overtakes_a_background_one(driver: Driver) {
    queueing::check_overtaking(&mut gpu_node(Driver::Caller), DIRECT[driver as usize], 600);
}

fn copies_do_not_allocate(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let stream = gpu.stream().handle();
    for way in pairs(&DIRECT, &[patient(), patient().after(stream), patient().after(stream).then(stream)]) {
        case(way);
        heap::check_copies(&mut node, way.0, &way.1);
    }
    for way in [(STAGED[0], patient()), (STAGED[1], patient()), (DIRECT[0], patient().path(Path::CopyEngine))] {
        case(way);
        heap::check_copies(&mut node, way.0, &way.1);
    }
}
