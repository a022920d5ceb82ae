//! Small requests: one beside a bare socket, and very many.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spinlane::store::Lock;

use super::daemon::Daemon;
use crate::harness::{ControlSocket, Partner, Report, Row, Samples, alternate, pin};

pub(super) const ECHO_ROLE: &str = "echo";
const KEY: &str = "model.layers.17.self_attn.q_proj.weight";
const VALUE: [u8; 64] = [7; 64];
/// The frames of a get of that key.
const REQUEST_BYTES: usize = 76;
const RESPONSE_BYTES: usize = 177;
const KEYS_PER_ALLOCATION: usize = 10;

pub(super) fn measure_metadata(time: Duration, cores: &[usize], report: &mut Report) -> Result<()> {
    for (case, far_core) in [("metadata", 1), ("metadata-one-core", 0)] {
        if !report.has_cores(case, far_core + 1, cores)? {
            continue;
        }
        let (daemon, echo) = (Daemon::start(Some(cores[far_core]))?, Partner::spawn(ECHO_ROLE)?);
        let (mut bare, far) = UnixStream::pair()?;
        echo.control_socket.send(&cores[far_core])?;
        echo.control_socket.send_fd(far.as_fd())?;
        drop(far);
        pin(cores[0])?;
        let mut client = daemon.connect(Lock::Write)?;
        let id = client.allocate(1, "")?.id;
        client.put(KEY, &id, 0, &VALUE)?;
        let timings = alternate(time, 2, |contender, count, samples| match contender {
            0 => samples.time_each(count, |_| {
                ensure!(client.get(KEY)?.is_some_and(|entry| entry.value == VALUE), "the key has a wrong value");
                Ok(())
            }),
            _ => samples.time_each(count, |_| {
                bare.write_all(&[0; REQUEST_BYTES])?;
                Ok(bare.read_exact(&mut [0; RESPONSE_BYTES])?)
            }),
        })?;
        report.row(&Row::new(case, VALUE.len(), timings[0]).floor(timings[1]))?;
    }
    Ok(())
}

/// The floor's far side: a blocking read, then a write.
pub(super) fn echo(control_socket: &ControlSocket) -> Result<()> {
    pin(control_socket.recv()?)?;
    let mut socket = UnixStream::from(control_socket.recv_fd()?);
    while socket.read_exact(&mut [0; REQUEST_BYTES]).is_ok() {
        socket.write_all(&[0; RESPONSE_BYTES])?;
    }
    Ok(())
}

/// Each row is a new daemon's whole life: allocate, put, commit, list and clear. Growth is linear
/// if the figures for each key stay level. One core runs both sides, so that waking another,
/// which is slow and erratic, hides nothing.
pub(super) fn measure_growth(core: usize, report: &mut Report) -> Result<()> {
    pin(core)?;
    for allocations in [1_000, 2_500, 5_000, 10_000] {
        let (daemon, keys) = (Daemon::start(Some(core))?, allocations * KEYS_PER_ALLOCATION);
        let (bytes_before, start) = (daemon.private_bytes(), Instant::now());
        let mut writer = daemon.connect(Lock::Write)?;
        for allocation in 0..allocations {
            let id =
                writer.allocate(1, "weights").with_context(|| format!("cannot make {allocations} allocations"))?.id;
            for offset in 0..KEYS_PER_ALLOCATION {
                writer.put(&format!("model.layers.{allocation}.part.{offset}"), &id, offset, &VALUE)?;
            }
        }
        let grown_bytes = daemon.private_bytes().zip(bytes_before).map(|(after, before)| after.saturating_sub(before));
        writer.commit()?;
        let mut reader = daemon.connect(Lock::Read)?;
        let counts = (reader.allocations(None)?.len(), reader.keys("")?.len());
        ensure!(counts == (allocations, keys), "the store lists {counts:?} allocations and keys");
        drop(reader);
        daemon.connect(Lock::Write)?;

        let mut samples = Samples::default();
        samples.push(start.elapsed());
        let timing = samples.timing()?;
        let row =
            Row::new("growth", grown_bytes.unwrap_or(0), timing).with("allocations", allocations).with("keys", keys);
        let row = row.with("per_key_ns", timing.per(keys).p50_ns as u64);
        report.row(&row.with("per_key_bytes", grown_bytes.map(|bytes| bytes / keys)))?;
    }
    Ok(())
}
