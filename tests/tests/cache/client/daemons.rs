//! Daemons that are absent, stopped, killed and replaced.

use spinlane::{ErrorKind, Options};
use spinlane_tests::{
    Child, Driver, PATIENCE, eventually, hasty, isolated, on_both_drivers, patient, procfs, unique_socket,
};

use super::fixtures::*;

on_both_drivers!(a_client_misses_until_a_daemon_comes, a_stopped_daemon_costs_a_timeout_and_then_misses);

fn a_client_misses_until_a_daemon_comes(driver: Driver) {
    let socket = unique_socket();
    let mut user = User::at(&socket, driver, 1);
    let error = user.client.wait_ready(None).unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("cache serve"), "{error}");
    assert_eq!([user.store(0..1).unwrap_err(), user.load(0..1).unwrap_err()], [ErrorKind::Unreachable; 2]);
    assert_eq!(user.lookup(0..1), 0);

    let mut daemon = Daemon::ready(Daemon::spawn(&socket, CAPACITY_BYTES), socket);
    eventually("the client has dialled by itself", || user.client.is_ready());
    user.store(0..1).unwrap();

    daemon.process.stop();
    user.start_load(1, 0..1, &Options::new());
    user.node.catch_up();
    daemon.process.kill();
    assert!(matches!(user.outcome(1), Err(ErrorKind::PeerGone | ErrorKind::Unreachable)));
    assert_eq!((user.lookup(0..1), user.load(0..1).unwrap_err()), (0, ErrorKind::Unreachable));
}

fn a_stopped_daemon_costs_a_timeout_and_then_misses(driver: Driver) {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let mut user = User::new(&daemon, driver, 1);
    user.store(0..4).unwrap();
    daemon.process.stop();
    user.start_store(1, 4..8, &Options::new());
    user.start_load(2, 0..4, &hasty());
    assert_eq!([2, 1].map(|token| user.outcome(token).unwrap_err()), [ErrorKind::TimedOut, ErrorKind::Unreachable]);
    assert_eq!((user.lookup(0..4), user.load(0..4).unwrap_err()), (0, ErrorKind::Unreachable));
    assert!(user.client.wait_ready(None).unwrap_err().to_string().contains("does not answer"));

    daemon.process.resume();
    eventually("the daemon answers again", || user.lookup(0..8) == 4);
    user.load(0..4).unwrap();
    daemon.assert_nothing_leaked();
}

#[test]
fn a_stopped_daemon_is_noticed_without_any_timeout() {
    let daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, scheduler, closer] = [1, 2, 3].map(|seed| User::new(&daemon, Driver::Caller, seed));
    [&writer, &scheduler, &closer].into_iter().for_each(User::await_ready);
    writer.store(0..4).unwrap();
    daemon.process.stop();
    closer.client.close();
    // These are more than the socket takes.
    (0..5000).for_each(|_| assert!(scheduler.lookup(0..1) <= 1));
    let mut newcomer = User::new(&daemon, Driver::Caller, 4);
    for user in [&mut writer, &mut newcomer] {
        user.start_load(1, 0..4, &Options::new());
        assert_eq!(user.outcome(1).unwrap_err(), ErrorKind::Unreachable);
    }
    eventually("the scheduler misses", || scheduler.lookup(0..4) == 0);
    daemon.process.resume();
    eventually("all hit again", || [&writer, &scheduler, &newcomer].iter().all(|user| user.lookup(0..4) == 4));
}

#[test]
fn the_next_daemon_adopts_the_arena_and_the_client_keeps_its_mapping() {
    isolated((), |_, ()| {
        let mut daemon = Daemon::start(CAPACITY_BYTES);
        let [mut writer, mut reader] = [1, 2].map(|seed| User::new(&daemon, Driver::Caller, seed));
        writer.store(0..8).unwrap();
        reader.await_ready();
        let pin_threads = || Vec::from_iter(procfs::threads().into_iter().filter(|(_, name)| name == "spinlane-pin"));
        eventually("both threads have their names", || pin_threads().len() == 2);
        let before = pin_threads();
        for start in [0, 4] {
            daemon.restart(CAPACITY_BYTES);
            [&writer, &reader].into_iter().for_each(User::await_ready);
            reader.load(start..start + 4).unwrap();
            reader.expect(&writer, start..start + 4);
        }
        assert_eq!(pin_threads(), before);
    });
}

