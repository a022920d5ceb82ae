//! The stream-ordered pool of GPU memory.

use spinlane::{Buffer, ErrorKind, ScratchPool};
use spinlane_tests::{Driver, gpu_tests};

use crate::cuda::{GPU, Gpu, assert_holds, filled};

gpu_tests!(the_pool_is_warm_and_keeps_its_threshold, allocations_follow_the_stream_and_never_wait_for_it);

const MIB: usize = 1 << 20;

fn the_pool_is_warm_and_keeps_its_threshold(_: Driver) {
    let gpu = Gpu::start();
    let (stream, pool) = (gpu.stream(), ScratchPool::new(GPU, 64 * MIB, 128 * MIB).unwrap());
    let levels = || (pool.reserved_bytes().unwrap(), pool.used_bytes().unwrap());
    assert_eq!(levels(), (64 * MIB, 0));
    let warm = pool.allocate(48 * MIB, stream.handle()).unwrap();
    assert_eq!(levels(), (64 * MIB, 48 * MIB));
    let beyond = [(); 8].map(|()| pool.allocate(64 * MIB, stream.handle()).unwrap());
    assert!(levels().0 >= 560 * MIB);
    // SAFETY: nothing uses them.
    beyond.into_iter().chain([warm]).for_each(|pointer| unsafe { pool.free(pointer, stream.handle()) }.unwrap());
    stream.synchronize();
    assert!(matches!(levels(), (reserved, 0) if (64 * MIB..=128 * MIB).contains(&reserved)), "{:?}", levels());

    let error = pool.allocate(1 << 50, stream.handle()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
}

fn allocations_follow_the_stream_and_never_wait_for_it(_: Driver) {
    const LEN: usize = 10_000;
    let gpu = Gpu::start();
    let (stream, pool) = (gpu.stream(), ScratchPool::new(GPU, MIB, MIB).unwrap());
    let buffers = [1, 2, 3].map(|seed| (seed, filled(GPU, seed, LEN), Buffer::zeroed(GPU, LEN).unwrap()));
    let stall = stream.stall();
    let pointers = buffers.each_ref().map(|(_, from, to)| {
        let scratch = pool.allocate(LEN, stream.handle()).unwrap();
        stream.copy(scratch, from.as_ptr(), LEN);
        stream.copy(to.as_ptr(), scratch, LEN);
        // SAFETY: its two uses are on the stream already.
        unsafe { pool.free(scratch, stream.handle()) }.unwrap();
        scratch
    });
    assert_eq!(pointers, [pointers[0]; 3], "memory that is freed on a stream is reused on it");
    stall.open();
    stream.synchronize();
    buffers.iter().for_each(|(seed, _, to)| assert_holds(to, *seed, LEN));
}
