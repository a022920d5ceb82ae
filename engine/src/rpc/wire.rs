//! ofl's messages, version 1, and the rules that each must meet. Nothing here does I/O.
//!
//! ```text
//! hello, hello-ack   | Header 64 | the rest of a Greeting 240 |
//! stream request     | Header 64 | payload |
//! stream response    | Header 64 | reply |
//! RDMA request       | Header 64 | RemoteRange 16 x ranges | payload |
//! RDMA response      writes into those ranges, then of a Header
//! ```

use zerocopy::little_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::MAX_RANGES;
use crate::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"OFL1";
const VERSION: u16 = 1;
pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// A header starts with so many bytes that say only what kind of message it is.
pub(super) const KIND_BYTES: usize = std::mem::offset_of!(Header, op);
/// The most that precedes a request's payload.
pub(super) const PREFIX_BYTES: usize = HEADER_BYTES + MAX_RANGES * size_of::<RemoteRange>();

/// The statuses that ofl itself puts on the wire.
pub(super) mod status {
    pub(crate) const INVALID: i32 = -1;
    pub(crate) const TOO_BIG: i32 = -6;
    pub(crate) const NO_MEMORY: i32 = -7;
    pub(crate) const RDMA: i32 = -8;
    pub(crate) const REJECTED: i32 = -11;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MessageKind {
    Hello = 1,
    HelloAck = 2,
    Request = 3,
    Response = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    magic: [u8; 4],
    version: U16,
    kind: U16,
    pub(super) op: U16,
    pub(super) ranges: U16,
    pub(super) status: I32,
    pub(super) id: U64,
    pub(super) generation: U64,
    pub(super) len: U32,
    /// In a request, the total length of the reply's ranges.
    pub(super) capacity: U32,
    /// In an RDMA request, where the response's header goes.
    pub(super) response_address: U64,
    pub(super) response_key: U32,
    reserved: U32,
    pub(super) server_ns: U64,
}

/// Where the NIC writes part of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct RemoteRange {
    pub(super) address: U64,
    pub(super) key: U32,
    pub(super) len: U32,
}

const _: () = assert!(HEADER_BYTES == 64 && size_of::<RemoteRange>() == 16);

#[inline]
pub(super) fn violation(text: &'static str) -> Error {
    Error::fixed(ErrorKind::Protocol, text)
}

#[inline]
fn require(holds: bool, otherwise: &'static str) -> Result<()> {
    if holds { Ok(()) } else { Err(violation(otherwise)) }
}

impl Header {
    #[inline]
    pub(super) fn new(kind: MessageKind, len: u32) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION.into(),
            kind: (kind as u16).into(),
            len: len.into(),
            ..Self::new_zeroed()
        }
    }

    #[inline]
    pub(super) fn with_id(self, id: u64) -> Self {
        Self { id: id.into(), ..self }
    }

    /// The response to this request. A failure has no reply.
    #[inline]
    pub(super) fn response(&self, status: i32, len: u32, server_ns: u64) -> Self {
        let (op, id, generation) = (self.op, self.id, self.generation);
        let blank = Self::new(MessageKind::Response, if status < 0 { 0 } else { len });
        Self { op, id, generation, status: status.into(), server_ns: server_ns.into(), ..blank }
    }

    #[inline]
    pub(super) fn check_kind(&self, kind: MessageKind) -> Result<()> {
        require(self.magic == MAGIC, "the peer does not speak ofl")?;
        require(self.version == VERSION, "the peer speaks another version of ofl than 1")?;
        require(self.kind == kind as u16, "the peer sent a message of the wrong kind")
    }

    #[inline]
    fn check_request(&self, max_request_bytes: u32) -> Result<()> {
        self.check_kind(MessageKind::Request)?;
        require(self.len <= max_request_bytes, "a request is longer than the connection's limit")
    }

    #[inline]
    pub(super) fn check_stream_request(&self, max_request_bytes: u32) -> Result<()> {
        self.check_request(max_request_bytes)?;
        require(self.ranges == 0, "a request names ranges, which only RDMA has")
    }

    /// Checks that this answers `request`, and fits its ranges.
    #[inline]
    pub(super) fn check_response(&self, request: &Self) -> Result<()> {
        self.check_kind(MessageKind::Response)?;
        require(self.id == request.id && self.op == request.op, "the server answered another request than the next")?;
        require(self.generation == request.generation, "the server echoed another generation than the request's")?;
        require(self.len <= request.capacity, "the server's reply is longer than its ranges")?;
        require(self.status >= 0 || self.len == 0, "the server sent a reply with a negative status")
    }

    #[inline]
    pub(super) fn is_success_of(&self, request: &Self) -> bool {
        self.status >= 0 && self.check_response(request).is_ok()
    }
}

