//! The tier's files. Any call here may block for ever, so the daemon's loop makes none.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use spinlane_ring::fork::{Fd, NoFork};

use super::format::{BadHeader, FileHeader, FileKind, HEADER_BYTES};
use super::index::{DiskIndex, IndexLoader};
use crate::error::{Error, ErrorKind, Result};

/// The files lie in a folder of their own, so that the one which the user named keeps its permissions and contents.
pub(super) const SUBFOLDER: &str = "spinlane-cache";
/// A daemon that was killed keeps its lock until its last write has ended.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// The folder, which stays locked until the last thread that could write to it has let go.
pub(super) struct DiskFolder {
    fd: Fd,
    path: PathBuf,
}

impl DiskFolder {
    /// The error's kind is `Unavailable` if the disk is at fault, and not the path.
    pub(super) fn open(parent: &Path) -> Result<Self> {
        let path = parent.join(SUBFOLDER);
        let cannot_open = |cause: io::Error| {
            let kind = match cause.raw_os_error() {
                Some(libc::EACCES | libc::EPERM) => ErrorKind::PermissionDenied,
                None | Some(libc::EEXIST | libc::ENOTDIR | libc::ENOENT | libc::ELOOP | libc::ENAMETOOLONG) => {
                    ErrorKind::InvalidArgument
                }
                Some(_) => ErrorKind::Unavailable,
            };
            Error::new(kind, format!("cannot open the folder {path:?}: {cause}"))
        };
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(cannot_open)?;
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(&path, flags, Mode::empty()).map_err(|e| cannot_open(e.into()))?);

        let metadata = folder.metadata().map_err(cannot_open)?;
        if metadata.uid() != rustix::process::geteuid().as_raw() {
            let text = format!("the folder {path:?} belongs to user {}, who could change its entries", metadata.uid());
            return Err(Error::new(ErrorKind::PermissionDenied, text));
        }
        if metadata.mode() & 0o077 != 0 {
            folder.set_permissions(Permissions::from_mode(0o700)).map_err(cannot_open)?;
        }

        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(Self { fd: NoFork::enter().adopt(folder.into()), path }),
                Err(TryLockError::Error(cause)) => return Err(cannot_open(cause)),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_PATIENCE / 100),
                Err(TryLockError::WouldBlock) => {
                    let text = format!("another daemon uses the folder {parent:?}; give each its own");
                    return Err(Error::new(ErrorKind::AddressInUse, text));
                }
            }
        }
    }

    /// Chunks bypass the page cache where the file system allows it, since the memory tier is their cache.
    pub(super) fn open_file(&self, kind: FileKind, file_id: u64, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = |flags| rustix::fs::openat(&self.fd, kind.name(file_id), flags, Mode::RUSR | Mode::WUSR);
        let file = match kind {
            FileKind::Index => open(flags),
            FileKind::Chunks => match open(flags | OFlags::DIRECT) {
                Err(Errno::INVAL) => open(flags),
                opened => opened,
            },
        };
        Ok(file?.into())
    }

    /// Reads the index files, and no chunk. It deletes those of our files that can never be of use.
    pub(super) fn load(&self, empty_index: DiskIndex) -> DiskIndex {
        let mut loader = IndexLoader::new(empty_index);
        let file_ids = self.file_ids().unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot list the folder {:?}", self.path);
            BTreeSet::new()
        });
        for file_id in file_ids {
            let is_useful = self.open_index(file_id).and_then(|index| match index {
                Ok((header, records)) => {
                    Ok(loader.add(header, self.chunks_len(file_id)?, BufReader::with_capacity(1 << 16, records)))
                }
                Err(BadHeader::Damaged) => Ok(false),
                Err(BadHeader::Newer { version }) => Err(io::Error::other(format!("it has version {version}"))),
            });
            let path = self.path.join(FileKind::Index.name(file_id));
            match is_useful {
                Ok(true) => {}
                // If it cannot be deleted, the next start tries again.
                Ok(false) => _ = self.remove(file_id),
                Err(error) => tracing::warn!(%error, "the cache cannot use {path:?}, and leaves it alone"),
            }
        }
        loader.finish()
    }

    /// Deletes the files of one namespace or of all, so that no crash brings them back. It goes by what is on the
    /// disk, which may have files that an earlier try could not delete.
    pub(super) fn clear(&self, namespace: Option<&str>) -> Result<()> {
        let failed = |path: &Path, cause| Error::system(format_args!("delete the entries in {path:?}"), cause);
        let clear_files = |file_id| {
            let is_meant = match self.open_index(file_id)? {
                Ok((header, _)) => namespace.is_none_or(|name| name == &*header.namespace),
                Err(header) => header == BadHeader::Damaged,
            };
            if is_meant { self.remove(file_id) } else { Ok(()) }
        };
        // One file that fails does not keep the others.
        let mut outcome = Ok(());
        for file_id in self.file_ids().map_err(|cause| failed(&self.path, cause))? {
            let path = || self.path.join(FileKind::Index.name(file_id));
            outcome = outcome.and(clear_files(file_id).map_err(|cause| failed(&path(), cause)));
        }
        outcome.and(rustix::fs::fsync(&self.fd).map_err(|cause| failed(&self.path, cause.into())))
    }

    /// The index goes first. Chunks that a crash leaves without one are deleted at the next start.
    pub(super) fn remove(&self, file_id: u64) -> io::Result<()> {
        [FileKind::Index, FileKind::Chunks].into_iter().try_for_each(|kind| {
            match rustix::fs::unlinkat(&self.fd, kind.name(file_id), AtFlags::empty()) {
                Err(Errno::NOENT) => Ok(()),
                result => Ok(result?),
            }
        })
    }

    fn file_ids(&self) -> io::Result<BTreeSet<u64>> {
        let mut file_ids = BTreeSet::new();
        for entry in Dir::read_from(&self.fd)? {
            file_ids.extend(entry?.file_name().to_str().ok().and_then(FileKind::parse).map(|(_, file_id)| file_id));
        }
        Ok(file_ids)
    }

    /// The header, and the file at its first record. A missing index counts as a damaged one.
    fn open_index(&self, file_id: u64) -> io::Result<Result<(FileHeader, File), BadHeader>> {
        let file = match self.open_file(FileKind::Index, file_id, OFlags::RDONLY) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Err(BadHeader::Damaged)),
            opened => opened?,
        };
        let mut bytes = Vec::new();
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
        Ok(FileHeader::decode(&bytes, file_id).map(|header| (header, file)))
    }

    fn chunks_len(&self, file_id: u64) -> io::Result<u64> {
        match rustix::fs::statat(&self.fd, FileKind::Chunks.name(file_id), AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(0),
            status => Ok(status?.st_size as u64),
        }
    }
}
