//! `bench cache`: loads, stores and look-ups of the host's KV cache, its disk tier, and its start.

mod copies;
mod daemon;
mod disk;
mod index;
mod node;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::harness::{Cases, Choice, Common, ControlSocket, DeviceOption};
use crate::{format_size, parse_size};
use daemon::Folder;
use node::{LAYERS, Node};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// Store and load blocks, beside one contiguous copy. With a GPU, time the pinning too
    Copy,
    /// Load blocks that are only on disk, beside a bare direct read of the same files
    Disk,
    /// Look up 512 keys among many, then restart the daemon with all of them on disk
    Index,
}

impl Choice for Case {}

/// The options of `bench cache`.
#[derive(Debug, clap::Args)]
pub struct Cache {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// How much one load or store moves
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: usize,
    /// The sizes of a block in all 32 layers. Llama 3 8B has 2 MiB with 16 tokens in a block, and 8 MiB with 64
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', default_value = "2MiB,8MiB", value_parser = parse_size)]
    chunks: Vec<usize>,
    /// How many entries the case `index` makes. Each takes 4 KiB of memory and of disk
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "100000,1000000")]
    #[arg(value_parser = clap::value_parser!(u32).range(index::CHAIN_KEYS as i64..=8_000_000))]
    entries: Vec<u32>,
    /// Where the disk tier lies meanwhile [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    folder: Option<PathBuf>,
}

impl Cache {
    pub(crate) fn run(self) -> Result<()> {
        for &chunk_bytes in &self.chunks {
            let fits = (1..=self.size).contains(&chunk_bytes) && chunk_bytes.is_multiple_of(LAYERS);
            ensure!(fits, "a chunk is a multiple of {LAYERS} B up to --size, and not {}", format_size(chunk_bytes));
        }
        if let Some((_, control_socket)) = ControlSocket::to_parent()? {
            return daemon::serve(&control_socket);
        }
        // This also makes the CUDA context, which the time of pinning does not count.
        self.data.open()?;
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        let cases = self.cases.on(self.data.device)?;
        let is_wanted = |case| cases.contains(&case);
        let folder = || Folder::new(&self.folder.clone().unwrap_or_else(std::env::temp_dir));
        for &chunk_bytes in &self.chunks {
            let node = || Node::new(self.data.device, self.size / chunk_bytes, chunk_bytes);
            if is_wanted(Case::Copy) {
                copies::measure(&folder()?, node()?, self.common.time, &mut report)?;
            }
            if is_wanted(Case::Disk) {
                disk::measure(&folder()?, node()?, &mut report)?;
            }
        }
        report.end_tables()?;
        for &entries in self.entries.iter().filter(|_| is_wanted(Case::Index)) {
            index::measure(entries as usize, &folder()?, self.common.time, &mut report)?;
        }
        Ok(())
    }
}
