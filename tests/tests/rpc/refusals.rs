//! What is refused says why, and changes nothing.

use spinlane::rpc::{Backend, Call, ClientConfig, ServerConfig};
use spinlane::{Buffer, Engine, ErrorKind, Path};
use spinlane_tests::*;

use crate::fixtures::*;

on_every_backend!(
    a_bad_call_is_refused_and_keeps_the_connection,
    a_handshake_that_fails_names_its_cause,
    a_client_over_the_connection_limit_is_turned_away,
    a_client_that_is_closed_or_not_connected_says_so,
    memory_stays_registered_while_a_call_needs_it,
);

fn a_bad_call_is_refused_and_keeps_the_connection(case: Case) {
    let (service, mut caller) = case.pair();
    let (long, client, new) = (vec![0; LIMIT], caller.client, || Call::new(COPY));
    let mut refuses = |call: &Call<'_>, path: Path, kind, words| {
        let buffer = Buffer::from(vec![0; LIMIT + 1]);
        let result = caller.lane.rpc_call(1, client, call, buffer, &patient().path(path));
        assert_refused(result.map_err(Into::into), kind, words);
    };
    let (path, invalid) = (case.path(false), ErrorKind::InvalidArgument);
    refuses(new().part(&long).part(b"1"), path, ErrorKind::TooLarge, "max_request_bytes is 100000");
    refuses(new().reply_in(0..LIMIT + 1), path, ErrorKind::TooLarge, "max_reply_bytes is 100000");
    refuses(new().part_in(LIMIT..LIMIT + 2), path, invalid, "the buffer's length");
    refuses(new().reply_in(usize::MAX - 1..usize::MAX), path, invalid, "the buffer's length");
    let (mut parts, mut ranges) = (new(), new());
    for _ in 0..17 {
        parts.part(b"1");
        ranges.reply_in(0..1);
    }
    refuses(&parts, path, invalid, "16 parts");
    refuses(&ranges, path, invalid, "16 ranges");
    refuses(new().part_in_place(1), path, invalid, "payload area");
    refuses(&new(), Path::Inline, ErrorKind::PathUnavailable, "required path");
    caller.submit(1, &Call::new(KEEP), vec![], &patient());
    assert_eq!(service.next_kept(&mut caller).id(), 1);
}

fn a_handshake_that_fails_names_its_cause(case: Case) {
    let service = Service::start(&case.server_config().max_request_bytes(LIMIT).max_reply_bytes(LIMIT));
    let dial = |config: ClientConfig| Caller::open(Node::open(case.driver), &config).reconnect();
    let stranger = ClientConfig::new(&service.url, "rows\x1b").max_request_bytes(1);
    assert_refused(dial(stranger), ErrorKind::Rejected, "this is the service \"drafter\"");
    assert_refused(
        dial(service.client_config().max_request_bytes(LIMIT + 1)),
        ErrorKind::Rejected,
        "max_req is 100001",
    );
    assert_refused(
        dial(client_config(&format!("{}?max_resp=1M", service.url))),
        ErrorKind::Rejected,
        "max_resp is 1048576",
    );
    if case.backend == Backend::Rdma {
        assert_refused(dial(client_config(&service.url.replace("rdma", "tcp"))), ErrorKind::Rejected, "not offered");
    }
    dial(service.client_config()).unwrap();
    let twin = Engine::new().unwrap().rpc_server(&ServerConfig::new(&service.url, SERVICE));
    assert_refused(twin, ErrorKind::AddressInUse, &service.url);
}

fn a_client_over_the_connection_limit_is_turned_away(case: Case) {
    let service = Service::start(&case.server_config().max_connections(1));
    let mut first = case.connect(&service.client_config());
    let mut second = Caller::open(Node::open(case.driver), &service.client_config());
    assert_refused(second.reconnect(), ErrorKind::PeerGone, "connection limit");
    first.assert_works();
    drop(first);
    service.await_open_connections(0);
    second.reconnect().unwrap();
    second.assert_works();
}

fn a_client_that_is_closed_or_not_connected_says_so(case: Case) {
    let service = case.serve();
    let mut caller = Caller::open(Node::open(case.driver), &service.client_config());
    let client = caller.client;
    assert_refused(caller.call(&Call::new(COPY), &mut []), ErrorKind::Closed, "has not been connected");
    // A call waits for a connect that is under way.
    caller.lane.rpc_connect(1, client, &patient()).unwrap();
    caller.assert_works();
    caller.success(1);
    for end in [spinlane::Lane::rpc_disconnect, spinlane::Lane::rpc_close] {
        caller.reconnect().unwrap();
        caller.submit(2, &Call::new(KEEP), vec![0; 8], &patient());
        let request = service.next_kept(&mut caller);
        end(&mut caller.lane, client).unwrap();
        let done = caller.completion(2);
        assert!(done.status == Err(ErrorKind::Closed) && done.buffer.is_some(), "{done:?}");
        assert_eq!(caller.try_call(), Err(ErrorKind::Closed));
        drop(request);
        service.await_open_connections(0);
    }
    let successor = caller.lane.rpc_open(&service.client_config()).unwrap();
    assert!(caller.lane.rpc_info(client).is_err() && caller.lane.rpc_info(successor).is_ok());
}

