//! Every byte that another process sees. All of it is frozen: `engine/formats.txt` has samples, and
//! [`features`] says how to add to it.

pub(crate) mod activity;
pub(crate) mod address;
pub(crate) mod codec;
pub(crate) mod features;
pub(crate) mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
pub(crate) mod lease_mailbox;
pub(crate) mod lease_message;
pub(crate) mod lease_stream;
pub(crate) mod link_segment;
pub(crate) mod mailbox_message;
pub(crate) mod metadata;
pub(crate) mod packet;
pub(crate) mod parcel_table;
pub(crate) mod ranges;
pub(crate) mod record;
pub(crate) mod rendezvous;
pub(crate) mod ticket;
