//! `spinlane check`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use spinlane_tests::{eventually, procfs};

use crate::peers::Stranger;
use crate::running::{Running, Scene, Start, spinlane};

const WORDS: u64 = u64::from_le_bytes(*b"SPLCHECK");
const SECRET: &str = "open sesame";

/// It writes its report in the scene's folder, and is patient enough for a busy machine.
fn check(scene: &Scene, arguments: &[&str]) -> Command {
    let mut command = spinlane(&["check"]);
    command.args(arguments).current_dir(&scene.folder).env_remove("SPINLANE_TOKEN").env_remove("UCX_NET_DEVICES");
    if !arguments.contains(&"--peer-timeout") {
        command.args(["--peer-timeout", "12"]);
    }
    command
}

/// With no GPU, no NIXL and no Python, which take time to start.
fn bare_check(scene: &Scene, arguments: &[&str]) -> Command {
    let mut command = check(scene, arguments);
    command.env("CUDA_VISIBLE_DEVICES", "").env("SPINLANE_NIXL_LIB", "/dev/null").env("PATH", "/nowhere");
    command
}

fn report(scene: &Scene) -> String {
    fs::read_to_string(scene.folder.path().join("spinlane-check.txt")).unwrap()
}

/// Each row in `state` that starts with the words `group`, without those, and with single spaces.
fn rows(table: &str, state: &str, group: &str) -> Vec<String> {
    let lines = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
    lines.filter_map(|line| Some(line.strip_prefix(&format!("{state} {group} "))?.into())).collect()
}

/// The paths that a group's cases have taken, each of which has a speed.
fn paths(table: &str, group: &str) -> String {
    let path_of = |row: &String| {
        let words: Vec<_> = row.trim_start_matches("VMM ").split(' ').collect();
        assert!(words[4].parse::<f64>().is_ok_and(|speed| speed > 0.0) && !words.contains(&"-"), "{row}");
        words[3].to_owned()
    };
    rows(table, "ok", group).iter().map(path_of).collect::<Vec<_>>().join(" ")
}

const OVER_NIXL: &str = "inline nixl-staged nixl-staged nixl-staged nixl nixl nixl";

/// The output of a check that succeeds. On a busy machine it outlasts the tests' patience, but each of its steps has a limit.
fn table(command: &mut Command) -> String {
    let mut running = command.start();
    let table = std::io::read_to_string(running.0.stdout.take().unwrap()).unwrap();
    let (code, _, errors) = running.finish();
    assert_eq!((code, errors.as_str()), (Some(0), ""), "{table}");
    table
}

/// Returns once the sides have met.
fn meeting(command: &mut Command) -> Running {
    let mut running = command.start();
    let first_line = BufReader::new(running.0.stdout.as_mut().unwrap()).lines().next();
    assert!(first_line.is_some_and(|line| !line.unwrap().is_empty()), "{:?}", running.finish());
    running
}

#[test]
fn every_path_of_one_host_is_checked_and_the_report_has_no_secret() {
    let scene = Scene::new();
    let mut command = check(&scene, &["--device", "CPU"]);
    let table = table(command.env("SPINLANE_TOKEN", SECRET).env("NIXL_PASSWORD", SECRET));
    assert_eq!(paths(&table, "shm host"), "inline host-slot in-place host-slot host-slot direct host-slot host-slot");
    assert_eq!(paths(&table, "TCP host"), "rpc-tcp rpc-tcp");
    assert_eq!(paths(&table, "NIXL host"), if cfg!(feature = "nixl") { OVER_NIXL } else { "" });
    assert_eq!(rows(&table, "skipped", "shm GPU"), ["all neither side has a GPU"]);
    assert_eq!(rows(&table, "skipped", "RDMA host").len(), 3, "{table}");
    assert!(table.contains("NOT checked: GPU memory, two GPUs, "), "{table}");
    assert!(table.contains("two hosts, GPUDirect RDMA, rpc over RDMA."), "{table}");

    let report = report(&scene);
    assert!(report.ends_with(table.split_once("The report is in spinlane-check.txt.").unwrap().0), "{report}");
    assert!(report.contains("huge pages") && report.contains("Every byte was right") && !report.contains(SECRET));
}

