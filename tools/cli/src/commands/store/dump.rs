//! `spinlane store dump`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use spinlane::bindings::StridedElements;
use spinlane::store::{Lock, State, Tensor, Weights};

use super::{Target, timed_summary};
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

        let described: Vec<_> = manifest.tensors().iter().map(describe).collect();
        let plan = FilePlan::new(manifest.metadata(), &described)?;
        output.append(&(plan.header.len() as u64).to_le_bytes())?;
        output.append(&plan.header)?;
        let progress = terminal::progress_bar(described.iter().map(|tensor| tensor.len as u64).sum());
        let mut chunk = Vec::new();
        for index in plan.order {
            terminal::name_work(&progress, described[index].name);
            read_row_major(&weights, index, &mut chunk, |bytes| {
                output.append(bytes)?;
                progress.inc(bytes.len() as u64);
                Ok(())
            })?;
        }
        drop(client);
        terminal::name_work(&progress, "flushing to disk");
        output.commit()?;
        drop(progress);
        terminal::print(format_args!("wrote {}: {}", self.out.display(), timed_summary(manifest, start.elapsed())))
    }
}

/// A file has neither ties nor strides, so each tensor is written whole, in row-major order.
fn describe(tensor: &Tensor) -> TensorDescription<'_> {
    let len = StridedElements::of(tensor).map_or(tensor.len, |elements| elements.row_major_bytes());
    TensorDescription { name: &tensor.name, dtype: &tensor.dtype, shape: &tensor.shape, len }
}

fn read_row_major(
    weights: &Weights,
    index: usize,
    chunk: &mut Vec<u8>,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let tensor = &weights.manifest().tensors()[index];
    let Some(elements) = StridedElements::of(tensor) else {
        return (0..tensor.len).step_by(CHUNK_BYTES).try_for_each(|offset| {
            chunk.resize(CHUNK_BYTES.min(tensor.len - offset), 0);
            weights.read(index, offset, chunk)?;
            write(chunk)
        });
    };
    let mut spanned = vec![0; tensor.len];
    weights.read(index, 0, &mut spanned)?;
    chunk.clear();
    for place in elements.row_major() {
        if chunk.len() >= CHUNK_BYTES {
            write(chunk)?;
            chunk.clear();
        }
        chunk.extend_from_slice(&spanned[place]);
    }
    write(chunk)
}
