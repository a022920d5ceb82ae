//! One-sided reads against expiry and deadlines: nobody can stop a read, and none may do harm.

use std::time::{Duration, Instant};

use spinlane::{ErrorKind, Options, Ticket};
use spinlane_tests::*;

use crate::hosts::{Host, Owner, registered, visitor};

#[test]
fn a_read_of_reused_space_is_stale_though_it_brought_bytes() {
    let mut owner = Host::any().open(Driver::Caller);
    let (mut reader, ..) = visitor(&mut owner);
    let brief = Options::new().timeout(Duration::from_millis(200));
    // On a busy machine a put may expire before it has been copied, and then it gives no ticket.
    let put = |_| owner.lane.put_blocking(owner.endpoint, &vec![1; POOL_BYTES], &brief).ok();
    let expired = (0..20).find_map(put).unwrap();
    let fresh = owner.lane.put_blocking(owner.endpoint, &vec![2; POOL_BYTES], &patient()).unwrap();
    let mut destination = Some(registered(&mut reader, POOL_BYTES));
    for (ticket, status) in [(expired, Err(ErrorKind::Stale)), (fresh, Ok(())), (fresh, Err(ErrorKind::Stale))] {
        reader.lane.get(0, reader.endpoint, &ticket, destination.take().unwrap(), &patient()).unwrap();
        let mut completion = None;
        eventually("the get ends", || {
            owner.unread.extend(owner.lane.poll().unwrap());
            completion = reader.lane.poll().unwrap();
            completion.is_some()
        });
        reader.unread.extend(completion);
        let completion = reader.completion(0);
        assert_eq!(completion.status, status);
        assert!(status.is_err() || received(&completion) == vec![2; POOL_BYTES]);
        destination = completion.buffer.or_else(|| reader.released(0));
    }
}

/// The pool holds one message, so each expiry has the next put overwrite what is being read.
#[test]
fn a_get_that_races_expiry_never_succeeds_with_other_bytes() {
    const OUTCOMES: usize = 40;
    let mut owner = Child::spawn((), |parent, ()| {
        let mut node = Host::any().settle();
        loop {
            let (fill, lifetime_us): (u8, u64) = node.hear(parent);
            let options = Options::new().timeout(Duration::from_micros(lifetime_us));
            let (_, ticket) = node.lane.put(0, node.endpoint, vec![fill; POOL_BYTES].into(), &options).unwrap();
            let (successor, _) = node.lane.put(1, node.endpoint, vec![0; POOL_BYTES].into(), &patient()).unwrap();
            parent.tell(ticket);
            let was_read = node.completion(0).status.is_ok();
            node.hear::<()>(parent);
            node.lane.cancel(successor).unwrap();
            node.completion(1);
            parent.tell(was_read);
        }
    });
    let mut reader = Host::any().open(Driver::Caller);
    let mut destinations = vec![registered(&mut reader, POOL_BYTES), vec![0; POOL_BYTES].into()];
    let (start, mut outcomes, mut lifetime_us, mut random) = (Instant::now(), [0; 2], 1000, Rng::new(9));
    for fill in (1..=u8::MAX).cycle() {
        owner.tell((fill, lifetime_us / 2 + random.word() % lifetime_us));
        let ticket: Ticket = reader.hear(&mut owner);
        reader.lane.get(0, reader.endpoint, &ticket, destinations.remove(0), &patient()).unwrap();
        let completion = reader.completion(0);
        owner.tell(());
        let (was_read, succeeded) = (reader.hear::<bool>(&mut owner), completion.status.is_ok());
        match completion.status {
            Ok(()) => assert!(received(&completion) == vec![fill; POOL_BYTES]),
            Err(reason) => assert_eq!((reason, was_read), (ErrorKind::Stale, false)),
        }
        destinations.extend(completion.buffer.or_else(|| reader.released(0)));
        // This keeps the lifetime near the time that a get takes.
        lifetime_us = if succeeded { lifetime_us * 3 / 4 + 1 } else { lifetime_us * 4 / 3 + 1 };
        outcomes[usize::from(succeeded)] += 1;
        if outcomes.iter().all(|&count| count >= OUTCOMES) {
            break;
        }
        assert!(start.elapsed() < PATIENCE, "the race is one-sided: {outcomes:?}");
    }
}

#[test]
fn a_late_read_lands_only_in_a_buffer_that_is_held() {
    const LEN: usize = 100_000;
    let (mut reader, mut owner) = (Host::any().open(Driver::Caller), Owner::start(Host::any()));
    owner.assert_reachable(&mut reader, 0);
    let tickets = [owner.put(1, LEN), owner.put(2, LEN)];
    let destinations = [registered(&mut reader, LEN), vec![0; LEN].into()];
    owner.child.stop();
    for (token, (ticket, destination)) in (1..).zip(tickets.iter().zip(destinations)) {
        reader.lane.get(token, reader.endpoint, ticket, destination, &hasty()).unwrap();
    }
    let [direct, staged] = [1, 2].map(|token| reader.completion(token));
    assert_eq!((direct.status, direct.held, direct.buffer.is_none()), (Err(ErrorKind::TimedOut), true, true));
    assert_eq!((staged.status, staged.held), (Err(ErrorKind::TimedOut), false));
    let mut canaries = vec![staged.buffer.unwrap()];
    canaries[0].write(0, &[0xca; LEN]).unwrap();
    owner.child.resume();
    canaries.extend(reader.released(1));
    canaries[1].write(0, &[0xca; LEN]).unwrap();
    // These come behind the late reads, on the same connection.
    (3..6).for_each(|seed| owner.assert_reachable(&mut reader, seed));
    assert!(canaries.iter().all(|canary| canary.as_slice() == Some(&[0xca; LEN])));
}

/// The reader gives up after each number of polls in turn, while the sender's lane is polled in step with it.
#[test]
fn a_send_succeeds_only_if_its_receive_does() {
    let [mut sender, mut reader] = [(); 2].map(|()| Host::any().open(Driver::Caller));
    let (to_sender, to_reader) = (reader.connect(&sender.address), sender.accept());
    let mut outcomes = [0; 2];
    for polls in 0.. {
        sender.lane.send(1, to_reader, payload(polls, 1000).into(), polls, &patient()).unwrap();
        let receive = reader.lane.recv(2, to_sender, vec![0; 1000].into(), &patient()).unwrap();
        for _ in 0..polls {
            sender.unread.extend(sender.lane.poll().unwrap());
            std::thread::sleep(Duration::from_millis(1));
            reader.unread.extend(reader.lane.poll().unwrap());
        }
        reader.lane.cancel(receive).unwrap();
        let first = reader.completion(2).status;
        // This takes the message if it has stayed in line.
        let again = reader.lane.recv(3, to_sender, vec![0; 1000].into(), &patient()).unwrap();
        eventually("the send ends", || {
            sender.unread.extend(sender.lane.poll().unwrap());
            reader.unread.extend(reader.lane.poll().unwrap());
            !sender.unread.is_empty()
        });
        reader.lane.cancel(again).unwrap();
        let (sent, second) = (sender.completion(1).status, reader.completion(3).status);
        assert_eq!(
            sent.is_ok(),
            first.is_ok() != second.is_ok(),
            "after {polls} polls: {sent:?}, {first:?}, {second:?}"
        );
        outcomes[usize::from(sent.is_ok())] += 1;
        if first.is_ok() && outcomes[0] > 0 {
            break;
        }
        assert!(polls < 100, "no cancel came in the middle of a read: {outcomes:?}");
    }
}
