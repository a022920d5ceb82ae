//! Runs the `spinlane` binary as a user would.

mod bench;
mod bench_blocks;
mod bench_cache;
mod bench_kv;
#[cfg(feature = "nixl")]
mod bench_nixl;
mod bench_relay;
mod bench_rpc;
mod cache;
mod check;
mod containers;
mod demo;
mod doctor;
mod failures;
mod files;
mod gpu;
#[cfg(feature = "nixl")]
mod nixl;
mod observe;
mod peers;
mod refusals;
mod rpc;
mod running;
mod soak;
mod store;
mod transfers;
mod warnings;
#[cfg(not(feature = "nixl"))]
mod without_nixl;
