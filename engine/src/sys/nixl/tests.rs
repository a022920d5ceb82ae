//! These need the real library: `SPINLANE_NIXL_LIB=$(tools/install-nixl)`.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use super::{Agent, MemorySite};
use crate::error::{ErrorKind, Result};

fn agent_with(name: &CStr, backend: &str, key: &str, value: &str) -> Result<Agent> {
    Agent::new(name, backend, &[(key.into(), value.into())], None)
}

fn agent(name: &CStr) -> Agent {
    agent_with(name, "ucx", "UCX_NET_DEVICES", "lo").unwrap()
}

fn register(agent: &mut Agent, bytes: Vec<u8>) -> usize {
    let bytes = bytes.leak();
    // SAFETY: the memory is never freed.
    unsafe { agent.register(bytes.as_mut_ptr() as usize, bytes.len(), MemorySite::HOST) }.unwrap();
    bytes.as_mut_ptr() as usize
}

fn introduce(agent: &mut Agent, other: &mut Agent) -> CString {
    agent.load(&other.metadata().unwrap()).unwrap()
}

fn until(mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < Duration::from_secs(30));
    }
}

#[test]
fn a_read_moves_its_runs_and_dies_with_the_metadata() {
    let (mut owner, mut reader) = (agent(c"owner"), agent(c"reader"));
    introduce(&mut reader, &mut owner);
    let (from, to) = (register(&mut owner, (0..=255).collect()), register(&mut reader, vec![0; 6]));
    let runs = [[from + 200, to, 2], [from + 7, to + 3, 3]];
    assert_eq!(
        reader.prepare_read(c"owner", MemorySite::HOST, MemorySite::HOST, &runs).unwrap_err(),
        ErrorKind::Protocol
    );
    assert_eq!(introduce(&mut reader, &mut owner), c"owner");
    for outside in [[from + 255, to, 2], [from, to + 5, 2], [from + 1, to + 1, usize::MAX]] {
        assert_eq!(
            reader.prepare_read(c"owner", MemorySite::HOST, MemorySite::HOST, &[outside]).unwrap_err(),
            ErrorKind::Protocol
        );
    }

    let request = reader.prepare_read(c"owner", MemorySite::HOST, MemorySite::HOST, &runs).unwrap();
    // SAFETY: the destination is read only once the request is done.
    unsafe {
        reader.post(&request).unwrap();
        until(|| {
            owner.take_notifications(|_| panic!("nothing was sent"));
            reader.is_done(&request).unwrap()
        });
        assert_eq!(*(to as *const [u8; 6]), [200, 201, 0, 7, 8, 9]);
        reader.forget(c"owner");
        introduce(&mut reader, &mut owner);
        assert_eq!(reader.post(&request), Err(ErrorKind::PeerGone));
    }
    reader.release(request);
}

#[test]
fn notifications_arrive_whole_once_and_in_order() {
    let (mut sender, mut receiver) = (agent(c"sender"), agent(c"receiver"));
    assert_eq!(sender.notify(c"receiver", b"early"), Err(ErrorKind::PeerGone));
    introduce(&mut sender, &mut receiver);
    let sent: Vec<Vec<u8>> = (1..300).map(|len| (0..len * 7).map(|byte| byte as u8).collect()).collect();
    sent.iter().for_each(|bytes| sender.notify(c"receiver", bytes).unwrap());
    let mut received = Vec::new();
    until(|| {
        sender.take_notifications(|_| panic!("nothing was sent this way"));
        receiver.take_notifications(|bytes| received.push(bytes.to_vec()));
        received.len() >= sent.len()
    });
    assert!(received == sent);
}

#[test]
fn an_owner_outlives_readers_that_vanish_over_tcp() {
    let over_tcp = |name| agent_with(name, "UCX", "engine_config", "NET_DEVICES=lo,TLS=tcp").unwrap();
    let mut owner = over_tcp(c"owner");
    let from = register(&mut owner, vec![7; 1 << 20]);
    for _ in 0..3 {
        let mut reader = over_tcp(c"reader");
        introduce(&mut reader, &mut owner);
        let to = register(&mut reader, vec![0; 1 << 20]);
        let request =
            reader.prepare_read(c"owner", MemorySite::HOST, MemorySite::HOST, &[[from, to, 1 << 20]]).unwrap();
        // SAFETY: the destination is never freed or read.
        unsafe {
            reader.post(&request).unwrap();
            until(|| {
                owner.take_notifications(|_| {});
                reader.is_done(&request).unwrap()
            });
            assert_eq!(reader.post(&request), Ok(false));
        }
        drop(reader);
        // Unprotected, UCX aborts here.
        owner.take_notifications(|_| {});
    }
}

#[test]
fn bad_settings_and_metadata_are_refused_by_name() {
    let refusal = |backend, key, value| agent_with(c"refused", backend, key, value).unwrap_err().to_string();
    assert!(refusal("UXC", "num_workers", "1").contains("UCX"));
    assert!(refusal("UCX", "workers", "1").contains("num_workers"));
    assert!(refusal("UCX", "UCX_TLS", "tcp,self").contains("environment"));
    assert!(refusal("UCX", "ucx_error_handling_mode", "never").contains("never"));
    let mut agent = agent(c"loader");
    for metadata in [&b""[..], b"not metadata"] {
        assert!(agent.load(metadata).unwrap_err().to_string().contains("damaged"));
    }
}

#[test]
fn ucx_leaves_no_signal_handler() {
    let _agent = agent(c"guest");
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
    let caught = u64::from_str_radix(caught.trim(), 16).unwrap();
    for signal in [libc::SIGHUP, libc::SIGILL, libc::SIGFPE] {
        assert_eq!(caught >> (signal - 1) & 1, 0, "signal {signal}");
    }
}

/// When this fails, UCX has mended the fault, and its version can do without that part of the patch.
#[test]
fn without_the_patch_this_ucx_aborts() {
    let mut test = std::process::Command::new("sh");
    test.args(["-c", r#"ulimit -c 0; exec "$0" an_owner_outlives_readers"#]).arg(std::env::current_exe().unwrap());
    let output = test.env("SPINLANE_PATCH_UCX", "off").output().unwrap();
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&output.status), Some(libc::SIGABRT), "{output:?}");
}
