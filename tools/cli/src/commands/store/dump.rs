//! `spinlane store dump`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use spinlane::store::{Lock, State, Tensor};

use super::{Target, data_bytes, timed_summary};
use crate::file::{FilePlan, Output, TensorDescription};
use crate::terminal;

const CHUNK_BYTES: usize = 8 << 20;

/// Write a store's tensors to one safetensors file
#[derive(clap::Args)]
pub struct Dump {
    /// The file to write, which appears only when it is whole
    #[arg(long, short, value_name = "FILE")]
    out: PathBuf,
    #[command(flatten)]
    target: Target,
}

impl Dump {
    pub fn run(self) -> Result<()> {
        let mut output = Output::create(&self.out)?;
        let socket = self.target.socket.display();
        match self.target.status()?.state {
            State::Empty => bail!("the store at {socket} is empty; fill it with `spinlane store load`"),
            State::Sealed => bail!("the store at {socket} holds a sealed layout, which only a writer can map"),
            _ => {}
        }
        let mut client = self.target.connect(Lock::Read)?;
        let weights = client.attach()?;
        let (manifest, start) = (weights.manifest(), Instant::now());

        let plan = FilePlan::new(manifest.metadata(), &manifest.tensors().iter().map(describe).collect::<Vec<_>>())?;
        output.append(&(plan.header.len() as u64).to_le_bytes())?;
        output.append(&plan.header)?;
        let (progress, mut chunk) = (terminal::progress_bar(data_bytes(manifest)), vec![0; CHUNK_BYTES]);
        for index in plan.order {
            let tensor = &manifest.tensors()[index];
            terminal::name_work(&progress, &tensor.name);
            for offset in (0..tensor.len).step_by(CHUNK_BYTES) {
                let bytes = &mut chunk[..CHUNK_BYTES.min(tensor.len - offset)];
                weights.read(index, offset, bytes)?;
                output.append(bytes)?;
                progress.inc(bytes.len() as u64);
            }
        }
        drop(client);
        terminal::name_work(&progress, "flushing to disk");
        output.commit()?;
        drop(progress);
        terminal::print(format_args!("wrote {}: {}", self.out.display(), timed_summary(manifest, start.elapsed())))
    }
}

fn describe(Tensor { name, dtype, shape, len, .. }: &Tensor) -> TensorDescription<'_> {
    TensorDescription { name, dtype, shape, len: *len }
}
