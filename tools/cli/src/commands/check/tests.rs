//! Both sides in one process, for what the command line cannot bring about.

use std::time::Duration;

use spinlane::{Device, NixlConfig, Path};

use super::address::Address;
use super::cases::{Case, Form, GROUPS, Group, Transport, large};
use super::memory::LARGE_BYTES;
use super::report::Report;
use super::side::{Settings, Side};
use crate::terminal::size;
use crate::unique_name;

/// Returns whether the caller has succeeded, and the rows of its report. `prepare` gets the listener.
fn run(groups: &'static [Group], device: Device, nixl: NixlConfig, prepare: fn(&mut Side)) -> (bool, Vec<String>) {
    let (name, file) = (unique_name(), tempfile::NamedTempFile::new().unwrap());
    let open = |is_listener| {
        let (address, nixl) = (Address::Name(name.clone()), nixl.clone().parameter("UCX_NET_DEVICES", "lo"));
        Side::open(Settings { address, is_listener, device, nixl, timeout: Duration::from_secs(30) }, Vec::new())
            .unwrap()
    };
    let check = |side: Side, mut report: Report| {
        let result = side.meet(false).unwrap().run(groups, &mut report);
        report.finish(result).is_ok()
    };
    let (mut listener, caller) = (open(true), open(false));
    prepare(&mut listener);
    let has_succeeded = std::thread::scope(|scope| {
        let listener = scope.spawn(|| check(listener, Report::default()));
        let has_succeeded = check(caller, Report::new(Some(file.path())).unwrap());
        assert_eq!(listener.join().unwrap(), has_succeeded);
        has_succeeded
    });
    let report = std::fs::read_to_string(file.path()).unwrap();
    let rows = report.lines().filter(|line| ["ok ", "FAILED ", "skipped "].iter().any(|state| line.starts_with(state)));
    (has_succeeded, rows.map(String::from).collect())
}

#[test]
fn one_wrong_bit_fails_each_large_case_of_the_relay_in_both_directions() {
    let (has_succeeded, rows) =
        run(GROUPS, Device::Cpu, NixlConfig::new(), |side| side.payloads.noise[LARGE_BYTES / 2] ^= 1);
    let (large, others): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.contains(&size(LARGE_BYTES as u64)));
    assert!(!has_succeeded && large.len() >= if cfg!(feature = "nixl") { 11 } else { 5 }, "{rows:#?}");
    assert!(large.iter().all(|row| row.starts_with("FAILED") && row.matches("WRONG BYTES").count() == 2), "{rows:#?}");
    assert!(!others.iter().any(|row| row.starts_with("FAILED")), "{rows:#?}");
}

#[test]
fn a_read_that_is_refused_fails_its_case_alone() {
    const fn cases(refused: Path, working: Path) -> [Case; 4] {
        let [channel, ticket, lease] = [Form::Channel, Form::Ticket, Form::Lease];
        [large(channel, refused), large(ticket, refused), large(lease, refused), large(channel, working)]
    }
    const GROUPS: &[Group] = &[
        Group { transport: Transport::Shm, on_gpu: false, cases: &cases(Path::NixlStaged, Path::HostSlot) },
        #[cfg(feature = "nixl")]
        Group { transport: Transport::Nixl, on_gpu: false, cases: &cases(Path::HostSlot, Path::NixlStaged) },
    ];
    let (has_succeeded, rows) = run(GROUPS, Device::Cpu, NixlConfig::new(), |_| ());
    let states: Vec<_> = rows.iter().map(|row| row.split(' ').next().unwrap()).collect();
    assert!(!has_succeeded && states == ["FAILED", "FAILED", "FAILED", "ok"].repeat(GROUPS.len()), "{rows:#?}");
}

/// Without an RDMA adapter, the command skips these.
#[test]
#[ignore = "needs a GPU"]
fn nixl_reads_gpu_memory_in_place() {
    let groups = &GROUPS[GROUPS.len() - 1..];
    assert!(groups[0].on_gpu && groups[0].transport == Transport::Nixl);
    let (has_succeeded, rows) = run(groups, Device::Cuda(0), NixlConfig::new().gpu_direct(true), |_| ());
    assert!(has_succeeded && rows.iter().all(|row| row.starts_with("ok")), "{rows:#?}");
}
