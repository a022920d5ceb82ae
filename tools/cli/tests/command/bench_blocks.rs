//! `bench blocks`: what it reports, and never a speed.

use serde_json::Value;

use crate::bench::{bench, column, rows};
use crate::running::{Start, spinlane};

/// The rows, and the remarks.
fn measure(options: &[&str]) -> (Vec<Value>, String) {
    let (rows, err) = rows(bench(&["blocks"]).args(options));
    for row in &rows {
        let [p50, p99, bytes, pieces, piece_bytes] =
            ["p50_ns", "p99_ns", "bytes", "pieces", "piece_bytes"].map(|name| row[name].as_u64().expect(name));
        assert!(0 < p50 && p50 <= p99 && bytes == pieces * piece_bytes, "{row}");
    }
    (rows, err)
}

#[test]
fn every_size_and_count_is_measured_beside_its_floor() {
    let (rows, remarks) = measure(&["--sizes", "1,5K", "--counts", "1,96"]);
    assert_eq!(column(&rows, "default", "bytes"), [1, 96, 5120, 96 * 5120]);
    assert_eq!(column(&rows, "default", "path"), ["cpu"; 4]);
    assert_eq!(column(&rows, "default-c", "bytes").len(), if remarks.contains("The C API is skipped") { 0 } else { 4 });
    for name in ["floor_p50_ns", "each_p50_ns"] {
        assert!(column(&rows, "default", name).iter().all(|ns| ns.as_u64() > Some(0)), "{name}");
    }
    assert_eq!(column(&rows, "latency", "bytes"), [4096]);
    assert_eq!(column(&rows, "submit", "pieces"), [256 * 32]);
}

#[test]
fn bad_options_name_their_cause() {
    for (option, value, cause) in [
        ("--device", "cuda:63", "cannot use cuda:63"),
        ("--cases", "Kernel", "kernel does not run on cpu"),
        ("--directions", "to-gpu", "to-gpu does not run on cpu"),
        ("--sizes", "257M", "sizes go from 1 B to 256 MiB"),
        ("--counts", "0", "1..=1048576"),
    ] {
        spinlane(&["bench", "blocks", option, value]).start().fails_with(cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_method_is_measured_on_a_gpu() {
    let (rows, remarks) = measure(&["--device", "cuda:0", "--sizes", "4k", "--counts", "64", "--directions", "to-gpu"]);
    for (case, path) in [("default", "kernel"), ("kernel-4-sms", "kernel"), ("copy-engine", "copy-engine")] {
        assert_eq!(column(&rows, case, "path"), [path]);
    }
    assert_ne!(
        column(&rows, "product", "method").contains(&"default".into()),
        remarks.contains("skipped"),
        "{remarks}"
    );
}
