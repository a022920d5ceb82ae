//! spinlane moves KV cache, model weights and tensors between the processes, GPUs and hosts of an LLM server.
//!
//! An [`Engine`] makes [`Lane`]s, one for each thread. A lane opens [`Endpoint`]s, which connect
//! to those of other processes, and relays messages in four forms:
//!
//! | Form | Calls | Use |
//! |---|---|---|
//! | channel | [`send`](Lane::send), [`recv`](Lane::recv) | the lowest latency, in order |
//! | ticket | [`put`](Lane::put), [`get`](Lane::get) | pipelines with their own control plane |
//! | in place | [`reserve`](Lane::reserve), [`publish`](Lane::publish), [`borrow`](Lane::borrow), [`release`](Lane::release) | no copy |
//! | lease | [`offer`](Lane::offer), [`pull`](Lane::pull), [`release_lease`](Lane::release_lease) | blocks of a KV cache |
//!
//! A lane also [copies blocks](Lane::copy_blocks) within a process. The modules [`cache`], [`store`] and [`rpc`] have the
//! host's KV cache, the weight store and calls.
//!
//! ```
//! use std::time::Duration;
//! use spinlane::{EndpointConfig, Engine, LaneConfig, Options};
//!
//! # fn main() -> spinlane::Result<()> {
//! let engine = Engine::new()?;
//! let options = Options::new().timeout(Duration::from_secs(10));
//!
//! let mut writer = engine.lane(&LaneConfig::new())?;
//! let outbox = writer.open(&EndpointConfig::new())?;
//! let ticket = writer.put_blocking(outbox, b"hidden state", &options)?;
//!
//! // Any process on this host can do the rest, given `ticket.as_bytes()`.
//! let mut reader = engine.lane(&LaneConfig::new())?;
//! let inbox = reader.open(&EndpointConfig::new())?;
//! let mut message = vec![0; ticket.message_len()];
//! reader.get_blocking(inbox, &ticket, &mut message, &options)?;
//! assert_eq!(message, b"hidden state");
//! # writer.flush(None)
//! # }
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("spinlane runs on 64-bit Linux");

mod api;
mod blocks;
pub mod cache;
mod copy;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod kv;
mod memory;
pub mod metrics;
mod net;
mod ops;
mod relay;
mod resources;
pub mod rpc;
mod runtime;
pub mod store;
mod sys;
mod threads;

pub use api::{Completion, Engine, Event, Label, Lane, LaneConfig, Offer, Operation, Options, Refused};
pub use error::{Error, ErrorKind, Result};
pub use kv::{Blocks, KvCache, KvLayout, KvRegion, KvShape, KvView, LayerOrder, MemoryKind, Pieces, Slice};
pub use memory::{Buffer, DType, Destination, Device, Loan, ScratchPool, Source, TensorInfo};
pub use ops::{Endpoint, LaneStats, Path, Peer, Sender};
pub use relay::{EndpointConfig, EndpointInfo, NixlConfig, Ticket};
pub use sys::cuda::{GpuInfo, Stream, gpus};
#[doc(hidden)]
pub use sys::diagnosis;
pub use sys::nixl::nixl_library;
pub use threads::Idle;

/// What this project's C and Python bindings and its command share. It is no part of the stable API.
#[doc(hidden)]
pub mod bindings {
    pub use spinlane_ring::fork::{Fd, Lineage, NoFork};

    pub use crate::api::{PlainCall, Polled};
    pub use crate::memory::parse_size;
    pub use crate::store::shards::{ShardLoader, ShardTensor};
    pub use crate::store::sockets::{find_socket, numbered_socket};
    pub use crate::store::strides::{StridedElements, unions_of_overlapping};
    pub use crate::sys::cpu::CpuMask;
    pub use crate::sys::host_limits::available_host_bytes;
    pub use crate::threads::{LineLog, flush_warnings, forward_warnings, parse_seconds, printable};
}

/// Runs the manual's Rust blocks. `tools/test-manual` fails if a page that has one is missing here.
#[cfg(doctest)]
#[doc = include_str!("../../docs/start.md")]
struct Manual;
