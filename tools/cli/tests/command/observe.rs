//! `spinlane top` and `spinlane metrics`.

use spinlane::{EndpointConfig, Engine, LaneConfig, Options};
use spinlane_tests::{Child, Line};

use crate::running::*;

/// Relays tickets to itself until it is killed, with one that nobody reads and one failure.
fn busy(parent: &mut Line, (): ()) {
    let mut lane = Engine::new().unwrap().lane(&LaneConfig::new()).unwrap();
    let [outbox, inbox] = [(); 2].map(|()| lane.open(&EndpointConfig::new().pool_bytes(1 << 20)).unwrap());
    let (options, mut bytes) = (Options::new(), vec![0; 1 << 16]);
    lane.put(0, outbox, vec![0; 1 << 19].into(), &options).unwrap();
    for round in 0u64.. {
        let ticket = lane.put_blocking(outbox, &bytes, &options).unwrap();
        lane.get_blocking(inbox, &ticket, &mut bytes, &options).unwrap();
        // The credit returns in the owner's next pass, which would otherwise come after the next put has taken more.
        lane.flush(None).unwrap();
        if round == 0 {
            lane.get_blocking(inbox, &ticket, &mut bytes, &options).unwrap_err();
            parent.tell(());
        }
    }
}

#[test]
fn both_show_another_process_at_work() {
    let mut child = Child::spawn((), busy);
    child.hear::<()>();
    let pid = child.id().to_string();
    let view = spinlane(&["top", "--pid", &pid, "--count", "1", "--interval", "0.5"]).start().succeeds();
    let lines: Vec<_> = view.lines().map(str::trim).collect();
    // The unread ticket has 512 KiB, and the one on its way, if any, has 64 KiB.
    let has_credit = [512, 576].iter().any(|kib| lines[1].contains(&format!("peers 2, credit {kib} KiB")));
    assert!(lines[1].starts_with(&pid) && has_credit, "{view}");
    let path: Vec<_> = lines[2].split_whitespace().collect();
    assert!(path[0] == "host-slot" && path[1].parse::<u64>().unwrap() > 0 && !path.contains(&"-"), "{view}");
    assert_eq!(lines[3], "errors: Stale 1 (+0)");

    let text = spinlane(&["metrics", "--pid", &pid]).start().succeeds();
    let value = |name: &str, label: &str| -> f64 {
        let line = text.lines().find(|line| line.starts_with(&format!("spinlane_{name}{{")) && line.contains(label));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    assert_eq!((value("errors_total", "Stale"), value("quarantined_bytes", &pid)), (1.0, 0.0));
    assert!(value("bytes_total", "host-slot") >= 65536.0 && value("credit_bytes", &pid) >= 524288.0);
    assert_eq!(value("latency_seconds_bucket", "+Inf"), value("latency_seconds_count", "path"));

    child.kill();
    assert!(
        spinlane(&["top", "--pid", &pid, "-n", "1", "--interval", "0.05"]).start().succeeds().starts_with("No lane")
    );
    spinlane(&["top", "--interval", "0"]).start().fails_with("--interval goes from");
}
