//! Leases: an owner offers blocks of its cache under a key, and readers pull them.
//!
//! A reader asks one question at a time on each link. For a pull, the owner answers with a parcel
//! into which it gathers the blocks, in as many layers as are ready. A pull that needs more asks
//! again. One that comes too early is told which counter to watch, and holds up no other.

mod board;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzzing;
mod message;
mod owner;
mod reader;

pub(super) use board::LeaseBoard;

use owner::{LinkOwner, Offers};
use reader::{Ask, LinkReader};

use super::port::Port;
use super::transfer::Cx;

/// An endpoint's leases. The tables are made at first use.
#[derive(Default)]
pub(super) struct Leases {
    /// Once it is there, every link is polled for questions.
    offers: Option<Box<Offers>>,
    /// By operation.
    asks: Vec<Ask>,
    /// Keys come from outside, so their hashes are seeded.
    hasher: std::hash::RandomState,
    pub(super) are_used: bool,
}

/// One link's share of them.
#[derive(Default)]
pub(super) struct LinkLeases {
    owner: LinkOwner,
    reader: LinkReader,
}

impl Leases {
    #[inline(always)]
    pub(super) fn has_offered(&self) -> bool {
        self.offers.is_some()
    }

    fn hash(&self, key: &[u8]) -> u64 {
        std::hash::BuildHasher::hash_one(&self.hasher, key)
    }
}

impl Port {
    pub(super) fn poll_leases(&mut self, cx: &mut Cx<'_>, index: u16) {
        if self.leases.has_offered() {
            self.serve_reader(cx, index);
        }
        self.serve_asks(cx, index);
    }
}

/// The key of an operation that has not completed.
fn key_of<'a>(cx: &'a mut Cx<'_>, op: u16) -> &'a [u8] {
    let annex = cx.lane.ops.annex(op);
    &annex.bytes[..annex.address_len]
}
