//! The client. A [`Desk`] on the caller's side plans each call, and a connection in the core runs it.

mod call;
mod config;
mod connection;
mod desk;
mod desks;
mod dial;
mod link;
mod service;
mod stage;

pub use call::{Call, Reply};
pub use config::{Client, ClientConfig, ClientInfo};

pub(crate) use desk::{Desk, Manner, Occupant};
pub(crate) use desks::Desks;
pub(crate) use service::{Clients, Letter};
