//! Feeds libFuzzer's inputs to the parser that `SPINLANE_PARSER` names.

#![no_main]

use std::sync::LazyLock;

static PARSE: LazyLock<spinlane::fuzzing::Parser> = LazyLock::new(|| {
    let name = std::env::var("SPINLANE_PARSER").expect("run this through tools/fuzz");
    spinlane::fuzzing::parser(&name).or_else(|| spinlane_cli::fuzzing::parser(&name)).expect("no parser has that name")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = PARSE(bytes);
});
