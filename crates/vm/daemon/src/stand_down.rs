//! `louver vm stand-down`: turns protection off for every VM, and so returns the whole host to stock KVM's behaviour,
//! whether or not the daemon runs.
//!
//! A marker file keeps the daemon and libvirt's hook from undoing that, also over a reboot. It lasts until the daemon
//! is next started or reloaded, so a host does not stay open by oversight.

use std::path::Path;

use louver_discover::VmProcess;
use louver_vm::mitigate::Needs;
use louver_vm::{host, protect};
use serde::Serialize;

use crate::{Error, Result, locks, store};

const MARK: &str = "/var/lib/louver/stood-down";

#[derive(Debug, Serialize)]
pub struct Freed {
    #[serde(flatten)]
    pub process: VmProcess,
    /// Why this VM may still be protected.
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct StoodDown {
    pub vms: Vec<Freed>,
    pub daemon_running: bool,
}

pub fn is_stood_down() -> bool {
    Path::new(MARK).exists()
}

pub(crate) fn resume() -> Result<()> {
    store::remove(MARK.as_ref())
}

pub fn stand_down() -> Result<StoodDown> {
    {
        let _arming = locks::lock_arming()?;
        store::replace(MARK.as_ref(), b"")?;
        if host::starts_with().any() {
            host::start_with(Needs::default())
                .map_err(Error::trying("keep the module from arming new VMs"))?;
        }
    }
    let _turns = locks::await_turns()?;
    let freed = |(process, result): (_, louver_vm::Result<()>)| Freed {
        process,
        error: result.err().map(|error| error.to_string()),
    };
    Ok(StoodDown {
        vms: protect::unprotect_all()?.into_iter().map(freed).collect(),
        daemon_running: locks::is_daemon_running(),
    })
}
