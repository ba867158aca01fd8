//! What a guest may ask of gpg-agent: which keys it has, their public halves, a signature and a decryption.
//!
//! The protocol is Assuan: a command is one line, and its answer is lines up to `OK` or `ERR`. In between, the agent may
//! `INQUIRE` for data. The agent gets each command spelt anew, from words that are each of an expected form. This is
//! narrower than the agent's restricted socket, which would make keys, and unlike that it lets a passphrase be given.

use std::io::{self, BufRead, Read, Result};

use super::{Owner, Peer};

const MAX_LINE: u64 = 1002;
/// GPG_ERR_FORBIDDEN, from the agent.
const FORBIDDEN: &[u8] = b"ERR 67109115 Forbidden <GPG Agent>\n";

enum Verdict {
    Pass,
    /// The agent gets this command in its place.
    Replace(&'static str),
    /// It only concerns a pinentry, which the host lacks, or a passphrase that has not been remembered.
    Ignore,
    Refuse,
}

fn receive(peer: &mut Peer) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    (&mut peer.from)
        .take(MAX_LINE)
        .read_until(b'\n', &mut line)?;
    line.ends_with(b"\n")
        .then_some(line)
        .ok_or(io::ErrorKind::InvalidData.into())
}

fn is_hex(word: &str) -> bool {
    word.bytes().all(|it| it.is_ascii_hexdigit())
}

fn is_keygrip(word: &&str) -> bool {
    word.len() == 40 && is_hex(word)
}

fn is_name(word: &str) -> bool {
    word.bytes()
        .all(|it| it.is_ascii_alphanumeric() || it == b'_' || it == b'-')
}

/// `key` is the one that this connection has chosen.
fn judge(command: &str, words: &[&str], key: &mut String, owner: &dyn Owner) -> Verdict {
    let is_allowed = match (command, words) {
        ("NOP" | "BYE" | "RESET", []) => true,
        ("GETINFO", ["version" | "restricted" | "s2k_count" | "jent_active"]) => true,
        ("GETINFO", ["cmd_has_option", command, option]) if is_name(command) && is_name(option) => {
            true
        }
        ("OPTION", ["pinentry-mode=loopback" | "pinentry-mode=cancel" | "pinentry-mode=error"]) => {
            true
        }
        ("OPTION", ["agent-awareness=2.1.0"]) => true,
        ("CLEAR_PASSPHRASE", ["--mode=normal", key] | [key]) if is_keygrip(key) => true,
        ("OPTION" | "SETKEYDESC" | "CLEAR_PASSPHRASE", _) => return Verdict::Ignore,
        // For `gpg --symmetric`. With X as its name, the passphrase is the one that the client gives, never one remembered.
        ("GET_PASSPHRASE", ["--data", ..]) => {
            return Verdict::Replace("GET_PASSPHRASE --data X X X X\n");
        }
        ("HAVEKEY", [list]) if list.strip_prefix("--list=").is_some_and(is_hex) => true,
        ("HAVEKEY" | "KEYINFO", ["--list"]) => true,
        ("HAVEKEY" | "KEYINFO" | "READKEY", keys) if keys.iter().all(is_keygrip) => true,
        ("SIGKEY" | "SETKEY", [chosen]) if is_keygrip(chosen) => {
            *key = chosen.to_uppercase();
            true
        }
        ("SETHASH", ["--inquire"]) => true,
        ("SETHASH", [kind, hash])
            if kind.strip_prefix("--hash=").map_or(is_hex(kind), is_name) && is_hex(hash) =>
        {
            true
        }
        // Its word would name a passphrase that is remembered.
        ("PKSIGN", []) => owner.permits("sign", key),
        ("PKDECRYPT", []) => owner.permits("decrypt", key),
        // gpg asks for these each time, and does without.
        ("AGENT_ID", []) | ("SCD", ["SERIALNO", ..]) => false,
        _ => {
            owner.note_refusal(if command.len() <= 32 && is_name(command) {
                command
            } else {
                "a malformed command"
            });
            false
        }
    };
    if is_allowed {
        Verdict::Pass
    } else {
        Verdict::Refuse
    }
}

/// Passes the client's data for an inquiry, and no other line, which the agent could take for a command.
fn pass_data(client: &mut Peer, agent: &mut Peer) -> Result<()> {
    let mut all = Vec::new();
    while all.len() <= super::MAX_MESSAGE {
        let line = receive(client)?;
        all.extend(&line);
        match &line[..] {
            b"END\n" | b"CAN\n" => return agent.to.write_all(&all),
            [b'D', b' ', ..] => {}
            _ => break,
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// The lines go together, since each write is a message to the guest.
fn pass_answer(client: &mut Peer, agent: &mut Peer) -> Result<()> {
    let mut all = Vec::new();
    loop {
        let line = receive(agent)?;
        all.extend(&line);
        if line.starts_with(b"OK") || line.starts_with(b"ERR") {
            return client.to.write_all(&all);
        }
        if line.starts_with(b"INQUIRE") {
            client.to.write_all(&std::mem::take(&mut all))?;
            pass_data(client, agent)?;
        }
    }
}

pub fn relay(client: &mut Peer, agent: &mut Peer, owner: &dyn Owner) -> Result<()> {
    let mut key = String::new();
    pass_answer(client, agent)?;
    loop {
        let line = receive(client)?;
        let line = String::from_utf8_lossy(&line);
        let words = Vec::from_iter(line.split_ascii_whitespace());
        let Some((command, words)) = words.split_first().filter(|it| !it.0.starts_with('#')) else {
            continue;
        };
        let command = command.to_ascii_uppercase();
        match judge(&command, words, &mut key, owner) {
            Verdict::Pass => {
                agent.to.write_all(
                    format!("{}\n", [&[&*command], words].concat().join(" ")).as_bytes(),
                )?;
                pass_answer(client, agent)?;
            }
            Verdict::Replace(line) => {
                agent.to.write_all(line.as_bytes())?;
                pass_answer(client, agent)?;
            }
            Verdict::Ignore => client.to.write_all(b"OK\n")?,
            Verdict::Refuse => client.to.write_all(FORBIDDEN)?,
        }
    }
}
