//! The handles that stand for addresses, on the caller's side: which address has which, and which may be forgotten.
//!
//! The caller counts an address's operations itself, and the core says when it has a link or a dial. The core
//! says so before the operation that dials ends, so an address that looks unused here is unused there too.

use std::collections::HashMap;
use std::fmt::Write;
use std::net::Ipv6Addr;

use arrayvec::ArrayString;

use crate::error::{Error, ErrorKind, Result};
use crate::net::HostPort;
use crate::ops::limits::{MAX_ADDRESS_BYTES, MAX_ADDRESSES};
use crate::ops::{Endpoint, OpQueue, Peer, QueueLinks};
use crate::relay::Address;

/// One spelling of an address for all its ordinary variations.
type CanonicalAddress = ArrayString<MAX_ADDRESS_BYTES>;

struct KnownAddress {
    peer: Peer,
    address: CanonicalAddress,
    /// Those that have not been seen to retire.
    operations: u32,
    /// The core has a link or a dial for it.
    is_in_use: bool,
}

/// The addresses of one endpoint.
struct AddressTable {
    /// By the index in a handle.
    entries: Vec<KnownAddress>,
    by_address: HashMap<CanonicalAddress, u16>,
    /// The entries that may be forgotten, from the one that has been unused for longest.
    unused: OpQueue,
    unused_links: QueueLinks,
}

impl AddressTable {
    fn new() -> Result<Self> {
        let unused_links = QueueLinks::new(MAX_ADDRESSES)?;
        Ok(Self { entries: Vec::new(), by_address: HashMap::new(), unused: OpQueue::default(), unused_links })
    }

    fn add(&mut self, endpoint: Endpoint, address: CanonicalAddress) -> Result<u16> {
        let index = match self.unused.front() {
            _ if self.entries.len() < MAX_ADDRESSES => self.entries.len() as u16,
            Some(oldest) => oldest,
            None => {
                let name = "an endpoint's limit of addresses with a connection or an operation";
                return Err(Error::limit(ErrorKind::Full, name, MAX_ADDRESSES + 1, MAX_ADDRESSES));
            }
        };
        let peer = Peer::for_address(endpoint.endpoint_index(), index);
        let entry = KnownAddress { peer, address, operations: 0, is_in_use: false };
        match self.entries.get_mut(usize::from(index)) {
            Some(oldest) => drop(self.by_address.remove(&std::mem::replace(oldest, entry).address)),
            None => self.entries.push(entry),
        }
        self.by_address.insert(address, index);
        Ok(index)
    }

    /// Makes an entry the last to be forgotten, or one that is not to be.
    fn note_use(&mut self, index: u16) {
        let entry = &self.entries[usize::from(index)];
        self.unused_links.remove(&mut self.unused, index);
        if entry.operations == 0 && !entry.is_in_use {
            self.unused_links.push_back(&mut self.unused, index);
        }
    }
}

#[derive(Default)]
pub(super) struct AddressHandles {
    /// By the index in an endpoint's handle. Each is made for its first address.
    tables: Vec<Option<AddressTable>>,
}

impl AddressHandles {
    /// An address's handle, and whether that is new, so that the core must be told.
    pub(super) fn find_or_add(&mut self, endpoint: Endpoint, address: &Address) -> Result<(Peer, bool)> {
        let position = usize::from(endpoint.endpoint_index());
        self.tables.resize_with(self.tables.len().max(position + 1), || None);
        let table = match &mut self.tables[position] {
            Some(table) => table,
            vacant => vacant.insert(AddressTable::new()?),
        };
        let address = canonical(address);
        let known = table.by_address.get(&address).copied();
        let index = known.map_or_else(|| table.add(endpoint, address), Ok)?;
        table.note_use(index);
        Ok((table.entries[usize::from(index)].peer, known.is_none()))
    }

    pub(super) fn forget_all(&mut self, endpoint: Endpoint) {
        self.tables.get_mut(usize::from(endpoint.endpoint_index())).into_iter().for_each(|table| *table = None);
    }

    /// False if the handle stands for no address.
    pub(super) fn add_operation(&mut self, peer: Peer) -> bool {
        self.change(peer, |entry| entry.operations += 1).is_some()
    }

    pub(super) fn remove_operation(&mut self, peer: Peer) {
        self.change(peer, |entry| entry.operations -= 1);
    }

    pub(super) fn set_in_use(&mut self, peer: Peer, is_in_use: bool) {
        self.change(peer, |entry| entry.is_in_use = is_in_use);
    }

    /// None if the handle stands for no address.
    fn change(&mut self, peer: Peer, change: impl FnOnce(&mut KnownAddress)) -> Option<()> {
        let index = peer.address_index()?;
        let table = self.tables.get_mut(usize::from(peer.endpoint_index()))?.as_mut()?;
        change(table.entries.get_mut(usize::from(index)).filter(|entry| entry.peer == peer)?);
        table.note_use(index);
        Some(())
    }
}

/// Parsing has dealt with spaces, the scheme's case and a slash after the port. Two names of one host stay
/// two addresses, since only DNS could tell.
fn canonical(address: &Address) -> CanonicalAddress {
    let (scheme, place) = address.as_str().split_once("://").expect("an address has a scheme");
    let mut text = CanonicalAddress::new();
    let written = write!(text, "{scheme}://").and_then(|()| {
        if address.is_on_network() {
            let HostPort { host, port } = address.host_port();
            match host.parse::<Ipv6Addr>() {
                Ok(host) => write!(text, "[{host}]:{port}"),
                Err(_) => write!(text, "{host}:{port}").map(|()| text.make_ascii_lowercase()),
            }
        } else if place.starts_with('/') {
            place.split('/').filter(|part| !["", "."].contains(part)).try_for_each(|part| write!(text, "/{part}"))
        } else {
            text.write_str(place)
        }
    });
    written.expect("only an IPv6 address can grow, and that is short");
    text
}
