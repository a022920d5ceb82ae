//! The relay: messages, tickets and leases between endpoints.
//!
//! An endpoint lives on three threads. Its `EndpointFront` is with the lane's caller, its
//! `EndpointCore` in the lane's core, and its `EndpointControl` on the control thread.
//!
//! From the top down, each of these uses only those after it: `service`, `endpoint`, the forms
//! (`channel`, `ticket` and `lease`), `parcel`, `links`, and `wire`. `short` starts and polls its operations from above
//! the forms, and keeps their records below them.
//! `transport` is in two halves:
//! a link's own half lies below `links`, and the threads and reads that serve links lie above `parcel`.

#![deny(unsafe_code)]

mod channel;
mod context;
mod endpoint;
mod lease;
pub(crate) mod limits;
mod link;
mod links;
mod parcel;
mod polled;
mod scan;
mod service;
mod short;
#[cfg(any(test, fuzzing))]
#[cfg_attr(not(test), allow(dead_code, reason = "the fuzzer uses only a part of it"))]
pub(crate) mod simulator;
mod ticket;
mod to_endpoint;
mod transport;
pub(crate) mod wire;

pub use endpoint::config::{EndpointConfig, EndpointInfo};
pub use transport::nixl::config::NixlConfig;
pub use wire::ticket::Ticket;

pub(crate) use endpoint::front::{EndpointFront, LaneContext};
pub(crate) use endpoint::inbox::RelayInbox;
pub(crate) use service::Relay;
pub(crate) use short::sole_link::SolePoll;
pub(crate) use to_endpoint::ToEndpoint;
pub(crate) use transport::shm::connector::ShmConnector;
pub(crate) use transport::shm::control::ToControl;
pub(crate) use wire::address::Address;
pub(crate) use wire::metadata::Metadata;
