//! The capabilities that a protected program may keep, as a server does to bind port 443. None of them can reach a
//! domain's memory, its processes or its files. `net_raw` could, by reading a network file system's packets, and
//! `sys_resource` by changing a helper's limits.

use rustix::thread::{
    CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, set_capabilities,
    set_keep_capabilities,
};

use crate::Result;
use crate::error::{Doing, refuse};
use crate::rights::User;

const HARMLESS: [(&str, CapabilitySet); 6] = [
    ("audit_write", CapabilitySet::AUDIT_WRITE),
    ("block_suspend", CapabilitySet::BLOCK_SUSPEND),
    ("ipc_lock", CapabilitySet::IPC_LOCK),
    ("net_bind_service", CapabilitySet::NET_BIND_SERVICE),
    ("sys_nice", CapabilitySet::SYS_NICE),
    ("wake_alarm", CapabilitySet::WAKE_ALARM),
];

/// Takes each name in either case, with or without `cap_`.
pub fn named(names: &[String]) -> Result<CapabilitySet> {
    if !names.is_empty() && !rustix::process::geteuid().is_root() {
        refuse!("only root can give --capability");
    }
    names.iter().try_fold(CapabilitySet::empty(), |all, name| {
        let plain = name.to_lowercase();
        match HARMLESS
            .iter()
            .find(|it| it.0 == plain.trim_start_matches("cap_"))
        {
            Some((_, capability)) => Ok(all | *capability),
            None => refuse!(
                "{name:?} is not a capability that leaves a library safe; those are {}",
                HARMLESS.map(|it| it.0).join(", ")
            ),
        }
    })
}

/// Becomes the user, with these and no others. They are ambient, so the programs that it runs have them too.
pub fn keep_as(user: &User, kept: CapabilitySet) -> Result<()> {
    set_keep_capabilities(true).doing("keep capabilities")?;
    user.assume()?;
    let sets = CapabilitySets {
        effective: kept,
        permitted: kept,
        inheritable: kept,
    };
    (set_capabilities(None, sets))
        .and_then(|()| {
            kept.iter()
                .try_for_each(|it| configure_capability_in_ambient_set(it, true))
        })
        .doing("give the program its capabilities, which the launcher must have itself")
}
