//! Each service's calls on a lane. A blocking call stands beside its twin, and both make the same draft.

mod blocks;
mod cache;
mod channel;
mod endpoint;
mod in_place;
mod lease;
mod nixl;
mod rpc;
mod ticket;

pub use lease::Offer;

pub(super) use endpoint::EndpointEntry;
