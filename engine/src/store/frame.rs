//! Frames on a stream, with no I/O.
//!
//! ```text
//! 0                   4                                       4 + N
//! | N, big-endian u32 | a msgpack map, whose key `type` names it |
//! ```

use rmp_serde::decode::Error::InvalidMarkerRead;
use serde::{Deserialize, Serialize};

use super::limits::quoted;
use crate::error::{Error, ErrorKind, Result};

const PREFIX_BYTES: usize = 4;
const SMALL_BUFFER_BYTES: usize = 4096;
/// A buffer that grew past this is given back once it is empty.
const KEPT_BUFFER_BYTES: usize = 1 << 20;
/// Messages nest three deep. Values under unknown keys must not use up the stack.
const MAX_DEPTH: usize = 32;

/// Appends `value` as msgpack, with structs as maps.
pub(super) fn pack(value: &impl Serialize, out: &mut Vec<u8>) {
    rmp_serde::encode::write_named(out, value).expect("a vector takes any of our values");
}

/// Reads msgpack. The error is text that is safe to show.
pub(super) fn unpack<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, String> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut decoder).map_err(|cause| quoted(&cause.to_string()))
}

/// A whole frame.
pub(super) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(256);
    frame.extend([0; PREFIX_BYTES]);
    pack(message, &mut frame);
    let len = u32::try_from(frame.len() - PREFIX_BYTES).unwrap_or(u32::MAX);
    frame[..PREFIX_BYTES].copy_from_slice(&len.to_be_bytes());
    frame
}

pub(super) fn body_len(frame: &[u8]) -> usize {
    frame.len() - PREFIX_BYTES
}

/// The `type` of a frame's body. It fails unless the body is one whole map that has one.
pub(super) fn type_of(body: &[u8]) -> Result<&str> {
    #[derive(Deserialize)]
    struct TypeField<'a> {
        r#type: &'a str,
    }
    // serde would take an array for a struct too.
    let is_map = matches!(body.first(), Some(0x80..=0x8f | 0xde | 0xdf));
    let mut decoder = rmp_serde::Deserializer::from_read_ref(body);
    decoder.set_max_depth(MAX_DEPTH);
    match TypeField::deserialize(&mut decoder) {
        // The body has ended if no further value begins.
        Ok(field) if is_map && matches!(bool::deserialize(&mut decoder), Err(InvalidMarkerRead(_))) => Ok(field.r#type),
        _ => Err(Error::fixed(ErrorKind::Protocol, "a frame is not a msgpack map with a type")),
    }
}

/// Bytes that have arrived. It grows with them, never with the length that a frame claims.
#[derive(Default)]
pub(super) struct FrameBuffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl FrameBuffer {
    /// Room for more, which is never empty.
    pub(super) fn space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.bytes.len() {
            self.bytes.resize((2 * self.end).max(SMALL_BUFFER_BYTES), 0);
        }
        &mut self.bytes[self.end..]
    }

    pub(super) fn filled(&mut self, len: usize) {
        self.end += len;
    }

    /// The body of the first frame, once it is whole.
    pub(super) fn first(&self, max_bytes: usize) -> Result<Option<&[u8]>> {
        let Some((prefix, rest)) = self.bytes[self.start..self.end].split_first_chunk() else { return Ok(None) };
        match u32::from_be_bytes(*prefix) as usize {
            len if len > max_bytes => Err(Error::limit(ErrorKind::Protocol, "the longest frame", len, max_bytes)),
            len => Ok(rest.get(..len)),
        }
    }

    /// Drops the first frame, whose body is `len` long.
    pub(super) fn consume(&mut self, len: usize) {
        self.start += PREFIX_BYTES + len;
        if self.start == self.end && self.bytes.len() > KEPT_BUFFER_BYTES {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn frames_survive_any_cutting() {
        let texts: Vec<_> = [0, 1, 4087, 5000, 3, 20_000].map(|len| "x".repeat(len)).into();
        let stream: Vec<u8> = texts.iter().flat_map(|text| encode(&BTreeMap::from([("type", text)]))).collect();
        for step in [1, 3, 4, 1000, usize::MAX] {
            let (mut received, mut rest, mut seen) = (FrameBuffer::default(), &stream[..], Vec::new());
            while !rest.is_empty() {
                let space = received.space();
                let len = space.len().min(step).min(rest.len());
                space[..len].copy_from_slice(rest.split_off(..len).unwrap());
                received.filled(len);
                while let Some(body) = received.first(usize::MAX).unwrap() {
                    seen.push(type_of(body).unwrap().to_owned());
                    received.consume(body.len());
                }
            }
            assert_eq!(seen, texts);
        }
    }

    #[test]
    fn only_one_whole_map_with_a_type_decodes() {
        assert_eq!(type_of(b"\x82\xa1x\x92\xc0\xc4\x01z\xa4type\xa1a").unwrap(), "a");
        let deep = [b"\x82\xa4type\xa1a\xa1x", &[0x91; 100_000][..], b"\xc0"].concat();
        let endless = b"\x82\xa4type\xa1a\xa1x\xdd\xff\xff\xff\xff";
        let trailing = [b"\x81\xa4type\xa1a\xc0", b"\x81\xa4type\xa1a\x91"];
        for body in [&b""[..], b"\x80", b"\x91\xa1a", b"\x81\xa4type\x01", trailing[0], trailing[1], &deep, endless] {
            assert_eq!(type_of(body).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
