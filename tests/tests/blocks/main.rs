//! Block copies and leases. Results are compared, byte for byte, with a plain reference copy.
//!
//! | Module | Shows |
//! |---|---|
//! | `copies`, `gpu::copies` | Any layout, ids, slice and alignment, on every path |
//! | `copy_threads` | Copies that threads share, and what those threads cost |
//! | `pace` | How much a pass copies, with and without messages or calls on the lane |
//! | `refusals` | Bad input is refused before a byte moves |
//! | `queueing`, `gpu::queueing` | One completion, back-pressure, urgency, and the reuse of descriptors |
//! | `gpu::streams` | Stream order, fences, and graph capture |
//! | `gpu::scratch` | The scratch pool |
//! | `leases`, `lease_endings`, `gpu::leases` | Offers and pulls, and every way that they end |
//! | `lease_turns` | Many requests on one link, counted releases, keys that are used once, and time-outs |
//! | `direct`, `gpu::direct` | Direct pulls: reused blocks, dead owners, and which memory allows them |
//! | `unlike` | Pulls between caches that differ in order, heads, tokens and layers |
//! | `addresses`, `by_address`, `gpu::addresses` | Pulls by address, and connects that do not wait |
//! | `offer_room` | Offers and other operations do not use up each other's slots |
//! | `completions` | Taking all events at once, and durations |
//! | `heap` | Steady state does not allocate |

mod addresses;
mod by_address;
mod cache;
mod completions;
mod copies;
mod copy_threads;
mod direct;
mod gpu;
mod heap;
mod lease_endings;
mod lease_turns;
mod leases;
mod offer_room;
mod pace;
mod queueing;
mod refusals;
mod scenario;
mod unlike;

use spinlane_tests::gpu::{cuda, harness};
