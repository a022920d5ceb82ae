//! The ordered channel of a link. A small message rides in its frame, and the ring's cursor
//! acknowledges it. A larger one is a parcel, and its frame names it.

pub(crate) mod receiver;
pub(crate) mod sender;
