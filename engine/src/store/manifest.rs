//! The list of a model's tensors and their places, which one key holds.
//!
//! The format is permanent. It is a msgpack map; readers ignore keys that they do not know, and
//! `version` rises only for a change that they must not ignore. Allocations are named by position,
//! not by id, so that a model that is loaded again has the same layout hash.
//!
//! ```text
//! {version: 1, metadata: {text: text}, tensors: [{name, dtype, shape, len, allocation, offset}]}
//! ```
//!
//! In version 1 each tensor is row-major, aligned, and comes after the one before. In version 2 tensors may
//! overlap, and may have `strides`. A manifest has the lowest version that describes it, so the first release
//! reads every model that it could have written, and refuses the others.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::frame;
use super::limits::{MAX_KEY_BYTES, MAX_REQUEST_BYTES, check_len, quoted};
use super::strides::{StridedElements, element_bytes};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{DType, TensorInfo};

pub(super) const MANIFEST_KEY: &str = "__spinlane_manifest__";
const FIRST_VERSION: u64 = 1;
const VERSION_WITH_VIEWS: u64 = 2;
/// What `cudaMalloc` gives, and so what kernels may assume.
const TENSOR_ALIGNMENT: usize = 256;
/// Each allocation adds to the time of attaching, and a daemon serves nobody while it makes one.
/// Only a larger tensor gets a larger one.
const ALLOCATION_BYTES: usize = 2 << 30;
/// Far above any memory, and far enough below `usize::MAX` that no sum overflows.
pub(super) const MAX_TENSOR_BYTES: usize = 1 << 48;
/// What a request has room for beside the key and the allocation's id.
const MAX_ENCODED_BYTES: usize = MAX_REQUEST_BYTES - 1024;

/// A tensor, and its place. Tied tensors have the same place, and views of one tensor overlap.
///
/// It is contiguous, row-major and aligned to 256 bytes, unless the client
/// [accepts views](super::ClientConfig::accept_views).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tensor {
    /// No other tensor has it.
    pub name: String,
    /// As safetensors names it, such as `BF16`: see [`DType::short_name`].
    pub dtype: String,
    /// The extents, outermost first.
    pub shape: Vec<u64>,
    /// Its size in bytes. With strides, that is from its first byte to its last.
    pub len: usize,
    /// The position of its allocation, in slot order.
    pub allocation: usize,
    /// From the allocation's start.
    pub offset: usize,
    /// For each dimension, the bytes from one element to the next. None for row-major order. Two 4-bit
    /// numbers that are neighbours in the last dimension make one element.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strides: Option<Vec<u64>>,
}

impl Tensor {
    /// Its dtype as DLPack numbers it, with its shape. None for a dtype that is not known here,
    /// or a shape that [`TensorInfo`] cannot hold.
    pub fn info(&self) -> Option<TensorInfo> {
        TensorInfo::new(DType::from_short_name(&self.dtype)?, &self.shape).ok()
    }

    /// Whether a program that was written for version 1 would misread it.
    pub(super) fn is_view(&self) -> bool {
        self.strides.is_some() || !self.offset.is_multiple_of(TENSOR_ALIGNMENT)
    }

    fn fault(&self, error: Error) -> Error {
        Error::new(error.kind(), format!("the tensor {}: {error}", quoted(&self.name)))
    }

