//! Tables with a place for each operation. Their memory is reserved when they are made, so that a
//! shortage is an error then, and nothing allocates later.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::{Index, IndexMut};

use crate::error::{Result, no_memory_for_tables};

/// An empty vector with room for `count` values.
pub(crate) fn reserved<T>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(count).map_err(no_memory_for_tables)?;
    Ok(values)
}

/// An empty map with room for `count` entries.
pub(crate) fn reserved_map<K: Eq + Hash, V>(count: usize) -> Result<HashMap<K, V>> {
    let mut map = HashMap::new();
    map.try_reserve(count).map_err(no_memory_for_tables)?;
    Ok(map)
}

/// `count` values, each made from its index.
pub(crate) fn filled<T>(count: usize, make: impl FnMut(usize) -> T) -> Result<Box<[T]>> {
    let mut values = reserved(count)?;
    values.extend((0..count).map(make));
    Ok(values.into())
}

/// A value for some of the operations. It touches its memory only up to the highest slot that has been used.
pub(crate) struct OpMap<T>(Vec<Option<T>>);

impl<T> OpMap<T> {
    pub(crate) fn new(slots: usize) -> Result<Self> {
        reserved(slots).map(Self)
    }

    #[inline]
    pub(crate) fn insert(&mut self, op: u16, value: T) -> &mut T {
        if usize::from(op) >= self.0.len() {
            self.grow_to(op);
        }
        self.0[usize::from(op)].insert(value)
    }

    #[cold]
    fn grow_to(&mut self, op: u16) {
        self.0.resize_with(usize::from(op) + 1, || None);
    }

    #[inline]
    pub(crate) fn get(&self, op: u16) -> Option<&T> {
        self.0.get(usize::from(op))?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, op: u16) -> Option<&mut T> {
        self.0.get_mut(usize::from(op))?.as_mut()
    }

    #[inline]
    pub(crate) fn remove(&mut self, op: u16) {
        self.0[usize::from(op)] = None;
    }

    pub(crate) fn take(&mut self, op: u16) -> Option<T> {
        self.0.get_mut(usize::from(op))?.take()
    }

    /// Every operation that has a value is among these.
    pub(crate) fn slots(&self) -> std::ops::Range<u16> {
        0..self.0.len() as u16
    }
}

impl<T> Index<u16> for OpMap<T> {
    type Output = T;

    #[inline]
    fn index(&self, op: u16) -> &T {
        self.get(op).expect("the operation has a record")
    }
}

impl<T> IndexMut<u16> for OpMap<T> {
    #[inline]
    fn index_mut(&mut self, op: u16) -> &mut T {
        self.get_mut(op).expect("the operation has a record")
    }
}
