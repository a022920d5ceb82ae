//! Each side against a bare socket that plays the other.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use spinlane::ErrorKind;
use spinlane::rpc::{Call, OP_ECHO};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::frames::*;

const TERMS: [u32; 4] = [1, 100, 50, 2];

fn greeted(service: &Service) -> TcpStream {
    let mut socket = dial(&service.url);
    socket.write_all(&hello(TERMS)).unwrap();
    assert_eq!(take(&mut socket, GREETING_BYTES), ack(TERMS));
    socket
}

/// A client of ours, and the socket that it will connect to.
fn facing_a_socket() -> (Caller, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = client_config(&format!("o1tcp://{}?max_req=100&max_resp=50", listener.local_addr().unwrap()));
    (Caller::open(Node::open(Driver::Caller), &config.max_inflight(2)), listener)
}

/// Starts a connect, whose token is 0, and checks its hello.
fn hear_hello(caller: &mut Caller, listener: &TcpListener) -> TcpStream {
    caller.node.lane.rpc_connect(0, caller.client, &patient()).unwrap();
    let mut socket = accept(listener);
    assert_eq!(take(&mut socket, GREETING_BYTES), hello(TERMS));
    socket
}

fn admit(caller: &mut Caller, listener: &TcpListener) -> TcpStream {
    let mut socket = hear_hello(caller, listener);
    socket.write_all(&ack(TERMS)).unwrap();
    caller.success(0);
    socket
}

fn ask(caller: &mut Caller) {
    let mut call = Call::new(0x0102);
    call.generation(GENERATION).part(b"hi").reply_in(5..7).reply_in(0..3);
    caller.submit(1, &call, vec![b'.'; 8], &patient());
}

#[test]
fn the_test_frames_are_the_golden_bytes() {
    let header = |first: &[u8], lens: &[u8]| {
        [first, b"\x03\0\0\0\0\0\0\0\x88\x77\x66\x55\x44\x33\x22\x11", lens, &[0; 24]].concat()
    };
    let golden = header(b"OFL1\x01\0\x03\0\x02\x01\0\0\0\0\0\0", b"\x02\0\0\0\x05\0\0\0");
    assert_eq!(request(0x0102, 3, b"hi", 5), [&golden[..], b"hi"].concat());
    let golden = header(b"OFL1\x01\0\x04\0\x02\x01\0\0\0\0\0\0", b"\x03\0\0\0\0\0\0\0");
    assert_eq!(response(0x0102, 3, b"yes"), [&golden[..], b"yes"].concat());
    let terms = b"\x01\0\0\0\x64\0\0\0\x32\0\0\0\x02\0\0\0";
    let golden: [&[u8]; 10] =
        [b"OFL1\x01\0\x02\0", &[0; 24], b"\xf0", &[0; 31], terms, &[0; 32], b"drafter", &[0; 57], b"ok", &[0; 126]];
    assert_eq!(ack(TERMS), golden.concat());
}

#[test]
fn the_server_answers_with_the_golden_bytes() {
    let service = Case::TCP.serve();
    let mut socket = greeted(&service);
    let mut check = |request: Vec<u8>, response: Vec<u8>| {
        socket.write_all(&request).unwrap();
        assert_eq!(timeless(take(&mut socket, response.len())), response);
    };
    check(request(COPY, 41, b"hello", 9), response(COPY, 41, b"hello"));
    check(request(OP_ECHO, 42, b"hello", 3), response(OP_ECHO, 42, b"hel"));
    // The capacity is cut to the connection's limit.
    check(request(OP_ECHO, 43, &[7; 100], u32::MAX), response(OP_ECHO, 43, &[7; 50]));
    check(request(PANIC, 44, b"", 9), with(response(PANIC, 44, b""), 12, &[0xff; 4]));
}

