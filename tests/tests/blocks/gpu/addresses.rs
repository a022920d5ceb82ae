//! A pull by address keeps to its gate, whether that opens before its connection is made or after.

use spinlane::MemoryKind::Gpu;
use spinlane::{ErrorKind, Offer};
use spinlane_tests::{Driver, gpu_tests, patient, unique_address};

use super::streams::overwrite;
use crate::cache::{Cache, Geometry, Selection};
use crate::cuda;
use crate::harness::{assert_silent, case, gpu_node};
use crate::leases::first_ids;

gpu_tests!(a_pull_by_address_writes_only_after_its_gate);

fn a_pull_by_address_writes_only_after_its_gate(driver: Driver) {
    let (gpu, mut owner, geometry) = (cuda::Gpu::start(), gpu_node(Driver::Worker), Geometry::plain(2, 8, 3000));
    let (stream, ids, all) = (gpu.stream(), first_ids(8), Selection::reversed(0..8));
    let from = Cache::new(&mut owner.lane, Gpu, &geometry, 1);
    owner.lane.offer(1, owner.endpoint, b"key", &Offer::new(&from.handle, &ids).readers(9), &patient()).unwrap();
    // No peer leaves between the cases, since unpinning its pool would wait for the stall.
    for (opens_late, reader) in &mut [true, false].map(|opens_late| (opens_late, gpu_node(driver))) {
        case(*opens_late);
        let [mut to, earlier] = [2, 3].map(|seed| Cache::new(&mut reader.lane, Gpu, &geometry, seed));
        let (stall, gated) = (stream.stall(), patient().after(stream.handle()));
        overwrite(stream, &mut to, &earlier);
        for (token, address) in [(1, &owner.address), (2, &unique_address())] {
            let peer = reader.lane.peer_at(reader.endpoint, address).unwrap();
            reader.lane.pull(token, peer, b"key", &to.handle, &all.blocks(), &gated).unwrap();
        }
        if *opens_late {
            assert_eq!(reader.completion(2).status, Err(ErrorKind::Unreachable));
            reader.accept();
            assert_silent(reader, 1);
        }
        stall.open();
        reader.success(1);
        to.expect(&from.image, &all);
    }
}
