//! Payloads that a seed alone describes.

use anyhow::{Result, bail};
use spinlane::Buffer;

fn word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = seed.wrapping_mul(0xd6e8_feb8_6659_fd93).rotate_left(32) ^ index as u64;
    mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29).to_le_bytes()
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(seed, index));
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
}

pub fn check(bytes: &[u8], seed: u64) -> Result<()> {
    let (words, rest) = bytes.as_chunks();
    let right = words.iter().enumerate().take_while(|&(index, bytes)| *bytes == word(seed, index)).count();
    if right < words.len() || !word(seed, right).starts_with(rest) {
        bail!("WRONG BYTES at offset {} of {}", 8 * right, bytes.len());
    }
    Ok(())
}

/// Fills part of a buffer in host or GPU memory.
pub fn fill_in(buffer: &mut Buffer, offset: usize, len: usize, seed: u64) -> Result<()> {
    if let Some(bytes) = buffer.as_mut_slice() {
        fill(&mut bytes[offset..][..len], seed);
        return Ok(());
    }
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    Ok(buffer.write(offset, &bytes)?)
}

pub fn check_in(buffer: &Buffer, offset: usize, len: usize, seed: u64) -> Result<()> {
    if let Some(bytes) = buffer.as_slice() {
        return check(&bytes[offset..][..len], seed);
    }
    let mut bytes = vec![0; len];
    buffer.read(offset, &mut bytes)?;
    check(&bytes, seed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_or_seed_fails_the_check() {
        let mut bytes = [0; 29];
        fill(&mut bytes, 1);
        assert!(check(&bytes, 1).is_ok() && check(&bytes, 2).is_err() && check(&bytes[8..], 1).is_err());
        for index in 0..bytes.len() {
            let mut wrong = bytes;
            wrong[index] ^= 1;
            assert!(check(&wrong, 1).is_err(), "{index}");
        }
    }
}
