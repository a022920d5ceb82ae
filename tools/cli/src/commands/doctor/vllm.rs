//! Whether the installed vLLM suits the installed plugins. Only the packages' metadata is read, since importing vLLM
//! takes seconds. The supported versions are those that spinlane's extra `vllm` asks for.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::Finding;

/// Its packages may lie on a network file system that hangs.
const PYTHON_TIMEOUT: Duration = Duration::from_secs(15);

/// With `-c`, the path starts with the current directory, which is no place to load code from.
const SCRIPT: &str = "
import sys
sys.path = list(filter(None, sys.path))
import json
from importlib.metadata import distributions
vllm, spinlane = (next(iter(distributions(name=name)), None) for name in ('vllm', 'spinlane'))
print(json.dumps(dict(python=sys.executable, vllm=vllm and vllm.version, requirements=spinlane and spinlane.requires)))
";

#[derive(Deserialize)]
struct Installed {
    python: String,
    vllm: Option<String>,
    /// Those of spinlane's package, such as `vllm>=0.35,<0.36 ; extra == 'vllm'`.
    requirements: Option<Vec<String>>,
}

pub(super) fn vllm() -> Finding {
    const INSTALL: &str = "in the environment that serves, `pip install '.[vllm]'` in a checkout of spinlane";
    let Installed { python, vllm, requirements } = match ask_python() {
        Ok(installed) => installed,
        Err(error) => return Finding::lacking(format!("{error:#}"), INSTALL),
    };
    let Some(version) = vllm else { return Finding::lacking(format!("{python} has no vLLM"), INSTALL) };
    let found = format!("{python} has vLLM {version}");
    let Some(range) = requirements.iter().flatten().find_map(|requirement| range_of_vllm(requirement)) else {
        return Finding::lacking(format!("{found}, but not spinlane's plugins"), INSTALL);
    };
    if !is_within(&version, &range) {
        return Finding::lacking(
            format!("{found}, and spinlane's plugins refuse any but {range}"),
            format!("`pip install 'vllm{range}'`, or install a spinlane that supports this version"),
        );
    }
    if std::env::var("VLLM_PLUGINS").is_ok_and(|names| names.split(',').all(|name| name != "spinlane")) {
        return Finding::lacking(
            format!("{found}, but VLLM_PLUGINS keeps it from loading spinlane's plugins"),
            "add `spinlane` to that list, or unset it",
        );
    }
    Finding::present(format!("{found}, which spinlane's plugins support ({range})"))
}

/// A wheel puts this program beside its environment's Python, and that environment need not be active.
fn python() -> PathBuf {
    let beside = std::env::current_exe().ok().map(|program| program.with_file_name("python3"));
    beside.filter(|python| python.ends_with("bin/python3") && python.is_file()).unwrap_or("python3".into())
}

fn ask_python() -> Result<Installed> {
    let python = python();
    let mut command = Command::new(&python);
    command.args(["-c", SCRIPT]).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {}", python.display()))?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > PYTHON_TIMEOUT {
            child.kill()?;
            bail!("{} has not listed its packages within {} s", python.display(), PYTHON_TIMEOUT.as_secs());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let output = child.wait_with_output()?;
    let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
    ensure!(output.status.success(), "{} cannot list its packages: {}", python.display(), last_line(&output.stderr));
    serde_json::from_str(&last_line(&output.stdout)).with_context(|| format!("{} answers oddly", python.display()))
}

fn range_of_vllm(requirement: &str) -> Option<String> {
    let range: String = requirement.strip_prefix("vllm")?.split(';').next()?.split([' ', '(', ')']).collect();
    range.starts_with(['<', '>']).then_some(range)
}

/// As in the plugins, a release candidate or a local build counts as the release that its first numbers name.
fn is_within(version: &str, range: &str) -> bool {
    let numbers = |text: &str| -> Vec<u32> { text.split('.').map_while(|number| number.parse().ok()).collect() };
    range.split(',').all(|bound| match (bound.strip_prefix(">="), bound.strip_prefix('<')) {
        (Some(least), _) => numbers(version) >= numbers(least),
        (_, Some(limit)) => numbers(version) < numbers(limit),
        _ => false,
    })
}

#[test]
fn versions_are_compared_by_their_numbers() {
    let range = range_of_vllm("vllm (<0.36, >=0.35) ; extra == 'vllm'").unwrap();
    assert!(["0.35.0", "0.35.12", "0.35.0rc1", "0.35.1.dev3+g1a2b.cu130"].iter().all(|good| is_within(good, &range)));
    assert!(!["0.4.0", "0.34.9", "0.36.0rc1", "0.350.0", "1.35.0", "dev"].iter().any(|bad| is_within(bad, &range)));
    assert_eq!(range_of_vllm("vllm-router>=0.1"), None);
}