#[test]
fn the_server_grants_and_refuses_as_ofl_does() {
    let service = Service::start(&Case::TCP.server_config().max_inflight(3).max_request_bytes(100).max_reply_bytes(50));
    let answer = |hello: Vec<u8>| {
        let mut socket = dial(&service.url);
        socket.write_all(&hello).unwrap();
        (take(&mut socket, GREETING_BYTES), socket)
    };
    assert_eq!(answer(hello([1, 9, 8, 0])).0, ack([1, 9, 8, 1]));
    assert_eq!(answer(hello([1, 9, 8, 1000])).0, ack([1, 9, 8, 3]));
    let endless_name = with(hello(TERMS), 112, &[b'n'; 192]);
    for hello in [hello([2, 9, 8, 1]), hello([3, 9, 8, 1]), hello([1, 101, 8, 1]), hello([1, 9, 51, 1]), endless_name] {
        let (ack, mut socket) = answer(hello);
        assert!(u32_at(&ack, 108) as i32 == -11 && ack[176] != 0 && ack[303] == 0, "{ack:?}");
        assert_closes(&mut socket, "a refusal");
    }
}

#[test]
fn the_client_asks_with_the_golden_bytes_and_counts_on_after_a_reconnect() {
    let (mut caller, listener) = facing_a_socket();
    for id in 1..=2 {
        let mut socket = admit(&mut caller, &listener);
        ask(&mut caller);
        assert_eq!(take(&mut socket, 66), request(0x0102, id, b"hi", 5));
        // A reply counts though its server closes at once.
        socket.write_all(&with(with(response(0x0102, id, b"abcd"), 12, &[9]), 56, &[77])).unwrap();
        drop(socket);
        let done = caller.success(1);
        assert_eq!(done.reply.map(|reply| (reply.status, reply.server_ns)), Some((9, 77)));
        assert_eq!((done.len, bytes_of(&done.buffer.unwrap())), (4, &b"cd...ab."[..]));
    }
}

/// Between the two writes another connection makes a round trip, which gives the worker its turn.
#[test]
fn the_server_reads_a_stream_that_is_split_at_every_byte() {
    let (service, mut other) = Case::TCP.pair();
    let mut socket = greeted(&service);
    let stream = [request(COPY, 1, b"first", 9), request(OP_ECHO, 2, b"second", 9)].concat();
    for cut in 1..stream.len() {
        socket.write_all(&stream[..cut]).unwrap();
        other.assert_works();
        socket.write_all(&stream[cut..]).unwrap();
        assert_eq!(timeless(take(&mut socket, 69)), response(COPY, 1, b"first"), "cut at {cut}");
        assert_eq!(timeless(take(&mut socket, 70)), response(OP_ECHO, 2, b"second"), "cut at {cut}");
    }
    let mut socket = dial(&service.url);
    for byte in [hello(TERMS), request(COPY, 1, b"first", 9)].concat() {
        socket.write_all(&[byte]).unwrap();
        other.assert_works();
    }
    assert_eq!(take(&mut socket, GREETING_BYTES), ack(TERMS));
    assert_eq!(timeless(take(&mut socket, 69)), response(COPY, 1, b"first"));
}

#[test]
fn the_client_reads_a_stream_that_is_split_at_every_byte() {
    let (mut caller, listener) = facing_a_socket();
    let mut socket = hear_hello(&mut caller, &listener);
    for byte in ack(TERMS) {
        socket.write_all(&[byte]).unwrap();
        std::thread::yield_now();
    }
    caller.success(0);
    for cut in 1..137 {
        (0..2).for_each(|_| ask(&mut caller));
        take(&mut socket, 2 * 66);
        let stream = [response(0x0102, 2 * cut - 1, b"abcde"), response(0x0102, 2 * cut, b"vwxy")].concat();
        let (head, tail) = stream.split_at(cut as usize);
        socket.write_all(head).unwrap();
        (0..3).for_each(|_| caller.node.unread.extend(caller.node.lane.poll().unwrap()));
        assert!(caller.unread.len() <= usize::from(cut >= 69), "complete too early at {cut}");
        socket.write_all(tail).unwrap();
        for expected in [b"cde..ab.", b"xy...vw."] {
            assert_eq!(bytes_of(&caller.success(1).buffer.unwrap()), expected, "cut at {cut}");
        }
    }
}

