//! Stands between a ghost that listens, such as ssh-agent, and its clients in the guest.
//!
//! A stock agent obeys whoever connects: it exports a key, deletes one, or loads code. The guest is hostile, so the worker
//! passes on only the requests on a list, and answers any other with the protocol's own error. Each use of a key first
//! needs the [`Owner`]'s permission. The agent's replies are trusted. This does no I/O of its own, so that it can be
//! fuzzed.

mod gpg;
mod pkcs11;
mod ssh;

use std::io::{self, BufRead, Read, Result, Write};

use serde::Deserialize;

/// Of one request or reply. OpenSSH has the same limit.
const MAX_MESSAGE: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    SshAgent,
    GpgAgent,
    P11Kit,
    /// All is passed, for a program that is made for hostile clients.
    Any,
}

pub trait Owner {
    /// Whether a client may do this with that key now. It may wait for an approval.
    fn permits(&self, action: &str, key: &str) -> bool;
    /// Is told of a request that is not on the list.
    fn note_refusal(&self, request: &str);
}

/// One side of a connection.
pub struct Peer<'a> {
    pub from: &'a mut dyn BufRead,
    pub to: &'a mut dyn Write,
}

impl Peer<'_> {
    fn bytes(&mut self, count: usize) -> Result<Vec<u8>> {
        if count > MAX_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; count];
        self.from.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        Read::read_exact(self.from, &mut bytes).map(|()| u32::from_be_bytes(bytes))
    }
}

/// The rest of a message whose numbers are big-endian, as ssh's and p11-kit's are.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn number(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn long(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// Bytes that follow their count.
    fn string(&mut self) -> Option<&'a [u8]> {
        let count = self.number()?;
        self.0.split_off(..count as usize)
    }
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

impl Protocol {
    /// Serves one client, until either side has gone or the client has broken the protocol. With `Any`, it returns as
    /// soon as it has decided whether the two may be joined.
    pub fn relay(self, client: &mut Peer, agent: &mut Peer, owner: &dyn Owner) -> Result<()> {
        match self {
            Self::SshAgent => ssh::relay(client, agent, owner),
            Self::GpgAgent => gpg::relay(client, agent, owner),
            Self::P11Kit => pkcs11::relay(client, agent, owner),
            Self::Any if owner.permits("connect", "") => Ok(()),
            Self::Any => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }
}
