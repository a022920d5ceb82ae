//! A typed SPSC queue between two threads of one process.
//!
//! ```
//! let (mut sender, mut receiver) = spinlane_ring::queue::bounded(2);
//! assert_eq!(sender.push(7), Ok(()));
//! assert_eq!(sender.push(8), Ok(()));
//! assert_eq!(sender.push(9), Err(9));
//! assert_eq!(receiver.pop(), Some(7));
//! ```

use std::collections::TryReserveError;
use std::mem::MaybeUninit;

use crate::spsc::{Consumer, Producer, Slot};
use crate::sync::{Arc, AtomicU32, AtomicU64, Padded, UnsafeCell};

#[repr(C, align(64))]
struct Entry<T> {
    stamp: AtomicU32,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: the ring gives each entry to one side at a time.
unsafe impl<T: Send> Sync for Entry<T> {}

impl<T> Slot for Entry<T> {
    #[inline]
    fn stamp(&self) -> &AtomicU32 {
        &self.stamp
    }
}

struct Shared<T> {
    entries: Vec<Entry<T>>,
    consumed: Padded<AtomicU64>,
}

/// The writing end of a [`bounded`] queue.
pub struct Sender<T> {
    producer: Producer<Entry<T>>,
    _memory: Arc<Shared<T>>,
}

/// The reading end of a [`bounded`] queue.
pub struct Receiver<T> {
    consumer: Consumer<Entry<T>>,
    _memory: Arc<Shared<T>>,
}

/// Makes a queue that holds at least `capacity` values.
///
/// # Panics
/// If there is no memory for it.
pub fn bounded<T: Copy + Send>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    try_bounded(capacity).expect("there is no memory for a queue")
}

/// [`bounded`], with an error if there is no memory for it.
pub fn try_bounded<T: Copy + Send>(capacity: usize) -> Result<(Sender<T>, Receiver<T>), TryReserveError> {
    let (mut entries, count) = (Vec::new(), capacity.next_power_of_two());
    entries.try_reserve_exact(count)?;
    entries.resize_with(count, || Entry { stamp: AtomicU32::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) });
    let memory = Arc::new(Shared { entries, consumed: Padded(AtomicU64::new(0)) });
    // SAFETY: each end keeps `memory` alive.
    let (producer, consumer) =
        unsafe { (Producer::new(&memory.entries, &memory.consumed), Consumer::new(&memory.entries, &memory.consumed)) };
    Ok((Sender { producer, _memory: memory.clone() }, Receiver { consumer, _memory: memory }))
}

impl<T: Copy> Sender<T> {
    /// Appends `value`, or hands it back if the queue is full.
    #[inline]
    pub fn push(&mut self, value: T) -> Result<(), T> {
        let Some(entry) = self.producer.reserve() else { return Err(value) };
        // SAFETY: a reserved entry is the producer's alone until it commits.
        entry.value.with_mut(|cell| unsafe { cell.write(MaybeUninit::new(value)) });
        self.producer.commit();
        Ok(())
    }
}

impl<T: Copy> Receiver<T> {
    /// Removes the oldest value.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        // SAFETY: a committed entry is initialised, and stays untouched until it is released.
        let value = self.consumer.peek()?.value.with(|cell| unsafe { cell.read().assume_init() });
        self.consumer.advance();
        self.consumer.release();
        Some(value)
    }

    /// Whether `pop` would return nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.consumer.peek().is_none()
    }
}
