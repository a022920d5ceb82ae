//! Moves chunks between the arena and a file.
//!
//! The kernel never sees the arena's addresses. Bytes pass through a thread's own buffer, so the daemon can take a slot
//! back from a read or a write that hangs, and the bytes that were checked are the bytes that are used.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};

use spinlane_ring::segment::HUGE_PAGE_BYTES;
use spinlane_ring::stores::Stores;

use super::format::{DiskRecord, FileHeader, PIECE_BYTES, piece_checksum};
use crate::copy::{copy_between_cores, copy_span};
use crate::error::{Error, Result};
use crate::memory::{HostMapping, Span, ValidSpan};

/// One chunk on its way to or from the disk, which several threads may work on.
pub(super) struct ChunkTransfer {
    /// The chunk in the arena, until the daemon revokes it.
    memory: RwLock<Option<ValidSpan>>,
    chunk_seed: u64,
    progress: Mutex<TransferProgress>,
}

struct TransferProgress {
    pieces_left: usize,
    /// The sum over the pieces so far, or the first failure.
    checksum: io::Result<u64>,
}

impl ChunkTransfer {
    pub(super) fn new(header: &FileHeader, record: &DiskRecord, memory: ValidSpan) -> Arc<Self> {
        assert_eq!(memory.len, header.format.chunk_bytes);
        let progress = Mutex::new(TransferProgress { pieces_left: memory.len.div_ceil(PIECE_BYTES), checksum: Ok(0) });
        Arc::new(Self { memory: RwLock::new(Some(memory)), chunk_seed: header.chunk_seed(record), progress })
    }

    /// Once this returns, no thread touches the chunk's memory. It waits for copies of one piece, and never for I/O.
    pub(super) fn revoke(&self) {
        *self.memory.write().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// The checksum of what was moved. A transfer that has not ended counts as timed out.
    pub(super) fn checksum(&self) -> io::Result<u64> {
        let progress = self.progress();
        match &progress.checksum {
            Ok(_) if progress.pieces_left > 0 => Err(io::ErrorKind::TimedOut.into()),
            checksum => checksum.as_ref().copied().map_err(duplicate),
        }
    }

    fn progress(&self) -> MutexGuard<'_, TransferProgress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says whether that was the last piece.
    fn end_piece(&self, checksum: io::Result<u64>) -> bool {
        let mut progress = self.progress();
        if let Ok(sum) = progress.checksum {
            progress.checksum = checksum.map(|checksum| sum.wrapping_add(checksum));
        }
        progress.pieces_left -= 1;
        progress.pieces_left == 0
    }
}

fn duplicate(error: &io::Error) -> io::Error {
    error.raw_os_error().map_or_else(|| error.kind().into(), io::Error::from_raw_os_error)
}

struct RunPiece {
    transfer: Arc<ChunkTransfer>,
    /// Its transfer's place among those that the runs were made from.
    position: usize,
    offset_in_chunk: usize,
    offset_in_run: usize,
    len: usize,
}

impl RunPiece {
    /// Calls `copy` with the piece's memory in the arena, and its memory in the buffer.
    fn copy(&self, buffer: &mut [u8], copy: impl FnOnce(ValidSpan, ValidSpan)) -> io::Result<u64> {
        let bytes = &mut buffer[self.offset_in_run..][..self.len];
        {
            let memory = self.transfer.memory.read().unwrap_or_else(PoisonError::into_inner);
            let in_arena = memory.and_then(|chunk| chunk.part(self.offset_in_chunk, self.len));
            let in_buffer = Span { address: bytes.as_mut_ptr() as usize, len: self.len, on_gpu: false };
            // SAFETY: the buffer is borrowed, and not used otherwise until the copy has ended.
            copy(in_arena.ok_or(io::ErrorKind::TimedOut)?, unsafe { ValidSpan::new(in_buffer) });
        }
        Ok(piece_checksum(self.transfer.chunk_seed, self.offset_in_chunk, bytes))
    }

