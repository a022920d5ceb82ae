//! The caller's side of a lane's clients.

use super::Client;
use super::front::{ClientFront, OpId};
use crate::error::{Error, ErrorKind, Result};

const MAX_CLIENTS: usize = 256;

enum FrontEntry {
    Open {
        front: Box<ClientFront>,
        last_connect: Option<OpId>,
    },
    /// Its index is not used again until these operations have retired.
    Closed(Vec<OpId>),
}

/// A client's handle holds its index here.
#[derive(Default)]
pub(crate) struct ClientFronts(Vec<FrontEntry>);

fn not_open() -> Error {
    Error::fixed(ErrorKind::Closed, "the client has been closed, or belongs to another lane")
}

impl ClientFronts {
    /// Finds an index for the front that `make` makes.
    pub(crate) fn open(
        &mut self,
        is_live: impl Fn(OpId) -> bool,
        make: impl FnOnce(u8) -> Result<ClientFront>,
    ) -> Result<&ClientFront> {
        let is_vacant =
            |entry: &FrontEntry| matches!(entry, FrontEntry::Closed(ops) if !ops.iter().copied().any(&is_live));
        let index = self.0.iter().position(is_vacant).unwrap_or(self.0.len());
        if index == MAX_CLIENTS {
            return Err(Error::limit(ErrorKind::Full, "a lane's limit of clients", MAX_CLIENTS + 1, MAX_CLIENTS));
        }
        let front = Box::new(make(index as u8)?);
        let client = front.handle();
        self.0.resize_with(self.0.len().max(index + 1), || FrontEntry::Closed(Vec::new()));
        self.0[index] = FrontEntry::Open { front, last_connect: None };
        self.get(client)
    }

    #[inline]
    pub(crate) fn get(&self, client: Client) -> Result<&ClientFront> {
        match self.0.get(usize::from(client.index())) {
            Some(FrontEntry::Open { front, .. }) if front.handle() == client => Ok(front),
            _ => Err(not_open()),
        }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, client: Client) -> Result<&mut ClientFront> {
        self.find(client).ok_or_else(not_open)
    }

    #[inline]
    pub(crate) fn find(&mut self, client: Client) -> Option<&mut ClientFront> {
        match self.0.get_mut(usize::from(client.index())) {
            Some(FrontEntry::Open { front, .. }) if front.handle() == client => Some(front),
            _ => None,
        }
    }

    /// Keeps an open client's index from being used again while this connect is in progress.
    pub(crate) fn note_connect(&mut self, client: Client, connect: OpId) {
        if let FrontEntry::Open { last_connect, .. } = &mut self.0[usize::from(client.index())] {
            *last_connect = Some(connect);
        }
    }

    /// Drops a front, and with it the client's registrations.
    pub(crate) fn close(&mut self, client: Client) -> Result<()> {
        self.get(client)?;
        let entry = &mut self.0[usize::from(client.index())];
        if let FrontEntry::Open { front, last_connect } = entry {
            *entry = FrontEntry::Closed(front.last_calls().chain(*last_connect).collect());
        }
        Ok(())
    }
}
