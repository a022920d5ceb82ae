//! Copies and fences keep the order of the caller's streams, and leave its graphs alone.

use std::sync::Barrier;

use spinlane::MemoryKind::{Gpu, Pinned};
use spinlane::{ErrorKind, Options, ScratchPool, Stream};
use spinlane_tests::{Driver, gpu_tests, hasty, patient};

use super::{DIRECT, METHODS, STAGED, caches};
use crate::cache::{Cache, Geometry, Selection};
use crate::copies::{Way, check_random_layouts};
use crate::cuda::{self, GPU, HostStream};
use crate::harness::{assert_silent, case, gpu_node, pairs};

gpu_tests!(
    a_copy_reads_only_after_the_kernel_that_writes,
    a_copy_writes_only_after_the_kernel_that_reads,
    a_waiting_stream_reads_what_the_copy_wrote,
    the_bytes_are_in_place_at_the_completion,
    a_fence_waits_for_its_own_stream_alone,
    a_copy_that_times_out_is_held_only_if_it_was_queued,
    a_capture_on_another_thread_survives,
    a_capturing_stream_is_refused,
);

fn geometry() -> Geometry {
    Geometry::plain(2, 16, 3000)
}

fn all() -> Selection {
    Selection::reversed(0..16)
}

/// Queues a kernel that overwrites one cache with another.
pub fn overwrite(stream: HostStream<'_>, to: &mut Cache, from: &Cache) {
    stream.copy(to.buffer.as_ptr(), from.buffer.as_ptr(), from.image.bytes.len());
    to.image = from.image.clone();
}

/// Each way to start after a stream: gated by the lane, on that stream, or on another behind it.
fn orders(stream: Stream, other: Stream) -> Vec<Options> {
    let after = patient().after(stream);
    let orders = pairs(&[after, after.then(stream), after.then(other)], &METHODS);
    orders.into_iter().map(|(options, path)| options.path(path)).collect()
}

fn a_copy_reads_only_after_the_kernel_that_writes(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let (stream, other) = (gpu.stream(), gpu.stream());
    let produced = Cache::new(&mut node.lane, Gpu, &geometry(), 3);
    let mut ways = pairs(&[[Gpu, Pinned], [Gpu, Gpu]], &orders(stream.handle(), other.handle()));
    ways.push((STAGED[0], patient().after(stream.handle())));
    for (kinds, options) in ways {
        case((kinds, options));
        let (mut from, mut to) = caches(&mut node, kinds, &geometry());
        let stall = stream.stall();
        overwrite(stream, &mut from, &produced);
        node.lane.copy_blocks(1, &from.handle, &to.handle, &all().blocks(), &options).unwrap();
        assert_silent(&mut node, 1);
        stall.open();
        node.success(1);
        to.expect(&from.image, &all());
    }
}

fn a_copy_writes_only_after_the_kernel_that_reads(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let (stream, other) = (gpu.stream(), gpu.stream());
    let mut ways = pairs(&[[Pinned, Gpu], [Gpu, Gpu]], &orders(stream.handle(), other.handle()));
    ways.push((STAGED[1], patient().after(stream.handle())));
    for (kinds, options) in ways {
        case((kinds, options));
        let ((from, mut to), mut seen) =
            (caches(&mut node, kinds, &geometry()), Cache::new(&mut node.lane, Gpu, &geometry(), 3));
        let stall = stream.stall();
        overwrite(stream, &mut seen, &to);
        node.lane.copy_blocks(1, &from.handle, &to.handle, &all().blocks(), &options).unwrap();
        assert_silent(&mut node, 1);
        stall.open();
        node.success(1);
        seen.verify("what the kernel read");
        to.expect(&from.image, &all());
    }
}

fn a_waiting_stream_reads_what_the_copy_wrote(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let slow = gpu.stream();
    for (path, is_null) in pairs(&METHODS, &[false, true]) {
        case((path, is_null));
        let waiter = if is_null { gpu.null_stream() } else { gpu.stream() };
        let (from, mut to) = caches(&mut node, [Pinned, Gpu], &geometry());
        let mut seen = Cache::new(&mut node.lane, Gpu, &geometry(), 3);
        let (stall, options) = (slow.stall(), patient().after(slow.handle()).then(waiter.handle()).path(path));
        node.lane.copy_blocks(1, &from.handle, &to.handle, &all().blocks(), &options).unwrap();
        to.image.take(&from.image, &all());
        overwrite(waiter, &mut seen, &to);
        assert!(!waiter.is_idle());
        stall.open();
        // The lane is not polled: the GPU keeps the order.
        waiter.synchronize();
        seen.verify("what the waiting stream read");
        node.success(1);
    }
}

