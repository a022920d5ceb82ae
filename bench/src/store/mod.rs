//! `bench store`: loading a model, attaching to it, small requests, and growth.

mod daemon;
mod model;
mod requests;
mod torch;
mod weights;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::harness::{Cases, Choice, Common, ControlSocket, DeviceOption};
use crate::parse_size;
use model::Model;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Case {
    /// Load a generated model, attach to it from new processes, and remap it
    Model,
    /// Get one key, beside a bare round trip on a Unix socket
    Metadata,
    /// Fill a store with up to 10,000 allocations and 100,000 keys
    Growth,
}

impl Choice for Case {}

/// The options of `bench store`.
#[derive(Debug, clap::Args)]
pub struct Store {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    data: DeviceOption,
    #[command(flatten)]
    cases: Cases<Case>,
    /// The model's size
    #[arg(long, default_value = "1GiB", value_parser = parse_size)]
    size: usize,
    /// How many tensors it has
    #[arg(long, value_name = "N", default_value = "300", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    tensors: u32,
    /// How often it is loaded and attached to
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Where its file is kept meanwhile [default: the temporary folder]
    #[arg(long, value_name = "FOLDER")]
    folder: Option<PathBuf>,
    /// Load it with safetensors and torch too, which python3 must have
    #[arg(long)]
    torch: bool,
}

impl Store {
    pub(crate) fn run(self) -> Result<()> {
        let cores = self.common.cores()?;
        ensure!(self.size / self.tensors as usize >= model::WORD_BYTES, "--size must give each tensor 8 bytes or more");
        if let Some((role, control_socket)) = ControlSocket::to_parent()? {
            return match role.as_str() {
                daemon::ROLE => daemon::serve(&control_socket, self.data.device),
                requests::ECHO_ROLE => requests::echo(&control_socket),
                weights::READER_ROLE => weights::attach_once(&control_socket, self.data.device),
                _ => bail!("the benchmark has no role {role:?}"),
            };
        }
        // This also makes the CUDA context, which no case counts but `load-command`.
        self.data.open()?;
        let mut report = self.common.report()?;
        self.data.describe(&mut report)?;
        let cases = self.cases.on(self.data.device)?;
        let is_wanted = |case| cases.contains(&case);
        // First, since the others pin this thread, and the loader's threads would inherit that.
        if is_wanted(Case::Model) {
            let folder = self.folder.clone().unwrap_or_else(std::env::temp_dir);
            let model = Model::generate(&folder, self.size, self.tensors as usize)
                .with_context(|| format!("cannot write the model in {}; choose another --folder", folder.display()))?;
            let torch =
                self.torch.then(|| torch::Torch::start(model.path(), self.data.device, &mut report)).transpose()?;
            weights::measure(&model, self.rounds, torch, &mut report)?;
            report.end_tables()?;
        }
        if is_wanted(Case::Metadata) {
            requests::measure_metadata(self.common.time, &cores, &mut report)?;
        }
        if is_wanted(Case::Growth) {
            requests::measure_growth(cores[0], &mut report)?;
        }
        Ok(())
    }
}
