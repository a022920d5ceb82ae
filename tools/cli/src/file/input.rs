//! Reading a safetensors file. It is never mapped, since a mapped file that shrinks kills its reader.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{Mode, OFlags};

use super::layout::{Layout, MAX_HEADER_BYTES, PREFIX_BYTES};

/// How other files that hold or stand for a model begin.
const FOREIGN_STARTS: [(&[u8], &str); 10] = [
    (b"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"),
    (b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or an .npz; convert it first"),
    (b"\x80", "a pickle, such as an old PyTorch checkpoint; convert it first"),
    (b"GGUF", "a GGUF model; convert it first"),
    (b"\x93NUMPY", "a NumPy array; convert it first"),
    (b"\x89HDF", "an HDF5 file; convert it first"),
    (b"\x1f\x8b", "gzip data; unpack it first"),
    (b"\x28\xb5\x2f\xfd", "zstd data; unpack it first"),
    (b"<", "HTML or XML, such as the page of a failed download"),
    (b"{", "JSON; the name of a sharded model's index must end in .json"),
];

/// An open file whose header has been checked.
pub(super) struct Input {
    file: File,
    pub path: PathBuf,
    opened: Metadata,
    /// The JSON, with its padding.
    pub header: Vec<u8>,
    pub layout: Layout,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        Self::try_open(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn try_open(path: &Path) -> Result<Self> {
        // Without NONBLOCK, a named pipe would wait here for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(|cause| explain_open(path, cause.into()))?);
        let opened = file.metadata()?;
        ensure!(!opened.is_dir(), "it is a folder; name a .safetensors file in it");
        ensure!(opened.is_file(), "it is a pipe or a device, not a regular file");
        let mut header = vec![0; read_header_len(&file, opened.len())?];
        file.read_exact_at(&mut header, PREFIX_BYTES)?;
        let layout = Layout::parse(&header, opened.len()).context("not a whole safetensors file")?;
        Ok(Self { file, path: path.into(), opened, header, layout })
    }

    /// Fills `bytes` from `offset` on, and fails if the file has changed since it was opened.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(bytes, offset);
        self.check_unchanged()?;
        read.with_context(|| format!("cannot read {}", self.path.display()))
    }

    pub fn check_unchanged(&self) -> Result<()> {
        let (path, then) = (self.path.display(), &self.opened);
        let now = self.file.metadata().with_context(|| format!("cannot read {path}"))?;
        ensure!(now.len() >= then.len(), "{path} shrank from {} to {} bytes while it was read", then.len(), now.len());
        let stamp = |state: &Metadata| (state.len(), state.mtime(), state.mtime_nsec());
        ensure!(stamp(&now) == stamp(then), "{path} changed while it was read");
        Ok(())
    }
}

/// A model in Hugging Face's cache is made of links, which a copy or an unfinished download leaves dangling.
pub(super) fn explain_open(path: &Path, cause: io::Error) -> anyhow::Error {
    match path.read_link() {
        Ok(target) if cause.kind() == io::ErrorKind::NotFound => {
            anyhow!("it is a link to {}, which is missing; download or copy the model again", target.display())
        }
        _ => cause.into(),
    }
}

/// What a file that begins with `start` seems to be, and what to do about it.
pub(super) fn foreign_format(start: &[u8]) -> Option<&'static str> {
    FOREIGN_STARTS.iter().find(|(magic, _)| start.starts_with(magic)).map(|(_, likeness)| *likeness)
}

fn read_header_len(file: &File, file_bytes: u64) -> Result<usize> {
    ensure!(file_bytes > 0, "not a safetensors file: it is empty");
    let mut start = Vec::new();
    file.take(32).read_to_end(&mut start)?;
    // The format has no magic number, and a true length may look like another format's. So other
    // formats are considered only once this one is ruled out.
    if let Some((prefix, json)) = start.split_first_chunk()
        && let header_bytes @ 1..=MAX_HEADER_BYTES = u64::from_le_bytes(*prefix)
        && matches!(json.trim_ascii_start().first(), Some(b'{') | None)
    {
        let needed = PREFIX_BYTES + header_bytes;
        ensure!(
            needed <= file_bytes,
            "not a whole safetensors file: it is truncated: it has {file_bytes} bytes, and its header needs {needed}"
        );
        return Ok(header_bytes as usize);
    }
    ensure!(file_bytes >= PREFIX_BYTES, "not a safetensors file, or a truncated one: it has only {file_bytes} bytes");
    match foreign_format(&start) {
        Some(likeness) => bail!("not a safetensors file: it looks like {likeness}"),
        None => bail!("not a safetensors file: it does not begin with a header of at most {MAX_HEADER_BYTES} bytes"),
    }
}
