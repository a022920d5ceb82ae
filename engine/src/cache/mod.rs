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
mod limits;
mod prometheus;
mod status;
mod wire;

pub use admin::{clear, on_host, status};
pub use client::{Client, ClientConfig, Entries};
pub use daemon::{Server, ServerConfig};
pub use prometheus::prometheus;
pub use status::{NamespaceStatus, Status, TierStatus};
pub use wire::Key;

pub(crate) use client::CacheTransfers;
