//! The index of a sharded model, which alone decides which file gives which tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::MAX_HEADER_BYTES;
use super::input::{explain_open, foreign_format};

pub struct Index {
    pub path: PathBuf,
    /// Each tensor's file, by a path that starts with the index's folder.
    pub file_of: BTreeMap<String, PathBuf>,
}

#[derive(Deserialize)]
struct IndexJson {
    weight_map: BTreeMap<String, PathBuf>,
}

impl Index {
    pub fn read(path: &Path) -> Result<Self> {
        let mut file_of = read_weight_map(path).with_context(|| format!("cannot read {}", path.display()))?;
        // Paths compare by their parts, so `a` and `./a` are equal once they follow a folder.
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        file_of.values_mut().for_each(|file| *file = folder.join(&file));
        Ok(Self { path: path.into(), file_of })
    }

    pub fn files(&self) -> BTreeSet<&PathBuf> {
        self.file_of.values().collect()
    }
}

fn read_weight_map(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let file = fs::metadata(path).map_err(|cause| explain_open(path, cause))?;
    ensure!(file.is_file() && file.len() <= MAX_HEADER_BYTES, "an index is a file of at most {MAX_HEADER_BYTES} bytes");
    let bytes = fs::read(path)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let explain = |cause| match foreign_format(json) {
        Some(likeness) if !json.starts_with(b"{") => anyhow!("it looks like {likeness}"),
        _ => anyhow!("{cause}"),
    };
    let IndexJson { weight_map } =
        serde_json::from_slice(json).map_err(explain).context("not the index of a sharded model")?;
    ensure!(!weight_map.is_empty(), "the index lists no tensor");
    for file in weight_map.values() {
        let stays_inside = file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(stays_inside, "the index names {}, which is outside its folder", file.display());
    }
    Ok(weight_map)
}
