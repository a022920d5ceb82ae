//! The relay. An endpoint has three parts: a `Desk` with the lane's caller, a `Port` in
//! the lane's core, and a `Site` on the control thread.

mod address;
mod broker;
mod channel;
mod connection;
mod directory;
mod endpoint;
mod far;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod inbound;
mod layout;
mod lease;
pub(crate) mod limits;
mod link;
mod mail;
mod outbound;
mod packet;
mod peers;
mod port;
mod roster;
mod service;
mod ticket;
mod transfer;

pub use endpoint::{EndpointConfig, EndpointInfo};
pub use far::NixlConfig;
pub use ticket::Ticket;

pub(crate) use address::Address;
pub(crate) use broker::Broker;
pub(crate) use endpoint::{Desk, LaneContext};
pub(crate) use far::Card;
pub(crate) use mail::Request;
pub(crate) use service::Relay;
