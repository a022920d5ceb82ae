//! The engine's warnings, on the standard error.

use std::io::{self, PipeWriter, Write};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::Signal;
use spinlane::rpc::ClientConfig;
use spinlane::{EndpointConfig, ErrorKind};
use spinlane_tests::{Driver, Node, patient};

use crate::files;
use crate::rpc::{ping, serve_with};
use crate::running::{Scene, Start};

/// Has the server at `url` warn `count` times.
fn ask_for_another_service(url: &str, count: usize) {
    let mut lane = Node::open(Driver::Caller).lane;
    let client = lane.rpc_open(&ClientConfig::new(url, "columns")).unwrap();
    for _ in 0..count {
        assert_eq!(lane.rpc_connect_blocking(client, &patient()).unwrap_err().kind(), ErrorKind::Rejected);
    }
}

/// A pipe on which the next write blocks.
fn full_pipe() -> (io::PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    fcntl_setfl(&writer, OFlags::NONBLOCK).unwrap();
    while writer.write(&[b'\n'; 4096]).is_ok() {}
    fcntl_setfl(&writer, OFlags::empty()).unwrap();
    (reader, writer)
}

#[test]
fn each_warning_is_one_line_and_none_is_lost_at_the_exit() {
    let (server, urls) = serve_with(&["o1tcp://127.0.0.1:0"], |command| command);
    ask_for_another_service(&urls[0], 2);
    server.signal(Signal::TERM);
    let (code, _, stderr) = server.finish();
    let is_explained =
        |line: &&str| line.starts_with("spinlane: an rpc client was turned away: ") && line.contains("rows");
    assert_eq!(
        (code, stderr.lines().count(), stderr.lines().filter(is_explained).count()),
        (Some(0), 2, 2),
        "{stderr}"
    );
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_a_server_nor_its_exit() {
    let (_unread, log) = full_pipe();
    let (server, urls) = serve_with(&["o1tcp://127.0.0.1:0"], |command| command.stderr(log));
    ask_for_another_service(&urls[0], 3);
    ping(&urls[0], &["--count", "1"]).succeeds();
    server.signal(Signal::TERM);
    server.succeeds();
}

#[test]
fn a_log_that_nobody_reads_does_not_hold_up_a_transfer() {
    let (scene, (_unread, log)) = (Scene::new(), full_pipe());
    files::write_sparse(&scene.input, 256 << 20);
    let (receiver, sender) = (scene.listening(scene.recv().stderr(log)), scene.send().start());
    receiver.wait_until_it_has_written(1 << 20);
    sender.signal(Signal::STOP);
    // The receiver mentions a second sender.
    let mut lane = Node::open(Driver::Caller).lane;
    let endpoint = lane.open(&EndpointConfig::new().pool_bytes(4096)).unwrap();
    assert_eq!(lane.connect_blocking(endpoint, &scene.address, &patient()).unwrap_err().kind(), ErrorKind::Full);
    sender.signal(Signal::CONT);
    sender.succeeds();
    receiver.succeeds();
}
