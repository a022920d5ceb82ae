//! KV caches: their layouts, what a copy selects of them, and cursors over the selected pieces.

mod cache;
mod cursor;
mod format;
mod layout;
mod plan;
mod selection;
mod view;

pub use cache::{KvCache, MemoryKind};
pub use layout::{KvLayout, KvRegion, KvShape, LayerOrder};
pub use selection::{Blocks, Pieces, Slice};
pub use view::KvView;

pub(crate) use cursor::{BlockCursor, RangeCursor, max_runs, next_run};
pub(crate) use plan::{Plan, Plans, PullTerms};
pub(crate) use selection::{BlockSet, Rows};
