//! The server, but for its threads.

mod acceptor;
mod admission;
mod census;
mod config;
mod door;
mod outlet;
mod request;
mod session;
mod table;
mod threads;
mod worker;

pub use census::ServerStats;
pub use config::ServerConfig;
pub use request::Request;
pub use threads::Server;

pub(crate) use acceptor::Acceptor;
pub(crate) use census::Census;
pub(crate) use door::Offer;
pub(crate) use session::Session;
pub(crate) use table::Beacon;
