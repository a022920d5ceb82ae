//! A loaded model, mapped.

use super::limits::quoted;
use super::manifest::{MANIFEST_KEY, damaged};
use super::{Client, Manifest, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Device;

/// A model's manifest, with every allocation mapped. Tensors are named by their index in it.
/// The addresses stay the same through the client's `unmap` and `remap`.
#[derive(Debug)]
pub struct Weights {
    manifest: Manifest,
    /// Never empty.
    mappings: Vec<Mapping>,
}

impl Client {
    /// The manifest that [`load`](Self::load) left, if the writer used it. One that has views is refused,
    /// unless the client [accepts them](super::ClientConfig::accept_views).
    pub fn manifest(&mut self) -> Result<Option<Manifest>> {
        let Some(entry) = self.get(MANIFEST_KEY)? else { return Ok(None) };
        let manifest = Manifest::decode(&entry.value)?;
        let Some(view) = manifest.tensors().iter().find(|tensor| tensor.is_view() && !self.accepts_views) else {
            return Ok(Some(manifest));
        };
        let text = format!(
            "the tensor {} is not row-major and aligned, as this client expects; load a contiguous copy of it, or \
             in Rust use ClientConfig::accept_views",
            quoted(&view.name)
        );
        Err(Error::new(ErrorKind::Incompatible, text))
    }

    /// Maps the whole model that [`load`](Self::load) left. It takes one request for each
    /// allocation, and four more, however many tensors there are.
    pub fn attach(&mut self) -> Result<Weights> {
        let text = "the store has no manifest, since its writer was not spinlane's loader";
        let manifest = self.manifest()?.ok_or(Error::fixed(ErrorKind::InvalidArgument, text))?;
        let mut allocations = self.allocations(None)?.into_iter();
        let map = |size: &usize| {
            let mapping = allocations.next().map(|allocation| self.map(&allocation.id)).transpose()?;
            mapping.filter(|mapping| mapping.len() >= *size).ok_or_else(|| damaged("a tensor is in no allocation"))
        };
        let mappings = manifest.sizes.iter().map(map).collect::<Result<_>>()?;
        Ok(Weights { manifest, mappings })
    }
}

impl Weights {
    /// What the tensors are.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Where they lie.
    pub fn device(&self) -> Device {
        self.mappings[0].device()
    }

    /// A tensor's first byte: a device pointer for GPU memory.
    ///
    /// # Panics
    /// If there is no tensor at `index`.
    pub fn as_ptr(&self, index: usize) -> *const u8 {
        let tensor = &self.manifest.tensors()[index];
        self.mappings[tensor.allocation].as_ptr().wrapping_add(tensor.offset)
    }

    /// Fills `bytes` from `offset` on in a tensor, as it lies in memory, and waits.
    pub fn read(&self, index: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let tensors = self.manifest.tensors();
        let refused = |name, asked, limit| Error::limit(ErrorKind::InvalidArgument, name, asked, limit);
        let tensor =
            tensors.get(index).ok_or_else(|| refused("the tensor count", index.saturating_add(1), tensors.len()))?;
        match offset.saturating_add(bytes.len()) {
            end if end > tensor.len => Err(refused("the tensor's length", end, tensor.len)),
            _ => self.mappings[tensor.allocation].read(tensor.offset + offset, bytes),
        }
    }
}
