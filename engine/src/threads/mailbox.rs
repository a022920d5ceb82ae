//! Slow-path messages between threads.

use std::sync::Arc;

use crossbeam::queue::SegQueue;

use crate::sys::poll::Waker;

/// Any thread posts, and one reads. Posting allocates and makes a system call; finding the
/// mailbox empty costs two loads.
pub(crate) struct Mailbox<T> {
    queue: SegQueue<T>,
    reader: Arc<Waker>,
}

impl<T> Mailbox<T> {
    pub(crate) fn new(reader: Arc<Waker>) -> Self {
        Self { queue: SegQueue::new(), reader }
    }

    pub(crate) fn post(&self, message: T) {
        self.queue.push(message);
        self.reader.wake();
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.queue.pop()
    }
}
