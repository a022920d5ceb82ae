//! The relay's parsers, for [`crate::fuzzing`].

#![expect(unsafe_code, reason = "a frame is made from bytes, as a peer makes it")]

use sha2::{Digest, Sha256};
use spinlane_ring::parcel::{ParcelId, Placement};
use spinlane_ring::returns::Verdict;
use zerocopy::{FromZeros, IntoBytes};

use super::address::Address;
use super::codec::{Decoder, Field};
use super::features::Features;
use super::frame::{FRAME_BYTES, Frame, FrameContent};
use super::lease_message::{Asking, LeaseMessage, Round, RoundRequest, put_stretches};
use super::mailbox_message::Question;
use super::metadata::{MAX_METADATA_BYTES, Metadata, Secret};
use super::packet::{EndpointProfile, ExportPart, Packet};
use super::ranges::RegisteredRanges;
use super::record::Record;
use super::rendezvous;
use super::ticket::Ticket;
use crate::error::ErrorKind;
use crate::fuzzing::Target;
use crate::kv::{BlockCursor, KvRegion, PeerRegions, PullTerms, put_shapes};
use crate::memory::{DType, Span, TensorInfo, ValidSpan};
use crate::ops::limits::MAX_INLINE_BYTES;

const TOKEN: &[u8] = b"token";
const LISTENERS_NONCE: Secret = [1; 16];
const CALLERS_NONCE: Secret = [2; 16];
const PARCEL: ParcelId = ParcelId { slot: 5, generation: 6, nonce: 7 };
const PROFILE: EndpointProfile = EndpointProfile {
    incarnation: 1,
    slots: 2,
    pool_bytes: 8192,
    device_pool_bytes: 4096,
    quota_percent: 25,
    gpu: [9; 16],
};

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "address", samples: addresses, parse: parse_address },
    Target { name: "ticket", samples: tickets, parse: parse_ticket },
    Target { name: "packet", samples: packets, parse: parse_packet },
    Target { name: "frame", samples: frames, parse: parse_frame },
    Target { name: "question", samples: questions, parse: parse_question },
    Target { name: "lease", samples: lease_messages, parse: parse_lease_message },
    Target { name: "metadata", samples: metadata_samples, parse: parse_metadata },
    Target { name: "records", samples: records, parse: parse_records },
    Target { name: "rendezvous", samples: rendezvous_samples, parse: parse_rendezvous },
];

fn addresses() -> Vec<Vec<u8>> {
    ["shm://name", "shm:///run/socket", "nixl://[::1]:7700", "auto://localhost:0"].map(Vec::from).into()
}

fn parse_address(bytes: &[u8]) -> bool {
    let Ok(address) = Address::from_bytes(bytes) else { return false };
    assert!(!address.as_str().contains(char::is_control));
    assert_eq!(address.as_str().parse::<Address>().unwrap().as_str(), address.as_str());
    assert!(!address.is_on_network() || !address.host_port().host.is_empty());
    address.location();
    true
}

fn tickets() -> Vec<Vec<u8>> {
    let mut ticket = Ticket::blank(1, &"shm://name".parse().unwrap()).issue(PARCEL, 300);
    let unplaced = ticket.as_bytes().to_vec();
    ticket.set_place(4096);
    vec![unplaced, ticket.as_bytes().to_vec()]
}

fn parse_ticket(bytes: &[u8]) -> bool {
    Ticket::from_bytes(bytes).inspect(|ticket| assert_eq!(ticket.as_bytes(), bytes, "{ticket:?}")).is_ok()
}

fn packets() -> Vec<Vec<u8>> {
    let part = ExportPart { id: 4, total_len: 8192, len: 4096, is_last: false, gpu: [9; 16], ipc_handle: None };
    let packets = [
        Packet::Hello { profile: PROFILE, claimant: 3 },
        Packet::Ready { reads_device_pool: true, features: Features::default() },
        Packet::Ready { reads_device_pool: true, features: Features(5) },
        Packet::Refusal(ErrorKind::Full),
        Packet::WantRegion { id: 4 },
        Packet::Region { id: 4, len: 4096, gpu: Some([9; 16]) },
        Packet::ForgetRegion { id: 4 },
        Packet::ExportPart(part),
        Packet::ExportPart(ExportPart { len: 8192, is_last: true, ipc_handle: Some([8; 64]), ..part }),
    ];
    packets.map(|packet| packet.encode().to_vec()).into()
}

fn parse_packet(bytes: &[u8]) -> bool {
    Packet::decode(bytes).inspect(|packet| assert_eq!(Packet::decode(&packet.encode()), Ok(*packet))).is_ok()
}

/// A frame that holds these bytes, as a peer could write it.
fn frame_of(bytes: &[u8]) -> Frame {
    let whole: [u8; FRAME_BYTES] = std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0));
    // SAFETY: a frame is atomics alone, and has this size.
    unsafe { std::mem::transmute(whole) }
}

