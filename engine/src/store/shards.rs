//! Loading a model that lies in this process's memory, one shard at a time.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::load::{LoadPart, ModelLoader, parts_of};
use super::manifest::{MANIFEST_KEY, place};
use super::strides::{StridedElements, element_bytes, unions_of_overlapping};
use super::{Client, Manifest, Mapping, Tensor};
use crate::error::{Error, Result};
use crate::memory::{DType, Device, copy_now};
use crate::sys::cuda::OwnedStream;

const COMPARED_BYTES: usize = 4 << 20;

/// A tensor of a shard, where its owner has it.
#[derive(Debug)]
pub struct ShardTensor {
    /// Its place in the store is yet to be chosen.
    tensor: Tensor,
    element_bytes: usize,
    device: Device,
    /// The addresses that it spans. Those of different devices never overlap.
    addresses: Range<usize>,
    /// Whether an earlier shard had these addresses, and their memory has not been freed since.
    pub was_given: bool,
}

impl ShardTensor {
    /// `strides` are as in [`Tensor::strides`]. None if the store has no name for the dtype.
    pub fn new(
        name: &str,
        dtype: DType,
        shape: &[u64],
        strides: Option<Vec<u64>>,
        device: Device,
        row_major: Range<usize>,
    ) -> Option<Self> {
        let elements = strides.as_deref().and_then(|strides| StridedElements::new(dtype, shape, strides));
        let len = elements.map_or(row_major.len(), |elements| elements.spanned_bytes());
        let (name, shape, addresses) =
            (name.into(), shape.into(), row_major.start..row_major.start.saturating_add(len));
        let tensor = Tensor { name, dtype: dtype.short_name()?.into(), shape, len, allocation: 0, offset: 0, strides };
        Some(Self { tensor, element_bytes: element_bytes(dtype), device, addresses, was_given: false })
    }

    /// # Safety
    /// Its memory is valid, and has that many bytes from `offset` on.
    unsafe fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and `bytes` is borrowed.
        unsafe { copy_now(self.device, bytes.as_mut_ptr() as usize, self.addresses.start + offset, bytes.len()) }
    }
}

/// What a writer has loaded so far. It serves one client, which allocates nothing else.
#[derive(Debug, Default)]
pub struct ShardLoader {
    manifest: Manifest,
    /// The id of each of the manifest's allocations.
    ids: Vec<String>,
    /// The index of the latest tensor that was copied from these addresses.
    copied_from: HashMap<Range<usize>, usize>,
    has_unrecorded_shards: bool,
}

impl ShardLoader {
    /// Adds tensors and notes to the model. Tensors that overlap in memory overlap in the store too.
    /// After an error the model is as it was.
    ///
    /// # Safety
    /// The tensors' memory is valid, and nothing writes it during the call.
    pub unsafe fn load(
        &mut self,
        client: &mut Client,
        shard: &[ShardTensor],
        metadata: &BTreeMap<String, String>,
    ) -> Result<()> {
        client.check_writer()?;
        // SAFETY: the caller vouches for the memory.
        let ties = shard.iter().map(|source| unsafe { self.find_tie(client, source) }).collect::<Result<Vec<_>>>()?;
        let (tensors, sizes) = self.lay_out(shard, &ties);
        self.manifest.check_additions(&tensors)?;
        let first = self.ids.len();
        // SAFETY: the caller vouches for the memory.
        if let Err(error) = unsafe { self.store(client, shard, &tensors, &sizes) } {
            // If this fails the connection is lost, and with it the whole layout.
            self.ids.drain(first..).for_each(|id| drop(client.free(&id)));
            return Err(error);
        }
        for (tensor, source) in tensors.into_iter().zip(shard) {
            self.copied_from.insert(source.addresses.clone(), self.manifest.tensors().len());
            self.manifest.add(tensor)?;
        }
        metadata.iter().for_each(|(key, value)| self.manifest.set_metadata(key, value));
        self.has_unrecorded_shards = true;
        Ok(())
    }

    /// Puts the manifest under its key, as a commit and an attach need. After each shard, that would take
    /// time in proportion to the square of their number.
    pub fn record(&mut self, client: &mut Client) -> Result<()> {
        if self.has_unrecorded_shards {
            client.put(MANIFEST_KEY, &self.ids[0], 0, &self.manifest.encode()?)?;
            self.has_unrecorded_shards = false;
        }
        Ok(())
    }

