//! `bench relay`: what it reports, and never a speed.

use std::sync::LazyLock;

use serde_json::Value;

use crate::bench::{bench, column, has_cores, rows, run};
use crate::running::{Start, last_core, spinlane};

/// A size for each kind of bare loop. The last goes round the shortest ring of chunks, and ends with part of one.
const SIZES: [u64; 3] = [61, 20_001, 300_001];

/// The rows, the standard error and the picture of one run of every case.
static EVERY_CASE: LazyLock<(Vec<Value>, String, String)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let picture = folder.path().join("relay results.svg");
    let (rows, err) = rows(bench(&["relay", "--sizes", "61,20001,300001"]).arg("--svg").arg(&picture));
    (rows, err, std::fs::read_to_string(&picture).unwrap_or_default())
});

#[test]
fn every_case_is_measured_or_said_to_be_skipped() {
    let (rows, err, svg) = &*EVERY_CASE;
    for row in rows {
        let [p50, p99, floor] = ["p50_ns", "p99_ns", "floor_p50_ns"].map(|name| row[name].as_u64().expect(name));
        assert!(0 < p50 && p50 <= p99 && floor > 0, "{row}");
        let panel = row["case"].as_str().unwrap().trim_end_matches("-c");
        assert!(svg.contains(&format!("{panel}: median")), "{row} is not drawn");
    }
    let sizes_of = |case: &str| column(rows, case, "bytes");
    let cases: [(&str, usize, &[u64]); 8] = [
        ("wake", 2, &[64]),
        ("copy", 2, &SIZES),
        ("in-place", 2, &[64, 16 << 20]),
        ("ping-pong", 2, &SIZES),
        ("ping-pong-in-place", 2, &SIZES),
        ("workers", 4, &[64]),
        ("stream", 2, &[64]),
        ("lanes", 8, &[64]),
    ];
    for (case, needed, sizes) in cases {
        let is_skipped = err.lines().any(|line| line.starts_with(&format!("{case} is skipped")));
        assert_eq!(is_skipped, !has_cores(needed), "{case}: {err}");
        assert_eq!(sizes_of(case), if is_skipped { &[] } else { sizes }, "{case}");
    }
    assert_eq!(sizes_of("ticket"), sizes_of("copy"));
    for case in ["copy", "ticket", "ping-pong", "workers", "stream"] {
        let expected = if err.contains("The C API is skipped") { Vec::new() } else { sizes_of(case) };
        assert_eq!(sizes_of(&format!("{case}-c")), expected, "{case}");
    }
}

#[test]
fn a_parked_process_reports_its_cpu_and_memory() {
    let wake = EVERY_CASE.0.iter().find(|row| row["case"] == "wake");
    assert_eq!(wake.is_some(), has_cores(2));
    if let Some(wake) = wake {
        assert!(wake["parked_cpu_percent"].is_f64() && wake["memory_beyond_pools_mib"].as_f64() > Some(0.0), "{wake}");
    }
}

#[test]
fn only_a_message_that_exceeds_the_small_pool_is_streamed_through_it() {
    let (out, _) = run(&mut bench(&["relay", "--case", "ping-pong-small-pool", "--sizes", "4m,5m"]));
    let rows = Vec::from_iter(out.lines().filter(|line| line.starts_with("ping-pong-small-pool ")));
    assert!(rows.len() == usize::from(has_cores(2)) && rows.iter().all(|row| row.contains(" 5 MiB ")), "{out}");
}

/// Two messages of this size are more than a peer's share of the default pool.
#[test]
fn the_last_table_is_printed_under_its_title() {
    let (out, _) = run(&mut bench(&["relay", "--case", "ping-pong-in-place", "--size", "16m"]));
    let table = out.split_once("A message and an answer").expect(&out).1;
    let has_row = table.lines().any(|line| line.starts_with("ping-pong-in-place ") && line.contains(" 16 MiB "));
    assert_eq!(has_row, has_cores(2), "{out}");
}

#[test]
fn one_core_skips_everything_and_says_so() {
    let core = last_core().to_string();
    let out = spinlane(&["bench", "relay", "--cores", &core, "--cases", "Copy,stream"]).start().succeeds();
    assert_eq!(out.matches("skipped: it needs 2 cores, and has 1").count(), 2, "{out}");
}

#[test]
fn bad_options_name_their_cause() {
    for (option, value, cause) in [
        ("--cores", "99999", "cannot run on core 99999"),
        ("--device", "tpu", "is not a device"),
        ("--device", "cuda:63", "cannot use cuda:63"),
        ("--cases", "busy", "does not run on cpu"),
        ("--sizes", "8", "sizes go from 16 B to 1 GiB"),
        ("--seconds", "nan", "above 0"),
        ("--libspinlane", "/no/such.so", "cannot load \"/no/such.so\""),
    ] {
        let (code, out, err) = spinlane(&["bench", "relay", option, value]).start().finish();
        assert!(code != Some(0) && out.is_empty() && err.contains(cause), "{option} {value}: {err}");
    }
}
