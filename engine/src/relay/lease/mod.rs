//! Leases: an owner offers blocks of its cache under a key, and readers pull them.
//!
//! A reader has many questions under way on each link. The owner answers a pull with a round: as many
//! blocks and ready layers as it grants now. It either gathers those into a parcel, or says where they lie. A
//! pull that needs more asks again, behind the others. One that comes too early is woken by its key.

mod direct;
mod mailbox;
mod messages;
mod offers;
mod order;
pub(crate) mod owner;
mod pull;
pub(crate) mod reader;
mod rounds;
mod serves;
pub(crate) mod sides;
mod turns;
mod watches;
