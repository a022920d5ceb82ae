//! Tries the interleavings, and the stale reads that the orderings allow, on the real types.
//!
//! ```text
//! RUSTFLAGS="--cfg loom" cargo test -p spinlane-ring --release --test loom --target-dir target/loom
//! ```
#![cfg(loom)]

use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::sync::atomic::Ordering::Relaxed;
use loom::thread::{JoinHandle, spawn, yield_now};
use spinlane_ring::doorbell::{ANY_WORK, Doorbell, Flag, Pending, Ringer, barrier};
use spinlane_ring::parcel::{Claim, Descriptor, OWNER, ParcelId, Placement, Sighting};
use spinlane_ring::queue;
use spinlane_ring::returns::{Return, ReturnSlot, Verdict};
use spinlane_ring::spsc::{Consumer, Producer};

fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(value) => return value,
            None => yield_now(),
        }
    }
}

fn beside<S: 'static, T: 'static>(shared: &Arc<S>, body: impl FnOnce(&S) -> T + 'static) -> JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || body(&shared))
}

fn id(generation: u64) -> ParcelId {
    ParcelId { slot: 0, generation, nonce: 100 + generation }
}

/// Loom also fails this if an entry is read and written without an ordering between them.
#[test]
fn a_queue_delivers_in_order_across_laps() {
    for capacity in [1, 2] {
        loom::model(move || {
            let (mut sender, mut receiver) = queue::bounded(capacity);
            let writer = spawn(move || (0..3).for_each(|value| spin(|| sender.push(value).ok())));
            for value in 0..3 {
                assert_eq!(spin(|| receiver.pop()), value);
            }
            writer.join().unwrap();
            assert!(receiver.is_empty());
        });
    }
}

#[test]
fn returns_arrive_whole_and_once() {
    loom::model(|| {
        let ring = Arc::new(([ReturnSlot::default()], AtomicU64::new(0)));
        let messages = [Return::new(id(1), Verdict::Read), Return::new(id(2), Verdict::Declined)];
        let reader = beside(&ring, move |(slots, consumed)| {
            // SAFETY: the ring outlives the thread.
            let mut producer = unsafe { Producer::new(slots, consumed) };
            messages.into_iter().for_each(|message| spin(|| producer.push(message).ok()));
        });
        // SAFETY: the ring outlives the consumer.
        let mut consumer = unsafe { Consumer::new(&ring.0, &ring.1) };
        for message in messages {
            assert_eq!(spin(|| consumer.pop()), message);
        }
        reader.join().unwrap();
        assert_eq!(consumer.pop(), None);
    });
}

#[test]
fn no_wake_up_is_lost() {
    loom::model(|| {
        let (mut sender, receiver) = queue::bounded(1);
        let doorbell = Arc::new(Doorbell::default());
        // A nap that was rung already must not count for the next one.
        let mut ringer = Ringer::default();
        doorbell.arm(ANY_WORK);
        assert!(ringer.should_ring(&doorbell, ANY_WORK) && !ringer.should_ring(&doorbell, ANY_WORK));

        let producer = beside(&doorbell, move |doorbell| {
            sender.push(()).unwrap();
            barrier();
            ringer.should_ring(doorbell, ANY_WORK)
        });
        doorbell.disarm();
        doorbell.arm(ANY_WORK);
        barrier();
        let sleeps = receiver.is_empty();
        assert!(producer.join().unwrap() || !sleeps);
    });
}

/// A producer that raises a flag may publish without barriers, since a sleeper that sees the flag only naps.
#[test]
fn no_wake_up_is_lost_in_a_burst() {
    loom::model(|| {
        let (mut sender, receiver) = queue::bounded(1);
        let shared = Arc::new((Doorbell::default(), Flag::default()));
        let producer = beside(&shared, move |(doorbell, in_burst)| {
            in_burst.raise();
            sender.push(()).unwrap();
            Ringer::default().should_ring(doorbell, ANY_WORK)
        });
        shared.0.arm(ANY_WORK);
        barrier();
        let sleeps_for_ever = receiver.is_empty() && !shared.1.is_raised();
        assert!(producer.join().unwrap() || !sleeps_for_ever);
    });
}

/// Whatever the reader's looks have missed, the word is still raised for.
#[test]
fn no_work_hides_behind_a_lowered_pending_word() {
    loom::model(|| {
        let shared = Arc::new((Pending::default(), [AtomicU64::new(0), AtomicU64::new(0)]));
        let producers = [0, 1].map(|index| {
            beside(&shared, move |(pending, work)| {
                work[index].store(1, Relaxed);
                pending.raise();
            })
        });
        let look = || shared.0.take().then(|| shared.1.iter().map(|work| work.load(Relaxed)).sum::<u64>());
        let early = look();
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        assert_eq!(look().or(early), Some(2));
    });
}

