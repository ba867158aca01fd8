//! A *safe*: the host's copy of one user's sealed (encrypted) file, with a record of which copies the guest may hold.
//!
//! The host's copy is always the one that is opened, so nothing that a guest does to its own loses data. The guest's
//! copy is a credential: by showing its digest, a caller proves that it is that user, which vsock cannot tell. A user
//! who has no copy yet shows a *claim* instead: a code that the operator has got from an import, and that serves once.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use louver_protocol::wire::CLAIM_VARIABLE;
use rustix::fs::FlockOperation::{LockExclusive, NonBlockingLockExclusive};
use serde::{Deserialize, Serialize};

use super::*;
use crate::sealed::{HEADER, Header};

const MAX_USERS: usize = 256;
const MAX_ACCEPTED: usize = 64;
const PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Safe {
    pub shelf: Shelf,
    pub group: String,
    pub uid: u32,
    top: PathBuf,
}

/// The digest and the first bytes of the guest's copy, if it has one.
pub type Proof = Option<(blake3::Hash, Vec<u8>)>;

/// The header that the guest's copy claims to have. Nothing has authenticated it.
pub fn header_of(proof: &Proof) -> Option<Header> {
    Header::parse(&proof.as_ref()?.1).ok()
}

#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    /// The digest of the last copy that the guest is known to have had, and of each since.
    pub accepted: Vec<String>,
    /// The guest may show no copy at all. That holds until it has been given one.
    pub accepts_none: bool,
    /// The guest may show any copy. That holds from the operator's `import --resend` until the next delivery.
    pub accepts_any: bool,
    /// The version of a backup that the guest has not been given yet.
    #[serde(default)]
    pub restored: Option<u64>,
    /// The digest of the code that is waiting to be used.
    #[serde(default)]
    pub claim: Option<String>,
    /// A claim has shown that the copies in `accepted` went to that very user. Otherwise they went to whoever asked
    /// first.
    #[serde(default)]
    pub is_vouched: bool,
    /// Those of `accepted` that a backup has brought, and for which its host has vouched.
    #[serde(default)]
    pub from_backup: Vec<String>,
    /// It holds only what launches have made, so no claim guards it.
    #[serde(default)]
    pub is_self_made: bool,
}

/// What a launch shows beside the guest's copy.
pub struct Credentials {
    /// The value of the variable that holds claims.
    pub codes: Vec<u8>,
    /// The kernel has said that the proxy runs as the user whom it names.
    pub is_local_user: bool,
}

/// Hashes compare in constant time.
fn is_among(digest: blake3::Hash, all: &[String]) -> bool {
    all.iter()
        .any(|it| it.parse::<blake3::Hash>().is_ok_and(|it| it == digest))
}

impl Record {
    /// Whether the guest may hold that copy, whoever shows it.
    pub fn fits(&self, proof: &Proof) -> bool {
        self.accepts_any
            || proof.as_ref().map_or(self.accepts_none, |(digest, _)| {
                is_among(*digest, &self.accepted)
            })
    }

    /// The copies that show who their holder is.
    pub fn proving(&self) -> &[String] {
        if self.claim.is_none() || self.is_vouched {
            &self.accepted
        } else {
            &self.from_backup
        }
    }

    pub fn is_claimed_by(&self, credentials: &Credentials) -> bool {
        credentials
            .codes
            .split(|byte| *byte == b',')
            .any(|code| is_among(blake3::hash(code.trim_ascii()), self.claim.as_slice()))
    }

    pub fn accepts(&self, proof: &Proof, credentials: &Credentials) -> bool {
        let is_proven = proof
            .as_ref()
            .is_some_and(|(digest, _)| is_among(*digest, self.proving()));
        let needs_no_proof = credentials.is_local_user || self.is_self_made;
        is_proven
            || (needs_no_proof && self.fits(proof))
            || (self.is_claimed_by(credentials) && !self.would_lose(proof))
    }

    /// Whether the guest's copy is later than a backup that has been restored, and the operator has not chosen between
    /// them.
    pub fn would_lose(&self, proof: &Proof) -> bool {
        !self.fits(proof)
            && header_of(proof)
                .zip(self.restored)
                .is_some_and(|(theirs, restored)| theirs.version > restored)
    }
}

impl Shelf {
    pub fn safe(&self, group: &str, uid: u32) -> Safe {
        let top = self.group_path(group).join("users").join(uid.to_string());
        Safe {
            shelf: self.clone(),
            group: group.into(),
            uid,
            top,
        }
    }

    pub(super) fn safes(&self, group: &str) -> Vec<Safe> {
        let users = names(&self.group_path(group).join("users"));
        users
            .iter()
            .filter_map(|name| Some(self.safe(group, name.parse().ok()?)))
            .collect()
    }
}

impl Safe {
    /// Locks the safe, for a worker's keeper or for an import. A keeper lets go if its worker is idle and another
    /// waits.
    pub fn lock(&self) -> Result<File> {
        if !self.top.exists() && self.shelf.safes(&self.group).len() >= MAX_USERS {
            refuse!("a group keeps sealed files for at most {MAX_USERS} users");
        }
        make_directory(&self.top)?;
        let (file, turn) = (
            open_lock(&self.top.join("lock"))?,
            open_lock(&self.top.join("turn"))?,
        );
        let deadline = Instant::now() + PATIENCE;
        flock(&turn, LockExclusive);
        while !flock(&file, NonBlockingLockExclusive) {
            if Instant::now() > deadline {
                refuse!(
                    "a running ghost is using the sealed files of {} for user {}",
                    self.group,
                    self.uid
                );
            }
            sleep(Duration::from_millis(20));
        }
        Ok(file)
    }

