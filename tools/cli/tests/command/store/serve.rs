//! The daemon's life and options, and looking at it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use spinlane::ErrorKind;
use spinlane::store::{self, Lock, State};
use spinlane_tests::eventually;

use super::Site;
use crate::running::Start;

#[test]
fn a_signal_stops_it_cleanly_and_it_has_logged_each_event() {
    for signal in [Signal::TERM, Signal::INT] {
        let site = Site::new();
        let daemon = site.serve(&["--device", "CPU"]);
        site.connect(Lock::Write).commit().unwrap();
        let mut reader = site.connect(Lock::Read);
        daemon.signal(signal);
        let log = daemon.succeeds();
        assert!(log.starts_with("serving cpu memory at") && log.ends_with("a writer entered\ncommitted\n"), "{log}");
        assert!(site.socket.symlink_metadata().is_err());
        assert_eq!(reader.keys("").unwrap_err().kind(), ErrorKind::PeerGone);
    }
}

#[test]
fn it_serves_and_stops_while_nobody_reads_its_log() {
    for reads_at_last in [false, true] {
        let site = Site::new();
        let (log, mut pipe) = std::io::pipe().unwrap();
        let pipe_bytes = rustix::pipe::fcntl_setpipe_size(&pipe, 4096).unwrap();
        pipe.write_all(&vec![b'\n'; pipe_bytes]).unwrap();
        let daemon = site.command(&["serve"]).stdout(pipe.try_clone().unwrap()).stderr(pipe).start();
        eventually("the daemon answers", || store::status(&site.socket).is_ok());
        for _ in 0..400 {
            // Three events for the standard output, and a warning for the standard error.
            site.connect(Lock::Write).commit().unwrap();
            UnixStream::connect(&site.socket).unwrap().write_all(b"not a frame").unwrap();
        }
        let mut lines = BufReader::new(&log).lines().map(Result::unwrap);
        let mut counts_missed_lines =
            || lines.any(|line| line.contains("the log was too slow") && line.ends_with(" lines"));
        std::thread::scope(|scope| {
            // If the test fails, the daemon is killed before the reader is waited for.
            let daemon = daemon;
            if reads_at_last {
                let reader = scope.spawn(&mut counts_missed_lines);
                eventually("the log counts what it missed", || reader.is_finished());
                assert!(reader.join().unwrap());
            }
            daemon.signal(Signal::TERM);
            daemon.succeeds();
        });
    }
}

#[test]
fn load_and_dump_keep_their_time_out_when_the_daemon_is_stopped() {
    let site = Site::new();
    let (daemon, model) = (site.serve(&[]), site.file("model"));
    crate::files::write(&model, &[]);
    daemon.signal(Signal::STOP);
    let mut commands = [["load", "--timeout=10ms", "--"], ["dump", "--timeout=10ms", "--out"]].map(|words| {
        let mut command = site.command(&words[..2]);
        command.arg(words[2]).arg(&model);
        command
    });
    for running in commands.each_mut().map(Start::start) {
        running.fails_with("timed out: the store does not answer");
    }
}

#[test]
fn a_live_socket_is_refused_and_a_stale_one_replaced() {
    let site = Site::new();
    let daemon = site.serve(&[]);
    site.command(&["serve"]).start().fails_with("another process listens there");
    assert_eq!(site.listing()["state"], "EMPTY");
    drop(daemon);
    assert!(site.socket.exists());
    site.command(&["ls"]).start().fails_with("no store listens");
    site.serve(&[]);
}

#[test]
fn each_of_several_devices_has_its_own_socket_and_contents() {
    let site = Site::new();
    let daemon = site.serve(&["--device", "cpu, CPU,cpu"]);
    let sockets = ["my store", "my store.1", "my store.2"].map(|name| site.file(name));
    let second = Site { socket: sockets[1].clone(), ..Site::new() };
    second.connect(Lock::Write).commit().unwrap();
    let states = sockets.each_ref().map(|socket| store::status(socket).unwrap().state);
    assert_eq!(states, [State::Empty, State::Committed, State::Empty]);
    site.command(&["serve", "--device", "cpu,cpu,cpu,cpu"]).start().fails_with("another process listens there");
    assert!(!site.file("my store.3").exists());
    daemon.signal(Signal::TERM);
    assert!(daemon.succeeds().ends_with("my store.1: committed\n"));
    assert!(sockets.iter().all(|socket| !socket.exists()));
}

