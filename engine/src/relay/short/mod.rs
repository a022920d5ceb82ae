//! The short path: a message that can go at once is not an operation until something goes wrong.
//!
//! A *short* operation has one small record here. It has no entry in the lane's table, none among the endpoint's
//! active operations, and none in the heap of deadlines. But it takes the same place as a full one wherever order or
//! memory is at stake: in a queue of receives, beside its frame, and in the owner's ledger of parcels. So short and
//! full operations mix freely on one link, and a peer cannot tell them apart.
//!
//! The contract:
//!
//! - `send` and `receive` either start an operation or change nothing, and the full path then starts it. They take only
//!   host memory, on links on this host, with no stream to wait for.
//! - A short operation can only succeed. For anything else it is first *promoted*: it gets the entries that it would
//!   have had from the start, and the full path goes on with it. Promotion cannot fail, and is never undone.
//! - An operation is promoted alone when its message or its return is not the usual one. All of an endpoint's are
//!   promoted before a cancel, a deadline, mail, a disconnection or a sleep, so no code for those knows of them.
//! - A short receive leaves no trace at its peer until it takes a whole message, which it does in one step.
//! - A short borrow leaves a [short loan](loans), which is no operation any more, and so is never promoted.
//!
//! | Call | Is short if |
//! |---|---|
//! | `send`, `publish` | No send waits ahead of it, and a frame and its credit are free. One that copies fits one pass |
//! | `put`, `publish_ticket` | No put waits ahead of it, and its credit is free. One that copies has `MAX_EAGER_PUT_BYTES` at most |
//! | `recv` | It forces no path. It stays short if its message is inline, or is whole in the sender's host pool and has `MAX_SHORT_READ_BYTES` at most |
//! | `get` | Its message is whole in the owner's host pool already, and has `MAX_SHORT_READ_BYTES` at most. It completes within the call |
//! | `borrow` | It forces no path, is not its endpoint's first, and the lane has no GPU. It stays short if its message is whole in the sender's host pool |
//! | `release` | Its borrow stayed short. It completes within the call |
//!
//! A put, or a receive from any peer, is short only on an endpoint with no NIXL and `MAX_SHORT_LINKS` links at most.
//!
//! `sole_link` shortens this further for a lane that does nothing else.

pub(crate) mod loans;
pub(crate) mod pass;
pub(crate) mod receive;
pub(crate) mod records;
pub(crate) mod send;
pub(crate) mod sole_link;
pub(crate) mod table;
