//! The caller's side of a lane's clients.

use crate::error::{Error, ErrorKind, Result};
use crate::rpc::{Client, Desk, Occupant};

const MAX_CLIENTS: usize = 256;

enum Entry {
    /// With its last connect.
    Open(Box<Desk>, Option<Occupant>),
    /// Its index is not used again until these operations have retired.
    Closed(Vec<Occupant>),
}

/// By the index in a client's handle.
#[derive(Default)]
pub(crate) struct Desks(Vec<Entry>);

fn not_open() -> Error {
    Error::fixed(ErrorKind::Closed, "the client has been closed, or belongs to another lane")
}

impl Desks {
    /// Finds an index for the desk that `make` makes.
    pub(crate) fn open(
        &mut self,
        is_live: impl Fn(Occupant) -> bool,
        make: impl FnOnce(u8) -> Result<Desk>,
    ) -> Result<&Desk> {
        let is_vacant =
            |entry: &Entry| matches!(entry, Entry::Closed(occupants) if !occupants.iter().copied().any(&is_live));
        let index = self.0.iter().position(is_vacant).unwrap_or(self.0.len());
        if index == MAX_CLIENTS {
            return Err(Error::limit(ErrorKind::Full, "a lane's limit of clients", MAX_CLIENTS + 1, MAX_CLIENTS));
        }
        let desk = Box::new(make(index as u8)?);
        let client = desk.handle();
        self.0.resize_with(self.0.len().max(index + 1), || Entry::Closed(Vec::new()));
        self.0[index] = Entry::Open(desk, None);
        self.get(client)
    }

    #[inline(always)]
    pub(crate) fn get(&self, client: Client) -> Result<&Desk> {
        match self.0.get(usize::from(client.index())) {
            Some(Entry::Open(desk, _)) if desk.handle() == client => Ok(desk),
            _ => Err(not_open()),
        }
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, client: Client) -> Result<&mut Desk> {
        match self.0.get_mut(usize::from(client.index())) {
            Some(Entry::Open(desk, _)) if desk.handle() == client => Ok(desk),
            _ => Err(not_open()),
        }
    }

    /// For a client that is open.
    pub(crate) fn note_connect(&mut self, client: Client, connect: Occupant) {
        if let Entry::Open(_, last) = &mut self.0[usize::from(client.index())] {
            *last = Some(connect);
        }
    }

    /// Drops a desk, and with it the client's registrations.
    pub(crate) fn close(&mut self, client: Client) -> Result<()> {
        self.get(client)?;
        let entry = &mut self.0[usize::from(client.index())];
        if let Entry::Open(desk, connect) = entry {
            *entry = Entry::Closed(desk.occupants().chain(*connect).collect());
        }
        Ok(())
    }
}