#[test]
fn a_malformed_frame_closes_its_connection_alone() {
    let (service, mut bystander) = Case::TCP.pair();
    let good = request(COPY, 1, b"", 9);
    let damage: [(&str, usize, &[u8]); 6] = [
        ("another magic", 3, b"2"),
        ("another version", 4, &[2]),
        ("another kind", 6, &[4]),
        ("a length one over the limit", 32, &[101]),
        ("a length of 4 GiB", 32, &[0xff; 4]),
        ("ranges", 10, &[1]),
    ];
    for (what, offset, bytes) in damage {
        let mut socket = greeted(&service);
        socket.write_all(&with(good.clone(), offset, bytes)).unwrap();
        assert_closes(&mut socket, what);
        bystander.assert_works();
    }
    for (what, offset, bytes) in &damage[..5] {
        let mut socket = dial(&service.url);
        socket.write_all(&with(hello(TERMS), *offset, bytes)[..64]).unwrap();
        assert_closes(&mut socket, what);
    }
    service.await_open_connections(1);
    // A refused handshake is counted just after its socket has closed.
    eventually("every fault is counted once", || service.server.stats().errors == 11);
}

#[test]
fn a_malformed_response_breaks_the_connection_and_writes_nothing() {
    let (mut caller, listener) = facing_a_socket();
    let damage: [(usize, &[u8], &str); 8] = [
        (0, b"X", "does not speak ofl"),
        (4, &[2], "another version"),
        (6, &[3], "wrong kind"),
        (8, &[9], "another request"),
        (16, &[99], "another request"),
        (24, &[0], "another generation"),
        (32, &[6], "longer than its ranges"),
        (15, &[0x80], "negative status"),
    ];
    for ((offset, bytes, cause), id) in damage.into_iter().zip(1..) {
        let mut socket = admit(&mut caller, &listener);
        ask(&mut caller);
        take(&mut socket, 66);
        socket.write_all(&with(response(0x0102, id, b"abcde"), offset, bytes)).unwrap();
        let done = caller.completion(1);
        assert_eq!((done.status, bytes_of(&done.buffer.unwrap())), (Err(ErrorKind::Protocol), &b"........"[..]));
        assert!(caller.lane.rpc_last_error(caller.client).unwrap().unwrap().to_string().contains(cause), "{cause}");
        assert_closes(&mut socket, cause);
    }
    let mut socket = hear_hello(&mut caller, &listener);
    socket.write_all(&ack([1, 99, 50, 2])).unwrap();
    assert_eq!(caller.completion(0).status, Err(ErrorKind::Rejected));
}

/// The client ignores its grant and never reads, until the kernel takes no more from it.
#[test]
fn a_flood_takes_no_more_memory_than_its_limits() {
    let (url, server) = crate::deaths::spawn_server(Case::TCP.url());
    let resident_kib = || procfs::status(server.id() as i32, "VmRSS").trim_end_matches(" kB").parse::<usize>().unwrap();
    let mut bystander = Case::TCP.connect(&client_config(&url));
    bystander.assert_works();
    let (before_kib, mut socket) = (resident_kib(), dial(&url));
    socket.write_all(&hello([1, 1 << 16, 1 << 16, 2])).unwrap();
    socket.set_write_timeout(Some(std::time::Duration::from_millis(200))).unwrap();
    let frame = request(COPY, 1, &[1; 1 << 16], 1 << 16);
    assert!((0..4096).any(|_| socket.write_all(&frame).is_err()), "the server took 256 MiB");
    bystander.assert_works();
    assert!(resident_kib() < before_kib + 4096, "{} KiB after {before_kib}", resident_kib());
}

#[test]
fn silent_callers_hold_up_no_handshake() {
    let service = Case::TCP.serve();
    let mut silent: Vec<_> = (0..300).map(|_| dial(&service.url)).collect();
    Case::TCP.connect(&service.client_config()).assert_works();
    assert_closes(&mut silent[0], "too many others");
}
