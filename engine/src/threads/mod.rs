//! What the engine's threads have in common: how they idle, how they send each other slow-path
//! messages, and the threads that free memory and pass warnings on for all of them.

mod idle;
mod mailbox;
mod reaper;
mod seconds;
mod warnings;

pub use idle::Idle;
pub use seconds::parse_seconds;
pub use warnings::{LineLog, flush_warnings, forward_warnings, printable};

pub(crate) use idle::{IdleStep, Idler};
pub(crate) use mailbox::Mailbox;
pub(crate) use reaper::Reaper;
