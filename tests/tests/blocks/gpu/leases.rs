//! Leases on caches in GPU memory.

use spinlane::MemoryKind::{Gpu, Host, Pinned};
use spinlane::{Offer, Path};
use spinlane_tests::{Driver, POOL_BYTES, QUOTA_BYTES, gpu_tests, patient};

use super::streams::overwrite;
use crate::cache::{Cache, Geometry, Selection};
use crate::harness::{case, gpu_node};
use crate::leases::{Pair, check_a_large_pull, check_random_pulls, first_ids};
use crate::{cuda, heap};

gpu_tests!(
    random_pulls_between_gpu_caches_match_the_reference,
    random_pulls_between_gpu_and_host_match_the_reference,
    a_pull_larger_than_the_pool_streams_through_it,
    a_layer_is_read_only_after_the_kernel_that_writes_it,
    a_pull_writes_only_after_the_kernel_that_reads,
    a_stopped_reader_loses_a_round_over_its_quota_and_repeats_it,
    leases_do_not_allocate,
);

fn gpu_pair(driver: Driver) -> Pair {
    Pair::of(gpu_node(driver), gpu_node(driver))
}

fn random_pulls_between_gpu_caches_match_the_reference(driver: Driver) {
    let first = 100 * driver as u64;
    check_random_pulls(driver, [Gpu; 2], &[None, Some(Path::HostSlot), Some(Path::DeviceSlot)], first..first + 30);
}

fn random_pulls_between_gpu_and_host_match_the_reference(driver: Driver) {
    for kinds in [[[Gpu, Host], [Pinned, Gpu]], [[Host, Gpu], [Gpu, Pinned]]][driver as usize] {
        case(kinds);
        check_random_pulls(driver, kinds, &[None], 200..230);
    }
}

fn a_pull_larger_than_the_pool_streams_through_it(driver: Driver) {
    for kinds in [[Gpu, Gpu], [Gpu, Host], [Host, Gpu]] {
        case(kinds);
        check_a_large_pull(gpu_pair(driver), kinds);
    }
}

fn a_layer_is_read_only_after_the_kernel_that_writes_it(driver: Driver) {
    let (gpu, mut pair, geometry) = (cuda::Gpu::start(), gpu_pair(driver), Geometry::plain(2, 8, 3000));
    let (stream, ids, all) = (gpu.stream(), first_ids(8), Selection::reversed(0..8));
    let computed = Cache::new(&mut pair.owner.lane, Gpu, &geometry, 3);
    for is_by_layer in [false, true] {
        case(is_by_layer);
        let (mut from, mut to) = pair.caches([Gpu; 2], &geometry);
        let (stall, after) = (stream.stall(), patient().after(stream.handle()));
        overwrite(stream, &mut from, &computed);
        if is_by_layer {
            let offer = pair.offer(1, "key", &Offer::new(&from.handle, &ids).layers_ready(0), &patient());
            pair.owner.lane.offer_layers(4, offer, 2, &after).unwrap();
        } else {
            pair.offer(1, "key", &Offer::new(&from.handle, &ids), &after);
        }
        pair.pull(2, "key", &to, &all, &patient());
        pair.release(3, "key");
        pair.waits(2);
        stall.open();
        (1..4 + u64::from(is_by_layer)).for_each(|token| pair.succeeds(token));
        to.expect(&computed.image, &all);
    }
}

fn a_pull_writes_only_after_the_kernel_that_reads(driver: Driver) {
    let (gpu, mut pair, geometry) = (cuda::Gpu::start(), gpu_pair(driver), Geometry::plain(2, 8, 3000));
    let (stream, all, (from, mut to)) = (gpu.stream(), Selection::reversed(0..8), pair.caches([Gpu; 2], &geometry));
    let mut seen = Cache::new(&mut pair.reader.lane, Gpu, &geometry, 3);
    let stall = stream.stall();
    overwrite(stream, &mut seen, &to);
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &patient());
    pair.pull(2, "key", &to, &all, &patient().after(stream.handle()));
    pair.release(3, "key");
    pair.waits(2);
    stall.open();
    (1..=3).for_each(|token| pair.succeeds(token));
    seen.verify("what the kernel read");
    to.expect(&from.image, &all);
}

fn a_stopped_reader_loses_a_round_over_its_quota_and_repeats_it(driver: Driver) {
    let (mut pair, all) = (Pair::of(gpu_node(driver), gpu_node(Driver::Caller)), Selection::reversed(0..64));
    let (from, mut to) = pair.caches([Gpu; 2], &Geometry::plain(2, 64, POOL_BYTES / 64));
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(64)), &patient());
    // One large round, and then many that are each within the quota.
    for (pulls, blocks) in [(1, 64), (16, 4)] {
        for first in (0..pulls).map(|pull| pull * blocks) {
            pair.pull(
                2,
                "key",
                &to,
                &Selection::new(first..first + blocks, (64 - first - blocks..64 - first).rev()),
                &patient(),
            );
        }
        pair.owner.drive_until("the rounds have most of the pool", |owner| owner.info().credit_bytes > POOL_BYTES / 2);
        pair.owner.drive_until("they keep to the quota", |owner| owner.info().credit_bytes <= QUOTA_BYTES);
        (0..pulls).for_each(|_| pair.succeeds(2));
    }
    to.expect(&from.image, &all);
}

fn leases_do_not_allocate(driver: Driver) {
    heap::check_leases(gpu_pair(driver), Gpu, Path::DeviceSlot);
}
