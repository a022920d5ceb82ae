//! The project's shared libraries, which a benchmark calls as a C program does.

use std::path::Path;

use anyhow::{Context, Result};

/// It is never closed, so its functions can be kept.
#[derive(Clone, Copy)]
pub(crate) struct Library(&'static libloading::Library);

impl Library {
    /// Opens the `given` file, or else `name` where it is built or packaged: beside this program, or in `folder` beside
    /// this program's folder. None if there is no such file.
    pub(crate) fn find(given: Option<&Path>, folder: &str, name: &str) -> Result<Option<Self>> {
        let program = std::env::current_exe().context("cannot find this program's file")?;
        let near = [program.with_file_name(name), program.with_file_name("..").join(folder).join(name)];
        let Some(path) = given.or(near.iter().map(AsRef::as_ref).find(|path: &&Path| path.is_file())) else {
            return Ok(None);
        };
        // SAFETY: the library is ours or the user's choice.
        let library = unsafe { libloading::Library::new(std::path::absolute(path)?.as_os_str()) };
        Ok(Some(Self(Box::leak(Box::new(library.with_context(|| format!("cannot load {path:?}"))?)))))
    }

    /// # Safety
    /// `F` is the function's type in the library's header.
    pub(crate) unsafe fn function<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        Ok(*unsafe { self.0.get(name) }.with_context(|| format!("the library has no {name}"))?)
    }
}
