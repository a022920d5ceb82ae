//! Listing the runs that the CPU copies next. They are listed ahead, so that each copy can prefetch for the next.

use arrayvec::ArrayVec;

use crate::kv::{RangeCursor, next_run};

/// A tiny piece takes as long as this many bytes.
const MIN_RUN_COST_BYTES: usize = 256;
/// A longer piece takes so long to copy that finding it alone costs nothing.
const MAX_SMALL_PIECE_BYTES: usize = 8 << 10;
pub(super) const LISTED_RUNS: usize = 64;

/// Ranges that are contiguous on both sides, as `[from, to, len]`.
pub(super) type Runs = ArrayVec<[usize; 3], LISTED_RUNS>;

/// Fills `runs` anew, until a cursor ends or the budget is spent, and returns how many bytes they have.
pub(super) fn list_runs(
    from: &mut impl RangeCursor,
    to: &mut impl RangeCursor,
    budget_bytes: &mut usize,
    runs: &mut Runs,
) -> usize {
    let (mut sources, mut destinations, mut bytes) = ([0; LISTED_RUNS], [0; LISTED_RUNS], 0);
    runs.clear();
    while !runs.is_full()
        && let Some(((_, from_len), (_, to_len))) = from.peek().zip(to.peek())
    {
        let len = from_len.min(to_len);
        let cost_bytes = len.max(MIN_RUN_COST_BYTES);
        if len > MAX_SMALL_PIECE_BYTES || cost_bytes > *budget_bytes {
            let Some(run @ [.., len]) = next_run(from, to, *budget_bytes) else { break };
            runs.push(run);
            (bytes, *budget_bytes) = (bytes + len, budget_bytes.saturating_sub(len.max(MIN_RUN_COST_BYTES)));
            continue;
        }
        let count = runs.remaining_capacity().min(*budget_bytes / cost_bytes);
        let count = from.peek_pieces(len, &mut sources[..count]);
        let count = to.peek_pieces(len, &mut destinations[..count]);
        from.consume_pieces(len, count);
        to.consume_pieces(len, count);
        let mut run = [sources[0], destinations[0], 0];
        for (&source, &destination) in sources[..count].iter().zip(&destinations) {
            if (source, destination) != (run[0] + run[2], run[1] + run[2]) {
                runs.push(run);
                run = [source, destination, 0];
            }
            run[2] += len;
        }
        runs.push(run);
        (bytes, *budget_bytes) = (bytes + count * len, *budget_bytes - count * cost_bytes);
    }
    bytes
}
