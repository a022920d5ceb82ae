//! Which files of a folder make its model.
//!
//! Folders often hold more than one: an older split, a consolidated copy, an adapter, an fp16 variant.
//! Joining two would give stale or doubled tensors, so a choice that is in doubt is refused.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::index::Index;
use crate::terminal;

const SUFFIX: &str = ".safetensors";
const INDEX_SUFFIX: &str = ".safetensors.index.json";
const USUAL_FILE: &str = "model.safetensors";
const USUAL_INDEX: &str = "model.safetensors.index.json";
const OTHER_FORMATS: [&str; 9] = [".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npz"];

/// What a model is read from.
pub(super) enum ModelFiles {
    Indexed(Index),
    /// Every tensor of each of these files.
    Whole(Vec<PathBuf>),
}

pub(super) fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(suffix)
}

pub(super) fn choose_in(folder: &Path) -> Result<ModelFiles> {
    let paths = list(folder)?;
    let named = |suffix| paths.iter().filter(|path| has_suffix(path, suffix)).cloned().collect::<Vec<_>>();
    let (indexes, files) = (named(INDEX_SUFFIX), named(SUFFIX));
    let (usual_file, usual_index) = (folder.join(USUAL_FILE), folder.join(USUAL_INDEX));
    let usual_index = indexes.contains(&usual_index).then_some(usual_index);
    if files.contains(&usual_file) {
        return Ok(choose_with_usual_file(usual_file, usual_index, &files));
    }
    match (usual_index.as_ref(), &indexes[..]) {
        (Some(index), _) | (None, [index]) => Index::read(index).map(ModelFiles::Indexed),
        (None, []) if files.is_empty() => bail!("it has no {SUFFIX} file{}", nearest_miss(&paths)),
        (None, []) => check_one_model(&files).map(|()| ModelFiles::Whole(files)),
        (None, _) => bail!("it has {} indexes; name the one to load", indexes.len()),
    }
}

/// Sorted, and without hidden files, such as the `._NAME` that macOS leaves beside each file.
fn list(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.retain(|path| !name_of(path).starts_with('.'));
    paths.sort();
    Ok(paths)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// `model.safetensors` comes first, as for Hugging Face's loaders, unless it is one of the index's files.
fn choose_with_usual_file(file: PathBuf, index: Option<PathBuf>, files: &[PathBuf]) -> ModelFiles {
    if let Some(index) = index.as_ref().and_then(|path| Index::read(path).ok())
        && index.files().contains(&&file)
    {
        return ModelFiles::Indexed(index);
    }
    if let Some(other) = index.as_ref().or_else(|| files.iter().find(|other| ShardName::of(other).is_some())) {
        let (file, other) = (file.display(), name_of(other));
        terminal::warn(format_args!("taking {file}, and not {other} beside it; name a file or an index to be sure"));
    }
    ModelFiles::Whole(vec![file])
}

/// With no index, only their names can show that several files belong together.
fn check_one_model(files: &[PathBuf]) -> Result<()> {
    let Some((shard, first)) = files.iter().find_map(|file| Some((file, ShardName::of(file)?))) else {
        if let [first, _, ..] = files {
            let (count, folder) = (files.len(), first.parent().unwrap_or(first).display());
            terminal::warn(format_args!("joining all {count} {SUFFIX} files of {folder}, since it has no index"));
        }
        return Ok(());
    };
    let mut numbers = BTreeSet::new();
    for file in files {
        let Some(name) = ShardName::of(file).filter(|name| name.is_in_series_of(&first)) else {
            let (shard, other) = (name_of(shard), name_of(file));
            bail!("it has {other} beside shards such as {shard}, and no index; name a file, or move one model away");
        };
        numbers.insert(name.number);
    }
    // Some series start at 0, and some of those still end at their count.
    let (found, count) = (numbers.len(), first.count);
    ensure!(found >= count, "it has only {found} of the model's {count} shards");
    let mut expected = usize::from(!numbers.contains(&0))..;
    match numbers.iter().zip(&mut expected).find(|(number, expected)| *number != expected) {
        Some((_, missing)) => bail!("it lacks the model's shard number {missing}"),
        None => Ok(()),
    }
}

/// The parts of `SERIES00001-of-00004.safetensors`.
struct ShardName<'a> {
    series: &'a str,
    number: usize,
    count: usize,
    /// Such as `.fp16`, between the count and the suffix.
    variant: &'a str,
}

impl<'a> ShardName<'a> {
    fn of(file: &'a Path) -> Option<Self> {
        let is_digit = |character: char| character.is_ascii_digit();
        let (before, after) = file.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (series, variant) = (before.trim_end_matches(is_digit), after.trim_start_matches(is_digit));
        let (number, count) = (before.strip_prefix(series)?.parse().ok()?, after.strip_suffix(variant)?.parse().ok()?);
        Some(Self { series, number, count, variant })
    }

    fn is_in_series_of(&self, other: &Self) -> bool {
        (self.series, self.count, self.variant) == (other.series, other.count, other.variant)
    }
}

/// The end of the error for a folder with no weights, which says what it has in their place.
fn nearest_miss(paths: &[PathBuf]) -> String {
    // Two levels reach a pipeline's `unet`, and `snapshots/REVISION` in Hugging Face's cache.
    let inside = |folder: &PathBuf| list(folder).unwrap_or_default();
    let below = paths.iter().flat_map(|path| std::iter::once(path.clone()).chain(inside(path)));
    let has_weights = |folder: &PathBuf| inside(folder).iter().any(|path| has_suffix(path, SUFFIX));
    let folders: Vec<_> = below.filter(has_weights).take(3).map(|folder| folder.display().to_string()).collect();
    if !folders.is_empty() {
        return format!("; name a folder below it, such as {}", folders.join(" or "));
    }
    let other = paths.iter().find(|path| OTHER_FORMATS.iter().any(|suffix| has_suffix(path, suffix)));
    other.map_or(String::new(), |other| format!("; convert {} first", name_of(other)))
}
