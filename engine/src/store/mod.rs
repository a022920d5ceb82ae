//! Allocations that outlive the processes that map them, such as a model's weights.
//!
//! A [`Server`] owns memory on one device, and speaks the protocol of NVIDIA Dynamo's GPU Memory
//! Service. One [`Client`] writes and commits; any number then map the same memory read-only.
//! An [`AllocationStore`] is the allocations alone, for a program that hands out descriptors itself.
//!
//! ```
//! use std::os::unix::net::UnixStream;
//! use spinlane::store::{Client, ClientConfig, Lock, Manifest, Server, ServerConfig};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let socket = std::env::temp_dir().join(format!("spinlane-example-{}", std::process::id()));
//! // Usually `spinlane store serve`, in a process of its own.
//! let server = Server::bind(&socket, &ServerConfig::new())?;
//! let (stop, stopped) = UnixStream::pair()?;
//! let daemon = std::thread::spawn(move || server.run(stopped, |_| {}));
//!
//! let mut client = Client::connect(&socket, &ClientConfig::new().lock(Lock::WriteIfEmpty))?;
//! if client.lock() == Some(Lock::Write) {
//!     let mut manifest = Manifest::new();
//!     manifest.push("bias", "U8", &[4], 4)?;
//!     client.load(&manifest, |_tensor, _offset, bytes| spinlane::Result::<()>::Ok(bytes.fill(7)))?;
//!     client.commit()?;
//!     client.remap(None)?;
//! }
//! let weights = client.attach()?;
//! let mut bias = [0; 4];
//! weights.read(weights.manifest().find("bias").unwrap(), 0, &mut bias)?;
//! assert_eq!(bias, [7; 4]);
//! # drop(stop);
//! # Ok(daemon.join().unwrap()?)
//! # }
//! ```

mod address_range;
mod allocations;
mod client;
mod connection;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod layout;
mod limits;
mod load;
mod lock;
mod manifest;
mod mapping;
mod physical;
mod server;
mod service;
pub(crate) mod shards;
pub(crate) mod sockets;
mod status;
pub(crate) mod strides;
mod weights;
mod wire;

pub use allocations::{Allocation, AllocationStore, StoreConfig};
pub use client::{Client, ClientConfig};
pub use layout::Entry;
pub use lock::{Lock, State};
pub use manifest::{Manifest, Tensor};
pub use mapping::Mapping;
pub use server::{Server, ServerConfig};
pub use status::{Event, Status, history, status, status_within};
pub use weights::Weights;

/// Refuses an object that came through a fork.
fn check_process(lineage: spinlane_ring::fork::Lineage) -> crate::error::Result<()> {
    if lineage.is_inherited() { Err(crate::error::ErrorKind::Forked.into()) } else { Ok(()) }
}