    pub fn is_awaited(&self) -> bool {
        is_locked(&self.top.join("turn"))
    }

    pub fn record(&self) -> Result<Record> {
        let path = self.top.join("record.json");
        let first = || {
            Ok(Record {
                format: FORMAT,
                accepts_none: true,
                is_self_made: true,
                ..Record::default()
            })
        };
        read_if_there(&path)?.map_or_else(first, |bytes| from_json(&path, &bytes))
    }

    pub fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let (before, mut after) = (self.record()?, self.record()?);
        change(&mut after);
        if after.accepted.len() > MAX_ACCEPTED {
            after.accepted.remove(1);
        }
        if after != before {
            replace(&self.top.join("record.json"), &to_json(&after)?)?;
        }
        Ok(())
    }

    pub fn load(&self) -> Result<Option<Vec<u8>>> {
        read_if_there(&self.top.join("sealed"))
    }

    pub fn size(&self) -> u64 {
        self.top
            .join("sealed")
            .metadata()
            .map_or(0, |about| about.len())
    }

    pub fn header(&self) -> Option<Header> {
        let mut head = [0; HEADER];
        File::open(self.top.join("sealed"))
            .and_then(|mut file| file.read_exact(&mut head))
            .ok()?;
        Header::parse(&head).ok()
    }

    pub fn check_quota(&self, sealed: &[u8]) -> Result<()> {
        let groups = names(&self.shelf.top.join("groups"));
        let all: u64 = groups
            .iter()
            .flat_map(|group| self.shelf.safes(group))
            .map(|safe| safe.size())
            .sum();
        let (growth, quota) = (
            (sealed.len() as u64).saturating_sub(self.size()),
            self.shelf.quota_mib()?,
        );
        if growth > 0 && (all + growth) >> 20 >= quota {
            refuse!("this VM's sealed files would exceed its quota of {quota} MiB");
        }
        Ok(())
    }

    /// Stores a new version of the sealed file. The record is written first, so that a crash between the two leaves
    /// only a digest too many.
    pub fn store(&self, sealed: &[u8]) -> Result<()> {
        self.check_quota(sealed)?;
        self.change_record(|record| record.accepted.push(blake3::hash(sealed).to_string()))?;
        replace(&self.top.join("sealed"), sealed)
    }

    /// Before an import. Returns the code that the user must show, unless the copy that they have will do.
    pub fn demand_claim(&self, is_copy_lost: bool) -> Result<Option<String>> {
        let code = format!("{:032x}", rand::random::<u128>());
        let code = (is_copy_lost || !self.record()?.is_vouched).then_some(code);
        self.change_record(|record| {
            record.is_self_made = false;
            record.claim = code
                .as_ref()
                .map(|it| blake3::hash(it.as_bytes()).to_string())
                .or(record.claim.take());
        })?;
        Ok(code)
    }

    /// Where the version that an import replaces is kept.
    pub fn replaced_path(&self, version: u64) -> PathBuf {
        self.top.join(format!("replaced-{version}.backup"))
    }

    /// Records that the guest has the copy with this digest. From now on, no older one is accepted.
    pub fn confirm(&self, digest: blake3::Hash) -> Result<()> {
        self.change_record(|record| {
            if let Some(index) = record
                .accepted
                .iter()
                .position(|it| *it == digest.to_string())
            {
                record.accepted.drain(..index);
                (record.accepts_none, record.accepts_any, record.restored) = (false, false, None);
                record.is_vouched |= record.claim.take().is_some();
                record.from_backup.clear();
            }
        })
    }

    /// Why a proof was not accepted.
    pub fn complaint(&self, proof: &Proof) -> String {
        let theirs = proof
            .as_ref()
            .map(|(_, head)| Header::parse(head).ok().map(|it| it.version));
        let Some(ours) = self.header().map(|it| it.version) else {
            return "is unknown to this host; its operator can bring it in with `louver ghost import --backup`".into();
        };
        let record = self.record().ok();
        let problem = match theirs {
            _ if record.as_ref().is_some_and(|it| it.would_lose(proof)) => {
                return "is later than the backup that the host has restored; its operator can keep it with `louver ghost import --backup FILE --sealed FILE`, or drop it with `--resend`".into();
            }
            _ if record.is_some_and(|it| it.fits(proof)) => {
                return format!(
                    "has not been claimed since the host's operator imported it; set {CLAIM_VARIABLE} to the code that `louver ghost import` has printed, or that `import --resend` prints"
                );
            }
            None => "is missing".into(),
            Some(Some(theirs)) if theirs < ours => {
                format!("has been rolled back to version {theirs}, from {ours}")
            }
            Some(Some(theirs)) if theirs > ours => {
                return format!(
                    "claims version {theirs}, and the host has {ours}; its operator can try `louver ghost import --sealed`"
                );
            }
            Some(_) => "has been tampered with".into(),
        };
        format!(
            "{problem}; nothing is lost, and the host's operator can restore it with `louver ghost import --resend`"
        )
    }
}