#[test]
fn wrong_bytes_fail_their_case_and_the_check() {
    let scene = Scene::new();
    let caller = bare_check(&scene, &[&scene.address]).start();
    let mut liar = Stranger::accept(&scene);
    // The release, the profile, and that the first case is prepared.
    for _ in 0..3 {
        let words = liar.hear(WORDS);
        liar.say(WORDS, &words);
    }
    liar.say(WORDS, b"null");
    liar.hear(WORDS);
    liar.say(WORDS + 1, &[0; 64]);
    for words in [&br#"{"Ok":null}"#[..], br#"{"Err":{"Skipped":"\u001b[2J"}}"#] {
        liar.hear(WORDS);
        liar.say(WORDS, words);
    }
    liar.hear(WORDS);
    drop(liar);
    caller.fails_with("ended at shm host channel 16 MiB host-slot: the other side is gone");
    let (report, row) = (report(&scene), r"channel 64 B inline sending: the other side: \u{1b}[2J; receiving: WRONG");
    assert!(rows(&report, "FAILED", "shm host")[0].starts_with(row), "{report}");
    assert!(report.contains("The other side:\n") && report.contains("\nFAILED: the check ended"), "{report}");
}

#[test]
fn another_release_or_program_is_named() {
    for (tag, words, cause) in
        [(WORDS, r#""9.0.0""#, "is spinlane 9.0.0, and this is"), (7, "", "not `spinlane check`")]
    {
        let scene = Scene::new();
        let caller = bare_check(&scene, &[&scene.address]).start();
        let mut stranger = Stranger::accept(&scene);
        stranger.hear(WORDS);
        stranger.say(tag, words.as_bytes());
        caller.fails_with(cause);
    }
}

#[test]
fn an_absent_listener_is_named_in_a_report_that_has_this_sides_findings() {
    let scene = Scene::new();
    bare_check(&scene, &[&scene.address, "--peer-timeout", "1"]).start().fails_with("`spinlane check --listen shm://");
    assert!(report(&scene).contains("huge pages") && report(&scene).contains("FAILED: nothing answered"));
}

#[test]
fn the_end_of_either_process_ends_the_other() {
    let start = |scene: &Scene| {
        let mut check = bare_check(scene, &["--peer-timeout", "1.5"]);
        // A shell starts background jobs with SIGINT ignored, which the command would inherit.
        // SAFETY: `signal` may be called between `fork` and `exec`.
        unsafe {
            check.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                Ok(())
            })
        };
        let first = meeting(&mut check);
        let second = procfs::child_of(first.0.id()).and_then(Pid::from_raw).unwrap();
        (first, second)
    };
    for (signal, cause) in [(Signal::KILL, "the other side is gone"), (Signal::STOP, "has not answered for 3 s")] {
        let (first, second) = start(&Scene::new());
        kill_process(second, signal).unwrap();
        first.fails_with(cause);
    }
    let scene = Scene::new();
    let (first, second) = start(&scene);
    first.signal(Signal::INT);
    // Its pipes end only when the second process has ended too.
    assert_eq!(first.finish().0, None);
    eventually("the second process ends", || procfs::has_ended(second.as_raw_pid()));
    assert!(report(&scene).lines().last().unwrap().starts_with("UNFINISHED: the check was interrupted"));
}

