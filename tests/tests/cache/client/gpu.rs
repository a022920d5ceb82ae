//! The tests that need an NVIDIA GPU, each in a process of its own.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use spinlane::cache::Entries;
use spinlane::{Device, ErrorKind, MemoryKind, Path};
use spinlane_tests::{Driver, gpu_tests, hasty, patient};

use super::fixtures::*;
use super::transfers::round_trip;
use crate::blocks::{Cache, Geometry};
use crate::cuda::{GPU, Gpu, cuda};
use crate::harness::{assert_silent, case, lane_config};

gpu_tests!(
    every_path_copies_chunks_that_span_pinned_parts,
    an_arena_that_is_not_pinned_is_staged,
    copies_wait_for_their_stream,
    a_cancelled_store_keeps_its_slots_until_the_gpu_has_stopped,
    pinning_leaves_a_capture_alone_and_outlasts_the_daemon,
);

fn gpu_user(daemon: &Daemon, driver: Driver, chunk_bytes: usize, seed: u64) -> User {
    let geometry = Geometry::plain(4, SLOTS as usize, chunk_bytes / 4);
    let user = User::with(client(&daemon.socket, GPU), &lane_config(driver, GPU), MemoryKind::Gpu, &geometry, seed);
    user.await_ready();
    user
}

fn every_path_copies_chunks_that_span_pinned_parts(driver: Driver) {
    let daemon = Daemon::start(1 << 30);
    let mut user = gpu_user(&daemon, driver, 4096, 0);
    for seed in 0..12 {
        let (path, sizes) =
            ([Path::Kernel, Path::CopyEngine][seed % 2], [(64, 300_000), (2500, 20), (16, 3000)][seed % 3]);
        case((seed, path));
        assert_eq!(round_trip(&mut user, MemoryKind::Gpu, seed as u64, sizes, &patient().path(path)), [path; 2]);
        daemon.clear();
    }
}

fn an_arena_that_is_not_pinned_is_staged(driver: Driver) {
    let (daemon, geometry) = (Daemon::start(64 << 20), Geometry::plain(1, 1, 1));
    let mut user =
        User::with(client(&daemon.socket, Device::Cpu), &lane_config(driver, GPU), MemoryKind::Gpu, &geometry, 0);
    for seed in 0..3 {
        assert_eq!(round_trip(&mut user, MemoryKind::Gpu, seed, (16, 100_000), &patient()), [Path::Staged; 2]);
    }
}

fn copies_wait_for_their_stream(driver: Driver) {
    let (gpu, daemon) = (Gpu::start(), Daemon::start(CAPACITY_BYTES));
    let [mut writer, mut reader, source] = [1, 2, 3].map(|seed| gpu_user(&daemon, driver, CHUNK_BYTES, seed));
    let (stream, len) = (gpu.stream(), source.cache.buffer.len());
    let (stall, after) = (stream.stall(), patient().after(stream.handle()));
    stream.copy(writer.cache.buffer.as_ptr(), source.cache.buffer.as_ptr(), len);
    writer.start_store(1, 0..4, &after);
    writer.start_store(2, 4..8, &hasty().after(stream.handle()));
    assert_eq!(writer.outcome(2).unwrap_err(), ErrorKind::TimedOut);
    assert_silent(&mut writer.node, 1);
    stall.open();
    writer.node.success(1);
    assert_eq!(reader.lookup(0..8), 4);

    let stall = stream.stall();
    reader.start_load(1, 0..4, &after);
    assert_silent(&mut reader.node, 1);
    reader.cache.verify("the load has not begun");
    stall.open();
    reader.node.success(1);
    reader.expect(&source, 0..4);

    let (keys, User { node, client, cache }) = (keys(0..1), &mut reader);
    let (entries, ordered) = (Entries::new(NAMESPACE, &keys, &[0]), patient().then(stream.handle()));
    let refused = node.lane.load_blocks(3, client, &cache.handle, &entries, &ordered);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
    daemon.assert_nothing_leaked();
    // Unpinning in the background would wait for the next round's stall.
    [writer, reader, source].iter().for_each(|user| user.client.close());
}

fn a_cancelled_store_keeps_its_slots_until_the_gpu_has_stopped(driver: Driver) {
    const LARGE_BYTES: usize = 4 << 20;
    let daemon = Daemon::start(SLOTS as usize * LARGE_BYTES);
    let [mut late, mut writer, mut reader] = [1, 2, 3].map(|seed| gpu_user(&daemon, driver, LARGE_BYTES, seed));
    let mut was_held = false;
    for first in (0..20 * SLOTS).step_by(SLOTS as usize) {
        daemon.clear();
        let store = late.start_store(1, first + 16..first + 32, &patient().path(Path::Kernel).max_sms(1));
        late.node.catch_up();
        late.await_answers();
        late.node.unread.extend(late.node.lane.poll().unwrap());
        late.node.lane.cancel(store).unwrap();
        writer.store(first..first + 16).unwrap();
        if late.node.completion(1).held {
            was_held = true;
            late.node.released(1);
        }
        reader.load(first..first + 16).unwrap();
        reader.expect(&writer, first..first + 16);
        if was_held {
            break;
        }
    }
    // A worker may have finished each copy before its cancel came.
    assert!(was_held || driver == Driver::Worker);
}

fn pinning_leaves_a_capture_alone_and_outlasts_the_daemon(driver: Driver) {
    let (gpu, mut daemon) = (Gpu::start(), Daemon::start(256 << 20));
    let mut writer = gpu_user(&daemon, driver, CHUNK_BYTES, 1);
    let (stream, mut graph) = (gpu.stream(), null_mut());
    // SAFETY: the stream is live, and the driver writes one handle.
    let second = unsafe {
        cuda!(cuStreamBeginCapture_v2(stream.raw, CU_STREAM_CAPTURE_MODE_GLOBAL));
        stream.copy(writer.cache.buffer.as_ptr(), writer.cache.buffer.as_ptr(), 1);
        let second = client(&daemon.socket, GPU);
        second.wait_ready(None).unwrap();
        writer.client.close();
        cuda!(cuStreamEndCapture(stream.raw, &mut graph));
        second
    };
    writer.client = second;
    writer.store(0..4).unwrap();

    daemon.restart(256 << 20);
    spinlane_tests::eventually("the entries are back", || {
        writer.client.wait_ready(None).is_ok() && writer.lookup(0..4) == 4
    });
    let (image, geometry) = (writer.cache.image.clone(), writer.cache.image.geometry.clone());
    writer.cache = Cache::new(&mut writer.node.lane, MemoryKind::Gpu, &geometry, 2);
    assert_ne!(writer.load(0..4).unwrap().path, Some(Path::Staged));
    writer.cache.expect(&image, &crate::blocks::Selection::new(0..4, 0..4));
}