/// # Safety
/// The bytes outlive the span's use.
unsafe fn span_of(bytes: &mut [u8]) -> ValidSpan {
    // SAFETY: the caller vouches for it.
    unsafe { ValidSpan::new(Span { address: bytes.as_mut_ptr() as usize, len: bytes.len(), on_gpu: false }) }
}

fn frames() -> Vec<Vec<u8>> {
    let (inline, parcel) = (frame_of(&[]), frame_of(&[]));
    let mut payload = *b"twelve bytes";
    // SAFETY: the array outlives the call.
    inline.write_inline(unsafe { span_of(&mut payload) }, 8, Some(&TensorInfo::new(DType::BF16, &[2, 3]).unwrap()));
    parcel.write_parcel(PARCEL, 8, None);
    // SAFETY: a frame has no padding.
    [inline, parcel].map(|frame| unsafe { std::mem::transmute::<Frame, [u8; FRAME_BYTES]>(frame) }.to_vec()).into()
}

fn parse_frame(bytes: &[u8]) -> bool {
    // Across hosts, the same comes in a packed form.
    frame_of(&[]).import(bytes);
    let frame = frame_of(bytes);
    let Some(header) = frame.header() else { return false };
    let len = if let FrameContent::Inline { len } = header.content { len } else { 0 };
    assert!(len <= MAX_INLINE_BYTES);
    let mut message = [0; MAX_INLINE_BYTES];
    // SAFETY: the array outlives the call.
    frame.read_inline(unsafe { span_of(&mut message[..len]) });
    assert!(frame.tensor(len).is_none_or(|tensor| tensor.size_bytes() == len as u64));
    frame_of(&[]).import(frame.export(&mut [0; FRAME_BYTES])).unwrap();
    true
}

fn questions() -> Vec<Vec<u8>> {
    let mut question = Question::new(1, b"request");
    question.set_stretches([[0u32, 3], [9, 1]].as_bytes());
    vec![question.used_bytes().to_vec()]
}

fn parse_question(bytes: &[u8]) -> bool {
    let mut question = Question::new_zeroed();
    question.as_mut_bytes().iter_mut().zip(bytes).for_each(|(place, byte)| *place = *byte);
    question.terms();
    question.key().zip(question.stretches()).is_some()
}

fn lease_messages() -> Vec<Vec<u8>> {
    let (asking, mut regions, mut stretches) =
        (Asking { tag: 1, key: b"request", key_token: 2, generation: 3 }, Vec::new(), Vec::new());
    put_shapes(&[KvRegion::new(std::ptr::null_mut(), 512, 256, 8).layer(4)], &mut regions);
    put_stretches(&[0, 1, 2, 9], 2, &mut stretches);
    let terms = PullTerms { fingerprint: 5, group: 6, layers: 4..7, rows: None, blocks_needed: 10 };
    let request = RoundRequest {
        round_layers: (4, 5),
        path: 14,
        wishes: 9,
        max_sms: 8,
        regions: &regions,
        stretches: &stretches,
        ..RoundRequest::on(&terms)
    };
    let round =
        Round { is_direct: true, positions: 1, offered_blocks: 10, cache_blocks: 20, ..Round::in_parcel(PARCEL, 3, 5) };
    let messages = [
        LeaseMessage::Pull { asking, request },
        LeaseMessage::Renew { asking, duration_ns: 4 },
        LeaseMessage::Release { asking, readers: 4 },
        LeaseMessage::Pulled { offer: PARCEL, bytes: 4 },
        LeaseMessage::Done { tag: 1 },
        LeaseMessage::NotYet { tag: 1, generation: 3 },
        LeaseMessage::Failed { tag: 1, reason: 26, cause: b"cause" },
        LeaseMessage::Granted {
            tag: 1,
            round,
            regions: &regions,
            places: [1u64, 4096, 512].as_bytes(),
            ids: &[7, 0, 0, 0],
        },
        LeaseMessage::Busy { tag: 1 },
        LeaseMessage::Resume {},
        LeaseMessage::Changed { key_token: 2 },
        LeaseMessage::AllChanged {},
        LeaseMessage::Found { tag: 1, generation: 3 },
    ];
    let encode = |message: LeaseMessage<'_>| {
        let mut bytes = Vec::new();
        message.encode(&mut bytes);
        bytes
    };
    messages.map(encode).into()
}

fn parse_lease_message(bytes: &[u8]) -> bool {
    let mut peer = PeerRegions::default();
    match LeaseMessage::parse(bytes) {
        Some(LeaseMessage::Pull { request, .. }) => {
            assert!(request.positions().count() <= 4096);
            peer.read_shapes(request.regions).is_some()
        }
        Some(LeaseMessage::Granted { round, regions, places, .. }) => {
            let locate = |place: crate::kv::RegionPlace, _| Some(place.offset as usize);
            peer.read_shapes(regions)
                .and_then(|()| peer.read_places(places, round.cache_blocks as usize, locate))
                .is_some()
        }
        message => message.is_some(),
    }
}

