//! A frame announces one message of the channel.
//!
//! ```text
//! 0       4                        8     16                                     208      256
//! | stamp | len:16 tensor:8 kind:8 | tag | payload, or slot, generation, nonce | tensor |
//! ```

use std::sync::atomic::Ordering::Relaxed;

use spinlane_ring::parcel::ParcelId;
use spinlane_ring::spsc::Slot;
use spinlane_ring::sync::{AtomicU32, AtomicU64, demote};

use crate::memory::tensor::PACKED_BYTES;
use crate::memory::{AtomicLayout, TensorInfo, ValidSpan, load_bytes, store_bytes};
use crate::ops::limits::MAX_INLINE_BYTES;

#[repr(C, align(128))]
pub(crate) struct Frame {
    stamp: AtomicU32,
    header: AtomicU32,
    tag: AtomicU64,
    body: [AtomicU64; MAX_INLINE_BYTES / 8],
    tensor: [AtomicU64; PACKED_BYTES / 8],
}

// SAFETY: a frame is atomics alone.
#[expect(unsafe_code)]
unsafe impl AtomicLayout for Frame {}

pub(crate) const FRAME_BYTES: usize = 256;
const _: () = assert!(size_of::<Frame>() == FRAME_BYTES);

const WITHDRAWN: u32 = 0;
const INLINE: u32 = 1;
const PARCEL: u32 = 2;
const HAS_TENSOR: u32 = 1 << 8;

impl Slot for Frame {
    #[inline]
    fn stamp(&self) -> &AtomicU32 {
        &self.stamp
    }
}

/// What a frame holds.
#[derive(Clone, Copy)]
pub(crate) enum FrameContent {
    /// The sender took the message back.
    Withdrawn,
    Inline {
        len: usize,
    },
    Parcel(ParcelId),
}

/// A frame's header, read once and checked.
#[derive(Clone, Copy)]
pub(crate) struct FrameHeader {
    pub(crate) content: FrameContent,
    pub(crate) tag: u64,
    pub(crate) has_tensor: bool,
}

// Relaxed throughout: the ring's stamp publishes the frame.
impl Frame {
    #[inline]
    pub(crate) fn write_inline(&self, payload: ValidSpan, tag: u64, tensor: Option<&TensorInfo>) {
        self.write_header(INLINE | (payload.len as u32) << 16, tag, tensor);
        payload.store_into(&self.body);
    }

    /// For an inline message of `len` bytes. The first line is left alone, since its reader has asked for it already.
    #[inline]
    pub(crate) fn demote_second_line(&self, len: usize) {
        const BYTES_IN_FIRST_LINE: usize = 64 - std::mem::offset_of!(Frame, body);
        if len > BYTES_IN_FIRST_LINE {
            demote(&self.body[BYTES_IN_FIRST_LINE / 8]);
        }
    }

    #[inline]
    pub(crate) fn write_parcel(&self, id: ParcelId, tag: u64, tensor: Option<&TensorInfo>) {
        for (word, value) in self.body.iter().zip([id.slot.into(), id.generation, id.nonce]) {
            word.store(value, Relaxed);
        }
        self.write_header(PARCEL, tag, tensor);
    }

    #[inline]
    fn write_header(&self, mut header: u32, tag: u64, tensor: Option<&TensorInfo>) {
        if let Some(tensor) = tensor {
            store_bytes(&self.tensor, tensor.packed());
            header |= HAS_TENSOR;
        }
        self.tag.store(tag, Relaxed);
        self.header.store(header, Relaxed);
    }

    /// Tells the reader to skip the frame, unless it has read the header already.
    pub(crate) fn withdraw(&self) {
        self.header.store(WITHDRAWN, Relaxed);
    }

    /// None if the frame is malformed.
    #[inline]
    pub(crate) fn header(&self) -> Option<FrameHeader> {
        let header = self.header.load(Relaxed);
        let len = (header >> 16) as usize;
        let content = match header & 0xffff & !HAS_TENSOR {
            INLINE if len <= MAX_INLINE_BYTES => FrameContent::Inline { len },
            PARCEL => FrameContent::Parcel(ParcelId {
                slot: self.body[0].load(Relaxed).try_into().ok()?,
                generation: self.body[1].load(Relaxed),
                nonce: self.body[2].load(Relaxed),
            }),
            WITHDRAWN => FrameContent::Withdrawn,
            _ => return None,
        };
        Some(FrameHeader { content, tag: self.tag.load(Relaxed), has_tensor: header & HAS_TENSOR != 0 })
    }

    /// Copies out an inline message that has no tensor, and gives its length and tag. None for any other frame, and
    /// if the destination, which is host memory, is too short.
    #[inline]
    pub(crate) fn read_plain(&self, destination: ValidSpan) -> Option<(usize, u64)> {
        let header = self.header.load(Relaxed);
        let len = (header >> 16) as usize;
        (header & 0xffff == INLINE && destination.load_start_from(&self.body, len))
            .then(|| (len, self.tag.load(Relaxed)))
    }

    /// Fills `to`, which has the length that the header gave.
    #[inline]
    pub(crate) fn read_inline(&self, to: ValidSpan) {
        to.load_from(&self.body);
    }

    /// None if the dtype and shape are malformed, or are not those of `len` bytes.
    pub(crate) fn tensor(&self, len: usize) -> Option<TensorInfo> {
        let mut packed = [0; PACKED_BYTES];
        load_bytes(&self.tensor, &mut packed);
        TensorInfo::unpack(packed, len as u64)
    }

    /// The words that mean something under this header.
    fn used_words(&self, header: u32) -> impl Iterator<Item = &AtomicU64> + Clone {
        let body_words = match header & 0xffff & !HAS_TENSOR {
            INLINE => (header as usize >> 16).div_ceil(8),
            PARCEL => 3,
            _ => 0,
        };
        let tensor = if header & HAS_TENSOR != 0 { &self.tensor[..] } else { &[] };
        std::iter::once(&self.tag).chain(self.body.iter().take(body_words)).chain(tensor)
    }

    /// The header and those words, for a peer that shares no memory.
    pub(crate) fn export<'a>(&self, bytes: &'a mut [u8; FRAME_BYTES]) -> &'a [u8] {
        let (header, mut len) = (self.header.load(Relaxed), 4);
        bytes[..len].copy_from_slice(&header.to_le_bytes());
        for word in self.used_words(header) {
            bytes[len..len + 8].copy_from_slice(&word.load(Relaxed).to_le_bytes());
            len += 8;
        }
        &bytes[..len]
    }

    /// None unless the bytes are as many as their header says.
    pub(crate) fn import(&self, bytes: &[u8]) -> Option<()> {
        let (header, rest) = bytes.split_first_chunk()?;
        let header = u32::from_le_bytes(*header);
        let words = Some(self.used_words(header)).filter(|words| 8 * words.clone().count() == rest.len())?;
        words.zip(rest.as_chunks().0).for_each(|(word, bytes)| word.store(u64::from_le_bytes(*bytes), Relaxed));
        self.header.store(header, Relaxed);
        Some(())
    }
}
