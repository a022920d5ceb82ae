//! What was sent and offered, and the promises about it. A broken promise is a panic.

use crate::memory::Span;
use crate::sys::random::mix;

pub(super) const SHORT_KINDS: [&str; 11] = [
    "inline sends",
    "sends of a parcel",
    "sends in place",
    "receives",
    "receives from any peer",
    "puts",
    "gets",
    "sends on a sole link",
    "receives on a sole link",
    "borrows",
    "releases",
];

/// The bytes of the message or the layer that has this number. They start with that number.
fn pattern(number: usize, len: usize) -> Vec<u8> {
    let mut words: Vec<u64> = (0..len.div_ceil(8) as u64).map(|index| mix(index ^ (number as u64) << 32)).collect();
    words.first_mut().into_iter().for_each(|first| *first = number as u64);
    zerocopy::IntoBytes::as_bytes(&words[..])[..len].into()
}

/// Runs `work` on memory of a node, of its pool, or of a loan.
pub(super) fn with_bytes<T>(span: Span, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut copy = read(span);
    let result = work(&mut copy);
    // SAFETY: the simulator has one thread, and passes only memory that is mapped and its own to write.
    unsafe { std::ptr::copy(copy.as_ptr(), span.address as *mut u8, span.len) };
    result
}

pub(super) fn read(span: Span) -> Vec<u8> {
    if span.len == 0 {
        return Vec::new();
    }
    // SAFETY: the simulator has one thread, and passes only memory that is mapped.
    unsafe { std::slice::from_raw_parts(span.address as *const u8, span.len) }.into()
}

pub(super) struct SentMessage {
    sender: usize,
    len: usize,
    /// The nodes that may have read it, as bits.
    readers: u8,
    has_succeeded: bool,
    /// It was received, or skipped.
    is_taken: bool,
}

struct MadeOffer {
    owner: usize,
    key: u8,
}

#[derive(Default)]
pub(super) struct Ledger {
    messages: Vec<SentMessage>,
    offers: Vec<MadeOffer>,
    /// A peer lies, so nothing is promised of its bytes.
    pub(super) trusts_nobody: bool,
    /// How many messages and pulls have arrived and been checked.
    pub(super) arrivals: usize,
    pub(super) direct_pulls: usize,
    /// By kind, the short operations that succeeded with no promotion seen, and those that were seen promoted.
    pub(super) stayed_short: [usize; SHORT_KINDS.len()],
    pub(super) promoted: [usize; SHORT_KINDS.len()],
}

impl Ledger {
    /// Fills `source` with a new message, and returns its number.
    pub(super) fn add_message(&mut self, sender: usize, source: Span) -> usize {
        self.messages.push(SentMessage { sender, len: source.len, readers: 0, has_succeeded: false, is_taken: false });
        let number = self.messages.len() - 1;
        with_bytes(source, |bytes| bytes.copy_from_slice(&pattern(number, bytes.len())));
        number
    }

    pub(super) fn add_reader(&mut self, number: usize, reader: usize) {
        self.messages[number].readers |= 1 << reader;
    }

    pub(super) fn on_send_succeeded(&mut self, number: usize) {
        self.messages[number].has_succeeded = true;
    }

    /// A receive or a get has succeeded.
    pub(super) fn on_taken(&mut self, number: usize, len: usize, sender: Option<usize>) {
        let Some(message) = self.messages.get_mut(number).filter(|_| !self.trusts_nobody) else {
            return assert!(self.trusts_nobody, "message {number} was never sent");
        };
        assert!(sender.is_none_or(|sender| sender == message.sender), "message {number} came from another peer");
        assert_eq!(len, message.len, "message {number} has another length");
        assert!(!std::mem::replace(&mut message.is_taken, true), "message {number} was received twice");
        self.arrivals += 1;
    }

    pub(super) fn check_bytes(&self, number: usize, bytes: &[u8]) {
        assert!(
            self.trusts_nobody || bytes == pattern(number, bytes.len()),
            "a read of message {number} succeeded with other bytes"
        );
    }

    /// Once every operation has ended. The nodes in the bit set `excused` need not have heard of their reads.
    pub(super) fn check_nothing_is_lost(&self, excused: u8) {
        for (number, message) in self.messages.iter().enumerate().filter(|_| !self.trusts_nobody) {
            let is_lost = message.has_succeeded && !message.is_taken && message.readers & excused == 0;
            assert!(!is_lost, "the send of message {number} succeeded, and no read of it did");
        }
    }

    /// Returns the offer's number.
    pub(super) fn add_offer(&mut self, owner: usize, key: u8) -> usize {
        self.offers.push(MadeOffer { owner, key });
        self.offers.len() - 1
    }

    /// Whether no offer has been made under the same key since.
    pub(super) fn is_latest_offer(&self, number: usize) -> bool {
        let MadeOffer { owner, key } = self.offers[number];
        self.offers[number + 1..].iter().all(|later| (later.owner, later.key) != (owner, key))
    }

    pub(super) fn fill_layer(number: usize, layer: usize, blocks: Span) {
        with_bytes(blocks, |bytes| bytes.copy_from_slice(&pattern(number << 8 | layer, bytes.len())));
    }

    /// Checks that a pull's layers are all of one offer, under its key, and returns that offer's number.
    pub(super) fn check_pull(&mut self, owner: Option<usize>, key: u8, layers: &[Span]) -> Option<usize> {
        if self.trusts_nobody {
            return None;
        }
        let number = read(layers[0]).first_chunk().map_or(0, |word| usize::from_le_bytes(*word) >> 8);
        let is_right = |offer: &MadeOffer| offer.key == key && owner.is_none_or(|owner| owner == offer.owner);
        let is_whole =
            layers.iter().zip(0..).all(|(&span, layer)| read(span) == pattern(number << 8 | layer, span.len));
        assert!(self.offers.get(number).is_some_and(is_right) && is_whole, "a pull succeeded with other bytes");
        self.arrivals += 1;
        Some(number)
    }
}
