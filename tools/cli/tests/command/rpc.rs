//! `spinlane rpc serve` and `ping`.

use std::io::{BufRead, BufReader};
use std::process::Command;

use rustix::process::Signal;
use spinlane::rpc::{Call, ClientConfig};
use spinlane_tests::{Driver, Node, patient, unique_name};

use crate::doctor::doctor;
use crate::running::{Running, Start, spinlane};

/// Returns the URLs that it has printed.
fn serve(urls: &[&str]) -> (Running, Vec<String>) {
    serve_with(urls, |command| command)
}

pub fn serve_with(urls: &[&str], prepare: impl FnOnce(&mut Command) -> &mut Command) -> (Running, Vec<String>) {
    let mut server = prepare(spinlane(&["rpc", "serve", "--service", "rows"]).args(urls)).start();
    // One byte at a time, so that the last line stays in the pipe.
    let lines = BufReader::with_capacity(1, server.0.stdout.as_mut().unwrap()).lines().take(urls.len());
    let urls = lines.map(|line| line.unwrap().strip_prefix("serving rows at ").unwrap().to_owned()).collect();
    (server, urls)
}

pub fn ping(url: &str, options: &[&str]) -> Running {
    spinlane(&["rpc", "ping", url, "--service", "rows", "--timeout", "30"]).args(options).start()
}

#[test]
fn ping_gets_its_echoes_from_serve() {
    let (server, urls) = serve(&["o1tcp://127.0.0.1:0", &format!("O1SHM://{}", unique_name())]);
    for (url, path) in urls.iter().zip(["rpc-tcp", "host-slot"]) {
        for (size, shown) in [("0", "0 B"), ("1m", "1 MiB")] {
            let said = ping(url, &["--count", "3", "--size", size]).succeeds();
            assert!(said.starts_with(&format!("3 round trips of {shown} by {path}, every byte right")), "{said}");
        }
    }
    let (mut lane, mut reply) = (Node::open(Driver::Caller).lane, [0; 3]);
    let client = lane.rpc_open(&ClientConfig::new(&urls[0], "rows")).unwrap();
    lane.rpc_connect_blocking(client, &patient()).unwrap();
    lane.rpc_call_blocking(client, Call::new(7).part(b"any op"), &mut reply, &patient()).unwrap();
    assert_eq!(&reply, b"any");
    server.signal(Signal::TERM);
    assert_eq!(server.succeeds(), "answered 13 requests on 5 connections with 6 MiB, and had 0 errors\n");
}

#[test]
fn failures_of_serve_and_ping_name_their_cause() {
    let (server, urls) = serve(&[&format!("o1shm://{}?max_req=1K", unique_name())]);
    let url = &urls[0];
    ping(url, &["--size", "1025"]).fails_with("the server's limit is 1024");
    ping(url, &["--size", "2G"]).fails_with("the limit is 1 GiB");
    ping(url, &["--count", "0"]).fails_with("--count");
    ping("127.0.0.1:1", &[]).fails_with("use o1tcp://HOST:PORT");
    spinlane(&["rpc", "ping", url, "--service", "other"]).start().fails_with("this is the service \"rows\"");
    spinlane(&["rpc", "serve", url, "--service", "rows"]).start().fails_with("already");
    server.signal(Signal::STOP);
    let hasty = || spinlane(&["rpc", "ping", url, "--service", "rows", "--timeout", "0.05"]).start();
    hasty().fails_with("nothing answered");
    drop(server);
    ping(url, &[]).fails_with("nothing listens");
}

#[test]
#[ignore = "needs an RDMA device"]
fn ping_and_doctor_find_the_rdma_device() {
    let address = std::env::var("SOFT_ROCE_IP").unwrap();
    let (_server, urls) = serve(&[&format!("o1rdma://{address}:0")]);
    assert!(ping(&urls[0], &["--count", "3"]).succeeds().contains("by rpc-rdma,"));
    let report = doctor().start().succeeds();
    assert!(report.lines().any(|line| line.contains("GID") && line.contains(&address)), "{report}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn ping_echoes_gpu_memory() {
    let (_server, urls) = serve(&["o1tcp://127.0.0.1:0"]);
    assert!(
        ping(&urls[0], &["--device", "cuda:0", "--size", "1M", "--count", "9"]).succeeds().contains("every byte right")
    );
}