    fn is_revoked(&self) -> bool {
        self.transfer.memory.read().unwrap_or_else(PoisonError::into_inner).is_none()
    }
}

/// What one system call moves: a piece of a large chunk, or small chunks that are neighbours in the file.
pub(super) struct FileRun {
    offset: u64,
    len: usize,
    pieces: Vec<RunPiece>,
}

impl FileRun {
    /// Cuts transfers, each with its slot in the file, into runs.
    pub(super) fn split<'a>(
        header: &FileHeader,
        transfers: impl Iterator<Item = (u32, &'a Arc<ChunkTransfer>)>,
    ) -> Vec<Self> {
        let mut transfers: Vec<_> = transfers.enumerate().collect();
        transfers.sort_unstable_by_key(|(_, (slot, _))| *slot);
        let mut runs: Vec<Self> = Vec::new();
        for (position, (slot, transfer)) in transfers {
            for offset_in_chunk in (0..header.format.chunk_bytes).step_by(PIECE_BYTES) {
                let offset = header.chunk_offset(slot) + offset_in_chunk as u64;
                let padded_len = PIECE_BYTES.min(header.stride() as usize - offset_in_chunk);
                let continues =
                    |run: &Self| run.offset + run.len as u64 == offset && run.len + padded_len <= PIECE_BYTES;
                if !runs.last().is_some_and(continues) {
                    runs.push(Self { offset, len: 0, pieces: Vec::new() });
                }
                let run = runs.last_mut().expect("there is a run by now");
                let len = PIECE_BYTES.min(header.format.chunk_bytes - offset_in_chunk);
                let transfer = transfer.clone();
                run.pieces.push(RunPiece { transfer, position, offset_in_chunk, offset_in_run: run.len, len });
                run.len += padded_len;
            }
        }
        runs
    }

    /// Returns the positions of the transfers that have ended with it.
    pub(super) fn read(&self, file: &io::Result<File>, buffer: &mut PieceBuffer) -> Vec<usize> {
        let buffer = &mut buffer.bytes()[..self.len];
        let outcome = match file {
            Ok(_) if self.pieces.iter().all(RunPiece::is_revoked) => Err(io::ErrorKind::TimedOut.into()),
            Ok(file) => file.read_exact_at(buffer, self.offset),
            Err(error) => Err(duplicate(error)),
        };
        // This core will not read the arena's copy again.
        let stream = |in_arena, in_buffer| copy_between_cores(in_arena, in_buffer, Stores::Streaming);
        let ended = self.pieces.iter().filter(|piece| {
            let outcome = outcome.as_ref().map_err(duplicate);
            piece.transfer.end_piece(outcome.and_then(|()| piece.copy(buffer, stream)))
        });
        ended.map(|piece| piece.position).collect()
    }

    pub(super) fn write(&self, file: &File, buffer: &mut PieceBuffer) {
        let buffer = &mut buffer.bytes()[..self.len];
        let copy_in = |piece: &RunPiece| piece.copy(buffer, |in_arena, in_buffer| copy_span(in_buffer, in_arena));
        let checksums: io::Result<Vec<_>> = self.pieces.iter().map(copy_in).collect();
        // Padding must not carry another namespace's bytes, which would outlast its `clear`.
        let ends = self.pieces.iter().skip(1).map(|piece| piece.offset_in_run).chain([self.len]);
        self.pieces.iter().zip(ends).for_each(|(piece, end)| buffer[piece.offset_in_run + piece.len..end].fill(0));
        let outcome = checksums.and_then(|checksums| file.write_all_at(buffer, self.offset).map(|()| checksums));
        for (index, piece) in self.pieces.iter().enumerate() {
            piece.transfer.end_piece(outcome.as_ref().map(|checksums| checksums[index]).map_err(duplicate));
        }
    }
}

/// A thread's own memory for one run. It asks for a huge page, which a device takes as one segment and not as 256.
pub(super) struct PieceBuffer(HostMapping);

impl PieceBuffer {
    pub(super) fn new() -> Result<Self> {
        let mapping = HostMapping::private(2 * HUGE_PAGE_BYTES);
        let mapping = mapping.map_err(|cause| Error::system("map a buffer for the disk", cause))?;
        // SAFETY: the mapping is ours, and the advice is only a hint, which changes none of its contents.
        unsafe { libc::madvise(mapping.as_ptr().cast(), mapping.len(), libc::MADV_HUGEPAGE) };
        Ok(Self(mapping))
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is private, and this borrows it.
        let mapped = unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.len()) };
        let start = mapped.as_ptr().addr().wrapping_neg() % HUGE_PAGE_BYTES;
        &mut mapped[start..][..PIECE_BYTES]
    }
}