    /// Whoever makes a view from the dtype and shape must stay inside the tensor.
    fn check(&self) -> Result<()> {
        check_len("its name", self.name.len(), MAX_KEY_BYTES)?;
        check_len("it", self.len, MAX_TENSOR_BYTES)?;
        if self.name == MANIFEST_KEY {
            return Err(Error::invalid("its name is the manifest's key"));
        }
        let dtype = DType::from_short_name(&self.dtype);
        if !self.offset.is_multiple_of(dtype.map_or(1, element_bytes)) || self.offset > MAX_TENSOR_BYTES {
            return Err(Error::invalid("it is misaligned for its dtype"));
        }
        if let Some(strides) = &self.strides {
            if StridedElements::of(self).is_some_and(|elements| elements.spanned_bytes() == self.len) {
                return Ok(());
            }
            let (dtype, shape) = (quoted(&self.dtype), &self.shape);
            return Err(Error::invalid(format!("steps of {strides:?} bytes do not fit {dtype} of shape {shape:?}")));
        }
        let Some(dtype) = dtype else { return Ok(()) };
        let bits = self.shape.iter().fold(u128::from(dtype.bits), |bits, &extent| bits.saturating_mul(extent.into()));
        if bits.div_ceil(8) == self.len as u128 {
            return Ok(());
        }
        Err(Error::invalid(format!("{} bytes do not make {} of shape {:?}", self.len, self.dtype, self.shape)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct ManifestFields {
    version: u64,
    metadata: BTreeMap<String, String>,
    tensors: Vec<Tensor>,
}

/// A model's tensors, packed into few allocations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Manifest {
    fields: ManifestFields,
    by_name: HashMap<String, usize>,
    /// The size of each allocation. There is always one, for the keys to point into.
    pub(super) sizes: Vec<usize>,
}

impl Default for Manifest {
    fn default() -> Self {
        Self {
            fields: ManifestFields { version: FIRST_VERSION, ..ManifestFields::default() },
            by_name: HashMap::new(),
            sizes: vec![0],
        }
    }
}

impl Manifest {
    /// A manifest with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of `len` bytes after the others. A dtype that is not known here is accepted,
    /// and its size then goes unchecked.
    pub fn push(&mut self, name: &str, dtype: &str, shape: &[u64], len: usize) -> Result<()> {
        let (allocation, offset) = place(&self.sizes, len);
        let (name, dtype, shape) = (name.into(), dtype.into(), shape.into());
        self.add(Tensor { name, dtype, shape, len, allocation, offset, strides: None })
    }

    /// Checks what [`add`](Self::add) would refuse in these tensors, apart from their allocations.
    pub(super) fn check_additions(&self, tensors: &[Tensor]) -> Result<()> {
        let mut names = HashSet::new();
        tensors.iter().try_for_each(|tensor| {
            if self.by_name.contains_key(&tensor.name) || !names.insert(&tensor.name) {
                return Err(tensor.fault(Error::invalid("another has the same name")));
            }
            tensor.check().map_err(|error| tensor.fault(error))
        })
    }

    pub(super) fn add(&mut self, tensor: Tensor) -> Result<()> {
        self.check_additions(std::slice::from_ref(&tensor))?;
        let last = self.sizes.len() - 1;
        if tensor.allocation > last + 1 {
            return Err(tensor.fault(Error::invalid("it skips an allocation")));
        }
        let follows = tensor.allocation == last && (tensor.len == 0 || tensor.offset >= self.sizes[last]);
        if tensor.is_view() || !(follows || tensor.allocation > last) {
            self.fields.version = VERSION_WITH_VIEWS;
        }
        self.sizes.resize(tensor.allocation.max(last) + 1, 0);
        self.sizes[tensor.allocation] = self.sizes[tensor.allocation].max(tensor.offset + tensor.len);
        self.by_name.insert(tensor.name.clone(), self.fields.tensors.len());
        self.fields.tensors.push(tensor);
        Ok(())
    }

    /// Records a note on the model, as in a safetensors file's `__metadata__`.
    pub fn set_metadata(&mut self, key: &str, value: &str) {
        self.fields.metadata.insert(key.into(), value.into());
    }

    /// The notes on the model.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.fields.metadata
    }

    /// The tensors, in the order in which they were added.
    pub fn tensors(&self) -> &[Tensor] {
        &self.fields.tensors
    }

    /// The index of the tensor that has this name.
    pub fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// Checks, before a writer's entry clears a store, that it could hold this model in
    /// `capacity_bytes`. Rounding may add up to 2 MiB for each allocation.
    pub fn check_fits(&self, capacity_bytes: usize) -> Result<()> {
        self.encode()?;
        match self.sizes.iter().fold(0, |total: usize, size| total.saturating_add(*size)) {
            total if total <= capacity_bytes => Ok(()),
            total => Err(Error::limit(ErrorKind::OutOfMemory, "the store's free capacity", total, capacity_bytes)),
        }
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        frame::pack(&self.fields, &mut bytes);
        check_len("the manifest", bytes.len(), MAX_ENCODED_BYTES).map(|()| bytes)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct VersionField {
            version: u64,
        }
        let VersionField { version } = frame::unpack(bytes).map_err(damaged)?;
        if !(FIRST_VERSION..=VERSION_WITH_VIEWS).contains(&version) {
            let text = format!(
                "the store's manifest has version {version}, and this release reads up to {VERSION_WITH_VIEWS}"
            );
            return Err(Error::new(ErrorKind::Incompatible, text));
        }
        let ManifestFields { metadata, tensors, .. } = frame::unpack(bytes).map_err(damaged)?;
        let mut manifest = Self::new();
        manifest.fields.metadata = metadata;
        tensors.into_iter().try_for_each(|tensor| manifest.add(tensor)).map_err(damaged)?;
        if manifest.fields.version > version {
            return Err(damaged("a tensor is misaligned, or does not come after the one before"));
        }
        Ok(manifest)
    }
}

/// The allocation and the offset of `len` more bytes, after what fills allocations of these sizes.
pub(super) fn place(sizes: &[usize], len: usize) -> (usize, usize) {
    let last = sizes.len() - 1;
    let next = sizes[last].checked_next_multiple_of(TENSOR_ALIGNMENT).unwrap_or(usize::MAX);
    match len {
        // A key's offset lies inside its allocation, which the end does not.
        0 => (last, 0),
        _ if next == 0 || next.saturating_add(len) <= ALLOCATION_BYTES => (last, next),
        _ => (last + 1, 0),
    }
}

pub(super) fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("the store's manifest is damaged: {cause}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &[u8] = b"\x83\xa7version\x01\xa8metadata\x81\xa6format\xa2pt\xa7tensors\x91\x86\xa4name\xa1w\
        \xa5dtype\xa4BF16\xa5shape\x92\x02\x03\xa3len\x0c\xaaallocation\x00\xa6offset\x00";

    fn with_byte_after(key: &[u8], byte: u8) -> Result<Manifest> {
        let mut bytes = VERSION_1.to_vec();
        bytes[VERSION_1.windows(key.len()).position(|window| window == key).unwrap() + key.len()] = byte;
        Manifest::decode(&bytes)
    }

    #[test]
    fn version_1_never_changes() {
        let mut manifest = Manifest::new();
        manifest.push("w", "BF16", &[2, 3], 12).unwrap();
        manifest.set_metadata("format", "pt");
        assert_eq!(manifest.encode().unwrap(), VERSION_1);
        let with_new_key = [b"\x84\xa5later\xc3", &VERSION_1[1..]].concat();
        assert_eq!(Manifest::decode(&with_new_key).unwrap(), manifest);
    }

    #[test]
    fn a_newer_or_damaged_manifest_is_refused() {
        assert_eq!(with_byte_after(b"version", 3).unwrap_err().kind(), ErrorKind::Incompatible);
        for (key, byte) in [(&b"len"[..], 11), (b"allocation", 2), (b"offset", 1), (b"shape", 0xc0)] {
            assert_eq!(with_byte_after(key, byte).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }

    #[test]
    fn ties_and_views_need_version_2() {
        let plain = Manifest::decode(VERSION_1).unwrap();
        let tied = Tensor { name: "v".into(), ..plain.tensors()[0].clone() };
        let transposed = Tensor { offset: 256, strides: Some(vec![2, 4]), ..tied.clone() };
        for tensor in [Tensor { offset: 14, ..tied.clone() }, tied.clone(), transposed.clone()] {
            let mut manifest = plain.clone();
            manifest.add(tensor).unwrap();
            assert_eq!(manifest.fields.version, 2);
            assert_eq!(Manifest::decode(&manifest.encode().unwrap()).unwrap(), manifest);
            manifest.fields.version = 1;
            assert_eq!(Manifest::decode(&manifest.encode().unwrap()).unwrap_err().kind(), ErrorKind::Protocol);
        }
        for strides in [vec![2, 6], vec![2], vec![u64::MAX - 1, 4]] {
            assert!(plain.clone().add(Tensor { strides: Some(strides), ..transposed.clone() }).is_err());
        }
        assert!(plain.clone().add(Tensor { offset: 1, ..tied }).is_err());
    }

    #[test]
    fn tensors_are_aligned_and_share_few_allocations() {
        let mut manifest = Manifest::new();
        for (index, len) in [0, 3 << 30, 1, 0, 257, 1 << 30, 1 << 30, 1 << 30].into_iter().enumerate() {
            manifest.push(&index.to_string(), "U8", &[len as u64], len).unwrap();
        }
        let places: Vec<_> = manifest.tensors().iter().map(|tensor| (tensor.allocation, tensor.offset)).collect();
        assert_eq!(places, [(0, 0), (0, 0), (1, 0), (1, 0), (1, 256), (1, 768), (2, 0), (2, 1 << 30)]);
        assert_eq!(manifest.sizes, [3 << 30, 768 + (1 << 30), 2 << 30]);
        assert_eq!(Manifest::decode(&manifest.encode().unwrap()).unwrap(), manifest);

        let before = manifest.clone();
        for (name, dtype, len) in [("1", "U8", 1), (MANIFEST_KEY, "U8", 1), ("a", "F32", 1), ("a", "new", usize::MAX)] {
            assert!(manifest.push(name, dtype, &[1], len).is_err());
        }
        assert_eq!(manifest, before);
    }
}
