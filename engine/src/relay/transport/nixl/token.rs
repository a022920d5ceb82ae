//! The secret that a listener and its callers prove to each other, and where it comes from.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};

const VARIABLE: &str = "SPINLANE_TOKEN";
/// The limit for the variable and for a file, which might have no end.
const MAX_BYTES: usize = 4096;

/// A token as it was given. No token is the empty one.
#[derive(Clone, Default)]
pub(super) struct Token(Arc<[u8]>);

/// Editors and shells add a byte order mark, spaces and line ends, so those are no part of a token.
fn trim(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii()
}

impl Token {
    pub(super) fn new(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }

    pub(super) fn from_environment() -> Result<Self> {
        std::env::var_os(VARIABLE).map_or(Ok(Self::default()), |value| Self::checked(VARIABLE, value.into_vec()))
    }

    pub(super) fn from_file(path: &Path) -> Result<Self> {
        let (source, mut bytes) = (format!("the token file {}", path.display()), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::system(format_args!("read {source}"), cause))?;
        Self::checked(&source, bytes)
    }

    fn checked(source: &str, bytes: Vec<u8>) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::invalid(format!("{source} is too long: a token has at most {MAX_BYTES} bytes")));
        }
        // A secret was meant, and going on without one would let anybody in.
        if trim(&bytes).is_empty() {
            return Err(Error::invalid(format!("{source} is empty")));
        }
        Ok(Self::new(bytes))
    }

    /// What to prove, in order, and what to accept: the trimmed token, and then the token as it was given,
    /// since the first release's libraries trim nothing. Trimming never turns a token into none.
    pub(super) fn forms(&self) -> impl Iterator<Item = &[u8]> {
        let trimmed = Some(trim(&self.0)).filter(|trimmed| (1..self.0.len()).contains(&trimmed.len()));
        trimmed.into_iter().chain([&*self.0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_trimmed_but_never_to_nothing() {
        let cases: [(&str, &[&str]); 4] =
            [("a b", &["a b"]), ("\u{feff} a b\r\n", &["a b", "\u{feff} a b\r\n"]), (" \n", &[" \n"]), ("", &[""])];
        for (given, forms) in cases {
            assert!(Token::new(given.into()).forms().eq(forms.iter().map(|form| form.as_bytes())), "{given:?}");
        }
    }
}