/// As a dropped hold does it: the sleeper's last look is at the pending word alone.
#[test]
fn no_wake_up_is_lost_behind_a_pending_word() {
    loom::model(|| {
        let shared = Arc::new((Doorbell::default(), Pending::default(), AtomicU64::new(0)));
        let producer = beside(&shared, |(doorbell, pending, work)| {
            work.store(1, Relaxed);
            pending.raise();
            barrier();
            Ringer::default().should_ring(doorbell, ANY_WORK)
        });
        shared.0.arm(ANY_WORK);
        barrier();
        let has_found_work = shared.1.take() && shared.2.load(Relaxed) == 1;
        assert!(producer.join().unwrap() || has_found_work);
    });
}

/// One slot of a board, and one word of the pool. Every word of a parcel is its generation.
#[derive(Default)]
struct Board {
    descriptor: Descriptor,
    claim: Claim,
    bytes: AtomicU64,
}

impl Board {
    fn with_parcel() -> Arc<Self> {
        let board = Arc::new(Self::default());
        board.put(1);
        board
    }

    fn put(&self, generation: u64) {
        self.descriptor.open(id(generation), generation);
        self.descriptor.place(Placement { offset: generation, ..Placement::default() });
        self.bytes.store(generation, Relaxed);
        self.descriptor.advance(generation);
    }

    fn take(&self, generation: u64, reader: u16) -> bool {
        self.claim.take(&self.descriptor, id(generation), reader)
    }

    /// Checks what the descriptor says, and whether the parcel can be read.
    fn is_placed(&self, generation: u64) -> bool {
        let Sighting::Open { len, placement } = self.descriptor.inspect(id(generation)) else { return false };
        assert_eq!(len, generation);
        placement.inspect(|placement| assert_eq!(placement.offset, generation)).is_some()
    }

    /// The bytes, if the read counts as a success.
    fn read(&self, generation: u64) -> Option<u64> {
        let bytes = self.bytes.load(Relaxed);
        self.descriptor.is_intact(id(generation)).then_some(bytes)
    }
}

#[test]
fn a_reader_that_follows_the_writer_sees_what_was_published() {
    loom::model(|| {
        let board = Board::with_parcel();
        board.descriptor.end(id(1));
        let owner = beside(&board, |board| board.put(2));
        assert_ne!(board.descriptor.inspect(id(2)), Sighting::Gone);
        if board.is_placed(2) {
            assert_eq!(board.read(2), Some(2));
        }
        owner.join().unwrap();
    });
}

#[test]
fn one_of_two_readers_and_expiry_wins() {
    loom::model(|| {
        let board = Board::with_parcel();
        let readers = [1, 2].map(|reader| beside(&board, move |board| board.take(1, reader)));
        let revoked = board.claim.revoke(id(1));
        let won = readers.map(|reader| reader.join().unwrap());
        assert_eq!(won, [revoked == Err(1), revoked == Err(2)]);
        assert_eq!(board.claim.claimant(id(1)), Some(revoked.err().unwrap_or(OWNER)));
    });
}

/// The owner takes a parcel from under its reader when it cuts that reader off.
#[test]
fn a_read_never_succeeds_with_reused_bytes() {
    // Each of the reader's many loads may be stale, so every interleaving would take too long.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let board = Board::with_parcel();
        let owner = beside(&board, |board| {
            board.descriptor.end(id(1));
            board.put(2);
        });
        if board.is_placed(1) && board.take(1, 1) {
            assert_ne!(board.read(1), Some(2));
        }
        owner.join().unwrap();
    });
}

#[test]
fn a_stale_reader_wipes_no_later_claim() {
    loom::model(|| {
        let board = Board::with_parcel();
        let stale = beside(&board, |board| board.take(1, 1));
        let fresh = beside(&board, |board| board.is_placed(2) && board.take(2, 2));
        let is_revoked = board.claim.revoke(id(1)).is_ok();
        board.descriptor.end(id(1));
        board.put(2);
        assert_ne!(stale.join().unwrap(), is_revoked);
        let is_taken = fresh.join().unwrap();
        assert_eq!(board.claim.claimant(id(2)), is_taken.then_some(2));
    });
}

/// Either the owner finds the claim of a reader that it cuts off, or that reader withdraws it.
#[test]
fn no_claim_outlives_a_detached_link_unseen() {
    loom::model(|| {
        let (board, detached) = (Board::with_parcel(), Arc::new(Flag::default()));
        let reader = beside(&board, {
            let detached = detached.clone();
            move |board| {
                assert!(board.take(1, 1));
                let withdraws = detached.is_raised();
                if withdraws {
                    board.claim.withdraw(id(1), 1);
                }
                withdraws
            }
        });
        detached.raise();
        let is_found = board.claim.claimant(id(1)) == Some(1);
        let withdrew = reader.join().unwrap();
        assert!(is_found || withdrew);
        assert_eq!(board.take(1, 2), withdrew);
    });
}

#[test]
fn a_late_withdrawal_wipes_no_later_claim() {
    loom::model(|| {
        let board = Board::with_parcel();
        assert!(board.take(1, 1));
        let late = beside(&board, |board| board.claim.withdraw(id(1), 1));
        board.descriptor.end(id(1));
        board.put(2);
        let is_taken = board.take(2, 2);
        late.join().unwrap();
        assert!(is_taken, "an unclaimed parcel was refused to its only reader");
        assert_eq!(board.claim.claimant(id(2)), Some(2));
    });
}
