//! An endpoint's metadata: all that a peer needs to connect to it. Integers are little-endian.
//!
//! ```text
//! | SPLM | version:16 | incarnation | secret:128 | slots:32 | quota:32 | GPU:32 | pool address | pool bytes |
//! | device pool bytes | count:32 | count × (address, length, on GPU:8) | length:32 | NIXL's metadata |
//! | features, unless there are none |
//! | with the feature `EDITIONS`: edition:32 | count:32 | count × (address, length, on GPU:8, edition:32) | check:128 |
//! ```
//!
//! The first list has the ranges of the first edition, and the second has the others.
//! `check` is the start of the SHA-256 of the rest, since NIXL trusts what it is given.

use sha2::{Digest, Sha256};

use super::codec::{Decoder, Field};
use super::features::Features;
use super::packet::EndpointProfile;
use super::ranges::{MAX_RANGES, RegisteredRange, RegisteredRanges};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Span;
use crate::ops::limits::{INTERNAL_OPERATIONS, MAX_OPERATIONS};
use crate::relay::limits::MAX_POOL_BYTES;

const MAGIC: [u8; 4] = *b"SPLM";
/// Covers the notifications too.
const VERSION: u16 = 1;
pub(crate) const MAX_METADATA_BYTES: usize = 16 << 20;

pub(crate) type Secret = [u8; 16];

#[derive(Clone)]
pub(crate) struct Metadata {
    pub(crate) profile: EndpointProfile,
    /// A peer quotes it to connect.
    pub(crate) secret: Secret,
    /// The ordinal under which GPU memory is registered.
    pub(crate) gpu: u32,
    pub(crate) pool_address: usize,
    pub(crate) ranges: RegisteredRanges,
    pub(crate) nixl: Vec<u8>,
    pub(crate) features: Features,
}

fn checksum(bytes: &[u8]) -> [u8; 16] {
    let digest = Sha256::digest(bytes);
    std::array::from_fn(|index| digest[index])
}

impl Metadata {
    /// The first release has no bit for it, but registers GPU memory only if it has GPUDirect.
    pub(crate) fn has_gpu_direct(&self) -> bool {
        self.features.has(Features::GPU_DIRECT) || self.ranges.all().iter().any(|range| range.span.on_gpu)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let (profile, mut out) = (&self.profile, Vec::new());
        (MAGIC, VERSION, profile.incarnation, self.secret).put(&mut out);
        (profile.slots as u32, profile.quota_percent as u32, self.gpu).put(&mut out);
        let (first, later): (Vec<&RegisteredRange>, _) = self.ranges.all().iter().partition(|range| range.edition == 0);
        (self.pool_address, profile.pool_bytes, profile.device_pool_bytes, first.len() as u32).put(&mut out);
        for RegisteredRange { span, .. } in first {
            (span.address, span.len, span.on_gpu).put(&mut out);
        }
        self.nixl.as_slice().put(&mut out);
        if self.features != Features::default() {
            self.features.0.put(&mut out);
        }
        if self.features.has(Features::EDITIONS) {
            (self.ranges.edition(), later.len() as u32).put(&mut out);
            for &RegisteredRange { span, edition } in later {
                (span.address, span.len, span.on_gpu, edition).put(&mut out);
            }
        }
        checksum(&out).put(&mut out);
        out
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let invalid = |text| Error::fixed(ErrorKind::InvalidArgument, text);
        let (body, check) = bytes.split_last_chunk().filter(|_| bytes.len() <= MAX_METADATA_BYTES).unzip();
        let mut reader = Decoder(body.unwrap_or_default());
        match reader.take::<([u8; 4], u16)>() {
            Some((MAGIC, VERSION)) => {}
            Some((MAGIC, _)) => {
                return Err(Error::fixed(ErrorKind::Incompatible, "the metadata is from another version of spinlane"));
            }
            _ => return Err(invalid("the bytes are not an endpoint's metadata")),
        }
        let is_whole = body.map(checksum).as_ref() == check;
        is_whole
            .then(|| Self::read(&mut reader))
            .flatten()
            .ok_or_else(|| invalid("the metadata is damaged or cut short"))
    }

    fn read(reader: &mut Decoder<'_>) -> Option<Self> {
        let (incarnation, secret) = reader.take()?;
        let (slots, quota_percent, gpu): (u32, u32, u32) = reader.take()?;
        let (pool_address, pool_bytes, device_pool_bytes, count): (usize, usize, usize, u32) = reader.take()?;
        let (slots, quota_percent) = (slots as usize, quota_percent as usize);
        let is_sane = (1..=MAX_OPERATIONS + INTERNAL_OPERATIONS).contains(&slots)
            && quota_percent <= 100
            && pool_bytes.max(device_pool_bytes) <= MAX_POOL_BYTES
            && count as usize <= MAX_RANGES;
        let span = |_| reader.take().map(|(address, len, on_gpu)| Span { address, len, on_gpu });
        let ranges = RegisteredRanges::checked(is_sane.then_some(0..count)?.map(span).collect::<Option<_>>()?)?;
        let profile = EndpointProfile {
            incarnation,
            slots,
            pool_bytes,
            device_pool_bytes,
            quota_percent,
            gpu: Default::default(),
        };
        let nixl = reader.take::<&[u8]>()?.to_vec();
        let features = Features(reader.take().unwrap_or(0));
        let ranges = if features.has(Features::EDITIONS) { Self::read_later_ranges(reader, ranges)? } else { ranges };
        Some(Self { profile, secret, gpu, pool_address, ranges, nixl, features })
    }

    fn read_later_ranges(reader: &mut Decoder<'_>, first: RegisteredRanges) -> Option<RegisteredRanges> {
        let room = MAX_RANGES - first.all().len();
        let (edition, count) = reader.take::<(u32, u32)>().filter(|&(_, count)| count as usize <= room)?;
        let range = |(address, len, on_gpu, edition)| RegisteredRange { span: Span { address, len, on_gpu }, edition };
        first.with_later(edition, (0..count).map(|_| reader.take().map(range)).collect::<Option<_>>()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(features: Features, on_gpu: bool) -> Metadata {
        let profile = EndpointProfile {
            incarnation: 7,
            slots: 9,
            pool_bytes: 4096,
            device_pool_bytes: 0,
            quota_percent: 25,
            gpu: [0; 16],
        };
        let ranges = RegisteredRanges::checked(vec![Span { address: 8192, len: 4096, on_gpu }]).unwrap();
        Metadata { profile, secret: [3; 16], gpu: 1, pool_address: 8192, ranges, nixl: b"agent".to_vec(), features }
    }

    #[test]
    fn gpu_direct_is_told_by_its_bit_or_by_the_first_releases_registrations() {
        let has_it = |features, on_gpu| Metadata::decode(&sample(features, on_gpu).encode()).unwrap().has_gpu_direct();
        assert!(has_it(Features::OURS.with(Features::GPU_DIRECT, true), false) && has_it(Features::default(), true));
        assert!(!has_it(Features::OURS, false) && !has_it(Features::default(), false));
    }

    #[test]
    fn any_damage_is_refused() {
        let bytes = sample(Features(5), false).encode();
        assert_eq!(Metadata::decode(&bytes).unwrap().encode(), bytes);
        for index in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[index] ^= 0x10;
            assert!(Metadata::decode(&damaged).is_err() && Metadata::decode(&bytes[..index]).is_err(), "byte {index}");
        }
    }
}
