//! Requests and replies over TCP, RDMA and shared memory, in the wire format of ofl.
//!
//! A lane opens a [`Client`] and makes [`Call`]s on it, which complete on its queue. A [`Server`]
//! hands each [`Request`] to a handler on a pinned worker.
//!
//! ```
//! use std::time::Duration;
//! use spinlane::rpc::{Call, ClientConfig, Request, ServerConfig};
//! use spinlane::{Engine, LaneConfig, Options};
//!
//! # fn main() -> spinlane::Result<()> {
//! let engine = Engine::new()?;
//! let server = engine.rpc_server(&ServerConfig::new("o1tcp://127.0.0.1:0", "shout"))?;
//! server.start(|mut request: Request| {
//!     let (payload, reply) = request.payload_and_reply();
//!     reply.iter_mut().zip(payload).for_each(|(to, from)| *to = from.to_ascii_uppercase());
//!     let len = payload.len();
//!     request.answer(0, len);
//! })?;
//!
//! let (mut lane, options) = (engine.lane(&LaneConfig::new())?, Options::new().timeout(Duration::from_secs(10)));
//! let client = lane.rpc_open(&ClientConfig::new(&server.urls()[0], "shout"))?;
//! lane.rpc_connect_blocking(client, &options)?;
//! let mut reply = [0; 64];
//! let completion = lane.rpc_call_blocking(client, Call::new(1).part(b"draft"), &mut reply, &options)?;
//! assert_eq!(&reply[..completion.len], b"DRAFT");
//! # Ok(())
//! # }
//! ```

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handshake;
mod pieces;
mod pipe;
mod server;
mod slot_memory;
mod socket;
mod url;
mod wire;

pub use client::{Call, Client, ClientConfig, ClientInfo, Reply};
pub use server::{Request, Server, ServerConfig, ServerStats};
pub use url::Backend;

pub(crate) use client::{CallMode, ClientFront, ClientFronts, ClientService, ShortSender, ToClients};

pub use crate::sys::verbs::{RdmaGid, rdma_gids};

/// The op that every server answers itself, with the request cut to the reply's capacity.
pub const OP_ECHO: u16 = 0;
/// The most parts that a request is gathered from.
pub const MAX_PARTS: usize = 16;
/// The most ranges that a reply is scattered over.
pub const MAX_RANGES: usize = 16;
/// The most calls that a connection has in flight.
pub const MAX_INFLIGHT: usize = 64;
/// The greatest limit of a request's or a reply's length.
pub const MAX_BYTES: usize = 1 << 30;
