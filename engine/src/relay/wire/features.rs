//! How the relay's formats grow.
//!
//! The first release ends a link on any packet, record or verb that it does not know. But it ignores
//! the spare words of `Ready`, and the bytes that follow NIXL's part of the metadata. Each side puts
//! its feature bits there, and a link uses a feature only if both sides have it. The first release
//! has none. A bit never changes its meaning, and unknown bits are ignored.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features(pub(crate) u64);

impl Features {
    /// What this release has.
    pub(crate) const OURS: Self = Self(0);

    /// What a link between the two sides may use.
    pub(crate) fn shared_with(self, theirs: Self) -> Self {
        Self(self.0 & theirs.0)
    }
}
