//! The public calls. They run on the caller's thread: they check arguments, turn a call into a
//! command for the lane's core, and turn the core's notices into events.

mod addresses;
mod blocking;
mod calls;
mod engine;
mod event;
mod lane;
mod options;
mod plain;
mod slots;
mod submit;

pub use calls::Offer;
pub use engine::Engine;
pub use event::{Completion, Event, Operation, Refused};
pub use lane::Lane;
pub use options::{Label, LaneConfig, Options};
pub use plain::{PlainCall, Polled};