/// Splits the bytes of one RDMA send into header, ranges and payload.
#[inline]
pub(super) fn parse_rdma_request(message: &[u8], max_request_bytes: u32) -> Result<(&Header, &[RemoteRange], &[u8])> {
    let short = || violation("a request is shorter than its header says");
    let (header, rest) = Header::ref_from_prefix(message).map_err(|_| short())?;
    header.check_request(max_request_bytes)?;
    let count = usize::from(header.ranges.get());
    require(count <= MAX_RANGES, "a request names more than 16 ranges")?;
    let (ranges, payload) = <[RemoteRange]>::ref_from_prefix_with_elems(rest, count).map_err(|_| short())?;
    require(payload.len() == header.len.get() as usize, "a request's length is not what its header says")?;
    let total: u64 = ranges.iter().map(|range| u64::from(range.len.get())).sum();
    require(total == u64::from(header.capacity.get()), "a request's ranges do not add up to its reply capacity")?;
    Ok((header, ranges, payload))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rdma_request(lens: &[u32], payload: &[u8]) -> Vec<u8> {
        let mut header = Header::new(MessageKind::Request, payload.len() as u32);
        (header.ranges, header.capacity) = ((lens.len() as u16).into(), lens.iter().sum::<u32>().into());
        let ranges = lens.iter().map(|&len| RemoteRange { address: 0x1122.into(), key: 0x33.into(), len: len.into() });
        [header.as_bytes(), ranges.collect::<Vec<_>>().as_bytes(), payload].concat()
    }

    #[test]
    fn an_rdma_request_has_the_golden_bytes() {
        let mut message = rdma_request(&[5], b"hi");
        let header = Header::mut_from_prefix(&mut message).unwrap().0;
        (header.op, header.id, header.generation) = (0x0102.into(), 3.into(), 4.into());
        (header.response_address, header.response_key) = (0xaabb.into(), 0xcc.into());
        let golden = b"OFL1\x01\0\x03\0\x02\x01\x01\0\0\0\0\0\
            \x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0\
            \x02\0\0\0\x05\0\0\0\xbb\xaa\0\0\0\0\0\0\
            \xcc\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\
            \x22\x11\0\0\0\0\0\0\x33\0\0\0\x05\0\0\0hi";
        assert_eq!(message, golden);
        let (_, ranges, payload) = parse_rdma_request(golden, 2).unwrap();
        assert_eq!((ranges.len(), payload), (1, &b"hi"[..]));
    }

    #[test]
    fn each_malformed_rdma_request_is_refused() {
        let good = rdma_request(&[5, 6], b"abc");
        assert!(parse_rdma_request(&good, 3).is_ok());
        assert!(parse_rdma_request(&good, 2).is_err());
        assert!(parse_rdma_request(&rdma_request(&[1; 17], b""), 3).is_err());
        assert!(parse_rdma_request(&[&good[..], b"d"].concat(), 9).is_err());
        (0..good.len()).for_each(|len| assert!(parse_rdma_request(&good[..len], 3).is_err(), "cut to {len}"));
        for offset in [0, 4, 6, 10, 32, 36, 76] {
            let mut bad = good.clone();
            bad[offset] ^= 1;
            assert!(parse_rdma_request(&bad, 3).is_err(), "byte {offset}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_request_that_is_accepted_keeps_the_limits(damage in prop::collection::vec((8..96usize, 0..=255u8), 1..4)) {
            let mut message = rdma_request(&[5, 6], &[7; 40]);
            damage.into_iter().for_each(|(offset, byte)| message[offset] = byte);
            if let Ok((header, ranges, payload)) = parse_rdma_request(&message, 48) {
                prop_assert!(payload.len() <= 48 && payload.len() == header.len.get() as usize);
                prop_assert_eq!(HEADER_BYTES + 16 * ranges.len() + payload.len(), message.len());
            }
        }
    }
}
