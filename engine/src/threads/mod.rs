//! What the engine's threads have in common: how they idle, how they send each other slow-path
//! messages, and the one thread that frees memory for all of them.

mod idle;
mod mailbox;
mod reaper;

pub use idle::Idle;

pub(crate) use idle::{IdleStep, Idler};
pub(crate) use mailbox::Mailbox;
pub(crate) use reaper::Reaper;
