//! The server. One thread accepts clients, and workers serve their connections.
//!
//! | File | Runs on | Job |
//! |---|---|---|
//! | `config`, `handle` | the application's thread | The public [`Server`] |
//! | `listener`, `control`, `admission` | the accepting thread | Listening, handshakes, and noticing dead clients |
//! | `pool` | the accepting thread | Starting workers, and giving each connection to one |
//! | `worker`, `connection` | a worker | Polling connections, calling the handler, and sending answers in order |
//! | `slots`, `request` | a worker, or a handler's thread | Whose turn it is with a request's memory. All `unsafe` access to it is here |
//! | `rdma_sender`, `waker`, `counters` | any | What those threads share |

mod admission;
mod config;
mod connection;
mod control;
mod counters;
mod handle;
mod listener;
mod pool;
mod rdma_sender;
mod request;
mod slots;
mod waker;
mod worker;

pub use config::ServerConfig;
pub use counters::ServerStats;
pub use handle::Server;
pub use request::Request;
