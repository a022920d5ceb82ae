//! Leases: an owner offers blocks of its cache under a key, and readers pull them.
//!
//! A reader asks one question at a time on each link. For a pull, the owner answers with a parcel
//! into which it gathers the blocks, in as many layers as are ready. A pull that needs more asks
//! again. One that comes too early is told which counter to watch, and holds up no other.

pub(crate) mod offers;
mod order;
pub(crate) mod owner;
pub(crate) mod reader;
