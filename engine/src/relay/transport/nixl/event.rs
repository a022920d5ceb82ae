//! What NIXL's part of an endpoint has found, for the forms to act on.

use crate::relay::parcel::reader::ReadStep;

pub(crate) enum NixlEvent {
    /// A peer has returned this operation's parcel, which must be settled.
    Returned {
        op: u16,
    },
    Read {
        op: u16,
        step: ReadStep,
    },
}
