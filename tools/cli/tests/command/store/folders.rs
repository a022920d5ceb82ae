//! Which tensors a model's folder gives, to `store load` and to `send`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use spinlane::store::{Lock, Manifest};

use super::Site;
use super::models::{bytes_of, contents};
use crate::files;
use crate::running::{Scene, Start};

const ONE: &str = "model-00001-of-00002.safetensors";
const TWO: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\n";

/// A tensor's name and length. The length tells the copies in different files apart.
type Tensors<'a> = &'a [(&'a str, u64)];

enum File<'a> {
    Weights(Tensors<'a>),
    Index(&'a [(&'a str, &'a str)]),
    Text(&'a str),
    Link(&'a str),
}
use File::*;

const SHARDS: [(&str, File<'_>); 2] = [(ONE, Weights(&[("a", 1)])), (TWO, Weights(&[("b", 2)]))];
const SHARD_INDEX: (&str, File<'_>) = (INDEX, Index(&[("a", ONE), ("b", TWO)]));
const OTHER_MODEL: File<'_> = Weights(&[("x", 8), ("y", 9)]);

fn folder_of<'a>(site: &Site, files: impl IntoIterator<Item = (&'a str, File<'a>)>) -> PathBuf {
    let folder = tempfile::tempdir_in(&site.folder).unwrap().keep();
    for (name, file) in files {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match file {
            Weights(tensors) => {
                let whole = tensors.iter().map(|(name, len)| (*name, "U8", std::slice::from_ref(len), *len));
                files::write(&path, &whole.collect::<Vec<_>>());
            }
            Index(map) => {
                let index = json!({"weight_map": map.iter().copied().collect::<Value>()});
                fs::write(path, index.to_string()).unwrap();
            }
            Text(text) => fs::write(path, text).unwrap(),
            Link(target) => symlink(target, path).unwrap(),
        }
    }
    folder
}

/// An empty `warning` means that there is none.
#[track_caller]
fn assert_loads(site: &Site, model: &Path, expected: Tensors<'_>, warning: &str) {
    let (code, _, stderr) = site.load(model).finish();
    assert!(code == Some(0) && stderr.contains(warning) && stderr.is_empty() == warning.is_empty(), "{stderr}");
    let manifest = site.connect(Lock::Read).manifest().unwrap().unwrap();
    let mut found: Vec<_> = manifest.tensors().iter().map(|tensor| (&*tensor.name, tensor.len as u64)).collect();
    found.sort();
    assert_eq!(found, expected);
}

#[test]
fn the_index_alone_decides_which_file_gives_which_tensor() {
    let site = Site::new();
    let _daemon = site.serve(&[]);
    for base in ["base.safetensors", "model.safetensors"] {
        let with_index = |index| {
            let weights = [(base, Weights(&[("a", 1), ("b", 2)])), ("new.safetensors", Weights(&[("b", 3), ("c", 4)]))];
            folder_of(&site, weights.into_iter().chain([(INDEX, Index(index))]))
        };
        let overlay = [("a", base), ("b", "new.safetensors"), ("c", "./new.safetensors")];
        assert_loads(&site, &with_index(&overlay), &[("a", 1), ("b", 3), ("c", 4)], "");
        let underlay = [("a", base), ("b", base), ("c", "new.safetensors")];
        assert_loads(&site, &with_index(&underlay), &[("a", 1), ("b", 2), ("c", 4)], "");
        let partial = [("a", base)];
        assert_loads(&site, &with_index(&partial), &[("a", 1)], "leaving out 1 tensor that the index");
        let misplaced = [("a", "new.safetensors"), ("b", base)];
        site.load(&with_index(&misplaced)).fails_with("new.safetensors, which lacks it");
    }
}

#[test]
fn stray_files_are_left_out() {
    let site = Site::new();
    let (_daemon, model) = (site.serve(&[]), [("a", 1), ("b", 2)]);
    let strays = [
        ("consolidated.safetensors", OTHER_MODEL),
        ("consolidated.safetensors.index.json", Index(&[("x", "consolidated.safetensors")])),
        ("model-00001-of-00003.safetensors", Weights(&[("a", 7)])),
    ];
    assert_loads(&site, &folder_of(&site, SHARDS.into_iter().chain([SHARD_INDEX]).chain(strays)), &model, "");
    let adapted = [("model.safetensors", Weights(&model)), ("adapter_model.safetensors", OTHER_MODEL)];
    assert_loads(&site, &folder_of(&site, adapted), &model, "");
    let from_zero = [("w-0-of-1.safetensors", Weights(&model[..1])), ("w-1-of-1.safetensors", Weights(&model[1..]))];
    assert_loads(&site, &folder_of(&site, from_zero), &model, "");
}

#[test]
fn a_choice_that_no_index_backs_is_mentioned() {
    let site = Site::new();
    let (_daemon, model) = (site.serve(&[]), [("a", 1), ("b", 2)]);
    let both = folder_of(&site, SHARDS.into_iter().chain([SHARD_INDEX, ("model.safetensors", OTHER_MODEL)]));
    assert_loads(&site, &both, &[("x", 8), ("y", 9)], "and not model.safetensors.index.json");
    assert_loads(&site, &both.join(INDEX), &model, "");
    let parts = [("encoder.safetensors", Weights(&model[..1])), ("head.safetensors", Weights(&model[1..]))];
    assert_loads(&site, &folder_of(&site, parts), &model, "joining all 2");
}

#[test]
fn a_folder_that_is_ambiguous_or_has_no_weights_is_refused_with_the_cause() {
    let site = Site::new();
    let _daemon = site.serve(&[]);
    for stray in ["consolidated", "model-00001-of-00001", "model.fp16-00001-of-00002", "model-00001-of-00002.fp16"] {
        let stray = format!("{stray}.safetensors");
        let folder = folder_of(&site, SHARDS.into_iter().chain([(&*stray, OTHER_MODEL)]));
        assert!(site.load(&folder).fails_with("and no index").contains(&stray));
    }
    for (files, cause) in [
        (vec![("w.safetensors", OTHER_MODEL), ("w.fp16.safetensors", OTHER_MODEL)], "too; name the one file"),
        (vec![("a.safetensors.index.json", Text("")), ("b.safetensors.index.json", Text(""))], "2 indexes"),
        (vec![("w-0-of-2.safetensors", OTHER_MODEL), ("w-2-of-2.safetensors", Weights(&[]))], "shard number 1"),
        (vec![("model.safetensors", Text(LFS_POINTER))], "git lfs pull"),
        (vec![(INDEX, Text(LFS_POINTER))], "git lfs pull"),
        (vec![(INDEX, Text("<!DOCTYPE html>"))], "failed download"),
        (vec![("model.safetensors", Link("../blobs/0a"))], "a link to ../blobs/0a, which is missing"),
        (vec![(INDEX, Link("../blobs/0b"))], "a link to ../blobs/0b, which is missing"),
        (vec![("pytorch_model.bin", Text("PK"))], "no .safetensors file; convert pytorch_model.bin"),
        (vec![("refs/main", Text("12")), ("snapshots/12/model.safetensors", OTHER_MODEL)], "/snapshots/12"),
        (vec![("model_index.json", Text("{}")), ("unet/w.safetensors", OTHER_MODEL)], "/unet"),
    ] {
        site.load(&folder_of(&site, files)).fails_with(cause);
    }
    assert_eq!(site.listing()["events"], json!([]));
}

#[test]
fn send_joins_a_folder_or_an_index_into_one_aligned_file() {
    let (site, mut scene) = (Site::new(), Scene::new());
    let folder = folder_of(&site, [(INDEX, Index(&[("odd", ONE), ("empty", ONE), ("wide", TWO), ("overlaid", TWO)]))]);
    let empty = ("empty", "F32", &[0][..], 0);
    files::write(&folder.join(ONE), &[("overlaid", "U8", &[6], 6), empty, ("odd", "U8", &[3], 3)]);
    files::write(&folder.join(TWO), &[("wide", "F64", &[300_000], 2_400_000), ("overlaid", "U8", &[6], 6)]);
    for model in [folder.clone(), folder.join(INDEX)] {
        scene.input = model;
        let receiver = scene.recv().start();
        assert!(scene.send().start().succeeds().contains("4 tensors"));
        receiver.succeeds();
        for (name, shard) in [("odd", ONE), ("empty", ONE), ("wide", TWO), ("overlaid", TWO)] {
            assert!(bytes_of(&scene.output, name) == bytes_of(&folder.join(shard), name), "{name}");
        }
        let header = contents(&scene.output).0;
        assert_eq!(header["wide"], json!({"dtype": "F64", "shape": [300_000], "data_offsets": [0, 2_400_000]}));
        assert_eq!(header["__metadata__"], json!({"format": "pt"}));
        fs::remove_file(&scene.output).unwrap();
    }
}

#[test]
fn a_dump_refuses_a_dtype_that_safetensors_cannot_read() {
    let site = Site::new();
    let (_daemon, out) = (site.serve(&[]), site.file("out"));
    for (dtype, len) in [("C32", 4), ("C128", 16), ("float32", 4)] {
        let (mut writer, mut manifest) = (site.connect(Lock::Write), Manifest::new());
        manifest.push("phase", dtype, &[1], len).unwrap();
        writer.load(&manifest, |_, _, _| spinlane::Result::<()>::Ok(())).and_then(|()| writer.commit()).unwrap();
        site.dump(&out).fails_with(&format!("\"phase\" has the dtype {dtype}, which safetensors cannot read"));
        assert!(!out.exists());
    }
}
