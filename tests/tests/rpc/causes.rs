//! A call that does not block learns why it failed, as a blocking one does.

use spinlane::ErrorKind;
use spinlane::rpc::{Call, ClientConfig};
use spinlane_tests::*;

use crate::fixtures::*;

on_every_backend!(a_failed_connect_tells_the_calls_behind_it, a_broken_connection_tells_each_call);

#[track_caller]
fn assert_cause(caller: &mut Caller, token: u64, kind: ErrorKind, words: &str) {
    let error = caller.completion(token).error().expect("a failure");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn a_failed_connect_tells_the_calls_behind_it(case: Case) {
    // Until it starts, the server keeps its clients in their handshake.
    let server = spinlane::Engine::new().unwrap().rpc_server(&case.server_config()).unwrap();
    let url = server.urls()[0].clone();
    let mut caller = Caller::open(Node::open(case.driver), &ClientConfig::new(&url, "rows").max_request_bytes(1));
    let client = caller.client;
    caller.submit(1, &Call::new(COPY), vec![], &patient());
    assert_cause(&mut caller, 1, ErrorKind::Closed, "has not been connected");
    caller.lane.rpc_connect(2, client, &hasty()).unwrap();
    assert_cause(&mut caller, 2, ErrorKind::TimedOut, &format!("nothing answered at {url}"));

    caller.lane.rpc_connect(3, client, &patient()).unwrap();
    caller.submit(4, &Call::new(COPY), vec![], &patient());
    caller.catch_up();
    server.start(drop).unwrap();
    assert_cause(&mut caller, 3, ErrorKind::Rejected, "this is the service \"drafter\"");
    assert_cause(&mut caller, 4, ErrorKind::Rejected, "this is the service \"drafter\"");
    caller.submit(5, &Call::new(COPY), vec![], &patient());
    assert_cause(&mut caller, 5, ErrorKind::Closed, "not connected: the server refused");

    drop(server);
    caller.lane.rpc_connect(6, client, &patient()).unwrap();
    assert_cause(&mut caller, 6, ErrorKind::Unreachable, &format!("nothing listens at {url}"));
}

fn a_broken_connection_tells_each_call(case: Case) {
    let (service, mut caller) = case.pair();
    caller.submit(1, &Call::new(PANIC), vec![], &patient());
    assert_cause(&mut caller, 1, ErrorKind::Remote, "the status -1");
    caller.submit(2, &Call::new(KEEP), vec![], &patient());
    let _unanswered = service.next_kept(&mut caller);
    caller.submit(3, &Call::new(COPY), vec![], &hasty());
    assert_cause(&mut caller, 3, ErrorKind::TimedOut, "broke the connection");
    assert_cause(&mut caller, 2, ErrorKind::Closed, "not connected: a call's time-out passed");

    caller.reconnect().unwrap();
    caller.submit(4, &Call::new(KEEP), vec![], &patient());
    let _unanswered = service.next_kept(&mut caller);
    service.server.stop();
    assert_cause(&mut caller, 4, ErrorKind::PeerGone, "has closed the connection");
}
