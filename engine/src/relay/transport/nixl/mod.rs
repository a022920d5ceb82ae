//! Links to other hosts, over NIXL.
//!
//! Such a link has the rings and the parcel table of a link on one host, in private memory.
//! Notifications keep the peer's side of them up to date, so queues, quotas and leases work as they
//! do on one host. Two things differ. Bytes come by one-sided reads. And a reader holds no claim that
//! could stop the owner from reusing them, so it succeeds only once the owner has confirmed, after
//! the read, that the parcel was still open.

pub(crate) mod agent;
pub(crate) mod agent_thread;
pub(crate) mod config;
pub(crate) mod control;
pub(crate) mod core;
mod editions;
pub(crate) mod event;
pub(crate) mod front;
pub(crate) mod handshake;
pub(crate) mod link;
pub(crate) mod liveness;
pub(crate) mod network;
mod read_threads;
pub(crate) mod reads;
pub(crate) mod receive;
pub(crate) mod rendezvous;
pub(crate) mod same_host;
pub(crate) mod sent_state;
mod silence;
pub(crate) mod to_control;
mod token;
pub(crate) mod transmit;
