//! The whole lock table.

use rmpv::Value::Nil;
use spinlane::ErrorKind;
use spinlane::store::{Client, ClientConfig, Lock, State};
use spinlane_tests::assert_refused;

use crate::fixtures::*;
use crate::raw::*;

/// A daemon in `state`, and who holds it there.
fn daemon_in(state: State, settings: Settings) -> (Daemon, Option<Raw>) {
    let daemon = Daemon::with(settings);
    if matches!(state, State::Committed | State::Reading) {
        daemon.commit(1, 100);
    }
    let holder = match state {
        State::Writing => Some(Raw::holding(&daemon, "rw")),
        State::Reading => Some(Raw::holding(&daemon, "ro")),
        _ => None,
    };
    assert_eq!(daemon.status().state, state);
    (daemon, holder)
}

#[test]
fn each_state_admits_whom_the_table_says() {
    let table = [
        (false, State::Empty, [Some("rw"), None, Some("rw")]),
        (false, State::Writing, [None, None, None]),
        (false, State::Committed, [Some("rw"), Some("ro"), Some("ro")]),
        (false, State::Reading, [None, Some("ro"), Some("ro")]),
        (true, State::Empty, [Some("rw"), None, Some("rw")]),
        (true, State::Writing, [None, None, None]),
        (true, State::Committed, [Some("rw"), Some("ro"), Some("ro")]),
        (true, State::Reading, [Some("rw"), Some("ro"), Some("ro")]),
    ];
    for (keep_last_commit, state, grants) in table {
        for (asked, granted) in ["rw", "ro", "rw_or_ro"].into_iter().zip(grants) {
            let (daemon, _holder) = daemon_in(state, Settings { keep_last_commit, ..HOST });
            let mut client = Raw::asking(&daemon, asked, 5.into());
            let was_committed = matches!(state, State::Committed | State::Reading);
            let committed = was_committed && (keep_last_commit || granted != Some("rw"));
            let expected = [
                ("success", granted.is_some().into()),
                ("committed", committed.into()),
                ("granted_lock_type", granted.map_or(Nil, Into::into)),
            ];
            assert_response(&client.receive().0, "handshake", &expected);
            let status = daemon.status();
            let after = granted.map_or(state, |lock| if lock == "rw" { State::Writing } else { State::Reading });
            assert_eq!((status.state, status.waiting_writers), (after, 0), "{asked} in {state}");
            if granted.is_none() {
                client.is_closed();
            }
        }
    }
}

#[test]
fn those_behind_a_writer_get_its_outcome() {
    for commits in [true, false] {
        let (daemon, writer) = daemon_in(State::Writing, HOST);
        let [mut reader, mut first, mut second] =
            ["ro", "rw_or_ro", "rw_or_ro"].map(|lock| Raw::asking(&daemon, lock, Nil));
        [&reader, &first, &second].iter().for_each(|client| client.is_waiting(&daemon));
        if commits {
            writer.unwrap().commit();
            first.is_granted("ro");
        } else {
            drop(writer);
            first.is_granted("rw");
            [&reader, &second].iter().for_each(|client| client.is_waiting(&daemon));
            first.commit();
        }
        reader.is_granted("ro");
        second.is_granted("ro");
    }
}

#[test]
fn a_waiting_writer_holds_back_new_readers_and_enters_after_the_last() {
    let (daemon, first) = daemon_in(State::Reading, HOST);
    let mut second = Raw::holding(&daemon, "ro");
    let mut writer = Raw::asking(&daemon, "rw", Nil);
    let mut late = ["ro", "rw_or_ro"].map(|lock| Raw::asking(&daemon, lock, Nil));
    drop(first);
    [&writer, &late[0], &late[1]].iter().for_each(|client| client.is_waiting(&daemon));
    let state = |name: &str, has_writer: bool, readers: u64, writers: u64, is_committed: bool| {
        [
            ("state", name.into()),
            ("has_rw_session", has_writer.into()),
            ("ro_session_count", readers.into()),
            ("waiting_writers", writers.into()),
            ("committed", is_committed.into()),
            ("is_ready", is_committed.into()),
        ]
    };
    second.expect("get_lock_state", &[], &state("RO", false, 1, 1, true));
    drop(second);
    writer.is_granted("rw");
    writer.expect("get_lock_state", &[], &state("RW", true, 0, 0, false));
    writer.expect("get_allocation_state", &[], &[("allocation_count", 0.into())]);
    writer.commit();
    late.iter_mut().for_each(|reader| reader.is_granted("ro"));
    drop(late);
    daemon.await_state(State::Committed);
}

#[test]
fn a_writer_that_stops_waiting_lets_the_readers_behind_it_in() {
    for times_out in [true, false] {
        let (daemon, _holder) = daemon_in(State::Reading, HOST);
        let writer = Raw::asking(&daemon, "rw", if times_out { 50.into() } else { Nil });
        let mut reader = Raw::asking(&daemon, "ro", Nil);
        let _kept = times_out.then_some(writer);
        reader.is_granted("ro");
        assert_eq!((daemon.status().waiting_writers, daemon.status().allocation_count), (0, 1));
    }
}

#[test]
fn writers_enter_one_at_a_time_in_order() {
    let (daemon, holder) = daemon_in(State::Writing, HOST);
    let [mut second, mut third] = ["rw"; 2].map(|lock| Raw::asking(&daemon, lock, u64::MAX.into()));
    assert_eq!(daemon.status().waiting_writers, 2);
    drop(holder);
    second.is_granted("rw");
    third.is_waiting(&daemon);
    second.commit();
    third.is_granted("rw");
}

#[test]
fn a_time_out_says_what_was_in_the_way() {
    for (state, lock, cause) in [
        (State::Empty, Lock::Read, "nothing is committed"),
        (State::Writing, Lock::WriteIfEmpty, "a writer holds it"),
        (State::Reading, Lock::Write, "readers"),
    ] {
        let (daemon, _holder) = daemon_in(state, HOST);
        let config = ClientConfig::new().lock(lock).timeout(std::time::Duration::from_micros(1));
        assert_refused(Client::connect(&daemon.socket, &config), ErrorKind::TimedOut, cause);
    }
}
