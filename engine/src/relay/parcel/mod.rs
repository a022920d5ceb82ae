//! Parcels: messages that lie in their owner's memory until a reader has copied or borrowed them.
//! Every form but an inline message is built on them.
//!
//! The owner and the reader each keep a record for an operation, and tell the form that called them
//! how it stands. They know nothing of frames, tickets or keys.

pub(crate) mod claimants;
pub(crate) mod owner;
pub(crate) mod placement;
pub(crate) mod pools;
pub(crate) mod reader;
mod spares;
pub(crate) mod transfer;
