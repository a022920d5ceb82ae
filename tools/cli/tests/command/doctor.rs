//! `spinlane doctor`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::running::{Scene, Start, after_shell, binary, captured, on_one_core, spinlane};

/// It finds no Python, which is slow to start.
pub fn doctor() -> Command {
    let mut command = spinlane(&["doctor"]);
    command.env("PATH", "/nowhere");
    command
}

/// The words of a topic's line, after its name.
pub fn finding(report: &str, topic: &str) -> String {
    let line = report.lines().find_map(|line| line.strip_prefix(topic)).expect(report);
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn every_lack_has_a_cure_and_optional_ones_are_no_failure() {
    let scene = Scene::new();
    let mut doctor = scene.as_ordinary_user(&spinlane(&["doctor"]));
    let report = on_one_core(doctor.env("CUDA_VISIBLE_DEVICES", "")).start().succeeds();
    assert!(finding(&report, "relay").starts_with("ok"), "{report}");
    assert!(finding(&report, "cores").starts_with("lacking 1 core in"), "{report}");
    assert!(finding(&report, "CUDA").starts_with("lacking"), "{report}");
    assert!(finding(&report, "locked memory").starts_with("lacking") && report.contains("ulimit -l"), "{report}");
    assert!(finding(&report, "KV, one host").starts_with("ok host-slot"), "{report}");
    for topic in ["huge pages", "NIXL", "RDMA", "vLLM", "KV, two hosts"] {
        assert!(["ok", "lacking"].iter().any(|state| finding(&report, topic).starts_with(state)), "{report}");
    }
    assert_eq!(report.matches("  lacking  ").count(), report.matches("  cure  ").count(), "{report}");
}

#[test]
fn a_relay_that_cannot_work_is_a_failure() {
    after_shell("ulimit -n 8", &spinlane(&["doctor"])).start().fails_with("relay does not work here");
}

#[test]
fn a_nixl_that_does_not_load_is_a_lack() {
    let report = doctor().env("SPINLANE_NIXL_LIB", "/dev/null").start().succeeds();
    let cure = if cfg!(feature = "nixl") { "pip install nixl" } else { "--features nixl" };
    assert!(finding(&report, "NIXL").starts_with("lacking") && report.contains(cure), "{report}");
    assert!(finding(&report, "KV, two hosts").starts_with("lacking none"), "{report}");
}

/// A virtual environment that is not active, with the command where a wheel puts it.
struct Environment {
    folder: TempDir,
    packages: PathBuf,
}

impl Environment {
    fn new() -> Self {
        // Beside the command, so that it can be linked.
        let folder = tempfile::Builder::new().prefix("an environment").tempdir_in(binary().parent().unwrap()).unwrap();
        captured("python3").args(["-m", "venv", "--without-pip"]).arg(folder.path()).start().succeeds();
        fs::hard_link(binary(), folder.path().join("bin/spinlane")).unwrap();
        let packages = fs::read_dir(folder.path().join("lib")).unwrap().next().unwrap().unwrap().path();
        Self { folder, packages: packages.join("site-packages") }
    }

    /// Importing the package fails.
    fn install(&self, name: &str, metadata: &str) {
        fs::write(self.packages.join(format!("{name}.py")), "raise SystemExit(1)").unwrap();
        let folder = self.packages.join(format!("{name}-0.dist-info"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("METADATA"), format!("Name: {name}\n{metadata}\n")).unwrap();
    }

    fn doctor(&self) -> Command {
        let mut command = captured(self.folder.path().join("bin/spinlane"));
        command.arg("doctor").env_clear();
        command
    }
}

#[test]
fn the_installed_vllm_is_judged_by_the_range_that_the_package_asks_for() {
    let project = include_str!("../../../../pyproject.toml");
    let range = project.split_once("\"vllm>=").unwrap().1.split_once('"').unwrap().0;
    let (series, next_series) = range.split_once(",<").unwrap();
    let plugins = include_str!("../../../../ffi/python/spinlane/vllm/__init__.py");
    assert!(plugins.contains(&format!("_VLLM_SERIES = \"{series}\"")), "the plugins accept another vLLM");

    let environment = Environment::new();
    let says = |variables: &[(&str, &str)], state: &str, words: &str| {
        let report = environment
            .doctor()
            .env("SPINLANE_NIXL_LIB", "/dev/null")
            .envs(variables.iter().copied())
            .start()
            .succeeds();
        assert!(finding(&report, "vLLM").starts_with(state) && report.contains(words), "{report}");
    };
    says(&[], "lacking", "bin/python3 has no vLLM");
    environment.install("vllm", &format!("Version: {next_series}.0"));
    says(&[], "lacking", "but not spinlane's plugins");
    environment.install("spinlane", &format!("Requires-Dist: vllm>={range} ; extra == 'vllm'"));
    says(&[], "lacking", &format!("pip install 'vllm>={range}'"));
    environment.install("vllm", &format!("Version: {series}.1+cpu"));
    says(&[("VLLM_PLUGINS", "another")], "lacking", "VLLM_PLUGINS");
    says(&[("VLLM_PLUGINS", "another,spinlane")], "ok", &format!("has vLLM {series}.1+cpu"));
}

#[test]
#[cfg(feature = "nixl")]
fn the_nixl_of_the_commands_own_environment_is_found() {
    let (environment, library) = (Environment::new(), spinlane::nixl_library().unwrap());
    std::os::unix::fs::symlink(library.parent().unwrap(), environment.packages.join(".nixl_cu12.libs")).unwrap();
    let report = environment.doctor().env("SPINLANE_TOKEN", "a secret").start().succeeds();
    assert!(finding(&report, "NIXL").starts_with("ok") && !report.contains("SPINLANE_TOKEN"), "{report}");
    assert!(finding(&report, "KV, two hosts").contains(" nixl"), "{report}");
    let report = environment.doctor().env("SPINLANE_TOKEN", " ").start().succeeds();
    assert!(finding(&report, "NIXL").contains("SPINLANE_TOKEN is empty"), "{report}");
}

#[test]
#[cfg(feature = "nixl")]
fn the_patch_of_ucx_is_shown_and_has_a_switch() {
    let library = spinlane::nixl_library().unwrap();
    let patch = |switch| {
        let report = doctor().env("SPINLANE_NIXL_LIB", &library).env("SPINLANE_PATCH_UCX", switch).start().succeeds();
        finding(&report, "UCX patch")
    };
    assert!(patch("").starts_with("ok UCX 1."), "{}", patch(""));
    assert!(patch("0").contains("is not patched"), "{}", patch("0"));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_gpu_that_cannot_pin_read_only_memory_is_a_lack() {
    let report = doctor().env("SPINLANE_READ_ONLY_PINNING", "0").start().succeeds();
    assert!(finding(&report, "GPU pinning").starts_with("lacking cuda:0"), "{report}");
    assert!(finding(&report, "GPUDirect").contains("cuda:0"), "{report}");
    assert!(finding(&report, "KV, one GPU").starts_with("ok direct"), "{report}");
}
