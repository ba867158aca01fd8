//! With `--cgroups`, the daemon puts each VM's workers and ghosts in a cgroup of their own.
//!
//! The VM's quota counts only the pages of its ghosts and their files. The cgroup also bounds what the kernel holds for
//! them, and their number of tasks.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::{Doing, refuse};

const MAX_TASKS: u32 = 8192;
/// For the workers' own buffers.
const SLACK_MIB: u64 = 512;
const CONTROLLERS: &str = "+memory +pids";

pub struct Cgroups(PathBuf);

/// The directory of this process's cgroup, if it has one of version 2.
pub fn own() -> Option<PathBuf> {
    let text = fs::read_to_string("/proc/self/cgroup").ok()?;
    text.lines()
        .find_map(|line| Some(Path::new("/sys/fs/cgroup").join(line.strip_prefix("0::/")?)))
}

fn set(group: &Path, file: &str, value: impl ToString) -> Result<()> {
    (fs::create_dir_all(group).and_then(|()| fs::write(group.join(file), value.to_string())))
        .doing(format_args!("set {file} of {group:?}"))
}

impl Cgroups {
    /// The daemon's cgroup must be its alone. It moves into a leaf, since only a cgroup without processes can have
    /// limits below it.
    pub fn take_over() -> Result<Self> {
        let Some(top) = own().filter(|top| top.join("memory.max").exists()) else {
            refuse!(
                "--cgroups needs a cgroup of version 2 that is delegated to the daemon, with the memory controller"
            );
        };
        set(&top.join("daemon"), "cgroup.procs", 0)?;
        // Where there is this one too, VMs share the processors evenly, however many threads each has.
        let _ = set(&top, "cgroup.subtree_control", "+cpu");
        set(&top, "cgroup.subtree_control", CONTROLLERS).map(|()| Self(top))
    }

    pub fn confine(&self, vm: &str, quota_mib: u64, process: i32) -> Result<()> {
        let group = self.0.join(format!("vm-{vm}"));
        set(
            &group,
            "memory.max",
            (quota_mib + quota_mib / 4 + SLACK_MIB) << 20,
        )?;
        set(&group, "pids.max", MAX_TASKS)?;
        set(&group, "cgroup.procs", process)
    }
}
