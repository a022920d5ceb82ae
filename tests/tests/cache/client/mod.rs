//! The client, against a real daemon. Loaded bytes are compared with a plain reference copy.
//!
//! | Module | Shows |
//! |---|---|
//! | `transfers` | Any layout, ids and layers; misses, mismatches and refusals; a full cache; urgency |
//! | `endings` | Cancelling and closing at every stage leaks no slot, descriptor or thread; forks |
//! | `daemons` | A daemon that is absent, stopped, killed or replaced costs misses, and never wrong bytes |
//! | `gpu` | Every path, streams, pinning, and copies that outlast their operation |

mod daemons;
mod endings;
mod fixtures;
mod gpu;
mod transfers;
