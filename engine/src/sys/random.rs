//! Random numbers for incarnations and nonces.

use std::hash::{DefaultHasher, Hasher};

use crate::error::{Error, Result};

/// A number from the kernel, so that a forked child and its parent never draw the same one.
pub(crate) fn seed() -> Result<u64> {
    #[cfg(any(test, fuzzing))]
    if let Some(index) = super::virtual_time::next_index() {
        return Ok(mix(index));
    }
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Hashes keys that come from outside, with a seed that their sender cannot know.
pub(crate) struct KeyHasher(DefaultHasher);

impl KeyHasher {
    pub(crate) fn new() -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(seed()?);
        Ok(Self(hasher))
    }

    pub(crate) fn hash(&self, key: &[u8]) -> u64 {
        let mut hasher = self.0.clone();
        hasher.write(key);
        hasher.finish()
    }
}

/// Scrambles a word one to one (the SplitMix64 finaliser). It guards against accidents only.
#[inline]
pub(crate) fn mix(mut word: u64) -> u64 {
    word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}
