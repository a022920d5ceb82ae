//! `bench nixl`: what it reports, and never a speed.

use crate::bench::{bench, has_cores, rows};

#[test]
fn every_case_is_measured() {
    let mut command = bench(&["nixl", "--sizes", "4097"]);
    let (rows, remarks) = rows(command.env("UCX_NET_DEVICES", "lo").env("UCX_LOG_FILE", "stderr"));
    if !has_cores(2) {
        return assert!(rows.is_empty() && remarks.contains("skipped"), "{remarks}");
    }
    let cases: Vec<_> = rows.iter().map(|row| (row["case"].as_str().unwrap(), row["path"].as_str())).collect();
    let (direct, staged) = (Some("nixl"), Some("nixl-staged"));
    assert_eq!(cases, [("get", direct), ("ticket", direct), ("pages", direct), ("pages", staged), ("wake", None)]);
    for row in &rows {
        let beside = if row["case"] == "wake" { "awake_p50_ns" } else { "floor_p50_ns" };
        assert!(["p50_ns", beside].iter().all(|name| row[name].as_u64() > Some(0)), "{row}");
    }
}
