//! The bytes that travel, and the checks that they arrived.

use anyhow::{Result, ensure};
use spinlane::{Buffer, Device};

const PAGE_BYTES: usize = 4096;
const STAMP_BYTES: usize = 8;
/// Room for a stamp at each end.
pub(crate) const MIN_BYTES: usize = 2 * STAMP_BYTES;

/// One process's source or destination, which every contender of a case uses in turn.
pub struct Payload {
    memory: Buffer,
    /// The payload starts on a page, so that no contender depends on the allocator's luck.
    offset: usize,
    len: usize,
}

impl Payload {
    pub(crate) fn new(device: Device, len: usize) -> Result<Self> {
        assert!(len >= MIN_BYTES);
        let memory = Buffer::zeroed(device, len + PAGE_BYTES)?;
        Ok(Self { offset: memory.as_ptr().addr().wrapping_neg() % PAGE_BYTES, memory, len })
    }

    /// In bytes.
    #[inline(always)]
    #[expect(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(self.offset)
    }

    /// The first byte, for contenders that take host memory alone.
    #[inline(always)]
    pub fn host_ptr(&self) -> *mut u8 {
        assert!(self.is_on_host());
        self.as_ptr()
    }

    /// The payload itself, in host memory.
    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory.as_mut_slice().expect("the payload is in host memory")[self.offset..][..self.len]
    }

    #[inline(always)]
    fn is_on_host(&self) -> bool {
        self.memory.device() == Device::Cpu
    }

    /// # Safety
    /// The range is within the payload, which outlives the buffer and is left alone meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn lend(&mut self, offset: usize, len: usize) -> Buffer {
        // SAFETY: the caller vouches for it.
        unsafe { Buffer::from_raw(self.as_ptr().add(offset), len, self.memory.device()) }
    }

    #[inline(always)]
    fn ends(&self) -> [*mut u64; 2] {
        [0, self.len - STAMP_BYTES].map(|offset| self.as_ptr().wrapping_add(offset).cast())
    }

    /// Makes a message differ from the last at both ends. On a GPU that would cost as much as the
    /// transfer, so there only whole patterns are checked.
    #[inline(always)]
    pub(crate) fn stamp(&mut self, number: u64) {
        if self.is_on_host() {
            // SAFETY: both ends are within our host memory.
            self.ends().into_iter().for_each(|end| unsafe { end.write_unaligned(number) });
        }
    }

    #[inline(always)]
    pub(crate) fn has_stamp(&self, number: u64) -> bool {
        // SAFETY: as in `stamp`.
        !self.is_on_host() || self.ends().into_iter().all(|end| unsafe { end.read_unaligned() } == number)
    }

    /// Gives every word a value that depends on its place and on `seed`.
    pub(crate) fn fill(&mut self, seed: u64) -> Result<()> {
        let (offset, len) = (self.offset, self.len);
        if let Some(bytes) = self.memory.as_mut_slice() {
            write_pattern(&mut bytes[offset..][..len], seed);
            return Ok(());
        }
        let mut bytes = vec![0; len];
        write_pattern(&mut bytes, seed);
        Ok(self.memory.write(offset, &bytes)?)
    }

    pub(crate) fn check(&self, seed: u64) -> Result<()> {
        if let Some(bytes) = self.memory.as_slice() {
            return check_pattern(&bytes[self.offset..][..self.len], seed);
        }
        let mut bytes = vec![0; self.len];
        self.memory.read(self.offset, &mut bytes)?;
        check_pattern(&bytes, seed)
    }
}

#[inline(always)]
fn word(index: usize, seed: u64) -> [u8; 8] {
    (seed << 32 ^ index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed).to_le_bytes()
}

fn write_pattern(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(index, seed));
    rest.copy_from_slice(&word(words.len(), seed)[..rest.len()]);
}

fn check_pattern(bytes: &[u8], seed: u64) -> Result<()> {
    let (words, rest) = bytes.as_chunks();
    let right = words.iter().enumerate().take_while(|&(index, bytes)| *bytes == word(index, seed)).count();
    ensure!(right == words.len() && word(right, seed).starts_with(rest), "wrong bytes arrived at offset {}", 8 * right);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_or_stale_byte_fails_the_check() {
        let mut payload = Payload::new(Device::Cpu, 29).unwrap();
        payload.fill(1).unwrap();
        payload.check(1).unwrap();
        assert!(payload.check(2).is_err());
        for index in payload.offset..payload.offset + 29 {
            payload.memory.as_mut_slice().unwrap()[index] ^= 1;
            assert!(payload.check(1).is_err(), "{index}");
            payload.fill(1).unwrap();
        }
    }

    #[test]
    fn a_stamp_needs_both_ends() {
        let mut payload = Payload::new(Device::Cpu, 64).unwrap();
        for index in [payload.offset, payload.offset + 63] {
            payload.stamp(7);
            assert!(payload.has_stamp(7) && !payload.has_stamp(8));
            payload.memory.as_mut_slice().unwrap()[index] ^= 1;
            assert!(!payload.has_stamp(7));
        }
    }
}
