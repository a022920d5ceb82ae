//! One KV cache for the whole host, which any number of engines share.

mod admin;
mod arena;
mod client;
mod daemon;
mod directory;
pub(crate) mod disk;
mod eviction;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod geometry;
mod huge_pages;
mod limits;
mod prometheus;
mod status;
mod wire;

pub use client::{Client, ClientConfig, Entries};
pub use wire::Key;

// Users run and inspect the daemon through `spinlane cache`, so these are no part of the stable API.
#[doc(hidden)]
pub use {
    admin::{clear, on_host, status},
    daemon::{Server, ServerConfig},
    prometheus::prometheus,
    status::{NamespaceStatus, Status, TierStatus},
};

pub(crate) use client::CacheTransfers;
