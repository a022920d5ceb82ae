//! The command's parsers of outside bytes. `tools/fuzz` drives them, from the lines of `formats.txt`.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Component, Path};

use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::IntoBytes;

use crate::commands::parse_seconds;
use crate::file::{Index, JoinedFile};
use crate::transfer::protocol::TransferHeader;

/// The parser of this name. It says whether the bytes were accepted, and panics if something that must hold does not.
pub fn parser(name: &str) -> Option<fn(&[u8]) -> bool> {
    Some(match name {
        "safetensors" => |bytes| as_file(bytes, read_model),
        "model-index" => |bytes| as_file(bytes, read_index),
        "transfer-terms" => parse_terms,
        "seconds" => |bytes| std::str::from_utf8(bytes).is_ok_and(|text| parse_seconds(text).is_ok()),
        _ => return None,
    })
}

fn as_file(bytes: &[u8], read: fn(&Path) -> bool) -> bool {
    let mut file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    read(Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())))
}

/// The pieces of an accepted file cover it from its header to its end.
fn read_model(path: &Path) -> bool {
    let Ok(model) = JoinedFile::open(path) else { return false };
    let end = model.layout.pieces(64).fold(8 + model.header.len() as u64, |offset, piece| {
        assert_eq!(piece.offset, offset);
        offset + piece.len as u64
    });
    assert_eq!(end, path.metadata().unwrap().len());
    true
}

/// An accepted index names nothing outside its folder.
fn read_index(path: &Path) -> bool {
    let Ok(index) = Index::read(path) else { return false };
    for file in index.files() {
        assert!(file.starts_with(path.parent().unwrap()) && file.components().all(|part| part != Component::ParentDir));
    }
    true
}

fn parse_terms(bytes: &[u8]) -> bool {
    let Ok(terms) = TransferHeader::decode(bytes, 4096) else { return false };
    assert!((1..=4096).contains(&terms.piece_bytes()));
    assert_eq!(TransferHeader::decode(terms.as_bytes(), 4096).unwrap().as_bytes(), terms.as_bytes());
    true
}

#[test]
fn samples_are_accepted_and_findings_break_no_parser() {
    for line in include_str!("../formats.txt").lines().filter(|line| !line.starts_with('#')) {
        let [kind, name, digits] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert!(parser(name).unwrap()(&hex::decode(digits).unwrap()) || kind == "finding", "{line}");
    }
}
