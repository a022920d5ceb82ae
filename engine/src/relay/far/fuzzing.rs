//! What other hosts send, for [`crate::fuzzing`].

use sha2::{Digest, Sha256};
use spinlane_ring::parcel::Placement;
use spinlane_ring::returns::Verdict;

use super::wire::{Field, Reader};
use super::{Card, Ranges, Record};
use crate::fuzzing::Target;
use crate::kv::BlockCursor;
use crate::memory::Span;
use crate::relay::fuzzing::{PARCEL, PROFILE};

pub(in crate::relay) const METADATA: Target = Target { name: "metadata", samples: cards, parse: parse_card };
pub(in crate::relay) const RECORDS: Target = Target { name: "records", samples: records, parse: parse_records };

fn cards() -> Vec<Vec<u8>> {
    let ranges = Ranges::checked(vec![Span { address: 8192, len: 8192, on_gpu: false }]).unwrap();
    vec![
        Card { profile: PROFILE, secret: [3; 16], gpu: 1, pool_address: 8192, ranges, nixl: b"agent".to_vec() }
            .encode(),
    ]
}

fn parse_card(bytes: &[u8]) -> bool {
    // A peer can compute the checksum, so it must hide nothing from the fuzzer.
    let body = &bytes[..bytes.len().saturating_sub(16)];
    if let Ok(card) = Card::decode(&[body, &Sha256::digest(body)[..16]].concat()) {
        assert!(card.ranges.spans().iter().all(|span| span.address.checked_add(span.len).is_some()));
        assert_eq!(Card::decode(&card.encode()).unwrap().encode(), card.encode());
    }
    Card::decode(bytes).is_ok()
}

fn records() -> Vec<Vec<u8>> {
    let (id, placement, mut strips) = (PARCEL, Placement { space: 2, offset: 4096, window: 9, route: 4 }, Vec::new());
    (4096usize, 512usize, 256usize).put(&mut strips);
    let records = [
        Record::Hello { secret: [3; 16], card: b"card" },
        Record::Welcome {},
        Record::Refusal { reason: 2 },
        Record::Goodbye {},
        Record::Card { card: b"card" },
        Record::Frame { bytes: b"frame" },
        Record::Withdrawal { frame: 1 },
        Record::Consumed { frames: 2 },
        Record::Watch { id },
        Record::Opened { id, len: 9 },
        Record::Written { id, placement, written: 8 },
        Record::Ended { id },
        Record::Claim { id },
        Record::Return { id, verdict: Verdict::Read, op: 3 },
        Record::Confirmation { id, op: 3, was_open: true },
        Record::Question { stamp: 1, bytes: b"question" },
        Record::Answer { stamp: 1, bytes: b"answer" },
        Record::Changed { counter: 1, count: 2 },
        Record::Pages { rows: 1, pitch: 256, strips: &strips, ids: &[7, 0, 0, 0] },
    ];
    let mut bytes = Vec::new();
    records.iter().for_each(|record| record.encode(&mut bytes));
    vec![bytes]
}

fn parse_records(bytes: &[u8]) -> bool {
    let mut reader = Reader(bytes);
    while !reader.0.is_empty() {
        let Some(record) = Record::decode(&mut reader) else { return false };
        let mut again = Vec::new();
        record.encode(&mut again);
        assert_eq!(Record::decode(&mut Reader(&again)), Some(record));
        if let Record::Pages { rows, pitch, strips, ids } = record {
            let (mut pages, mut strips) = (BlockCursor::default(), Reader(strips));
            let ids = ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
            if pages.describe(std::iter::from_fn(|| strips.take()), ids, (rows, pitch)).is_some() {
                assert!(pages.extents().all(|span| span.address.checked_add(span.len).is_some()));
                pages.mean_piece_bytes();
            }
        }
    }
    true
}
