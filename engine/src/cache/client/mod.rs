//! The cache's client.
//!
//! ```text
//! caller --- look-up ---> directory
//!    |
//!  lane <--- mail ---> spinlane-cache <--- socket ---> daemon
//!    |
//!    +------ copies ----> arena <--- spinlane-pin
//! ```
//!
//! | File | Runs on | Is about |
//! |---|---|---|
//! | `handle.rs`, `entries.rs` | the caller's thread | the public types, and the checks of arguments |
//! | `service.rs` | the lane's core | the stages of a load or a store |
//! | `request.rs`, `shared.rs` | all | what the threads share |
//! | `connection.rs` | `spinlane-cache` | dialling, the socket, and whether the daemon answers |
//! | `requests.rs` | `spinlane-cache` | holds and reservations, from their first message to their last |
//! | `mapping.rs` | `spinlane-pin` | pinning the arena, and letting go of it |

mod connection;
mod entries;
mod handle;
mod mapping;
mod request;
mod requests;
mod service;
mod shared;

pub use entries::Entries;
pub use handle::{Client, ClientConfig};

pub(crate) use service::CacheTransfers;
