//! The notifications of a link over NIXL. Integers are little-endian, and bytes follow their 32-bit length.
//!
//! ```text
//! | link | sequence | kind:8 fields | kind:8 fields | ...
//! ```
//!
//! Each end numbers its notifications from 1, and the other reads them in that order. Those that
//! the lane does not send have the number 0: the handshake, and a heartbeat, which has no record.

use spinlane_ring::parcel::{ParcelId, Placement};
use spinlane_ring::returns::Verdict;

use super::codec::{Decoder, Field, tagged_enum};
use super::metadata::Secret;

pub(crate) const HEADER_BYTES: usize = 16;

tagged_enum! {
    Record:
    /// Opens the link. It quotes the receiver's secret.
    1 Hello { secret: Secret, metadata: &'a [u8] }
    2 Welcome {}
    3 Refusal { reason: u8 }
    4 Goodbye {}
    /// The sender has registered or unregistered memory.
    5 Metadata { metadata: &'a [u8] }
    /// The sender has unregistered memory. This has no number, and the sender's incarnation in place of a link.
    /// It quotes the receiver's secret, and a peer without the feature `EDITIONS` ignores it.
    22 NewEdition { secret: Secret, edition: u32 }
    /// The answer, sent in the same way: no read by an earlier edition is in flight, or will be.
    23 EditionInUse { secret: Secret, edition: u32 }
    /// The channel's next frame.
    6 Frame { bytes: &'a [u8] }
    7 Withdrawal { frame: u8 }
    8 Consumed { frames: u64 }
    /// Asks for news of a ticket's parcel until it is whole.
    9 Watch { id: ParcelId }
    10 Opened { id: ParcelId, len: u64 }
    /// The placement's offset is an address.
    11 Written { id: ParcelId, placement: Placement, written: u64 }
    12 Ended { id: ParcelId }
    /// A long read has begun, so the reader's death should end the parcel.
    13 Claim { id: ParcelId }
    /// With `Read` and `Declined`, the operation `op` waits for a confirmation, unless that is 65,535.
    14 Return { id: ParcelId, verdict: Verdict, op: u16 }
    15 Confirmation { id: ParcelId, op: u16, was_open: bool }
    16 Question { stamp: u64, bytes: &'a [u8] }
    17 Answer { stamp: u64, bytes: &'a [u8] }
    18 Changed { counter: u8, count: u32 }
    /// Where the next answer's blocks lie: a base, a stride and a length for each strip, and 32-bit ids.
    19 Pages { rows: usize, pitch: usize, strips: &'a [u8], ids: &'a [u8] }
    /// Asks for a confirmation and leaves the parcel open. It needs the feature `VERIFIED_READS`.
    20 Verify { id: ParcelId, op: u16 }
    /// The next bytes of the stream about leases. It needs the feature `LEASE_STREAM`, and replaces the kinds 16 to 19.
    21 Lease { bytes: &'a [u8] }
}

/// A notification that is outside the link's sequence.
pub(crate) fn unnumbered(link: u64, record: Option<Record<'_>>) -> Vec<u8> {
    let mut bytes = Vec::new();
    (link, 0u64).put(&mut bytes);
    record.inspect(|record| record.encode(&mut bytes));
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_have_their_bytes_and_refuse_to_be_cut() {
        let id = ParcelId { slot: 0x102, generation: 3, nonce: 4 };
        let mut bytes = Vec::new();
        Record::Return { id, verdict: Verdict::Declined, op: 5 }.encode(&mut bytes);
        assert_eq!(bytes, [14, 2, 1, 3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 2, 5, 0]);
        let placement = Placement { space: 2, offset: 1 << 40, window: 9, route: 4 };
        for record in [
            Record::Written { id, placement, written: 7 },
            Record::Pages { rows: 1, pitch: 2, strips: b"abc", ids: b"d" },
        ] {
            let mut bytes = Vec::new();
            record.encode(&mut bytes);
            assert_eq!(Record::decode(&mut Decoder(&bytes)), Some(record));
            assert!((0..bytes.len()).all(|len| Record::decode(&mut Decoder(&bytes[..len])).is_none()));
        }
    }
}
