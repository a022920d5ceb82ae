//! Links on one host, through shared memory.
//!
//! The control thread makes them: it listens and connects on Unix sockets, trades descriptors, maps
//! memory, and notices a peer's death as the end of its socket. The lane's core only reads and
//! writes what has been mapped.

pub(crate) mod arrival;
pub(crate) mod connection;
pub(crate) mod connector;
pub(crate) mod control;
mod imports;
pub(crate) mod link;
pub(crate) mod regions;
