//! Direct pulls, and pulls between unlike caches, in GPU memory.

use spinlane::MemoryKind::{Gpu, Host, Pinned};
use spinlane::{Buffer, ErrorKind, Offer, Path};
use spinlane_tests::{Child, Driver, gpu_tests, patient};

use super::streams::overwrite;
use crate::cache::{Cache, Geometry, Image, Selection};
use crate::cuda::{self, GPU};
use crate::direct::{check_a_killed_owner, check_giving_up, check_many_at_once, check_reuse};
use crate::harness::{assert_silent, case, gpu_node};
use crate::leases::{Pair, check_random_pulls, first_ids};
use crate::unlike::check_unlike_pulls;

gpu_tests!(
    random_direct_pulls_match_the_reference,
    random_unlike_caches_match_the_reference,
    many_pulls_at_once_keep_their_own_blocks,
    blocks_that_are_reused_never_arrive,
    a_killed_owner_fails_its_pulls,
    a_pull_that_is_given_up_writes_nothing_later,
    a_cache_over_several_mappings_is_read_after_its_kernel,
    the_owners_own_process_goes_through_the_pool,
    direct_pulls_do_not_allocate,
);

fn random_direct_pulls_match_the_reference(driver: Driver) {
    let first = 300 + 100 * driver as u64;
    check_random_pulls(driver, [Gpu; 2], &[Some(Path::Direct), None], first..first + 30);
    check_random_pulls(driver, [Gpu, Pinned], &[Some(Path::Direct)], first..first + 10);
    // These are direct only where the GPU can reach both sides.
    for kinds in [[Host, Gpu], [Gpu, Host]] {
        case(kinds);
        check_unlike_pulls(driver, kinds, &[None], first..first + 10);
    }
}

fn random_unlike_caches_match_the_reference(driver: Driver) {
    let first = 100 * driver as u64;
    check_unlike_pulls(
        driver,
        [Gpu; 2],
        &[Some(Path::Direct), Some(Path::DeviceSlot), Some(Path::HostSlot)],
        first..first + 60,
    );
}

fn many_pulls_at_once_keep_their_own_blocks(driver: Driver) {
    check_many_at_once(driver, Gpu);
}

fn blocks_that_are_reused_never_arrive(driver: Driver) {
    check_reuse(driver, Gpu);
}

fn a_killed_owner_fails_its_pulls(_: Driver) {
    check_a_killed_owner(Driver::Caller, Gpu);
}

fn a_pull_that_is_given_up_writes_nothing_later(driver: Driver) {
    check_giving_up(driver, Gpu);
}

/// Its regions start and end within mappings, as those of vLLM's default cache do.
fn a_cache_over_several_mappings_is_read_after_its_kernel(driver: Driver) {
    fn geometry() -> Geometry {
        Geometry::plain(3, 8, 400_000)
    }
    let mut child = Child::spawn(driver, |parent, driver| {
        let (gpu, mut node) = (cuda::Gpu::start(), gpu_node(driver));
        // SAFETY: the mappings last as long as the process.
        let buffer = unsafe { Buffer::from_raw(gpu.map_allocations(6, 2 << 20).add(2_100_000), geometry().len(), GPU) };
        let (mut from, computed) =
            (Cache::exported(&mut node.lane, buffer, &geometry(), 1), Cache::new(&mut node.lane, Gpu, &geometry(), 3));
        let stream = gpu.stream();
        let stall = stream.stall();
        overwrite(stream, &mut from, &computed);
        node.lane
            .offer(
                1,
                node.endpoint,
                b"key",
                &Offer::new(&from.handle, &first_ids(8)),
                &patient().after(stream.handle()),
            )
            .unwrap();
        parent.tell(node.address.clone());
        node.hear::<()>(parent);
        stall.open();
        node.success(1);
        node.hear::<()>(parent);
    });
    let (mut reader, all) = (gpu_node(driver), Selection::reversed(0..8));
    let mut to = Cache::new(&mut reader.lane, Gpu, &geometry(), 2);
    let owner = reader.connect(&child.hear::<String>());
    reader.lane.pull(2, owner, b"key", &to.handle, &all.blocks(), &patient()).unwrap();
    assert_silent(&mut reader, 2);
    child.tell(());
    assert_eq!(reader.success(2).path, Some(Path::Direct));
    to.expect(&Image::new(&geometry(), 3), &all);
    reader.lane.release_lease_blocking(owner, b"key", &patient()).unwrap();
    child.tell(());
    reader.finish(child);
}

/// CUDA IPC does not work within one process.
fn the_owners_own_process_goes_through_the_pool(driver: Driver) {
    let (mut pair, geometry, all) =
        (Pair::of(gpu_node(driver), gpu_node(driver)), Geometry::plain(2, 8, 3000), Selection::reversed(0..8));
    let (from, mut to) =
        (Cache::direct(&mut pair.owner.lane, Gpu, &geometry, 1), Cache::new(&mut pair.reader.lane, Gpu, &geometry, 2));
    pair.offer(1, "key", &Offer::new(&from.handle, &first_ids(8)), &patient());
    pair.pull(2, "key", &to, &all, &patient().path(Path::Direct));
    pair.fails(2, ErrorKind::PathUnavailable);
    pair.pull(2, "key", &to, &all, &patient());
    assert_eq!(pair.completion(2).path, Some(Path::DeviceSlot));
    to.expect(&from.image, &all);
}

fn direct_pulls_do_not_allocate(driver: Driver) {
    crate::heap::check_leases(Pair::of(gpu_node(driver), gpu_node(driver)), Gpu, Path::Direct);
}
