//! The same-host relay in host memory, across real processes.
//!
//! | Promise | Where it is tested |
//! |---|---|
//! | An accepted operation completes once, and a refused one changes nothing | `refusals`, `random_mix`, `short_path` |
//! | Success means that all the right bytes are in place | `channel`, `tickets`, `in_place`, `dormant` |
//! | A buffer that a peer may touch is `held` | `deadlines` |
//! | Credits are conserved | `credit`, `deadlines`, `crashes`, `random_mix` |
//! | A slow, dead or faulty peer harms only its own traffic | `peers`, `crashes`, `handshake`, `scribbles` |
//! | What a peer wrote is checked | `handshake`, `scribbles`, `mutations`, `protection` |
//! | No allocation, lock, log or system call in steady state | the `steady_state` binary |
//! | Streams | `refusals`, and the `gpu` binary |
//! | No silent fallback | `paths` |
//! | Nothing survives `kill -9`, and a fork is harmless | `crashes`, `fork` |
//! | The process is someone else's | `guest`, `refusals` |
//! | The safe API is sound | `endings` |
//!
//! The tests that need root are ignored unless `--include-ignored` is given.

mod addresses;
mod channel;
mod crashes;
mod credit;
mod deadlines;
mod dormant;
mod endings;
mod fixtures;
mod fork;
mod guest;
mod handshake;
mod impostor;
mod in_place;
mod metrics;
mod mutations;
mod paths;
mod peers;
mod protection;
mod random_mix;
mod refusals;
mod scribbles;
mod short_path;
mod shortages;
mod tickets;
mod waiting;
