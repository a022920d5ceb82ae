//! Sealed layouts, which let a KV cache outlive its worker.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rmpv::Value::{self, Nil};
use spinlane::store::{Lock, State};

use crate::fixtures::*;
use crate::raw::*;

/// A client that has sealed one allocation and its key `cache`, with the allocation's id and the hash.
fn seal(daemon: &Daemon) -> (Raw, Value, Value) {
    let mut writer = Raw::asking(daemon, "rw_data_or_rw", Nil);
    writer.is_granted("rw");
    let id = writer.allocate(1);
    writer.call("metadata_put", &put_fields("cache", &id, 0, b""));
    let sealed = writer.call("commit_layout", &[]);
    let hash = sealed["memory_layout_hash"].clone();
    let expected =
        [("success", true.into()), ("memory_layout_hash", hash.clone()), ("granted_lock_type", "rw_data".into())];
    assert_response(&sealed, "commit_layout", &expected);
    (writer, id, hash)
}

fn memory_of(client: &mut Raw, id: &Value) -> File {
    client.send(&request("export_allocation", &[("allocation_id", id.clone())]));
    client.receive().1.remove(0).into()
}

#[test]
fn a_successor_gets_the_same_writable_memory() {
    let daemon = Daemon::with(HOST);
    let (mut holder, id, hash) = seal(&daemon);
    for generation in 1..=2 {
        memory_of(&mut holder, &id).write_all_at(&[generation], 0).unwrap();
        let mut successor = Raw::asking(&daemon, "rw_data_or_rw", Nil);
        successor.is_waiting(&daemon);
        let state = [
            ("state", "RW".into()),
            ("has_rw_session", true.into()),
            ("ro_session_count", 0.into()),
            ("waiting_writers", 1.into()),
            ("committed", false.into()),
            ("is_ready", false.into()),
            ("layout_committed", true.into()),
        ];
        holder.expect("get_lock_state", &[], &state);
        drop(holder);
        successor.is_granted("rw_data");
        successor.expect("get_memory_layout_hash", &[], &[("memory_layout_hash", hash.clone())]);
        assert_eq!(successor.call("metadata_get", &[("key", "cache".into())])["allocation_id"], id);
        let mut byte = [0];
        memory_of(&mut successor, &id).read_exact_at(&mut byte, 0).unwrap();
        assert_eq!(byte, [generation]);
        holder = successor;
    }
    drop(holder);
    daemon.await_state(State::Sealed);
    let status = daemon.status();
    assert_eq!((status.allocation_count, status.layout_hash.as_deref()), (1, hash.as_str()));
    assert_eq!(daemon.events(), ["rw_connected"; 3]);
}

#[test]
fn a_sealed_layout_cannot_change_and_has_the_hash_that_a_commit_would() {
    let daemon = Daemon::with(HOST);
    let (mut holder, id, hash) = seal(&daemon);
    let fields = [&put_fields("cache", &id, 0, b"new")[..], &[("size", 1.into())]].concat();
    for name in ["allocate", "free_allocation", "metadata_put", "metadata_delete", "commit", "commit_layout"] {
        holder.is_refused(name, &fields, "the layout is sealed");
    }
    holder.expect("get_allocation_state", &[], &[("allocation_count", 1.into())]);
    drop(holder);

    let mut writer = Raw::holding(&daemon, "rw");
    assert_eq!(writer.call("get_lock_state", &[])["layout_committed"], false.into());
    let id = writer.allocate(1);
    writer.call("metadata_put", &put_fields("cache", &id, 0, b""));
    writer.commit();
    let mut reader = Raw::holding(&daemon, "ro");
    reader.expect("get_memory_layout_hash", &[], &[("memory_layout_hash", hash)]);
    reader.is_refused("commit_layout", &[], "only the writer");
    assert_eq!(Raw::open(&daemon).call("get_runtime_state", &[])["layout_committed"], true.into());
}

#[test]
fn readers_wait_at_a_sealed_layout_and_other_writers_replace_it() {
    for (keep_last_commit, lock) in [(false, "rw"), (false, "rw_or_ro"), (true, "rw")] {
        let daemon = Daemon::with(Settings { keep_last_commit, ..HOST });
        daemon.commit(1, 100);
        drop(seal(&daemon));
        daemon.await_state(State::Sealed);
        assert_eq!(Raw::open(&daemon).call("get_runtime_state", &[])["state"], "LAYOUT_COMMITTED".into());
        let mut reader = Raw::asking(&daemon, "ro", Nil);
        reader.is_waiting(&daemon);
        let mut writer = Raw::asking(&daemon, lock, Nil);
        writer.is_granted("rw");
        assert_eq!(daemon.status().allocation_count, 0);
        writer.commit();
        reader.is_granted("ro");
    }
}

#[test]
fn asking_for_a_sealed_layout_waits_for_readers_as_a_writer_does() {
    let daemon = Daemon::with(HOST);
    daemon.commit(1, 100);
    let reader = daemon.connect(Lock::Read);
    let mut writer = Raw::asking(&daemon, "rw_data_or_rw", Nil);
    let late_reader = Raw::asking(&daemon, "ro", Nil);
    [&writer, &late_reader].iter().for_each(|client| client.is_waiting(&daemon));
    drop(reader);
    writer.is_granted("rw");
    // Until it seals, its leaving clears the store.
    writer.allocate(1);
    drop(writer);
    daemon.await_state(State::Empty);
    Raw::open(&daemon).is_refused("handshake", &[("lock_type", "rw_data".into())], "unknown variant");
}
