//! sglang-omni's NIXL relay, in two Python processes on the benchmark's cores.
//!
//! The calls come in the order of its pipeline, which acknowledges a get over the control plane before the put is awaited.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::harness::{DEVICES_VARIABLE, Samples, Timing, ucx_devices};
use crate::relay::pair::Pair;

pub(super) const BYTES: usize = 4096;
const SCRIPT: &str = include_str!("../../peers/nixl_sglang_omni.py");

pub(super) fn measure(python: &Path, pair: &Pair<'_>) -> Result<Timing> {
    let mut command = Command::new(python);
    command.args(["-c", SCRIPT, &BYTES.to_string(), &pair.time.as_secs_f64().to_string()]);
    command.args(pair.cores.iter().map(usize::to_string)).stdin(Stdio::null()).env(DEVICES_VARIABLE, ucx_devices());
    let output = command.output().with_context(|| format!("cannot run {}", python.display()))?;
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(
        output.status.success(),
        "sglang-omni's relay failed ({}): {}; it needs `pip install torch numpy nixl` and `pip install --no-deps sglang-omni`",
        output.status,
        err.lines().last().unwrap_or_default()
    );
    // NIXL and UCX log there too.
    let times_ns = out.lines().find_map(|line| serde_json::from_str::<Vec<u64>>(line).ok());
    let mut samples = Samples::default();
    times_ns
        .context("sglang-omni's relay gave no times")?
        .into_iter()
        .for_each(|ns| samples.push(Duration::from_nanos(ns)));
    samples.timing()
}