fn metadata_samples() -> Vec<Vec<u8>> {
    let ranges = RegisteredRanges::checked(vec![Span { address: 8192, len: 8192, on_gpu: false }]).unwrap();
    let (profile, nixl, features) = (PROFILE, b"agent".to_vec(), Features::default());
    let first = Metadata { profile, secret: [3; 16], gpu: 1, pool_address: 8192, ranges, nixl, features };
    let mut later = Metadata { features: Features::EDITIONS, ..first.clone() };
    later.ranges.insert(Span { address: 4096, len: 9, on_gpu: false });
    later.ranges.remove(Span { address: 4096, len: 9, on_gpu: false });
    later.ranges.insert(Span { address: 4096, len: 9, on_gpu: true });
    vec![first.encode(), Metadata { features: Features(5), ..first }.encode(), later.encode()]
}

fn parse_metadata(bytes: &[u8]) -> bool {
    // A peer can compute the checksum, so it must hide nothing from the fuzzer.
    let body = &bytes[..bytes.len().saturating_sub(16)];
    if let Ok(metadata) = Metadata::decode(&[body, &Sha256::digest(body)[..16]].concat()) {
        assert!(metadata.ranges.all().iter().all(|range| range.span.address.checked_add(range.span.len).is_some()));
        assert_eq!(Metadata::decode(&metadata.encode()).unwrap().encode(), metadata.encode());
    }
    Metadata::decode(bytes).is_ok()
}

fn records() -> Vec<Vec<u8>> {
    let (id, placement, mut strips) = (PARCEL, Placement { space: 2, offset: 4096, window: 9, route: 4 }, Vec::new());
    (4096usize, 512usize, 256usize).put(&mut strips);
    let records = [
        Record::Hello { secret: [3; 16], metadata: b"card" },
        Record::Welcome {},
        Record::Refusal { reason: 2 },
        Record::Goodbye {},
        Record::Metadata { metadata: b"card" },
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
    let (mut first_release, mut verify, mut lease) = (Vec::new(), Vec::new(), Vec::new());
    records.iter().for_each(|record| record.encode(&mut first_release));
    Record::Verify { id, op: 3 }.encode(&mut verify);
    Record::Lease { bytes: &[1, 0, 0, 0, 21, 0, 0, 0] }.encode(&mut lease);
    let mut editions = Vec::new();
    Record::NewEdition { secret: [3; 16], edition: 2 }.encode(&mut editions);
    Record::EditionInUse { secret: [3; 16], edition: 2 }.encode(&mut editions);
    vec![first_release, verify, lease, editions]
}

fn parse_records(bytes: &[u8]) -> bool {
    let mut reader = Decoder(bytes);
    while !reader.0.is_empty() {
        let Some(record) = Record::decode(&mut reader) else { return false };
        let mut again = Vec::new();
        record.encode(&mut again);
        assert_eq!(Record::decode(&mut Decoder(&again)), Some(record));
        if let Record::Pages { rows, pitch, strips, ids } = record {
            let (mut pages, mut strips) = (BlockCursor::default(), Decoder(strips));
            let ids = ids.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id));
            if pages.describe(std::iter::from_fn(|| strips.take()), ids, (rows, pitch)).is_some() {
                assert!(pages.extents().all(|span| span.address.checked_add(span.len).is_some()));
                pages.mean_piece_bytes();
            }
        }
    }
    true
}

/// What a caller says, and what a listener does.
fn rendezvous_samples() -> Vec<Vec<u8>> {
    let listeners = [rendezvous::greeting(LISTENERS_NONCE), rendezvous::reply(TOKEN, CALLERS_NONCE, b"card")].concat();
    vec![rendezvous::request(TOKEN, CALLERS_NONCE, LISTENERS_NONCE), listeners]
}

fn parse_rendezvous(bytes: &[u8]) -> bool {
    let stream = || {
        let mut rest = bytes;
        move |len: usize| {
            assert!(len <= MAX_METADATA_BYTES);
            rest.split_off(..len).map(Vec::from).ok_or(ErrorKind::PeerGone.into())
        }
    };
    let request = rendezvous::read_request(&mut stream(), [TOKEN].into_iter(), LISTENERS_NONCE);
    let mut read = stream();
    let reply =
        rendezvous::read_greeting(&mut read).and_then(|_| rendezvous::read_reply(&mut read, TOKEN, CALLERS_NONCE));
    // No other metadata can be proven without the token.
    assert!(reply.iter().all(|metadata| metadata == b"card"));
    matches!(request, Ok((_, Some(_)))) || reply.is_ok()
}
