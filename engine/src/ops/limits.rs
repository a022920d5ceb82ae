//! The limits that size a lane's tables. Peers check each of them, so none can grow without a feature bit.

/// The most operations that a lane's caller may have in flight. They are numbered in 16 bits.
pub(crate) const MAX_OPERATIONS: usize = 1 << 15;
/// The slots past the caller's, for work that the core starts itself: one for each reader that it
/// gathers blocks for at the same time.
pub(crate) const INTERNAL_OPERATIONS: usize = 64;
/// The longest address of an endpoint.
pub(crate) const MAX_ADDRESS_BYTES: usize = 192;
/// How many addresses of an endpoint have a handle at once. No peer checks this one.
pub(crate) const MAX_ADDRESSES: usize = 4096;
/// The longest key of a lease.
pub(crate) const MAX_KEY_BYTES: usize = 192;
/// The largest message that travels inside its frame.
pub(crate) const MAX_INLINE_BYTES: usize = 192;
