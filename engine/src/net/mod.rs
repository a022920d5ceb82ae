//! What every service needs of sockets, written once.
//!
//! | To | Use |
//! |---|---|
//! | read and resolve `HOST:PORT` | [`HostPort`] |
//! | listen on TCP, and tell peers where | [`listen`], [`cannot_listen`], [`reachable_ip`] |
//! | listen at a daemon's path | [`listen_at_path`], [`socket_path`] |
//! | accept from a TCP or Unix listener | [`Acceptor`] |
//! | connect over TCP | [`dial`], [`is_this_host`] |
//! | decide whether the process at a Unix socket may have our memory | [`check_peer_user`] |
//!
//! Every socket here is non-blocking, and a forked child loses it.

mod accept;
mod address;
mod dial;
mod listen;
mod peer;
mod reachable;

pub(crate) use accept::{Accept, Acceptor};
pub(crate) use address::HostPort;
pub(crate) use dial::dial;
pub(crate) use listen::{cannot_listen, listen, listen_at_path, socket_path};
pub(crate) use peer::check_peer_user;
pub(crate) use reachable::{is_this_host, reachable_ip};
