//! The namespaces that a daemon knows, by name and by the number of their record in the arena.

use std::collections::{BTreeSet, HashMap};

use crate::cache::directory::KeyDigester;
use crate::cache::limits::MAX_NAMESPACES;
use crate::cache::status::NamespaceStatus;
use crate::cache::wire::ChunkFormat;
use crate::error::{Error, ErrorKind, Result};

pub(super) struct Namespace {
    pub(super) digester: KeyDigester,
    /// None until its first store.
    pub(super) format: Option<ChunkFormat>,
    /// Tells it from earlier users of its number and its name, such as itself before it was cleared.
    pub(super) generation: u64,
    /// It has the name too. A namespace with entries in memory is never replaced.
    pub(super) status: NamespaceStatus,
    last_use: u64,
}

impl Namespace {
    pub(super) fn check_format(&self, format: ChunkFormat) -> Result<()> {
        let difference = match self.format {
            Some(own) if own.chunk_bytes != format.chunk_bytes => {
                format!("blocks of {} bytes, and these have {}", own.chunk_bytes, format.chunk_bytes)
            }
            Some(own) if own != format => "blocks with another fingerprint, dtype, shape or set of layers".into(),
            _ => return Ok(()),
        };
        let text = format!("the namespace {:?} holds {difference}; use another name, or clear it", self.status.name);
        Err(Error::new(ErrorKind::Mismatch, text))
    }
}

pub(super) struct NamespaceTable {
    digester: KeyDigester,
    records: Vec<Option<Namespace>>,
    numbers: HashMap<Box<str>, u32>,
    unused_numbers: BTreeSet<u32>,
    /// Counts uses, and so orders them.
    last_use: u64,
}

impl NamespaceTable {
    pub(super) fn new(digester: KeyDigester) -> Self {
        Self { digester, records: Vec::new(), numbers: HashMap::new(), unused_numbers: BTreeSet::new(), last_use: 0 }
    }

    /// Also for a namespace that is not there.
    pub(super) fn digester(&self, name: &str) -> KeyDigester {
        self.digester.namespace(name)
    }

    pub(super) fn number(&self, name: &str) -> Option<u32> {
        self.numbers.get(name).copied()
    }

    pub(super) fn get(&self, number: u32) -> Option<&Namespace> {
        self.records.get(number as usize)?.as_ref()
    }

    /// For a namespace that is known to be there.
    pub(super) fn get_mut(&mut self, number: u32) -> &mut Namespace {
        self.records[number as usize].as_mut().expect("the namespace has not been removed")
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Namespace)> {
        (0..).zip(&self.records).filter_map(|(number, record)| Some((number, record.as_ref()?)))
    }

    /// The name's number, which is new if need be. None if the table is full.
    pub(super) fn enter(&mut self, name: &str) -> Option<u32> {
        self.last_use += 1;
        let number = self.number(name).or_else(|| {
            let number = self.unused_numbers.first().copied().unwrap_or(self.records.len() as u32);
            ((number as usize) < MAX_NAMESPACES).then(|| self.insert(number, name))?;
            Some(number)
        })?;
        self.get_mut(number).last_use = self.last_use;
        Some(number)
    }

    /// Neither the number nor the name is in use.
    pub(super) fn insert(&mut self, number: u32, name: &str) {
        self.unused_numbers.extend(self.records.len() as u32..number);
        self.unused_numbers.remove(&number);
        self.records.resize_with(self.records.len().max(number as usize + 1), || None);
        self.last_use += 1;
        self.records[number as usize] = Some(Namespace {
            digester: self.digester.namespace(name),
            format: None,
            generation: self.last_use,
            status: NamespaceStatus { name: name.into(), ..NamespaceStatus::default() },
            last_use: self.last_use,
        });
        self.numbers.insert(name.into(), number);
    }

    pub(super) fn remove(&mut self, number: u32) {
        if let Some(namespace) = self.records[number as usize].take() {
            self.numbers.remove(namespace.status.name.as_str());
            self.unused_numbers.insert(number);
        }
    }

    /// The namespace without entries in memory that has been unused for longest.
    pub(super) fn most_idle(&self) -> Option<u32> {
        let empty = self.iter().filter(|(_, namespace)| namespace.status.memory_entries == 0);
        empty.min_by_key(|(_, namespace)| namespace.last_use).map(|(number, _)| number)
    }
}
