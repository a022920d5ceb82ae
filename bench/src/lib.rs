//! Benchmarks of spinlane beside floors and peers.

mod blocks;
mod c_api;
mod cache;
mod decode;
pub mod harness;
mod kv;
mod nixl;
pub mod relay;
mod rpc;
mod size;
mod store;

pub use harness::format_time;
pub use size::{format_size, parse_size};
pub use spinlane::bindings::parse_seconds;

/// The benchmarks, which a program mounts as its subcommand `bench`.
#[derive(Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum Command {
    /// Measure the relay between two processes, beside the floor
    Relay(relay::Relay),
    /// Measure the weight store: loading, attaching, requests and growth
    Store(store::Store),
    /// Measure copies of scattered KV-cache blocks, beside one contiguous copy and the driver's ways
    Blocks(blocks::Blocks),
    /// Measure the hand-over of KV-cache blocks between two processes, beside the floor
    Kv(kv::Kv),
    /// Measure the host's KV cache: stores, loads, look-ups, the disk and a restart
    Cache(cache::Cache),
    /// Measure the relay over NIXL, beside bare NIXL
    Nixl(nixl::Nixl),
    /// Measure calls over TCP and shared memory, beside bare loops
    Rpc(rpc::Rpc),
    /// Measure the tail of a small call and a small put while KV blocks saturate a lane
    Decode(decode::Decode),
}

impl Command {
    /// Runs the benchmark and prints its results.
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Relay(benchmark) => benchmark.run(None),
            Self::Kv(benchmark) => benchmark.run(),
            Self::Cache(benchmark) => benchmark.run(),
            Self::Nixl(benchmark) => benchmark.run(),
            Self::Rpc(benchmark) => benchmark.run(),
            Self::Decode(benchmark) => benchmark.run(),
            Self::Store(benchmark) => benchmark.run(),
            Self::Blocks(benchmark) => benchmark.run(),
        }
    }
}
