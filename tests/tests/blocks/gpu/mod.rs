//! The tests that need an NVIDIA GPU, each in a process of its own. `tools/test-gpu` runs them, and
//! `copies` and the random pulls of `direct` under compute-sanitizer too.

mod addresses;
mod copies;
mod direct;
mod leases;
mod queueing;
mod scratch;
mod streams;

use spinlane::MemoryKind::{self, Gpu, Host, Pinned};
use spinlane::Path;
use spinlane_tests::Node;

use crate::cache::{Cache, Geometry};

/// What the GPU copies by itself.
const DIRECT: [[MemoryKind; 2]; 3] = [[Gpu, Pinned], [Pinned, Gpu], [Gpu, Gpu]];
const STAGED: [[MemoryKind; 2]; 2] = [[Gpu, Host], [Host, Gpu]];
const METHODS: [Path; 2] = [Path::Kernel, Path::CopyEngine];

fn caches(node: &mut Node, kinds: [MemoryKind; 2], geometry: &Geometry) -> (Cache, Cache) {
    (Cache::new(&mut node.lane, kinds[0], geometry, 1), Cache::new(&mut node.lane, kinds[1], geometry, 2))
}
