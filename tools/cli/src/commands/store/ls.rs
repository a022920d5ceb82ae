//! `spinlane store ls`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use spinlane::ErrorKind;
use spinlane::store::{self, Allocation, Lock, Manifest, State, Status};

use super::{connect, summary};
use crate::terminal::{self, count, print, size};

/// Show a store's state and contents, without waiting for its lock
#[derive(clap::Args)]
pub struct Ls {
    /// The store's socket
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Print one JSON object, which has the latest events too
    #[arg(long)]
    json: bool,
}

struct Contents {
    allocations: Vec<Allocation>,
    keys: Vec<String>,
    manifest: Option<Manifest>,
}

impl Contents {
    /// The lock is given up before anything is printed, which a pager could hold up.
    fn fetch(socket: &Path) -> spinlane::Result<Option<Self>> {
        let mut client = match connect(socket, Lock::Read, Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(None),
            other => other?,
        };
        Ok(Some(Self { allocations: client.allocations(None)?, keys: client.keys("")?, manifest: client.manifest()? }))
    }
}

impl Ls {
    pub fn run(self) -> Result<()> {
        let status = store::status(&self.socket)?;
        let contents = Contents::fetch(&self.socket)?;
        if self.json {
            return print_json(&status, contents.as_ref(), &store::history(&self.socket)?);
        }
        print_status(&status)?;
        match contents {
            Some(Contents { manifest: Some(manifest), .. }) => print_tensors(&manifest),
            Some(Contents { allocations, keys, .. }) => print_layout(&allocations, &keys),
            None if status.state == State::Empty => Ok(()),
            None if status.state == State::Sealed => print("contents  a sealed layout, which only a writer can list"),
            None => print("contents  not shown while a writer holds the lock or waits for it"),
        }
    }
}

fn print_status(status: &Status) -> Result<()> {
    let (readers, writers) = (count(status.readers, "reader"), count(status.waiting_writers, "writer"));
    print(format_args!("state     {}, {readers}, {writers} waiting", status.state))?;
    let mut memory = count(status.allocation_count, "allocation");
    if let (Some(device), Some(used), Some(capacity)) = (status.device, status.used_bytes, status.capacity_bytes) {
        memory += &format!(", {} of {} on {device}", size(used as u64), size(capacity as u64));
    }
    print(format_args!("memory    {memory}"))?;
    status.layout_hash.iter().try_for_each(|hash| print(format_args!("layout    {hash}")))
}

fn print_tensors(manifest: &Manifest) -> Result<()> {
    print(format_args!("contents  {}", summary(manifest)))?;
    manifest.tensors().iter().try_for_each(|tensor| {
        let (len, shape) = (size(tensor.len as u64), format!("{:?}", tensor.shape));
        print(format_args!("{len:>10}  {:<8} {shape:<20} {}", tensor.dtype, tensor.name))
    })
}

/// What another program wrote.
fn print_layout(allocations: &[Allocation], keys: &[String]) -> Result<()> {
    print(format_args!("contents  {}, and no manifest", count(keys.len(), "key")))?;
    for Allocation { id, size, tag, layout_slot, .. } in allocations {
        print(format_args!("{:>10}  slot {layout_slot:<5} {id} {tag}", terminal::size(*size as u64)))?;
    }
    keys.iter().try_for_each(|key| print(format_args!("{:>10}  {key}", "key")))
}

fn print_json(status: &Status, contents: Option<&Contents>, events: &[store::Event]) -> Result<()> {
    let describe = |Allocation { id, size, aligned_size, tag, layout_slot, .. }: &Allocation| json!({"id": id, "size": size, "aligned_size": aligned_size, "tag": tag, "layout_slot": layout_slot});
    let manifest = contents.and_then(|contents| contents.manifest.as_ref());
    let object = json!({
        "state": status.state,
        "readers": status.readers,
        "waiting_writers": status.waiting_writers,
        "allocation_count": status.allocation_count,
        "layout_hash": status.layout_hash,
        "device": status.device.map(|device| device.to_string()),
        "used_bytes": status.used_bytes,
        "capacity_bytes": status.capacity_bytes,
        "events": events,
        "allocations": contents.map(|contents| contents.allocations.iter().map(describe).collect::<Value>()),
        "keys": contents.map(|contents| &contents.keys),
        "tensors": manifest.map(Manifest::tensors),
        "metadata": manifest.map(Manifest::metadata),
    });
    terminal::print_json(&object)
}
