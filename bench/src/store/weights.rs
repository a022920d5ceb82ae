//! A model's way into a store and from there into a worker, in rounds that alternate with torch's.

use std::hint::black_box;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinlane::store::{Client, ClientConfig, Lock};
use spinlane::{Buffer, Device};

use super::daemon::Daemon;
use super::model::{self, Model};
use super::torch::Torch;
use crate::harness::{ControlSocket, Partner, Report, Row, Samples};

pub(super) const READER_ROLE: &str = "reader";

pub(super) fn measure(model: &Model, rounds: u32, mut torch: Option<Torch>, report: &mut Report) -> Result<()> {
    let daemon = Daemon::start(None)?;
    let [mut loads, mut commands, mut attaches, mut remaps, mut torch_loads] = <[Samples; 5]>::default();
    for round in 0..rounds {
        if let Some(torch) = &mut torch {
            torch_loads.push(torch.load()?);
        }
        // The reader checks the bytes of whichever came last.
        for is_command in [round % 2 == 0, round % 2 == 1] {
            // Freeing the last round's model is no part of loading.
            drop(daemon.connect(Lock::Write)?);
            match is_command {
                true => commands.push(time(|| run_command(model, &daemon))?.0),
                false => loads.push(time(|| load(model, &daemon))?.0),
            }
        }
        let reader = Partner::spawn(READER_ROLE)?;
        let (attach, remap) = reader.control_socket.swap(&daemon.socket)?;
        reader.finish()?;
        attaches.push(attach);
        remaps.push(remap);
    }
    let torch_timing = torch.map(|_| torch_loads.timing()).transpose()?;
    for (case, samples) in [("load", loads), ("load-command", commands), ("attach", attaches), ("remap", remaps)] {
        let timing = samples.timing()?;
        let mut row = Row::new(case, model.data_bytes, timing).with("tensors", model.manifest.tensors().len());
        if case.starts_with("load") {
            row = row.with("rate_gb_per_s", model.data_bytes as f64 / timing.p50_ns);
        }
        if let Some(torch) = torch_timing {
            row = row.beside("torch", torch).with_in_json("times_faster", torch.p50_ns / timing.p50_ns);
        }
        report.row(&row)?;
    }
    Ok(())
}

fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<(Duration, T)> {
    let start = Instant::now();
    work().map(|value| (start.elapsed(), value))
}

/// From connecting until the commit is answered.
fn load(model: &Model, daemon: &Daemon) -> Result<()> {
    let mut client = daemon.connect(Lock::Write)?;
    client.load(&model.manifest, |index, offset, bytes| model.read(index, offset, bytes))?;
    Ok(client.commit()?)
}

/// The whole process, which makes and destroys a CUDA context too.
fn run_command(model: &Model, daemon: &Daemon) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["store", "load"]).arg(model.path()).arg("--socket").arg(&daemon.socket).stdin(Stdio::null());
    let output = command.output().context("cannot run `spinlane store load`")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

/// A new process, which has a CUDA context and nothing else, as a restarted worker would.
pub(super) fn attach_once(control_socket: &ControlSocket, device: Device) -> Result<()> {
    let socket: PathBuf = control_socket.recv()?;
    Buffer::zeroed(device, 1)?;
    let (attach, (mut client, weights)) = time(|| {
        let mut client = Client::connect(&socket, &ClientConfig::new())?;
        let weights = client.attach()?;
        black_box((0..weights.manifest().tensors().len()).map(|index| weights.as_ptr(index)).max());
        Ok((client, weights))
    })?;
    model::check(&weights)?;
    client.unmap()?;
    let (remap, ()) = time(|| Ok(client.remap(None)?))?;
    model::check(&weights)?;
    control_socket.send(&(attach, remap))
}
