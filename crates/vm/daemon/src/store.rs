//! Loads and saves the policy, for the daemon, libvirt's hook and the commands. There are three copies:
//!
//! - The operator's file, which may be wrong or half edited at any time.
//! - The last version that the daemon *accepted*, under `/var/lib/louver`, which stands in while the file is wrong.
//! - The one *in force*, under `/run/louver`, which tells other processes what the running daemon goes by.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use louver_vm::discover;

use crate::policy::{self, Mistake, Policy};
use crate::{Error, Result, locks, matches};

const POLICY: &str = "/etc/louver/policy.toml";
const STATE: &str = "/var/lib/louver";
/// What the running daemon goes by, whichever file it has read.
const IN_FORCE: &str = "/run/louver/policy.toml";

/// One of the operator's policy files.
pub struct Source {
    file: PathBuf,
    /// Its last good version, which stands in while it is wrong. Each file has its own.
    accepted: PathBuf,
}

pub struct Loaded {
    pub policy: Policy,
    /// None for the built-in policy.
    text: Option<Vec<u8>>,
}

fn blame(file: &Path) -> impl FnOnce(Mistake) -> Error {
    |Mistake { line, problem }| Error::Policy {
        file: file.to_owned(),
        line,
        problem,
    }
}

fn read_policy(file: &Path) -> Result<Loaded> {
    let mut text = Vec::new();
    let limit = policy::MAX_BYTES as u64 + 1;
    File::open(file)
        .and_then(|opened| opened.take(limit).read_to_end(&mut text))
        .map_err(Error::at(file))?;
    let policy = Policy::parse(&text).map_err(blame(file))?;
    Ok(Loaded {
        policy,
        text: Some(text),
    })
}

pub fn replace(file: &Path, contents: &[u8]) -> Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))
        .and_then(|()| louver_service::replace(file, contents, 0o644))
        .map_err(Error::at(file))
}

pub fn remove(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(Error::at(file)(error)),
        _ => Ok(()),
    }
}

impl Source {
    /// `file` is that of `--policy`.
    pub fn new(file: Option<&Path>) -> Self {
        let file = file.unwrap_or(POLICY.as_ref());
        let whole = path::absolute(file).unwrap_or_else(|_| file.to_owned());
        let name = if whole == Path::new(POLICY) {
            "accepted.toml".to_owned()
        } else {
            format!(
                "accepted-{}.toml",
                blake3::hash(whole.as_os_str().as_bytes())
            )
        };
        Self {
            file: file.to_owned(),
            accepted: Path::new(STATE).join(name),
        }
    }

    /// A host that has never had a policy gets the built-in one. One that has lost it does not.
    pub fn load(&self) -> Result<Loaded> {
        let is_absent = |path| matches!(fs::exists(path), Ok(false));
        if self.file == Path::new(POLICY) && is_absent(&self.file) && is_absent(&self.accepted) {
            return Ok(Loaded {
                policy: Policy::default(),
                text: None,
            });
        }
        read_policy(&self.file)
    }

    /// The same for a policy that is to replace another, so that its slips can be refused.
    pub fn load_edited(&self) -> Result<Loaded> {
        // A file that is being tried out has no accepted copy, but may repeat the host's own.
        let accepted = (self.last_accepted()).or_else(|| Self::new(None).last_accepted());
        let loaded = self.load()?;
        let accepted = accepted.as_ref().map(|accepted| &accepted.policy);
        let vms = discover::all().unwrap_or_default();
        matches::refuse_slips(&loaded.policy, accepted, &vms).map_err(blame(&self.file))?;
        Ok(loaded)
    }

    pub fn last_accepted(&self) -> Option<Loaded> {
        read_policy(&self.accepted).ok()
    }

    pub fn accept(&self, loaded: &Loaded) -> Result<()> {
        let text = loaded.text.as_ref();
        text.map_or(Ok(()), |text| replace(&self.accepted, text))
    }
}

impl Loaded {
    pub fn is_built_in(&self) -> bool {
        self.text.is_none()
    }

    /// Tells the hook and the commands that the daemon goes by this.
    pub fn publish(&self) -> Result<()> {
        match &self.text {
            Some(text) => replace(IN_FORCE.as_ref(), text),
            None => remove(IN_FORCE.as_ref()),
        }
    }
}

/// The policy that the running daemon goes by, or None while no daemon runs. The daemon itself must not call this:
/// testing its lock would release it.
pub fn in_force() -> Option<Policy> {
    let published = || read_policy(IN_FORCE.as_ref()).map(|loaded| loaded.policy);
    locks::is_daemon_running().then(|| published().unwrap_or_default())
}
