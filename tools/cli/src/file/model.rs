//! A model on disk: one safetensors file, or shards.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail};
use spinlane::store::Manifest;

use super::TensorDescription;
use super::folder::{ModelFiles, choose_in, has_suffix};
use super::index::Index;
use super::input::Input;
use super::layout::Tensor;
use crate::terminal;

/// Open shards whose headers have been checked against each other and the index.
#[derive(Default)]
pub struct Model {
    shards: Vec<Input>,
    /// Each tensor's shard, and its position in that shard's layout.
    places: Vec<(usize, usize)>,
    by_name: HashMap<String, usize>,
    /// The notes of all shards.
    pub(super) metadata: BTreeMap<String, String>,
}

impl Model {
    /// `path` is a file, an index, or a folder that has either.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let as_folder = || format!("cannot read {} as a folder with one model", path.display());
            return choose_in(path).and_then(Self::of_files).with_context(as_folder);
        }
        match Input::open(path) {
            Ok(file) => Self::default().with_shard(file, |_| true),
            Err(_) if has_suffix(path, ".json") => Self::of_index(&Index::read(path)?),
            Err(error) => Err(error),
        }
    }

    fn of_files(files: ModelFiles) -> Result<Self> {
        match files {
            ModelFiles::Indexed(index) => Self::of_index(&index),
            ModelFiles::Whole(files) => {
                files.iter().try_fold(Self::default(), |model, file| model.with_shard(Input::open(file)?, |_| true))
            }
        }
    }

    /// A file may have tensors that the index takes from another, as when a newer file overlays it.
    fn of_index(index: &Index) -> Result<Self> {
        let mut model = Self::default();
        for file in index.files() {
            model = model.with_shard(Input::open(file)?, |name| index.file_of.get(name) == Some(file))?;
        }
        if let Some((name, file)) = index.file_of.iter().find(|(name, _)| model.find(name).is_none()) {
            bail!("the index {} puts the tensor {name:?} in {}, which lacks it", index.path.display(), file.display());
        }
        let all = model.shards.iter().flat_map(|shard| &shard.layout.tensors);
        let unlisted: Vec<_> = all.filter(|tensor| !index.file_of.contains_key(&tensor.name)).collect();
        if let [Tensor { name, .. }, ..] = unlisted[..] {
            let (count, index) = (terminal::count(unlisted.len(), "tensor"), index.path.display());
            terminal::warn(format_args!("leaving out {count} that the index {index} does not list, such as {name:?}"));
        }
        Ok(model)
    }

    fn with_shard(mut self, shard: Input, is_wanted: impl Fn(&str) -> bool) -> Result<Self> {
        for (position, Tensor { name, .. }) in shard.layout.tensors.iter().enumerate() {
            if !is_wanted(name) {
                continue;
            }
            if let Some(other) = self.by_name.insert(name.clone(), self.places.len()) {
                let (file, other) = (shard.path.display(), self.shards[self.places[other].0].path.display());
                bail!("the tensor {name:?} of {file} is in {other} too; name the one file or index to load");
            }
            self.places.push((self.shards.len(), position));
        }
        self.metadata.extend(shard.layout.metadata.clone());
        self.shards.push(shard);
        Ok(self)
    }

    /// The one file, if the model is all of it.
    pub(super) fn only_file(&self) -> Option<&Input> {
        self.shards.first().filter(|file| self.shards.len() == 1 && file.layout.tensor_count() == self.places.len())
    }

    /// In the order of the shards, and of the bytes in each.
    pub(super) fn tensors(&self) -> impl Iterator<Item = TensorDescription<'_>> {
        self.places.iter().map(|&(shard, position)| {
            let Tensor { name, dtype, shape, start, end } = &self.shards[shard].layout.tensors[position];
            TensorDescription { name, dtype, shape, len: (end - start) as usize }
        })
    }

    /// The index of the tensor that has this name.
    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// For a store. Its tensors have the indexes that [`read`](Self::read) takes.
    pub fn manifest(&self) -> spinlane::Result<Manifest> {
        let mut manifest = Manifest::new();
        self.metadata.iter().for_each(|(key, value)| manifest.set_metadata(key, value));
        self.tensors().try_for_each(|tensor| manifest.push(tensor.name, tensor.dtype, tensor.shape, tensor.len))?;
        Ok(manifest)
    }

    /// Fills `bytes` from `offset` on in the tensor at `index`.
    pub fn read(&self, index: usize, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (shard, position) = self.places[index];
        let shard = &self.shards[shard];
        shard.read(shard.layout.tensors[position].start + offset as u64, bytes)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(Input::check_unchanged)
    }
}
