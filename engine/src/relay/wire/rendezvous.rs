//! What a caller and an endpoint's listener say over TCP. Integers are little-endian.
//!
//! ```text
//! listener  | SPLR | version:16 | nonce:128 |
//! caller    | SPLR | version:16 | nonce:128 | proof:256 |
//! listener  | status:32 | length:32 | proof:256 | metadata |
//! ```
//!
//! A proof is the SHA-256 of the token's SHA-256, the prover's role, the other's nonce and, from
//! the listener, the metadata's SHA-256. No token is the empty one.

use sha2::{Digest, Sha256};

use super::codec::{Decoder, Field};
use super::metadata::{MAX_METADATA_BYTES, Secret};
use crate::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"SPLR";
const VERSION: u16 = 1;

type Proof = [u8; 32];

/// Gives exactly as many of the other side's next bytes as are asked for.
pub(crate) trait ReadExact: FnMut(usize) -> Result<Vec<u8>> {}

impl<F: FnMut(usize) -> Result<Vec<u8>>> ReadExact for F {}

fn proof(token: &[u8], role: u8, nonce: Secret, subject: &[u8]) -> Proof {
    Sha256::new()
        .chain_update(Sha256::digest(token))
        .chain_update([role])
        .chain_update(nonce)
        .chain_update(Sha256::digest(subject))
        .finalize()
        .into()
}

fn encode<'a>(head: impl Field<'a>, body: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    head.put(&mut bytes);
    bytes.extend_from_slice(body);
    bytes
}

pub(crate) fn wrong_token() -> Error {
    Error::fixed(ErrorKind::PermissionDenied, "the two sides' tokens differ, or only one has a token")
}

pub(crate) fn greeting(nonce: Secret) -> Vec<u8> {
    encode((MAGIC, VERSION, nonce), &[])
}

/// Returns the other side's nonce.
pub(crate) fn read_greeting(read: &mut impl ReadExact) -> Result<Secret> {
    match Decoder(&read(6)?).take() {
        Some((MAGIC, VERSION)) => Decoder(&read(16)?).take().ok_or(ErrorKind::Protocol.into()),
        Some((MAGIC, _)) => Err(ErrorKind::Incompatible.into()),
        _ => Err(Error::fixed(ErrorKind::Protocol, "what answers there is not a spinlane endpoint")),
    }
}

pub(crate) fn request(token: &[u8], nonce: Secret, listeners_nonce: Secret) -> Vec<u8> {
    [greeting(nonce), proof(token, b'c', listeners_nonce, &[]).into()].concat()
}

/// Returns the caller's nonce, and which of the tokens it has proven to know.
pub(crate) fn read_request<'a>(
    read: &mut impl ReadExact,
    mut tokens: impl Iterator<Item = &'a [u8]>,
    nonce: Secret,
) -> Result<(Secret, Option<&'a [u8]>)> {
    let callers_nonce = read_greeting(read)?;
    // Comparing hashes of the proofs takes a time that says nothing about them.
    let proof_hash = Sha256::digest(read(size_of::<Proof>())?);
    Ok((callers_nonce, tokens.find(|token| Sha256::digest(proof(token, b'c', nonce, &[])) == proof_hash)))
}

pub(crate) fn reply(token: &[u8], callers_nonce: Secret, metadata: &[u8]) -> Vec<u8> {
    encode((0u32, metadata.len() as u32, proof(token, b'l', callers_nonce, metadata)), metadata)
}

pub(crate) fn refusal() -> Vec<u8> {
    encode((ErrorKind::PermissionDenied.code() as u32, 0u32, Proof::default()), &[])
}

/// Returns the encoded metadata.
pub(crate) fn read_reply(read: &mut impl ReadExact, token: &[u8], nonce: Secret) -> Result<Vec<u8>> {
    match Decoder(&read(size_of::<(u32, u32, Proof)>())?).take::<(u32, u32, Proof)>() {
        Some((0, len, listeners_proof)) if len as usize <= MAX_METADATA_BYTES => {
            let metadata = read(len as usize)?;
            if listeners_proof == proof(token, b'l', nonce, &metadata) { Ok(metadata) } else { Err(wrong_token()) }
        }
        Some((status, ..)) if status as i32 == ErrorKind::PermissionDenied.code() => Err(wrong_token()),
        _ => Err(ErrorKind::Protocol.into()),
    }
}
