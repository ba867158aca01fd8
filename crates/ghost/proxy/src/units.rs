//! `louver ghost install`: has the guest's systemd start an agent's proxy at its first client, by the units in
//! packaging/guest. The proxy holds them, since it is the only file of Louver's that a guest has.

use std::io::{self, Result};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use louver_protocol::wire::Ending;

use crate::listening::Door;
use crate::session::{Plan, SOCKET_VARIABLE, or_failed, status_of};

macro_rules! unit {
    ($($part:literal),*) => {
        include_str!(concat!("../../../../packaging/guest/louver-", $($part),*))
    };
}

const SERVICE: &str = unit!("agent@.service");
/// Each agent, its socket's unit, and how its clients are told that socket's path, if they must be.
const AGENTS: [(&str, &str, Option<&str>); 3] = [
    ("gpg-agent", unit!("gpg-agent", ".socket"), None),
    (
        "p11-kit",
        unit!("p11-kit", ".socket"),
        Some("P11_KIT_SERVER_ADDRESS=unix:path="),
    ),
    (
        "ssh-agent",
        unit!("ssh-agent", ".socket"),
        Some("SSH_AUTH_SOCK="),
    ),
];

#[derive(Default)]
pub struct Installation {
    pub agent: String,
    pub socket: Option<PathBuf>,
    /// Under the system's systemd, and not the user's.
    pub is_system: bool,
    /// Who else may connect.
    pub group: Option<String>,
}

/// A path as one word of a unit's.
fn quoted(path: &Path) -> Result<String> {
    let is_plain = |it: &&str| !it.contains(|c: char| "\"'\\%$".contains(c) || c.is_control());
    let text = path
        .to_str()
        .filter(is_plain)
        .ok_or_else(|| io::Error::other(format!("a unit cannot name {path:?}")));
    text.map(|it| format!("\"{it}\""))
}

fn write_unit(directory: &Path, name: &str, text: &str) -> Result<()> {
    let write = || {
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(directory)?;
        let mut file = fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o644)
            .open(directory.join(name))?;
        io::Write::write_all(&mut file, text.as_bytes())
    };
    write()
        .map_err(|error| io::Error::other(format!("cannot write {name} in {directory:?}: {error}")))
}

impl Installation {
    fn systemctl(&self, words: &[&str]) -> Result<String> {
        let mut command = Command::new("systemctl");
        let output = command
            .args((!self.is_system).then_some("--user"))
            .args(words)
            .output();
        match output.map_err(|error| io::Error::other(format!("cannot run systemctl: {error}")))? {
            output if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into()),
            output => Err(io::Error::other(format!(
                "systemctl has failed: {}",
                String::from_utf8_lossy(&output.stderr).trim()
            ))),
        }
    }

    fn directory(&self) -> PathBuf {
        let own = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        match own.or(env::home_dir().map(|it| it.join(".config"))) {
            Some(own) if !self.is_system => own.join("systemd/user"),
            _ => "/etc/systemd/system".into(),
        }
    }

    fn run(&self) -> Result<Ending> {
        let Some((agent, unit, variable)) = AGENTS.into_iter().find(|it| it.0 == self.agent) else {
            return Err(io::Error::other(
                "there are units for gpg-agent, p11-kit and ssh-agent",
            ));
        };
        let mut unit = unit.to_owned();
        if let Some(group) = &self.group {
            if group.is_empty()
                || !group
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
            {
                return Err(io::Error::other(format!("{group:?} is not a group's name")));
            }
            unit = unit.replace(
                "SocketMode=0600",
                &format!("SocketMode=0660\nSocketGroup={group}"),
            );
        }
        let mut command = format!("{} ghost serve", quoted(&env::current_exe()?)?);
        if let Some(path) = self
            .socket
            .clone()
            .or(env::var_os(SOCKET_VARIABLE).map(Into::into))
        {
            command += &format!(" --socket {}", quoted(&std::path::absolute(path)?)?);
        }
        // This launch has the user's claim, which the service's will then not need.
        let mut plan = Plan::new(self.socket.clone(), false, vec![agent.into()]);
        plan.door = Some(Door::Closed);
        let ending = plan.launch();
        if !plan.has_listened {
            return Ok(Ending::Exited(status_of(ending).max(1)));
        }
        let name = format!("louver-{agent}.socket");
        write_unit(
            &self.directory(),
            "louver-agent@.service",
            &SERVICE.replace("louver ghost serve", &command),
        )?;
        write_unit(&self.directory(), &name, &unit)?;
        self.systemctl(&["enable", &name])?;
        self.systemctl(&["stop", &format!("louver-agent@{agent}.service")])?;
        self.systemctl(&["restart", &name])?;
        let listens = self.systemctl(&["show", "--value", "--property=Listen", &name])?;
        let path = listens.trim().trim_end_matches(" (Stream)");
        match variable {
            Some(variable) => println!("export {variable}{path}"),
            None => println!("# {agent} listens at {path}"),
        }
        Ok(Ending::Exited(0))
    }
}

/// Returns the exit status.
pub fn install(installation: &Installation) -> u8 {
    status_of(or_failed(installation.run()))
}
