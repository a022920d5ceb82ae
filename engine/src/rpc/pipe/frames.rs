//! Reading frames from a pipe, however the stream was split.

use zerocopy::{FromZeros, IntoBytes};

use super::{Pipe, TURN_BYTES};
use crate::error::Result;
use crate::rpc::wire::{HEADER_BYTES, Header};

/// How far a turn at reading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameProgress {
    Idle,
    Partway,
    /// The frame is whole, and the next turn starts another.
    Whole,
}

/// What takes the next frame: a server's free slot, or a client's oldest call.
pub(crate) trait FrameSink {
    /// Refuses a header that is malformed, or whose body would not fit.
    fn check(&self, header: &Header) -> Result<()>;

    /// Where the body goes on from `offset`, with room for a byte at least. None drops the rest of it.
    fn room(&mut self, offset: usize) -> Option<&mut [u8]>;
}

pub(crate) struct FrameReader {
    /// Our own copy, so it is checked once and stays as it was checked.
    header: Header,
    header_filled: usize,
    body_filled: usize,
}

impl FrameReader {
    pub(crate) fn new() -> Self {
        Self { header: Header::new_zeroed(), header_filled: 0, body_filled: 0 }
    }

    /// The header of the frame that has just become whole.
    #[inline]
    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    #[inline]
    pub(crate) fn is_between_frames(&self) -> bool {
        self.header_filled == 0
    }

    /// Takes one bounded turn. Every turn at one frame must be given the same sink.
    #[inline]
    pub(crate) fn read(&mut self, pipe: &mut Pipe, sink: &mut impl FrameSink) -> Result<FrameProgress> {
        let unfinished = |moved| Ok(if moved == 0 { FrameProgress::Idle } else { FrameProgress::Partway });
        let mut moved = 0;
        if let (0, Pipe::Shm(pipe)) = (self.header_filled, &mut *pipe) {
            // Without this, a short slot could arrive between `peek_short` and `read`, which would take its mark
            // for a bad length.
            if pipe.is_empty() {
                return Ok(FrameProgress::Idle);
            }
            if let Some(header) = pipe.peek_short() {
                (self.header, self.header_filled) = (header, HEADER_BYTES);
                pipe.stream_short(header.len.get() as usize);
                sink.check(&self.header)?;
            }
        }
        if self.header_filled < HEADER_BYTES {
            moved = pipe.read(&mut self.header.as_mut_bytes()[self.header_filled..])?;
            self.header_filled += moved;
            if self.header_filled < HEADER_BYTES {
                return unfinished(moved);
            }
            sink.check(&self.header)?;
        }
        while let left @ 1.. = self.header.len.get() as usize - self.body_filled {
            let len = match sink.room(self.body_filled) {
                _ if moved >= TURN_BYTES => 0,
                Some(room) => {
                    let wanted = left.min(room.len());
                    pipe.read(&mut room[..wanted])?
                }
                None => pipe.skip(left)?,
            };
            if len == 0 {
                return unfinished(moved);
            }
            self.body_filled += len;
            moved += len;
        }
        (self.header_filled, self.body_filled) = (0, 0);
        Ok(FrameProgress::Whole)
    }
}
