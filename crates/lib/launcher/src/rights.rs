//! What a process gives up before anything runs that is not trusted: its user and capabilities, by Landlock its access
//! to files and to other processes, and by seccomp its typing into the terminal.
//!
//! The launcher applies these to itself just before it becomes the program, and each helper process does once it has
//! opened what it needs. None of them can be undone, and children inherit them.

use std::ffi::CString;
use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, path_beneath_rules,
};
use nix::unistd::{self, Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{Doing, refuse};

/// The oldest version of Landlock that will do, which Debian 12's Linux 6.1 has. The next adds truncation, which is
/// handled where it exists.
const LEAST_ABI: ABI = ABI::V2;
const BEST_ABI: ABI = ABI::V3;
/// What libc and its locales read as they run.
const SYSTEM_FILES: [&str; 9] = [
    "/usr",
    "/lib",
    "/lib64",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/ssl/openssl.cnf",
    "/dev/urandom",
    "/dev/random",
    "/sys/devices/system/cpu",
];

#[derive(Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub home: PathBuf,
    pub uid: u32,
    gid: u32,
    pub groups: Vec<u32>,
}

impl User {
    pub fn named(name: &str) -> Result<Self> {
        let found = match name.parse() {
            Ok(number) => unistd::User::from_uid(Uid::from_raw(number)),
            Err(_) => unistd::User::from_name(name),
        };
        let Some(user) = found.doing(format_args!("look up the user {name:?}"))? else {
            refuse!("there is no user {name:?}");
        };
        if user.uid.is_root() {
            refuse!("nothing can be kept from root, which {name:?} is");
        }
        let groups =
            unistd::getgrouplist(&CString::new(&user.name[..]).unwrap_or_default(), user.gid);
        Ok(Self {
            groups: (groups
                .doing(format_args!("list the groups of {name:?}"))?
                .iter()
                .map(|it| it.as_raw()))
            .collect(),
            name: user.name,
            home: user.dir,
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
        })
    }

    pub fn assume(&self) -> Result<()> {
        self.set_ids().doing(format_args!("become {:?}", self.name))
    }

    fn set_ids(&self) -> nix::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        unistd::setgroups(&Vec::from_iter(
            self.groups.iter().copied().map(Gid::from_raw),
        ))?;
        unistd::setresgid(gid, gid, gid)?;
        unistd::setresuid(uid, uid, uid)
    }
}

pub fn drop_privileges(user: Option<&User>) -> Result<()> {
    user.map(User::assume).transpose()?;
    let none = CapabilitySets {
        effective: CapabilitySet::empty(),
        permitted: CapabilitySet::empty(),
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, none).doing("drop capabilities")
}

fn ruleset(handled: BitFlags<AccessFs>) -> std::result::Result<RulesetCreated, RulesetError> {
    (Ruleset::default().set_compatibility(CompatLevel::HardRequirement))
        .handle_access(handled & AccessFs::from_all(LEAST_ABI))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(handled)?
        .create()
}

pub fn landlock_lack() -> Option<String> {
    let advice = "this kernel lacks Landlock's second version; boot Linux 5.19 or later, with landlock in lsm=";
    ruleset(AccessFs::Refer.into()).err().map(|_| advice.into())
}

fn restrict(rules: std::result::Result<RulesetCreated, RulesetError>) -> Result<()> {
    let enforced = rules.and_then(|rules| {
        rules
            .set_compatibility(CompatLevel::HardRequirement)
            .restrict_self()
    });
    enforced
        .map(drop)
        .map_err(io::Error::other)
        .doing("enforce Landlock's rules")
}

/// Enforces a Landlock ruleset that allows every file. Any ruleset at all forbids mounting, gaining privileges, and
/// looking into a process that is not under it, by ptrace or through /proc.
pub fn fence_in() -> Result<()> {
    let rules = ruleset(AccessFs::Refer.into());
    restrict(rules.and_then(|rules| rules.add_rules(path_beneath_rules(["/"], AccessFs::Refer))))
}

/// As `fence_in`, but allows only changing what is in `own`, and reading `reads` and the system's files.
pub fn confine<'a>(own: impl Iterator<Item = &'a PathBuf>, reads: &[PathBuf]) -> Result<()> {
    let all = AccessFs::from_all(BEST_ABI);
    let own = own.map(PathBuf::as_path).chain([Path::new("/dev/null")]);
    restrict(ruleset(all).and_then(|rules| {
        (rules.add_rules(path_beneath_rules(
            SYSTEM_FILES,
            AccessFs::from_read(BEST_ABI),
        ))?)
        .add_rules(path_beneath_rules(
            reads,
            AccessFs::ReadFile | AccessFs::ReadDir,
        ))?
        .add_rules(path_beneath_rules(own, all & !AccessFs::Execute))
    }))
}

/// The program shares its terminal with root's shell, and could otherwise type into that.
pub fn forbid_typing() -> Result<()> {
    use louver_sys::bpf::{allow, fail, for_each, install, load, low, only_x86_64};

    let typing = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| request as i64);
    let ioctl = [load(low(1)), for_each(typing, fail(libc::EPERM)), allow()].concat();
    let filter = [only_x86_64(), for_each([libc::SYS_ioctl], ioctl), allow()].concat();
    (rustix::thread::set_no_new_privs(true).map_err(io::Error::from))
        .and_then(|()| install(&filter))
        .doing("install a seccomp filter")
}