fn the_bytes_are_in_place_at_the_completion(driver: Driver) {
    let (mut node, geometry, all) = (gpu_node(driver), Geometry::plain(4, 32, 32 << 10), Selection::reversed(0..32));
    let (first, mut to) = caches(&mut node, [Gpu, Pinned], &geometry);
    let sources = [first, Cache::new(&mut node.lane, Gpu, &geometry, 3)];
    let expected = sources.each_ref().map(|from| {
        to.image.take(&from.image, &all);
        to.image.bytes.clone()
    });
    for round in 0..300 {
        let options = patient().path(METHODS[round / 2 % 2]);
        node.lane.copy_blocks_blocking(&sources[round % 2].handle, &to.handle, &all.blocks(), &options).unwrap();
        // From both ends first, where the last bytes land.
        let (bytes, expected) = (&to.buffer.as_slice().unwrap()[..geometry.len()], &expected[round % 2]);
        assert!(bytes.last_chunk::<4096>() == expected.last_chunk() && bytes == expected, "round {round}");
    }
}

fn a_fence_waits_for_its_own_stream_alone(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let (slow, quick) = (gpu.stream(), gpu.stream());
    let (from, mut to) = caches(&mut node, [Gpu, Gpu], &geometry());
    node.lane.fence(1, slow.handle(), &patient()).unwrap();
    let stall = slow.stall();
    node.lane.fence(2, slow.handle(), &patient()).unwrap();
    node.lane.fence(3, slow.handle(), &hasty()).unwrap();
    node.success(1);
    assert_eq!(node.completion(3).status, Err(ErrorKind::TimedOut));

    overwrite(quick, &mut to, &from);
    node.lane.fence_blocking(quick.handle(), &patient()).unwrap();
    assert!(quick.is_idle());
    node.lane.fence_blocking(Stream::NULL, &patient()).unwrap();
    node.lane
        .copy_blocks_blocking(&from.handle, &to.handle, &all().blocks(), &patient().after(quick.handle()))
        .unwrap();
    to.expect(&from.image, &all());
    assert_silent(&mut node, 2);
    stall.open();
    node.success(2);
    assert!(slow.is_idle());
}

fn a_copy_that_times_out_is_held_only_if_it_was_queued(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let (stream, (from, mut to)) = (gpu.stream(), caches(&mut node, [Gpu, Pinned], &geometry()));
    for is_queued in [false, true] {
        case(is_queued);
        let (stall, options) = (stream.stall(), hasty().after(stream.handle()));
        let options = if is_queued { options.then(stream.handle()) } else { options };
        node.lane.copy_blocks(1, &from.handle, &to.handle, &all().blocks(), &options).unwrap();
        let completion = node.completion(1);
        assert_eq!((completion.status, completion.held), (Err(ErrorKind::TimedOut), is_queued));
        assert_silent(&mut node, 1);
        stall.open();
        if is_queued {
            node.released(1);
            to.image.take(&from.image, &all());
        }
        assert_silent(&mut node, 1);
        to.verify("after the stall");
    }
}

fn a_capture_on_another_thread_survives(driver: Driver) {
    let (gpu, turn) = (cuda::Gpu::start(), Barrier::new(2));
    let stream = gpu.stream().handle();
    std::thread::scope(|scope| {
        scope.spawn(|| cuda::Gpu::start().capture(|_| (0..2).for_each(|_| _ = turn.wait())));
        turn.wait();
        let mut node = gpu_node(driver);
        let direct = pairs(&DIRECT, &METHODS.map(|path| patient().path(path).after(stream)));
        for (kinds, options) in direct.into_iter().chain(pairs(&STAGED, &[patient()])) {
            check_random_layouts(&mut node.lane, Way(kinds, options, None), 0..4);
        }
        let (from, to) = caches(&mut node, [Pinned, Gpu], &geometry());
        node.lane.copy_blocks(1, &from.handle, &to.handle, &all().blocks(), &patient().then(stream)).unwrap();
        node.success(1);
        let pool = ScratchPool::new(GPU, 1 << 20, 1 << 20).unwrap();
        // SAFETY: nothing uses the allocation.
        unsafe { pool.free(pool.allocate(64 << 20, stream).unwrap(), stream) }.unwrap();
        node.lane.fence_blocking(stream, &patient()).unwrap();
        drop((node, pool, from, to));
        turn.wait();
    });
}

fn a_capturing_stream_is_refused(driver: Driver) {
    let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
    let (from, to) = caches(&mut node, [Pinned, Gpu], &geometry());
    gpu.capture(|capturing| {
        for stream in [capturing, Stream::NULL] {
            for options in [patient().after(stream), patient().then(stream)] {
                let error = node.lane.copy_blocks(0, &from.handle, &to.handle, &all().blocks(), &options).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Capturing);
            }
            assert_eq!(node.lane.fence(0, stream, &patient()).unwrap_err().kind(), ErrorKind::Capturing);
        }
    });
    to.verify("after the refusals");
}
