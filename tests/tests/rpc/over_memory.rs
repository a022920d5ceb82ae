//! The bytes in a connection's shared memory, and peers that write nonsense there.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use spinlane::ErrorKind;
use spinlane::rpc::{Backend, Call};
use spinlane_ring::segment::{Access, Segment};
use spinlane_tests::*;

use crate::fixtures::*;
use crate::frames::*;

const TERMS: [u32; 4] = [3, 100, 50, 2];
const CASE: Case = Case { backend: Backend::SharedMemory, driver: Driver::Caller };
const FEATURES: usize = 8;
/// The first slot towards the server, and the first towards the client.
const FIRST_SLOT: usize = 4096;
const FIRST_SLOT_BACK: usize = FIRST_SLOT + 64 * SLOT_BYTES;
const SLOT_BYTES: usize = 256;
const SEGMENT_BYTES: usize = (64 << 10) + (4 << 20);
/// What a short slot has in place of a length. It lacks its frame's first 8 bytes.
const SHORT: u32 = 1 << 31;

fn socket_for(url: &str) -> (OwnedFd, net::SocketAddrUnix) {
    let name = url.replace("o1shm://", "spinlane-rpc/");
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None).unwrap();
    (socket, net::SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
}

fn join(service: &Service) -> (OwnedFd, Segment) {
    let (socket, address) = socket_for(&service.url);
    net::connect(&socket, &address).unwrap();
    net::send(&socket, &hello(TERMS), SendFlags::NOSIGNAL).unwrap();
    let (mut answer, mut space) = (vec![0; GREETING_BYTES], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(&socket, &mut [IoSliceMut::new(&mut answer)], &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
    assert_eq!(answer, ack(TERMS));
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else { panic!("no memory came") };
    let memory = fds.next().unwrap();
    assert!(rustix::fs::ftruncate(&memory, 0).is_err(), "a client could fault its server");
    let len = rustix::fs::fstat(&memory).unwrap().st_size as usize;
    (socket, Segment::join(memory.as_fd(), len, Access::ReadWrite).unwrap())
}

/// Plays a server with these features, up to its ack.
fn serve(features: u64) -> (Caller, OwnedFd, Segment) {
    let url = CASE.url();
    let (listener, address) = socket_for(&url);
    net::bind(&listener, &address).and_then(|()| net::listen(&listener, 1)).unwrap();
    let config = client_config(&url).max_request_bytes(100).max_reply_bytes(50).max_inflight(2);
    let mut caller = Caller::open(Node::open(CASE.driver), &config);
    caller.node.lane.rpc_connect(0, caller.client, &patient()).unwrap();
    let socket = net::accept_with(&listener, net::SocketFlags::CLOEXEC).unwrap();
    net::recv(&socket, &mut [0; GREETING_BYTES], RecvFlags::empty()).unwrap();
    let (memory, fd) = Segment::create("test-rpc", SEGMENT_BYTES, Access::ReadWrite).unwrap();
    let start = [*b"splrpc\0\x01", features.to_le_bytes()];
    // SAFETY: nobody else has the segment yet.
    unsafe { memory.as_ptr().copy_from(start.as_ptr().cast(), size_of_val(&start)) };
    let (fds, mut space) = ([fd.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    net::sendmsg(&socket, &[IoSlice::new(&ack(TERMS))], &mut control, SendFlags::NOSIGNAL).unwrap();
    caller.success(0);
    (caller, socket, memory)
}

fn word(memory: &Segment, offset: usize) -> &AtomicU32 {
    // SAFETY: it is an atomic.
    unsafe { &memory.view(offset, 1)[0] }
}

/// Waits for the slot at `offset`, and returns its length and its first `len` bytes.
fn await_slot(memory: &Segment, offset: usize, len: usize) -> (u32, Vec<u8>) {
    eventually("the slot is written", || word(memory, offset).load(Ordering::Acquire) != 0);
    // SAFETY: the slot lies within the segment, and has been published.
    let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr().add(offset + 8), len) };
    (word(memory, offset + 4).load(Ordering::Relaxed), bytes.into())
}

/// Publishes the slot at `offset` for the first time, and wakes the peer.
fn publish(socket: &OwnedFd, memory: &Segment, offset: usize, len: u32, bytes: &[u8]) {
    // SAFETY: the slot lies within the segment, and the peer reads it only after its stamp.
    unsafe { memory.as_ptr().add(offset + 8).copy_from(bytes.as_ptr(), bytes.len()) };
    word(memory, offset + 4).store(len, Ordering::Relaxed);
    word(memory, offset).store(((offset - FIRST_SLOT) / SLOT_BYTES % 64 + 1) as u32, Ordering::SeqCst);
    // The peer may have closed already.
    let _ = net::send(socket, &[1], SendFlags::NOSIGNAL);
}

#[test]
fn nonsense_in_shared_memory_closes_its_connection_alone() {
    let (service, mut bystander) = CASE.pair();
    let good = request(KEEP, 1, b"well formed", 9);
    let (socket, memory) = join(&service);
    publish(&socket, &memory, FIRST_SLOT, good.len() as u32, &good);
    let kept = service.next_kept(&mut bystander);
    assert_eq!(kept.payload(), b"well formed");
    // A request that is dropped would count as an error too.
    kept.answer(0, 0);
    drop(socket);

    let (noise, oversize) = (payload(1, 248), with(good.clone(), 32, &[101]));
    let (overflowing, with_ranges) = (with(good.clone(), 32, &[193]), with(good.clone(), 10, &[1]));
    let streamed = [(0, &good[..]), ((32 << 10) + 1, &good), (u32::MAX, &good), (75, &oversize), (248, &noise)];
    let short = [&oversize, &overflowing, &with_ranges].map(|frame| (SHORT, &frame[8..]));
    for (len, bytes) in streamed.into_iter().chain(short) {
        let (socket, memory) = join(&service);
        // SAFETY: the server takes both sides' doorbells and cursors as untrusted numbers.
        unsafe { memory.as_ptr().copy_from(payload(len.into(), FIRST_SLOT).as_ptr(), FIRST_SLOT) };
        publish(&socket, &memory, FIRST_SLOT, len, bytes);
        service.await_open_connections(1);
        bystander.assert_works();
    }
    let (socket, memory) = join(&service);
    publish(&socket, &memory, FIRST_SLOT, 10, &good[..10]);
    publish(&socket, &memory, FIRST_SLOT + SLOT_BYTES, SHORT, &good[8..]);
    service.await_open_connections(1);
    assert_eq!(service.server.stats().errors, 9, "each fault is counted once, a short slot within a frame too");
}

#[test]
fn a_server_writes_short_slots_only_once_it_has_read_one() {
    let service = CASE.serve();
    let (socket, memory) = join(&service);
    assert_eq!(word(&memory, FEATURES).load(Ordering::Relaxed), 1);
    for (index, (asks_short, answers_short)) in [(false, false), (true, true), (false, true)].into_iter().enumerate() {
        let (asked, expected) = (request(COPY, index as u64, b"abc", 9), response(COPY, index as u64, b"abc"));
        let (len, skipped) = if asks_short { (SHORT, 8) } else { (67, 0) };
        publish(&socket, &memory, FIRST_SLOT + index * SLOT_BYTES, len, &asked[skipped..]);
        let (len, skipped) = if answers_short { (SHORT, 8) } else { (67, 0) };
        let (found_len, found) = await_slot(&memory, FIRST_SLOT_BACK + index * SLOT_BYTES, 67 - skipped);
        assert_eq!((found_len, timeless([&expected[..skipped], &found].concat())), (len, expected));
    }
}

#[test]
fn a_client_writes_short_slots_only_to_a_server_that_has_them() {
    for (features, len, skipped) in [(0, 67, 0), (2, 67, 0), (1, SHORT, 8)] {
        let (mut caller, socket, memory) = serve(features);
        caller.submit(1, Call::new(COPY).generation(GENERATION).part(b"abc"), vec![0; 9], &patient());
        let asked = request(COPY, 1, b"abc", 9);
        assert_eq!(await_slot(&memory, FIRST_SLOT, 67 - skipped), (len, asked[skipped..].into()));
        let answer = with(with(response(COPY, 1, b"xyz"), 12, &[5]), 56, &[77]);
        publish(&socket, &memory, FIRST_SLOT_BACK, len, &answer[skipped..]);
        let done = caller.success(1);
        assert_eq!((received(&done), done.tag), (&b"xyz"[..], GENERATION));
        assert_eq!(done.reply.map(|reply| (reply.status, reply.server_ns)), Some((5, 77)));
        assert_eq!(caller.lane.stats().bytes, 6);
    }
}

#[test]
fn a_short_reply_that_is_wrong_breaks_the_connection_and_never_lands() {
    // The op, the status, the id, the generation, and lengths beyond the capacity and the slot.
    for (offset, byte) in [(8, 9), (15, 0x80), (16, 2), (24, 0), (32, 10), (32, 193)] {
        let (mut caller, socket, memory) = serve(1);
        caller.submit(1, Call::new(COPY).generation(GENERATION).reply_in(0..9), vec![CANARY; 300], &patient());
        publish(&socket, &memory, FIRST_SLOT_BACK, SHORT, &with(response(COPY, 1, b"xyz"), offset, &[byte])[8..]);
        let done = caller.completion(1);
        assert_eq!(done.status, Err(ErrorKind::Protocol), "byte {offset}");
        assert!(is_canary(bytes_of(&done.buffer.unwrap())) && !caller.is_connected());
    }
}
