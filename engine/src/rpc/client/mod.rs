//! The client. Like a lane, it has a half on the caller's thread and a half in the core.
//!
//! | File | Runs on | Job |
//! |---|---|---|
//! | `config`, `call` | the caller's thread | The public types |
//! | `fronts`, `front` | the caller's thread | Checking a call, and writing its plan into a free slot |
//! | `short` | the caller's thread | Small calls, whose request leaves before they are planned |
//! | `shared` | both | A client's settings, and each slot's memory and plan |
//! | `service`, `core` | the core | Taking each call from its start to its completion |
//! | `active` | the core | Copying a call's bytes. All the core's `unsafe` access to them is here |
//! | `link` | the core | A connection's socket, shared rings or queue pair |
//! | `connect` | a thread of its own | Connecting, and the handshake |

mod active;
mod call;
mod config;
mod connect;
mod core;
mod front;
mod fronts;
mod link;
mod service;
mod shared;
mod short;

pub use call::{Call, Reply};
pub use config::{Client, ClientConfig, ClientInfo};

pub(crate) use front::{CallMode, ClientFront};
pub(crate) use fronts::ClientFronts;
pub(crate) use service::{ClientService, ToClients};
pub(crate) use short::ShortSender;
