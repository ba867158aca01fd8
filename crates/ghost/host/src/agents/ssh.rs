//! What a guest may ask of ssh-agent: the list of its public keys, and a signature. All else adds, removes or locks
//! keys, or loads a provider's code. A message is its length, a byte for its kind, and its fields.

use std::io::Result;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sha2::{Digest, Sha256};

use super::{Fields, Owner, Peer, counted};

const FAILURE: u8 = 5;
const LIST: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;

fn receive(peer: &mut Peer) -> Result<Vec<u8>> {
    let count = peer.number()?;
    peer.bytes(count as usize)
}

/// The fingerprint of the key that is to sign, as `ssh-add -l` shows it.
fn signer(mut fields: Fields) -> Option<String> {
    let (key, _data, _flags) = (fields.string()?, fields.string()?, fields.number()?);
    (fields.0.is_empty()).then(|| format!("SHA256:{}", STANDARD_NO_PAD.encode(Sha256::digest(key))))
}

fn may_pass(request: &[u8], owner: &dyn Owner) -> bool {
    match request {
        [LIST] => true,
        [SIGN, fields @ ..] => {
            signer(Fields(fields)).is_some_and(|key| owner.permits("sign", &key))
        }
        // ssh tells its agent of each session, and does without an answer.
        [EXTENSION, fields @ ..]
            if Fields(fields).string() == Some(b"session-bind@openssh.com") =>
        {
            false
        }
        _ => {
            owner.note_refusal(&format!("request {}", request.first().unwrap_or(&0)));
            false
        }
    }
}

pub fn relay(client: &mut Peer, agent: &mut Peer, owner: &dyn Owner) -> Result<()> {
    loop {
        let request = receive(client)?;
        let reply = match may_pass(&request, owner) {
            true => agent
                .to
                .write_all(&counted(&request))
                .and_then(|()| receive(agent))?,
            false => vec![FAILURE],
        };
        client.to.write_all(&counted(&reply))?;
    }
}
