//! The daemon, from the sockets down:
//!
//! | File | Is about |
//! |---|---|
//! | `server.rs`, `connections.rs` | Starting, the loop, admission, and packets |
//! | `service.rs` | What each request does, and what each client has open |
//! | `writers.rs` | When a departed writer can no longer write |
//! | `memory.rs` | The memory tier: it carries the index's changes out in the arena and the directory |
//! | `tiering.rs`, `read_ahead.rs`, `write_behind.rs` | What moves between the memory and the disk tier, and when |
//! | `ownership.rs`, `filling.rs` | Making an arena or taking an earlier daemon's, and backing it with memory |
//! | `index.rs`, `slots.rs`, `namespaces.rs` | The index, a state machine with no I/O and no clock |

mod config;
mod connections;
mod filling;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
mod index;
mod memory;
mod namespaces;
mod ownership;
mod read_ahead;
mod server;
mod service;
mod slots;
#[cfg(test)]
mod tests;
mod tiering;
mod write_behind;
mod writers;

pub use config::ServerConfig;
pub use server::Server;
