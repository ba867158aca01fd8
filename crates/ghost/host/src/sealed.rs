//! Encrypts and decrypts a *sealed file*: a user's secret directory, in the form that the guest may hold.
//!
//! It is XChaCha20-Poly1305 under a key that the guest never gets. The header, with the user's id and a version number,
//! is readable but authenticated. docs/ghost/sealed.md describes the format, and a change to it needs a new `FORMAT`.

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::Result;
use crate::error::{Doing, refuse};

const MAGIC: &[u8; 8] = b"LOUVSEAL";
const FORMAT: u32 = 1;
pub const HEADER: usize = 48;
/// The largest size of a directory's packed contents, and below that of the whole sealed file.
pub const MAX_CONTENTS: usize = 256 << 20;
pub const MAX_BYTES: usize = MAX_CONTENTS + (1 << 20);

pub type Key = [u8; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub uid: u32,
    pub version: u64,
    nonce: [u8; 24],
}

impl Header {
    /// Reads a header without the key. None of its fields can be trusted until `open` has authenticated the file.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let fields = || {
            let (format, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (uid, rest) = rest.split_first_chunk()?;
            let (version, rest) = rest.split_first_chunk()?;
            let (uid, version) = (u32::from_le_bytes(*uid), u64::from_le_bytes(*version));
            Some((
                u32::from_le_bytes(*format),
                Self {
                    uid,
                    version,
                    nonce: *rest.first_chunk()?,
                },
            ))
        };
        match fields() {
            Some((FORMAT, header)) => Ok(header),
            Some((format, _)) => {
                refuse!("it is in format {format}, and this louver reads format {FORMAT}")
            }
            None => refuse!("it is not a sealed file"),
        }
    }
}

pub fn seal(key: &Key, uid: u32, version: u64, msg: &[u8]) -> Result<Vec<u8>> {
    if msg.len() > MAX_CONTENTS {
        refuse!("a sealed directory holds at most 256 MiB");
    }
    let nonce: [u8; 24] = rand::random();
    let header = [
        &MAGIC[..],
        &FORMAT.to_le_bytes(),
        &uid.to_le_bytes(),
        &version.to_le_bytes(),
        &nonce,
    ]
    .concat();
    let body = XChaCha20Poly1305::new(key.into())
        .encrypt(&XNonce::from(nonce), Payload { msg, aad: &header });
    Ok([header, body.doing("seal")?].concat())
}

pub fn open(key: &Key, bytes: &[u8]) -> Result<(Header, Vec<u8>)> {
    let header = Header::parse(bytes)?;
    let (aad, msg) = bytes.split_at(HEADER);
    match XChaCha20Poly1305::new(key.into()).decrypt(&header.nonce.into(), Payload { msg, aad }) {
        Ok(contents) => Ok((header, contents)),
        Err(_) => refuse!("it has been altered, or was sealed under another key"),
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn opens_only_whole_and_under_its_key(key: Key, uid: u32, version: u64, contents: Vec<u8>, place: usize, bit in 0..8u8) {
        let sealed = seal(&key, uid, version, &contents).unwrap();
        let (header, opened) = open(&key, &sealed).unwrap();
        assert_eq!((header.uid, header.version, opened), (uid, version, contents));
        assert!(open(&key.map(|byte| !byte), &sealed).is_err());
        let (place, mut altered) = (place % sealed.len(), sealed.clone());
        altered[place] ^= 1u8 << bit;
        assert!(open(&key, &altered).is_err() && open(&key, &sealed[..place]).is_err());
    }
}
