//! The host's KV cache, across real processes.
//!
//! The tests that need a GPU or root are ignored unless `--include-ignored` is given.

mod adoption;
#[path = "../blocks/cache.rs"]
#[allow(dead_code, reason = "the tests of block copies use the rest")]
mod blocks;
mod client;
#[path = "../gpu/cuda.rs"]
#[allow(dead_code, reason = "the relay's GPU tests use the rest")]
mod cuda;
mod disk;
mod fixtures;
#[path = "../gpu/harness.rs"]
#[allow(dead_code, reason = "the relay's GPU tests use the rest")]
mod harness;
mod misbehaving;
mod protocol;
mod raw;
mod starting;
