//! `spinlane store load`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use spinlane::store::{self, Lock};

use super::{Target, data_bytes, timed_summary};
use crate::file::Model;
use crate::terminal;

/// Load a safetensors model into a store, in place of what it holds, and commit
#[derive(clap::Args)]
pub struct Load {
    /// A safetensors file, or a model's folder or index with its shards
    file: PathBuf,
    #[command(flatten)]
    target: Target,
}

impl Load {
    pub fn run(self) -> Result<()> {
        let cannot_load = || format!("cannot load {}", self.file.display());
        // All that can be checked comes before the lock, whose taking may clear the store.
        let model = Model::open(&self.file)?;
        let manifest = model.manifest().with_context(cannot_load)?;
        let capacity_bytes = self.target.status()?.capacity_bytes.unwrap_or(usize::MAX);
        manifest.check_fits(capacity_bytes).with_context(cannot_load)?;
        let mut client = self.target.connect(Lock::Write)?;
        // Whatever is still in use is the last commit, or an older one that has readers.
        // The daemon may be freeing the old model now, so the timeout for the lock does not apply.
        let kept_bytes = store::status(&self.target.socket)?.used_bytes.unwrap_or(0);
        let beside = || {
            format!("{} beside the {} that --keep-last-commit keeps", cannot_load(), terminal::size(kept_bytes as u64))
        };
        manifest.check_fits(capacity_bytes.saturating_sub(kept_bytes)).with_context(beside)?;

        let (start, progress) = (Instant::now(), terminal::progress_bar(data_bytes(&manifest)));
        let read = |index: usize, offset, bytes: &mut [u8]| {
            if offset == 0 {
                terminal::name_work(&progress, &manifest.tensors()[index].name);
            }
            model.read(index, offset, bytes).map(|()| progress.inc(bytes.len() as u64))
        };
        client.load(&manifest, read).with_context(cannot_load)?;
        model.check_unchanged()?;
        client.commit().with_context(cannot_load)?;
        drop(progress);
        let summary = timed_summary(&manifest, start.elapsed());
        terminal::print(format_args!("loaded {} into {}: {summary}", self.file.display(), client.device()?))
    }
}
