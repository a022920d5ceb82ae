//! `store load` and `store dump`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use spinlane::store::{self, Lock};
use spinlane_tests::eventually;

use super::Site;
use crate::files::{self, MIXED, Tensor};
use crate::running::Start;

const FIRST: [Tensor<'_>; 2] = [("embedding", "F16", &[100, 3], 600), ("mask", "BOOL", &[3], 3)];
const SECOND: [Tensor<'_>; 1] = [("head", "F64", &[9], 72)];

/// The header of a file, and the bytes after it.
pub(super) fn contents(path: &Path) -> (Value, Vec<u8>) {
    let mut bytes = fs::read(path).unwrap();
    let data = bytes.split_off(8 + usize::from_le_bytes(*bytes.first_chunk().unwrap()));
    (serde_json::from_slice(&bytes[8..]).unwrap(), data)
}

pub(super) fn bytes_of(path: &Path, name: &str) -> Vec<u8> {
    let (header, data) = contents(path);
    let [start, end] = [0, 1].map(|side| header[name]["data_offsets"][side].as_u64().unwrap() as usize);
    data[start..end].into()
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    Command::new("cmp").arg("-s").arg(one).arg(other).status().unwrap().success()
}

/// Two processes read at the same time, after the loader has exited.
fn dump_twice(site: &Site) -> PathBuf {
    let copies = ["one", "other"].map(|name| site.file(name));
    for reader in copies.each_ref().map(|copy| site.dump(copy)) {
        reader.succeeds();
    }
    assert!(is_same_file(&copies[0], &copies[1]));
    copies[0].clone()
}

#[test]
fn two_readers_see_the_bytes_of_distilgpt2() {
    let site = Site::new();
    let _daemon = site.serve(&[]);
    let report = site.load(files::distilgpt2()).succeeds();
    assert!(report.contains("into cpu: 82 tensors, 336.5 MiB"), "{report}");
    let shown = site.command(&["ls"]).start().succeeds();
    assert!(shown.contains("1 allocation,") && shown.contains("[50257, 768]"), "{shown}");
    assert!(contents(&dump_twice(&site)) == contents(files::distilgpt2()));
}

fn every_tensor_comes_back(device: &str, tensors: &[Tensor<'_>]) -> Value {
    let site = Site::new();
    let (_daemon, model) = (site.serve(&["--device", device]), site.file("model é.bin"));
    files::write(&model, tensors);
    assert!(site.load(&model).succeeds().contains(&format!("into {device}")));
    assert!(contents(&dump_twice(&site)) == contents(&model));
    site.listing()
}

/// Widest first, so that a dump keeps the order.
fn aligned_mixture() -> Vec<Tensor<'static>> {
    [1, 0, 7, 3, 4, 5, 6].map(|index| MIXED[index]).into_iter().chain([("empty", "U8", &[0, 64][..], 0)]).collect()
}

#[test]
fn every_dtype_and_shape_comes_back() {
    assert_eq!(every_tensor_comes_back("cpu", &aligned_mixture())["metadata"], json!({"format": "pt"}));
    assert_eq!(every_tensor_comes_back("cpu", &[])["tensors"], json!([]));
}

#[test]
#[ignore = "needs a GPU"]
fn two_readers_see_the_bytes_of_a_model_on_a_gpu() {
    let large: [Tensor<'_>; 2] = [("a", "F64", &[5000, 5001], 200_040_000), ("b", "I64", &[7_000_001], 56_000_008)];
    assert_eq!(every_tensor_comes_back("cuda:0", &[&large, &aligned_mixture()[..]].concat())["device"], "cuda:0");
}

fn write_shards(site: &Site, folder: &str) -> [PathBuf; 2] {
    let shards = [1, 2].map(|number| site.file(&format!("{folder}/model-0000{number}-of-00002.safetensors")));
    files::write(&shards[0], &FIRST);
    files::write(&shards[1], &SECOND);
    shards
}

fn write_index(site: &Site, folder: &str, head_file: &str) {
    let first = "model-00001-of-00002.safetensors";
    let index = json!({"metadata": {}, "weight_map": {"embedding": first, "mask": first, "head": head_file}});
    fs::write(site.file(&format!("{folder}/model.safetensors.index.json")), format!("\u{feff}{index:#}\r\n")).unwrap();
}

#[test]
fn shards_load_from_a_folder_or_an_index_and_dump_aligned() {
    let site = Site::new();
    let (_daemon, shards) = (site.serve(&[]), write_shards(&site, "plain"));
    fs::write(site.file("plain/._model-00001-of-00002.safetensors"), "left by macOS").unwrap();
    write_shards(&site, "indexed");
    write_index(&site, "indexed", "model-00002-of-00002.safetensors");
    files::write(&site.file("indexed/consolidated.safetensors"), &FIRST);
    for model in ["plain", "indexed/", "indexed/model.safetensors.index.json"] {
        assert!(site.load(&site.file(model)).succeeds().contains("3 tensors"));
        let copy = dump_twice(&site);
        for (shard, name) in [(0, "embedding"), (0, "mask"), (1, "head")] {
            assert_eq!(bytes_of(&copy, name), bytes_of(&shards[shard], name));
        }
        assert_eq!(contents(&copy).0["head"]["data_offsets"][0], 0);
    }
}

#[test]
fn a_model_that_cannot_load_leaves_the_store_as_it_was() {
    let site = Site::new();
    let (_daemon, [good, _]) = (site.serve(&["--capacity", "1MiB"]), write_shards(&site, "good"));
    site.load(&good).succeeds();
    let before = site.listing();

    let whole = fs::read(&good).unwrap();
    fs::write(site.file("cut"), &whole[..whole.len() - 1]).unwrap();
    fs::write(site.file("pointer"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    fs::write(site.file("no tensors/config.json"), "{}").unwrap();
    files::write_sparse(&site.file("large"), (1 << 20) + 1);
    fs::remove_file(&write_shards(&site, "half")[1]).unwrap();
    files::write(&write_shards(&site, "twice")[1], &FIRST);
    for (folder, head_file) in [("lost", "gone"), ("wrong", "model-00001-of-00002.safetensors"), ("out", "../cut")] {
        write_shards(&site, folder);
        write_index(&site, folder, head_file);
    }
    for (model, cause) in [
        ("missing", "No such file"),
        ("cut", "truncated"),
        ("pointer", "Git LFS"),
        ("no tensors", "no .safetensors file"),
        ("no tensors/config.json", "not the index"),
        ("large", "capacity"),
        ("half", "only 1 of the model's 2 shards"),
        ("twice", "too; name the one file"),
        ("lost", "gone"),
        ("wrong", "lacks it"),
        ("out", "outside its folder"),
    ] {
        site.load(&site.file(model)).fails_with(cause);
    }
    assert_eq!(site.listing(), before);
}

#[test]
fn a_load_waits_for_the_readers() {
    let site = Site::new();
    let (_daemon, [first, second]) = (site.serve(&[]), write_shards(&site, "model"));
    site.load(&first).succeeds();
    let reader = site.connect(Lock::Read);
    site.command(&["load", "--timeout", "0.01"]).arg(&second).start().fails_with("readers or another writer hold it");
    let loader = site.load(&second);
    eventually("the loader waits", || store::status(&site.socket).unwrap().waiting_writers == 1);
    drop(reader);
    loader.succeeds();
    assert_eq!(site.listing()["tensors"][0]["name"], "head");
}

#[test]
fn a_failed_load_loses_nothing_if_the_last_commit_is_kept() {
    let site = Site::new();
    let _daemon = site.serve(&["--keep-last-commit", "--capacity", "1MiB"]);
    let (old, new) = (site.file("old"), site.file("new"));
    files::write(&old, &FIRST);
    site.load(&old).succeeds();
    files::write_sparse(&new, 1 << 20);
    site.load(&new).fails_with("that --keep-last-commit keeps");
    assert!(contents(&dump_twice(&site)) == contents(&old));
}

#[test]
fn a_dump_that_fails_leaves_the_old_file() {
    let site = Site::new();
    let out = site.file("out/copy");
    fs::write(&out, "precious").unwrap();
    site.dump(&out).fails_with("no store listens");
    let _daemon = site.serve(&[]);
    site.dump(&out).fails_with("is empty");
    site.connect(Lock::Write).commit().unwrap();
    site.dump(&out).fails_with("no manifest");
    site.dump(&site.folder.path().join("missing/copy")).fails_with("missing/copy");
    assert_eq!(fs::read_to_string(&out).unwrap(), "precious");
    assert_eq!(fs::read_dir(out.parent().unwrap()).unwrap().count(), 1);
}
