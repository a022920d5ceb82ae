//! One module for each subcommand.

pub mod cache;
pub mod check;
mod daemon;
pub mod demo;
pub mod doctor;
pub mod observe;
pub mod recv;
pub mod rpc;
pub mod send;
pub mod soak;
pub mod store;

pub use spinlane_bench::parse_seconds;