#[test]
fn bad_arguments_name_their_cause() {
    let scene = Scene::new();
    for (arguments, cause) in [
        (&["--listen"][..], "<ADDRESS>"),
        (&["--listen", "nixl://127.0.0.1:0"], "SPINLANE_TOKEN"),
        (&["localhost:7700"], "use nixl://HOST:PORT"),
        (&["nixl://localhost"], "use nixl://HOST:PORT"),
        (&["--peer-timeout", "0.1"], "at least 1s"),
        (&["--out", "no folder/report"], "cannot write the report no folder/report"),
    ] {
        bare_check(&scene, arguments).start().fails_with(cause);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn both_sides_share_one_gpu() {
    let scene = Scene::new();
    let table = table(&mut check(&scene, &["--device", "cuda:0"]));
    println!("{}", report(&scene));
    assert_eq!(
        paths(&table, "shm GPU"),
        "host-slot host-slot device-slot in-place host-slot device-slot host-slot device-slot direct direct host-slot"
    );
    assert_eq!(paths(&table, "TCP GPU"), "rpc-tcp");
    assert_eq!(paths(&table, "NIXL GPU"), "nixl-staged nixl-staged nixl-staged");
    assert!(rows(&table, "skipped", "NIXL GPU").iter().all(|row| row.contains("no GPUDirect RDMA: ")), "{table}");
}

#[test]
#[ignore = "needs a GPU"]
fn only_one_side_has_a_gpu() {
    let scene = Scene::new();
    let listener = check(&scene, &["--listen", &scene.address]).start();
    let table = table(&mut check(&scene, &[&scene.address, "--device", "cpu"]));
    assert_eq!(paths(&table, "shm GPU"), ["host-slot"; 4].join(" "));
    assert!(rows(&table, "skipped", "TCP GPU")[0].contains("makes the calls, and has no GPU"), "{table}");
    assert_eq!(listener.finish().0, Some(0));
}

#[cfg(feature = "nixl")]
mod namespaces {
    use spinlane_tests::isolated;
    use spinlane_tests::network::{DEVICE, FAR_HOST, Network};

    use super::*;

    /// Returns the listener on the far host once it listens, and its caller's command.
    fn on_two_hosts(network: &Network, scene: &Scene, options: &[&str]) -> (Running, Command) {
        let command = |arguments: &[&str]| {
            let mut command = check(scene, &[arguments, options, &["--device", "cpu"]].concat());
            command.env("UCX_NET_DEVICES", DEVICE).env("UCX_TLS", "tcp").env("SPINLANE_TOKEN", SECRET);
            command
        };
        let mut listener = network.on_far_host(&mut command(&["--listen", "nixl://0.0.0.0:0"])).start();
        let invitation = BufReader::new(listener.0.stderr.as_mut().unwrap()).lines().nth(1).unwrap().unwrap();
        let address = invitation.split_once("runs: spinlane check ").expect(&invitation).1;
        assert!(address.contains(FAR_HOST), "{address}");
        (listener, command(&[address]))
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn every_path_between_two_hosts_is_checked() {
        isolated((), |_, ()| {
            let (network, scene) = (Network::enter(), Scene::new());
            let (listener, mut caller) = on_two_hosts(&network, &scene, &[]);
            for table in [table(&mut caller), listener.succeeds()] {
                assert_eq!([paths(&table, "NIXL host"), paths(&table, "TCP host")], [OVER_NIXL, "rpc-tcp rpc-tcp"]);
                assert!(rows(&table, "skipped", "shm host")[0].contains("meet on the network"), "{table}");
            }
            // Six large cases, of three rounds each.
            assert!(network.sent_bytes().min(network.received_bytes()) > 6 * 3 * (16 << 20));
            let report = report(&scene);
            assert!(
                report.matches("UCX_TLS=tcp").count() == 2 && report.matches("huge pages  ").count() == 2,
                "{report}"
            );
            assert!(!report.contains(SECRET));
        });
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn both_sides_end_when_the_link_is_cut() {
        isolated((), |_, ()| {
            let (network, scene) = (Network::enter(), Scene::new());
            let (listener, mut caller) = on_two_hosts(&network, &scene, &["--peer-timeout", "2"]);
            let caller = meeting(&mut caller);
            network.cut();
            for side in [caller, listener] {
                side.fails_with("the other side");
            }
        });
    }

    #[test]
    #[ignore = "needs network namespaces"]
    fn it_listens_beyond_loopback_only_when_told_and_with_a_token() {
        isolated((), |_, ()| {
            let (_network, scene) = (Network::enter(), Scene::new());
            check(&scene, &["--listen", "nixl://0.0.0.0:0"]).start().fails_with("SPINLANE_TOKEN");
            let mut listener = check(&scene, &["--listen", &scene.address, "--device", "cpu"]).start();
            BufReader::new(listener.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
            let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
            let addresses: Vec<_> =
                sockets.lines().skip(1).map(|line| line.split_whitespace().nth(1).unwrap()).collect();
            assert!(!addresses.is_empty() && addresses.iter().all(|at| at.starts_with("0100007F:")), "{sockets}");
        });
    }
}