    /// The tensor of an earlier shard that came from the same memory. That may be a buffer which is filled
    /// anew for each shard, so the bytes are compared too.
    ///
    /// # Safety
    /// The source's memory is valid.
    unsafe fn find_tie(&self, client: &mut Client, source: &ShardTensor) -> Result<Option<&Tensor>> {
        let index = self.copied_from.get(&source.addresses).filter(|_| source.was_given && source.tensor.len > 0);
        let earlier = index.map(|&index| &self.manifest.tensors()[index]);
        let Some(earlier) = earlier.filter(|earlier| earlier.offset.is_multiple_of(source.element_bytes)) else {
            return Ok(None);
        };
        let mapping = client.map(&self.ids[earlier.allocation])?;
        let [mut given, mut stored] = [(); 2].map(|()| vec![0; COMPARED_BYTES.min(earlier.len)]);
        for offset in (0..earlier.len).step_by(COMPARED_BYTES) {
            let len = COMPARED_BYTES.min(earlier.len - offset);
            // SAFETY: both tensors span the same addresses, for which the caller vouches.
            unsafe { source.read(offset, &mut given[..len]) }?;
            mapping.read(earlier.offset + offset, &mut stored[..len])?;
            if given[..len] != stored[..len] {
                return Ok(None);
            }
        }
        Ok(Some(earlier))
    }

    /// The tensors at their places, and the sizes of the allocations that they add. The places follow from
    /// the tensors' order and not from their addresses, so a model that is loaded again has the same hash.
    fn lay_out(&self, shard: &[ShardTensor], ties: &[Option<&Tensor>]) -> (Vec<Tensor>, Vec<usize>) {
        let to_copy = |(source, tie): (&ShardTensor, &Option<_>)| tie.map_or(source.addresses.clone(), |_| 0..0);
        let unions = unions_of_overlapping(&shard.iter().zip(ties).map(to_copy).collect::<Vec<_>>());
        // A union may start with narrow elements, at an address that would misalign its wider ones.
        let mut widest = HashMap::<&Range<usize>, &ShardTensor>::new();
        for (union, source) in unions.iter().zip(shard) {
            let known = widest.entry(union).or_insert(source);
            *known = if source.element_bytes > known.element_bytes { source } else { known };
        }
        let (first, mut sizes, mut places) = (self.ids.len(), vec![0], HashMap::new());
        let mut tensors = Vec::with_capacity(shard.len());
        for ((source, tie), union) in shard.iter().zip(ties).zip(&unions) {
            let (allocation, offset) = match tie {
                Some(earlier) => (earlier.allocation, earlier.offset),
                // The shard may add no allocation.
                None if union.is_empty() && sizes == [0] => (first.saturating_sub(1), 0),
                None if union.is_empty() => (first + sizes.len() - 1, 0),
                None => {
                    let (allocation, start) = *places.entry(union).or_insert_with(|| {
                        let distance = widest[union].addresses.start - union.start;
                        let padding = distance.next_multiple_of(widest[union].element_bytes) - distance;
                        let len = union.len().saturating_add(padding);
                        let (allocation, offset) = place(&sizes, len);
                        sizes.resize(allocation + 1, 0);
                        sizes[allocation] = offset + len;
                        (first + allocation, offset + padding)
                    });
                    (allocation, start + (source.addresses.start - union.start))
                }
            };
            tensors.push(Tensor { allocation, offset, ..source.tensor.clone() });
        }
        // The first allocation is made even if it is empty, for the keys to point into.
        sizes.retain(|&size| size > 0 || first == 0);
        (tensors, sizes)
    }

    /// Allocates, copies, and gives each tensor its key.
    ///
    /// # Safety
    /// The shard's memory is valid, and `tensors` and `sizes` are its layout.
    unsafe fn store(
        &mut self,
        client: &mut Client,
        shard: &[ShardTensor],
        tensors: &[Tensor],
        sizes: &[usize],
    ) -> Result<()> {
        let first = self.ids.len();
        let mappings = client.allocate_for_weights(sizes, &mut self.ids)?;
        let device = client.device()?;
        let is_on_our_gpu = |part: &LoadPart| device != Device::Cpu && shard[part.tensor].device == device;
        let (direct, staged): (Vec<_>, Vec<_>) = parts_of(tensors, first).into_iter().partition(is_on_our_gpu);
        // SAFETY: a part lies within its tensor, for which the caller vouches.
        let read = |index: usize, offset, bytes: &mut [u8]| unsafe { shard[index].read(offset, bytes) };
        // This comes first, since it zeroes what lies between its own parts.
        ModelLoader::<Error>::new(sizes, &staged, &mappings, &read)?.run()?;
        // SAFETY: the loader has checked that the mappings are writable and have their sizes.
        unsafe { copy_within_gpu(device, shard, &direct, &mappings) }?;
        client.put_tensor_keys(tensors, &self.ids)
    }
}

/// # Safety
/// Each part lies within its tensor's memory and within its writable mapping, both on `device`.
unsafe fn copy_within_gpu(device: Device, shard: &[ShardTensor], parts: &[LoadPart], to: &[Mapping]) -> Result<()> {
    let Some(context) = device.context()? else { return Ok(()) };
    let stream = OwnedStream::new(context, false)?;
    let queued = parts.iter().try_for_each(|part| {
        let (from, to) = (shard[part.tensor].addresses.start + part.skipped, to[part.allocation].as_ptr() as usize);
        // SAFETY: the caller vouches for the ranges, and we wait for the copies even after an error.
        unsafe { context.copy(stream.get(), to + part.bytes.start, from, part.bytes.len()) }
    });
    queued.and(context.synchronize(stream.get()))
}
