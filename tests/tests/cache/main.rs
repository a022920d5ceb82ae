//! The host's KV cache, across real processes.
//!
//! The tests that need a GPU or root are ignored unless `--include-ignored` is given.

mod adoption;
#[path = "../blocks/cache.rs"]
#[allow(dead_code, reason = "the tests of block copies use the rest")]
mod blocks;
mod client;
mod disk;
mod fixtures;
mod misbehaving;
mod protocol;
mod raw;
mod starting;

use spinlane_tests::gpu::{cuda, harness};
