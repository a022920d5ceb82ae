//! The caches that blocks move between, the choice of blocks, and the check that they arrived.

use anyhow::{Context, Result, ensure};
use spinlane::{Buffer, Device, KvLayout, KvRegion};

use super::kernels::Kernels;

/// The keys and the values of 32 layers.
pub(super) const REGIONS: usize = 64;
/// `kernels/kv.cu` has this constant too, and `MIX`.
pub(super) const PIECE_BYTES: usize = 32 << 10;
pub(super) const BLOCK_BYTES: usize = REGIONS * PIECE_BYTES;
/// It is odd, so each word of a cache has a value of its own.
const MIX: u64 = 0x9e37_79b9_7f4a_7c15;

/// Memory that is ordered `[region, block, piece]`: from `cudaMalloc` on a GPU, and shareable on the host.
pub(super) struct Cache {
    /// First, so that they have ended when the memory is freed.
    pub(super) kernels: Option<Kernels>,
    pub(super) memory: Buffer,
    pub(super) block_count: usize,
    pub(super) piece_bytes: usize,
}

impl Cache {
    /// A reader's cache.
    pub(super) fn zeroed(device: Device, block_count: usize, piece_bytes: usize) -> Result<Self> {
        let len = REGIONS * block_count * piece_bytes;
        let (memory, kernels) = match device {
            Device::Cuda(ordinal) => {
                assert_eq!(piece_bytes, PIECE_BYTES);
                (Buffer::zeroed(device, len)?, Some(Kernels::load(ordinal, block_count)?))
            }
            _ => (Buffer::shareable(device, len)?, None),
        };
        Ok(Self { kernels, memory, block_count, piece_bytes })
    }

    /// An owner's cache.
    pub(super) fn filled(device: Device, block_count: usize, piece_bytes: usize) -> Result<Self> {
        let mut cache = Self::zeroed(device, block_count, piece_bytes)?;
        if let Some(kernels) = &cache.kernels {
            // SAFETY: the memory is a cache of as many blocks as the kernels were loaded for.
            unsafe { kernels.fill(cache.address()) }?;
        } else if let Some(bytes) = cache.memory.as_mut_slice() {
            bytes.as_chunks_mut().0.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(index));
        }
        Ok(cache)
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.as_ptr() as u64
    }

    pub(super) fn offset_of(&self, region: usize, block: u32) -> usize {
        (region * self.block_count + block as usize) * self.piece_bytes
    }

    pub(super) fn layout(&self) -> Result<KvLayout> {
        let region = |index: usize| {
            let base = self.memory.as_ptr().wrapping_add(self.offset_of(index, 0));
            KvRegion::new(base, self.piece_bytes, self.piece_bytes, self.block_count).layer(index as u32 / 2)
        };
        Ok(KvLayout::new(self.memory.device(), (0..REGIONS).map(region))?)
    }

    /// Checks every byte of the blocks that were copied into a reader's cache.
    pub(super) fn check(&self, pairs: &Pairs) -> Result<()> {
        if let Some(kernels) = &self.kernels {
            kernels.upload(pairs)?;
            // SAFETY: as in `filled`.
            ensure!(unsafe { kernels.is_right(self.address()) }?, "wrong bytes arrived");
            return Ok(());
        }
        let bytes = self.memory.as_slice().context("the cache is not in host memory")?;
        // The last to arrive come first, to catch a completion that is early.
        for region in (0..REGIONS).rev() {
            for (&from, &to) in pairs.from.iter().zip(&pairs.to) {
                let words = bytes[self.offset_of(region, to)..][..self.piece_bytes].as_chunks().0;
                let expected = (self.offset_of(region, from) / size_of::<u64>()..).map(word);
                let is_right = words.iter().zip(expected).all(|(word, expected)| *word == expected);
                ensure!(is_right, "wrong bytes arrived in block {to} of region {region}");
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn word(index: usize) -> [u8; 8] {
    (index as u64 + 1).wrapping_mul(MIX).to_ne_bytes()
}

/// Blocks of the owner's cache, and those of the reader's that they go to.
pub(super) struct Pairs {
    pub(super) from: Vec<u32>,
    pub(super) to: Vec<u32>,
}

/// Chooses blocks at random, so that a copy which leaves a block out fails the check.
pub(super) struct BlockChooser {
    /// The ids of each cache, in some order.
    ids: [Vec<u32>; 2],
    /// For each of the reader's blocks, the owner's block that it was last paired with.
    contents: Vec<Option<u32>>,
    rng: fastrand::Rng,
}

impl BlockChooser {
    /// With one block there would be no choice.
    pub(super) fn new(block_count: usize) -> Self {
        assert!(block_count > 1);
        let ids: Vec<_> = (0..block_count as u32).collect();
        Self { ids: [ids.clone(), ids], contents: vec![None; block_count], rng: fastrand::Rng::with_seed(1) }
    }

    /// No destination holds its source's bytes yet, if all earlier pairs were copied.
    pub(super) fn choose(&mut self, count: usize) -> Pairs {
        loop {
            let [from, to] = self.ids.each_mut().map(|ids| {
                for place in 0..count {
                    let other = self.rng.usize(place..ids.len());
                    ids.swap(place, other);
                }
                ids[..count].to_vec()
            });
            if from.iter().zip(&to).all(|(&from, &to)| self.contents[to as usize] != Some(from)) {
                from.iter().zip(&to).for_each(|(&from, &to)| self.contents[to as usize] = Some(from));
                return Pairs { from, to };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_fails_until_the_last_byte_of_each_choice_is_copied() {
        let source = Cache::filled(Device::Cpu, 2, 64).unwrap();
        let (mut destination, mut chooser) = (Cache::zeroed(Device::Cpu, 2, 64).unwrap(), BlockChooser::new(2));
        for _ in 0..20 {
            let pairs = chooser.choose(1);
            for region in 0..REGIONS {
                let piece = &source.memory.as_slice().unwrap()[source.offset_of(region, pairs.from[0])..][..64];
                let offset = destination.offset_of(region, pairs.to[0]);
                destination.memory.write(offset, &[&piece[..63], &[!piece[63]]].concat()).unwrap();
                assert!(destination.check(&pairs).is_err());
                destination.memory.write(offset, piece).unwrap();
                assert_eq!(destination.check(&pairs).is_ok(), region == REGIONS - 1);
            }
        }
    }
}
