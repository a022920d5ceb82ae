//! The handling of a peer's records, for [`crate::fuzzing`]. The input damages the notifications of
//! a simulated run, which gives the fuzzer links, parcels and leases that exist.
//!
//! ```text
//! | seed:8 | then any number of: steps:8 | offset:8 | length:8 | bytes to write there |
//! ```

use super::world::World;
use crate::fuzzing::Target;
use crate::relay::wire::features::Features;
use crate::relay::wire::record::HEADER_BYTES;

pub(crate) const TARGETS: &[Target] = &[Target { name: "peer", samples, parse: run_with_damage }];

const MAX_DAMAGES: usize = 8;

fn samples() -> Vec<Vec<u8>> {
    vec![vec![1, 40, 1, 1, 7], vec![2, 90, 255, 2, 7, 0, 60, 3, 2, 255, 255]]
}

fn run_with_damage(bytes: &[u8]) -> bool {
    let Some((&seed, mut rest)) = bytes.split_first() else { return false };
    let mut world = World::new(seed.into(), Features::OURS);
    world.ledger.trusts_nobody = true;
    world.connect_all();
    for _ in 0..MAX_DAMAGES {
        let Some((&[steps, offset, len], after)) = rest.split_first_chunk() else { break };
        let damage;
        (damage, rest) = after.split_at(after.len().min(len.into()));
        (0..steps).for_each(|_| world.step());
        // An offset past the end adds records.
        if let Some(last) = world.switch.lock().in_flight.back_mut() {
            let start = last.bytes.len().min(HEADER_BYTES + usize::from(offset));
            last.bytes.splice(start..last.bytes.len().min(start + damage.len()), damage.iter().copied());
        }
    }
    (0..100).for_each(|_| world.step());
    world.finish();
    true
}
