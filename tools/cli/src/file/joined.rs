//! A model, read as if it were one safetensors file.

use std::path::Path;

use anyhow::{Context, Result};

use super::layout::PREFIX_BYTES;
use super::{FilePlan, Layout, Model};

/// For a model that is one file, it has that file's very bytes.
pub struct JoinedFile {
    model: Model,
    file_bytes: u64,
    /// The JSON, with its padding.
    pub header: Vec<u8>,
    pub layout: Layout,
}

impl JoinedFile {
    /// `path` is a file, an index, or a folder that has either.
    pub fn open(path: &Path) -> Result<Self> {
        let model = Model::open(path)?;
        let header = match model.only_file() {
            Some(file) => file.header.clone(),
            None => {
                let plan = FilePlan::new(&model.metadata, &model.tensors().collect::<Vec<_>>());
                plan.with_context(|| format!("cannot make one file of {}", path.display()))?.header
            }
        };
        let data_bytes: usize = model.tensors().map(|tensor| tensor.len).sum();
        let file_bytes = PREFIX_BYTES + (header.len() + data_bytes) as u64;
        Ok(Self { layout: Layout::parse(&header, file_bytes)?, model, file_bytes, header })
    }

    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// Fills `bytes` from `offset` on. They lie in one tensor, as each of the layout's pieces does.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let tensor = &self.layout.tensors[self.layout.tensors.partition_point(|tensor| tensor.end <= offset)];
        let index = self.model.find(&tensor.name).expect("the header lists the model's tensors");
        self.model.read(index, (offset - tensor.start) as usize, bytes)
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.model.check_unchanged()
    }
}
