//! Every parser of outside bytes, with samples of its format. `tools/fuzz` drives them.
//!
//! `engine/formats.txt` has the samples' bytes, which must never change, and then what fuzzing has found.

use crate::{cache, memory, metrics, relay, rpc, store};

/// Says whether the bytes were accepted, and panics if something that must hold then does not.
pub type Parser = fn(&[u8]) -> bool;

pub(crate) struct Target {
    pub(crate) name: &'static str,
    /// Made by today's encoders.
    #[cfg_attr(not(test), expect(dead_code))]
    pub(crate) samples: fn() -> Vec<Vec<u8>>,
    pub(crate) parse: Parser,
}

fn targets() -> impl Iterator<Item = &'static Target> {
    [
        relay::wire::fuzzing::TARGETS,
        relay::simulator::fuzzing::TARGETS,
        rpc::fuzzing::TARGETS,
        store::fuzzing::TARGETS,
        memory::fuzzing::TARGETS,
        metrics::fuzzing::TARGETS,
        cache::fuzzing::TARGETS,
        cache::disk::fuzzing::TARGETS,
    ]
    .into_iter()
    .flatten()
}

/// The parser of this name.
pub fn parser(name: &str) -> Option<Parser> {
    targets().find(|target| target.name == name).map(|target| target.parse)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::random::mix;

    const FORMATS: &str = include_str!("../formats.txt");

    /// Each line's parser and bytes.
    fn recorded(kind: &str) -> impl Iterator<Item = (Parser, Vec<u8>)> {
        FORMATS
            .lines()
            .filter_map(move |line| line.strip_prefix(kind)?.trim().split_once(' '))
            .map(|(name, digits)| (parser(name).unwrap(), hex::decode(digits).unwrap()))
    }

    #[test]
    fn every_format_keeps_its_bytes() {
        let lines = targets().flat_map(|target| (target.samples)().into_iter().map(|sample| (target.name, sample)));
        let lines = lines.map(|(name, sample)| format!("sample {name} {}\n", hex::encode(sample)));
        let missing: String = lines.filter(|line| !FORMATS.contains(line)).collect();
        assert!(missing.is_empty(), "a format has changed, or these lines are new to formats.txt:\n{missing}");
        for (line, (parse, bytes)) in recorded("sample").enumerate() {
            assert!(parse(&bytes), "sample {line} is no longer accepted");
        }
    }

    #[test]
    fn findings_and_seeded_damage_break_no_parser() {
        recorded("finding").for_each(|(parse, bytes)| _ = parse(&bytes));
        let mut outcomes = [0; 2];
        for (parse, sample) in recorded("sample") {
            for random in (0..300).map(mix) {
                let mut damaged = sample.clone();
                damaged[random as usize % sample.len()] = [0, 0xff, (random >> 32) as u8][(random >> 40) as usize % 3];
                damaged.truncate(if random >> 61 == 0 { (random >> 16) as usize % sample.len() } else { usize::MAX });
                outcomes[usize::from(parse(&damaged))] += 1;
            }
        }
        assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
    }
}
