//! What every service shares: commands and notices, the table of operations, deadlines and counters.

mod arguments;
mod command;
pub(crate) mod counters;
mod deadlines;
mod handles;
pub(crate) mod limits;
mod op_map;
mod queue;
mod table;

pub use counters::LaneStats;
pub use handles::{Endpoint, Path, Peer, Sender};

pub(crate) use arguments::{ArgumentTable, DeferredRequest, LeaseOptions, OpArguments, Origin, Subject, TicketFacts};
pub(crate) use command::{
    Action, Command, Delivery, Done, Flags, Notice, Outcome, PackedCommand, Replied, Service, Sink, Steps,
};
pub(crate) use counters::Counters;
pub(crate) use op_map::{OpMap, filled, reserved, reserved_map};
pub(crate) use queue::{NO_OP, OpQueue, QueueLinks};
pub(crate) use table::{Ops, Timing};
