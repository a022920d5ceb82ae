//! A faulty client harms only itself, and other users stay out.

use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;

use rmpv::Value::Nil;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use spinlane::store::{self, Client, ClientConfig, Lock, Server, ServerConfig, State};
use spinlane::{Device, ErrorKind};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::raw::*;

#[test]
fn a_bad_request_gets_an_error_and_changes_nothing() {
    let (daemon, page) = (Daemon::on(Device::Cpu), rustix::param::page_size() as u64);
    let mut writer = Raw::open(&daemon);
    writer.is_refused("metadata_list", &[], "before the handshake");
    writer.is_refused("handshake", &[("lock_type", "all".into())], "unknown variant");
    writer.send(&request("handshake", &[("lock_type", "rw".into())]));
    writer.is_granted("rw");
    let id = writer.allocate(1);
    writer.call("metadata_put", &put_fields("kept", &id, 0, b"old"));

    for (size, cause) in
        [(0.into(), "more than zero"), ((-1).into(), "-1"), ("1".into(), "malformed"), (Nil, "malformed")]
    {
        writer.is_refused("allocate", &[("size", size)], cause);
    }
    writer.is_refused("allocate", &[], "missing field");
    writer.is_refused("allocate", &[("size", u64::MAX.into())], "can never fit");
    writer.is_refused("allocate", &[("size", 1.into()), ("tag", "t".repeat(256).into())], "limit is 255");
    writer.is_refused("metadata_put", &put_fields("kept", &id, page, b""), "outside the allocation");
    writer.is_refused("metadata_put", &put_fields("kept", &"nobody".into(), 0, b""), "unknown allocation");
    writer.is_refused("metadata_put", &put_fields(&"k".repeat(4097), &id, 0, b""), "limit is 4096");
    for name in ["get_allocation", "export_allocation"] {
        writer.is_refused(name, &[("allocation_id", "\u{1b}[2J".into())], r#"unknown allocation "\u{1b}[2J""#);
    }
    writer.is_refused("defragment", &[], "unknown request");
    for name in ["handshake", "get_runtime_state", "get_event_history"] {
        writer.is_refused(name, &[("lock_type", "ro".into())], "first message");
    }
    writer.commit();

    let mut reader = Raw::holding(&daemon, "ro");
    let fields = [&put_fields("kept", &id, 0, b"new")[..], &[("size", 1.into())]].concat();
    for name in ["allocate", "free_allocation", "metadata_put", "metadata_delete", "commit"] {
        reader.is_refused(name, &fields, "only the writer");
    }
    assert_eq!(reader.call("metadata_get", &fields)["value"], b"old"[..].into());
    assert_eq!(daemon.status().allocation_count, 1);
}

#[test]
fn refusals_have_the_words_that_dynamos_tests_match() {
    let daemon = Daemon::on(Device::Cpu);
    let mut writer = Raw::holding(&daemon, "rw");
    let id = writer.allocate(1);
    writer.is_refused("metadata_put", &put_fields("k", &id, MIB as u64, b""), "out of range");
    writer.is_refused("get_allocation", &[("allocation_id", "none".into())], "Unknown allocation");
    writer.commit();
    Raw::holding(&daemon, "ro").is_refused("allocate", &[("size", 1.into())], "not allowed for RO session");
}

#[test]
fn an_undecodable_or_oversize_frame_closes_that_connection_alone() {
    let daemon = Daemon::on(Device::Cpu);
    let idle = daemon.descriptor_count();
    daemon.commit(1, 100);
    let mut bystander = daemon.connect(Lock::Read);
    let oversize = ((64 << 20) + 1u32).to_be_bytes().into();
    let cut_short = framed(&request("get_lock_state", &[])[4..20]);
    for bytes in [oversize, b"GET / HTTP/1.1\r\n".into(), framed(b""), framed(b"\xc1"), framed(b"\x80"), cut_short] {
        for mut client in [Raw::open(&daemon), Raw::holding(&daemon, "ro")] {
            client.send(&bytes);
            client.is_closed();
        }
        assert_eq!((bystander.keys("").unwrap().len(), daemon.status().readers), (1, 1));
    }
    drop(bystander);
    let mut writer = Raw::holding(&daemon, "rw");
    writer.allocate(1);
    writer.send(&framed(b"\xc1"));
    daemon.await_state(State::Empty);
    daemon.await_descriptor_count(idle);
}

#[test]
fn the_largest_request_passes_and_the_client_refuses_a_larger() {
    let daemon = Daemon::on(Device::Cpu);
    let mut writer = daemon.connect(Lock::Write);
    let id = writer.allocate(1, "").unwrap().id;
    let overhead = request("metadata_put", &put_fields("k", &id.as_str().into(), 0, &[0; MIB])).len() - 4 - MIB;
    let value = payload(1, 64 * MIB - overhead + 1);
    assert_refused(writer.put("k", &id, 0, &value), ErrorKind::TooLarge, "limit is 67108864");
    writer.put("k", &id, 0, &value[1..]).unwrap();
    assert!(writer.get("k").unwrap().unwrap().value == value[1..]);
}

#[test]
fn a_client_that_does_not_read_delays_nobody_and_leaks_nothing() {
    let daemon = Daemon::on(Device::Cpu);
    let idle = daemon.descriptor_count();
    daemon.commit(1, LEN);
    let mut deaf = Raw::holding(&daemon, "ro");
    let id = deaf.call("metadata_get", &[("key", "data".into())])["allocation_id"].clone();
    let export = request("export_allocation", &[("allocation_id", id)]);
    deaf.0.set_nonblocking(true).unwrap();
    while deaf.0.write(&export.repeat(50)).is_ok_and(|len| len == 50 * export.len()) {}
    let mut silent = Raw::open(&daemon);
    silent.send(&export[..9]);

    assert_holds(&map_data(&mut daemon.connect(Lock::Read)), 1, LEN);
    deaf.0.set_nonblocking(false).unwrap();
    (0..1000).for_each(|_| assert_eq!(deaf.receive().1.len(), 1));
    drop((deaf, silent));
    daemon.await_descriptor_count(idle + 1);
}

#[test]
fn descriptors_that_a_client_sends_are_closed() {
    let daemon = Daemon::on(Device::Cpu);
    let idle = daemon.descriptor_count();
    let (mut client, file) = (Raw::holding(&daemon, "rw"), std::fs::File::open("/dev/null").unwrap());
    let (fds, mut space) = ([file.as_fd(); 3], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
    let frame = request("get_allocation_state", &[]);
    rustix::net::sendmsg(&client.0, &[IoSlice::new(&frame)], &mut control, SendFlags::empty()).unwrap();
    assert_eq!(client.receive().0["allocation_count"], 0.into());
    assert_eq!(daemon.descriptor_count(), idle + 1);
}

#[test]
fn a_daemon_short_of_descriptors_says_so_and_recovers() {
    let daemon = Daemon::with(Settings { max_descriptors: 64, ..HOST });
    let mut writer = daemon.connect(Lock::Write);
    write(&mut writer, 1, LEN);
    let error = (0..64).find_map(|_| writer.allocate(1, "").err()).unwrap();
    assert_refused(Err::<(), _>(error), ErrorKind::Full, "ulimit -n");
    writer.commit().unwrap();
    let crowd: Vec<_> = (0..64).map(|_| Raw::open(&daemon)).collect();
    let last = format!("/proc/{}/fd/63", daemon.process.id());
    eventually("the daemon has used its last descriptor", || std::fs::symlink_metadata(&last).is_ok());
    drop(crowd);
    assert_holds(&map_data(&mut daemon.connect(Lock::Read)), 1, LEN);
}

#[test]
fn a_client_short_of_descriptors_says_so_and_keeps_its_lock() {
    let daemon = Daemon::on(Device::Cpu);
    isolated(daemon.socket.clone(), |_, socket| {
        assert_refused(without_descriptors(|| store::status(&socket)), ErrorKind::System, "ulimit -n");
        let mut writer = connect(&socket, Lock::Write);
        let _written = write(&mut writer, 1, LEN);
        let id = writer.allocate(1, "").unwrap().id;
        assert_refused(without_descriptors(|| writer.map(&id)), ErrorKind::System, "ulimit -n");
        writer.map(&id).unwrap();
        writer.commit().unwrap();
    });
    assert_holds(&map_data(&mut daemon.connect(Lock::Read)), 1, LEN);
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let mut daemon = Daemon::on(Device::Cpu);
    let bind = |path: &str| Server::bind(path, &ServerConfig::new());
    assert_refused(bind(&daemon.socket), ErrorKind::AddressInUse, "another process listens");
    assert_eq!(daemon.status().state, State::Empty);
    daemon.process.kill();
    assert_refused(store::status(&daemon.socket), ErrorKind::Unreachable, "no store listens");
    drop(bind(&daemon.socket).unwrap());

    std::fs::File::create_new(&daemon.socket).unwrap().write_all(b"precious").unwrap();
    assert_refused(bind(&daemon.socket), ErrorKind::AddressInUse, "not a socket");
    assert_eq!(std::fs::read(&daemon.socket).unwrap(), b"precious");
    for path in ["", &"x".repeat(108)] {
        assert_refused(bind(path), ErrorKind::InvalidArgument, "107 bytes");
    }
}

#[test]
#[ignore = "needs root"]
fn other_users_need_to_be_allowed() {
    let visit = |daemon: &Daemon, user: u32, cause: &str| {
        isolated((daemon.socket.clone(), user, cause.to_owned()), |_, (socket, user, cause)| {
            become_user(user);
            let reader = Client::connect(&socket, &ClientConfig::new());
            match cause.as_str() {
                "" => assert_holds(&map_data(&mut reader.unwrap()), 1, LEN),
                cause => assert_refused(reader, ErrorKind::PermissionDenied, cause),
            }
        });
    };
    let private = Daemon::on(Device::Cpu);
    private.commit(1, LEN);
    visit(&private, 1001, "may not open");
    std::fs::set_permissions(&private.socket, PermissionsExt::from_mode(0o666)).unwrap();
    visit(&private, 1001, "does not admit user 1001");

    let shared = Daemon::with(Settings { allowed_user: 1001, ..HOST });
    shared.commit(1, LEN);
    visit(&shared, 1002, "does not admit user 1002");
    visit(&shared, 1001, "");
}

#[test]
#[ignore = "needs root"]
fn another_unmapped_user_is_not_taken_for_the_daemons_own() {
    let socket = unique_socket();
    let mut process = Child::spawn(socket.clone(), |parent, socket| {
        become_nobody_in_a_namespace(61_001);
        let server = Server::bind(socket, &ServerConfig::new()).unwrap();
        parent.tell(());
        server.run(std::io::stdin(), |_| {}).unwrap();
    });
    process.hear::<()>();
    let daemon = Daemon { socket, process };
    std::fs::set_permissions(&daemon.socket, PermissionsExt::from_mode(0o666)).unwrap();
    isolated(daemon.socket.clone(), |_, socket| {
        become_nobody_in_a_namespace(61_002);
        assert_refused(store::status(socket), ErrorKind::PermissionDenied, "any unmapped user");
    });
    isolated(daemon.socket.clone(), |_, socket| {
        become_nobody_in_a_namespace(61_001);
        assert_eq!(store::status(socket).unwrap().state, State::Empty);
    });
}