fn memory_stays_registered_while_a_call_needs_it(case: Case) {
    let (service, mut caller) = case.pair();
    let (region, client) = (caller.registered(100), caller.client);
    let mut call = Call::new(KEEP);
    // SAFETY: the region is never freed, and is not touched until the completion.
    caller.submit(1, unsafe { call.generation(9).reply_lent(&region) }, vec![], &patient());
    assert_refused(caller.lane.rpc_unregister(client, &region), ErrorKind::NotReady, "in flight");
    fill(service.next_kept(&mut caller));
    assert_eq!(caller.success(1).path, Some(case.path(true)));
    assert_payload(bytes_of(&region), 9, 100);
    caller.lane.rpc_unregister(client, &region).unwrap();
    assert_refused(caller.lane.rpc_unregister(client, &region), ErrorKind::InvalidArgument, "not registered");
    caller.submit(2, &Call::new(FILL), region, &patient());
    assert_eq!(caller.success(2).path, Some(case.path(false)));
}

#[test]
fn bad_settings_name_their_limit() {
    let (mut node, url) = (Node::open(Driver::Caller), "o1tcp://127.0.0.1:0");
    for (config, words) in [
        (client_config(url).max_inflight(65), "from 1 to 64"),
        (client_config(url).max_request_bytes((1 << 30) + 1), "to 1073741824"),
        (ClientConfig::new(url, "s".repeat(64)), "up to 63 bytes"),
        (client_config("tcp://127.0.0.1:1"), "not an rpc URL"),
    ] {
        assert_refused(node.lane.rpc_open(&config), ErrorKind::InvalidArgument, words);
    }
    let serve = |config: ServerConfig| Engine::new().unwrap().rpc_server(&config);
    assert_refused(serve(ServerConfig::new(url, "s").workers(0)), ErrorKind::InvalidArgument, "number of workers");
    assert_refused(
        serve(ServerConfig::new(url, "s").max_connections(0)),
        ErrorKind::InvalidArgument,
        "max_connections",
    );
    assert!(serve(ServerConfig::new(url, "s").workers_on([1 << 20])).unwrap().start(drop).is_err());
}

/// No RoCE GID holds a loopback address.
#[test]
fn a_missing_nic_is_an_error_with_its_cure() {
    let url = "o1rdma://127.0.0.1:0";
    let cure = if cfg!(feature = "rdma") { "spinlane doctor" } else { "--features rdma" };
    assert_refused(Engine::new().unwrap().rpc_server(&ServerConfig::new(url, SERVICE)), ErrorKind::Unavailable, cure);
    let config = client_config(&format!("{url}?bind=127.0.0.1"));
    assert_refused(Node::open(Driver::Caller).lane.rpc_open(&config), ErrorKind::Unavailable, cure);
}

#[test]
fn hosts_are_names_or_addresses_and_a_socket_may_be_a_file() {
    let file = std::env::temp_dir().join(format!("{} socket", unique_name()));
    let config = ServerConfig::new("o1tcp://localhost:0", SERVICE).also_at(format!("O1SHM://{}", file.display()));
    let service = Service::start(&config.workers(2));
    service.server.urls().iter().for_each(|url| Case::TCP.connect(&client_config(url)).assert_works());
    let config = client_config(&service.server.urls()[1]);
    drop(service);
    assert!(!file.exists());
    assert_refused(
        Caller::open(Node::open(Driver::Caller), &config).reconnect(),
        ErrorKind::Unreachable,
        "nothing listens",
    );
}

#[test]
#[ignore = "needs an RDMA device"]
fn tcp_and_rdma_share_a_port_and_the_device_must_agree() {
    let (tcp, rdma) = (format!("o1tcp://{}:0", rdma_ip()), format!("o1rdma://{}:0", rdma_ip()));
    let service = Service::start(&ServerConfig::new(tcp, SERVICE).also_at(rdma));
    let gid = spinlane::rpc::rdma_gids().into_iter().find(|gid| gid.is_roce_v2 && gid.address.to_string() == rdma_ip());
    let (gid, url) = (gid.unwrap(), service.url.replace("tcp", "rdma"));
    let exact = format!("{url}?bind={}&dev={}&gid={}", gid.address, gid.device, gid.index);
    [&service.url, &url, &exact].into_iter().for_each(|url| Case::TCP.connect(&client_config(url)).assert_works());
    let wrong = client_config(&format!("{url}?dev=other"));
    assert_refused(Node::open(Driver::Caller).lane.rpc_open(&wrong), ErrorKind::InvalidArgument, "contradicts");
}

#[test]
#[ignore = "needs an RDMA device, and root"]
fn a_low_limit_of_locked_memory_is_named_by_rdma() {
    isolated((), |_, ()| {
        let limit = rustix::process::Rlimit { current: Some(65_536), maximum: Some(65_536) };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
        let config = client_config(&format!("o1rdma://{0}:1?bind={0}", rdma_ip()));
        // Root is exempt from the limit, and loads the providers, which another user may not be able to read.
        Node::open(Driver::Caller).lane.rpc_open(&config).unwrap();
        become_user(65_534);

        let opened = Node::open(Driver::Caller).lane.rpc_open(&config);
        assert_refused(opened, ErrorKind::OutOfMemory, "RLIMIT_MEMLOCK is 65536 bytes");
    });
}