#[test]
fn a_load_whose_slots_the_next_daemon_gave_away_fails() {
    let mut daemon = Daemon::start(CAPACITY_BYTES);
    let [mut writer, mut reader] = [1, 2].map(|seed| User::new(&daemon, Driver::Caller, seed));
    writer.store(0..4).unwrap();
    reader.start_load(1, 0..4, &patient());
    reader.begin_copy();
    daemon.restart(CAPACITY_BYTES);
    writer.await_ready();
    daemon.assert_nothing_leaked();
    assert_eq!(reader.outcome(1).unwrap_err(), ErrorKind::PeerGone);
}

#[test]
fn a_store_that_outlives_its_daemon_harms_no_entry_and_gives_its_slots_up() {
    let mut daemon = Daemon::start(CAPACITY_BYTES);
    let [mut late, mut writer, mut reader] = [1, 2, 3].map(|seed| User::new(&daemon, Driver::Caller, seed));
    late.start_store(1, 100..108, &patient());
    late.begin_copy();
    daemon.restart(CAPACITY_BYTES);
    [&late, &writer, &reader].into_iter().for_each(User::await_ready);
    (0..SLOTS).for_each(|number| drop(writer.store(number..number + 1).unwrap()));
    assert_eq!((late.outcome(1).unwrap_err(), late.lookup(100..108)), (ErrorKind::PeerGone, 0));

    let kept = Vec::from_iter((0..SLOTS).filter(|&number| writer.lookup(number..number + 1) == 1));
    assert_eq!(kept.len(), SLOTS as usize - 8);
    for number in kept {
        reader.load(number..number + 1).unwrap();
        reader.expect(&writer, number..number + 1);
    }
    daemon.assert_nothing_leaked();
}

#[test]
fn slots_are_given_up_again_if_the_daemon_dies_before_it_hears_of_that() {
    let mut daemon = Daemon::start(CAPACITY_BYTES);
    let mut late = User::new(&daemon, Driver::Caller, 1);
    late.start_store(1, 0..8, &patient());
    late.begin_copy();
    daemon.restart(CAPACITY_BYTES);
    late.await_ready();
    daemon.process.stop();
    assert_eq!(late.outcome(1).unwrap_err(), ErrorKind::PeerGone);
    // The client's thread has taken a turn once each of these returns.
    (0..2).for_each(|_| drop(late.client.wait_ready(Some(PATIENCE))));
    daemon.restart(CAPACITY_BYTES);
    late.await_ready();
    daemon.assert_nothing_leaked();
}

#[test]
fn a_client_that_comes_too_late_maps_the_new_arena() {
    let mut daemon = Daemon::start(CAPACITY_BYTES);
    let mut late = Child::spawn(daemon.socket.clone(), |parent, socket| {
        let [mut user, writer] = [1, 2].map(|seed| User::at(&socket, Driver::Caller, seed));
        writer.client.close();
        user.store(0..4).unwrap();
        let mappings = || procfs::mappings(std::process::id(), "spinlane-cache").len();
        let before = mappings();
        parent.tell(());
        parent.hear::<()>();
        eventually("the new daemon's entries are there", || user.lookup(4..8) == 4);
        user.load(4..8).unwrap();
        user.expect(&writer, 4..8);
        eventually("the old arena is unmapped", || mappings() == before);
    });
    late.hear::<()>();
    late.stop();
    daemon.restart(CAPACITY_BYTES);
    let mut writer = User::new(&daemon, Driver::Caller, 2);
    writer.await_ready();
    writer.store(4..8).unwrap();
    late.resume();
    late.tell(());
    late.finish();
}