#[test]
fn load_with_a_time_out_waits_for_a_daemon_that_starts_late() {
    let site = Site::new();
    let model = site.file("model");
    crate::files::write(&model, &[]);
    site.command(&["load", "--timeout", "50ms"]).arg(&model).start().fails_with("no store listens");
    let load = site.command(&["load", "--timeout", "60"]).arg(&model).start();
    std::thread::sleep(std::time::Duration::from_millis(200));
    let _daemon = site.serve(&[]);
    load.succeeds();
}

#[test]
fn bad_options_name_their_cause_and_leave_no_socket() {
    let site = Site::new();
    for (option, value, cause) in [
        ("--device", "tpu", "is not a device"),
        ("--device", "cuda:63", "GPU"),
        ("--device", "cuda:63,cpu", "GPU"),
        ("--capacity", "lots", "--capacity"),
        ("--capacity", "-1", "--capacity"),
        ("--capacity", "1", "smallest allocation"),
        ("--retry-interval", "0", "more than zero"),
        ("--retry-timeout", "-1", "number of seconds"),
        ("--allow-user", "no such name", "no such user"),
    ] {
        site.command(&["serve", option, value]).start().fails_with(cause);
        assert!(!site.socket.exists());
    }
    let lost = Site { socket: site.folder.path().join("missing/store"), ..Site::new() };
    lost.command(&["serve"]).start().fails_with("missing/store");
}

#[test]
fn the_capacity_and_the_time_out_take_effect() {
    let site = Site::new();
    let _daemon = site.serve(&["--capacity", "1m", "--retry-interval", "0.01", "--retry-timeout", "0.05s"]);
    let mut writer = site.connect(Lock::Write);
    writer.allocate(1 << 20, "").unwrap();
    assert!(writer.allocate(1, "").unwrap_err().to_string().starts_with("timed out"));
    let listing = site.listing();
    assert_eq!([&listing["capacity_bytes"], &listing["used_bytes"]], [1 << 20; 2]);
    assert_eq!(listing["events"][1]["kind"], "allocation_oom");
}

#[test]
fn sizes_and_times_are_taken_as_people_type_them() {
    for (capacity, bytes) in [("1.5m", 3 << 19), ("2Mi", 2 << 20)] {
        let site = Site::new();
        let _daemon = site.serve(&["--capacity", capacity, "--retry-interval", "500ms", "--retry-timeout", "2 min"]);
        assert_eq!(site.listing()["capacity_bytes"], bytes);
    }
}

#[test]
fn a_writer_that_waits_for_ever_does_not_hold_up_the_stop() {
    let site = Site::new();
    let daemon = site.serve(&["--capacity", "1MiB", "--retry-timeout", "Unlimited"]);
    let mut writer = site.connect(Lock::Write);
    writer.allocate(1 << 20, "").unwrap();
    let waiter = std::thread::spawn(move || writer.allocate(1, "").unwrap_err().kind());
    eventually("the writer waits", || store::history(&site.socket).unwrap().len() == 2);
    daemon.signal(Signal::TERM);
    daemon.succeeds();
    assert_eq!(waiter.join().unwrap(), ErrorKind::PeerGone);
}

#[test]
fn ls_shows_each_state_without_waiting_and_escapes_names() {
    let site = Site::new();
    let (_daemon, ls) = (site.serve(&[]), || site.command(&["ls"]).start().succeeds());
    assert!(ls().starts_with("state     EMPTY, 0 readers, 0 writers waiting\nmemory    0 allocations, 0 B of"));

    let (mut writer, name) = (site.connect(Lock::Write), "é\u{1b}[2J\u{9b}");
    let id = writer.allocate(5, name).unwrap().id;
    writer.put(name, &id, 0, b"").unwrap();
    assert!(ls().contains("RW") && ls().contains("not shown"));
    assert!(site.listing()["keys"].is_null());

    writer.commit().unwrap();
    let shown = ls();
    assert!(shown.contains("COMMITTED") && shown.contains("1 key, and no manifest") && shown.contains(&id), "{shown}");
    assert_eq!(shown.matches(r"é\u{1b}[2J\u{9b}").count(), 2, "{shown}");
    let line = site.command(&["ls", "--json"]).start().succeeds();
    assert!(line.trim_end().bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{line}");
    let listing = site.listing();
    assert_eq!([&listing["keys"][0], &listing["allocations"][0]["tag"]], [name; 2]);
    assert_eq!(store::status(&site.socket).unwrap().state, State::Committed);
}
