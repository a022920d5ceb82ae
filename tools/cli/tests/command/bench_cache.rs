//! `bench cache`: what it reports, and never a speed.

use serde_json::Value;

use crate::running::{Start, spinlane};

/// Each row's case and bytes, and whether it has a floor.
fn measure(options: &[&str]) -> Vec<(String, u64, bool)> {
    let mut command = spinlane(&["bench", "cache", "--json", "--seconds", "0.001", "--size", "1M", "--chunks", "128K"]);
    // The temporary folder may lie in memory, where there are no direct reads.
    let folder = std::env::current_exe().unwrap().with_file_name("");
    let (code, out, err) = command.arg("--folder").arg(folder).args(options).start().finish();
    assert_eq!(code, Some(0), "{err}");
    let describe = |row: Value| {
        assert!(row["p50_ns"].as_u64() > Some(0), "{row}");
        (row["case"].as_str().unwrap().into(), row["bytes"].as_u64().unwrap(), row["floor_p50_ns"].as_u64() > Some(0))
    };
    out.lines().map(|line| describe(serde_json::from_str(line).unwrap())).collect()
}

#[test]
fn every_case_is_measured() {
    let expected = [
        ("store", 1 << 20, true),
        ("load", 1 << 20, true),
        ("disk", 1 << 20, true),
        ("lookup", 512 * 32, false),
        ("ready", 1024 * 4096, false),
    ];
    assert_eq!(measure(&["--entries", "1000"]), expected.map(|(case, bytes, floor)| (case.into(), bytes, floor)));
}

#[test]
fn bad_options_name_their_cause() {
    for (option, value, cause) in [
        ("--device", "cuda:63", "cannot use cuda:63"),
        ("--chunks", "100", "a multiple of 32 B"),
        ("--size", "1M", "up to --size"),
        ("--entries", "5", "512..=8000000"),
        ("--folder", "/nonexistent", "choose another --folder"),
    ] {
        spinlane(&["bench", "cache", option, value]).start().fails_with(cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn pinning_is_measured_too_on_a_gpu() {
    let rows = measure(&["--device", "cuda:0", "--cases", "copy"]);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.0.as_str())), ["pin", "store", "load"]);
}
