//! Finds the host's VMs, by searching `/proc` for processes that hold a KVM VM descriptor.
//!
//! A VM's name, UUID and vsock address come from its monitor's command line, which is read by QEMU's rules. Whoever
//! starts a VM chooses them, so they may be any text and need not be unique. `louver vm` and both daemons use this
//! crate. It needs none of Louver's kernel modules.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use rustix::thread::{CapabilitySet, capabilities};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

pub const MAX_NAME: usize = 1024;
/// The hidden command of `louver` that holds the self-test's VMs. Nobody else may act on those, so they are not listed.
pub const SELF_TEST: &str = "self-test-guests";

#[derive(Clone, Debug, Default, Serialize)]
pub struct VmProcess {
    pub pid: i32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub vcpus: usize,
    #[serde(skip)]
    pub vm_fds: Vec<i32>,
    /// Its address on vsock, if its command line gives one and it still has the device.
    #[serde(skip)]
    pub cid: Option<u32>,
}

/// The fields of a QEMU option, in which a doubled comma is a comma.
fn split_fields(value: &str) -> Vec<String> {
    value
        .replace(",,", "\0")
        .split(',')
        .map(|field| field.replace('\0', ","))
        .collect()
}

/// The values of an option, which QEMU takes with one dash or two.
fn values<'a>(arguments: &[&'a str], option: &str) -> Vec<&'a str> {
    let is_option = |word: &str| word.strip_prefix("--").or(word.strip_prefix('-')) == Some(option);
    arguments
        .windows(2)
        .filter(|pair| is_option(pair[0]))
        .map(|pair| pair[1])
        .collect()
}

/// QEMU merges every `-name`, and the last guest name wins.
fn guest_name(arguments: &[&str]) -> Option<String> {
    let fields = values(arguments, "name").into_iter().map(split_fields);
    fields
        .flat_map(|fields| fields.into_iter().enumerate())
        .filter_map(|(position, field)| match field.strip_prefix("guest=") {
            Some(name) => Some(name.to_owned()),
            None => (position == 0 && !field.contains('=')).then_some(field),
        })
        .next_back()
}

/// QEMU has one UUID, which `-uuid` and `-smbios type=1,uuid=` both set, so the last wins.
/// Cloud Hypervisor takes it from `--platform`.
fn uuid(arguments: &[&str]) -> Option<String> {
    let mut given = arguments.windows(2).filter_map(|pair| {
        if let Some(uuid) = values(pair, "uuid").pop() {
            return Some(uuid.to_owned());
        }
        let fields = split_fields(
            values(pair, "smbios")
                .pop()
                .or(values(pair, "platform").pop())?,
        );
        let uuid = fields.iter().rev().find_map(|it| it.strip_prefix("uuid="));
        uuid.map(str::to_owned)
    });
    Some(given.next_back()?.to_lowercase())
}

/// The guest's vsock address, from a `-device` option. libvirt writes that option in JSON.
fn cid(arguments: &[&str]) -> Option<u32> {
    values(arguments, "device").into_iter().find_map(|device| {
        if let Ok(device) = serde_json::from_str::<serde_json::Value>(device) {
            return device["guest-cid"].as_u64()?.try_into().ok();
        }
        let fields = split_fields(device);
        let number = fields.iter().find_map(|it| it.strip_prefix("guest-cid="))?;
        // QEMU would read it as octal.
        number.parse().ok().filter(|_| !number.starts_with('0'))
    })
}

fn numbered_entries(directory: &Path) -> io::Result<impl Iterator<Item = i32> + use<>> {
    Ok(fs::read_dir(directory)?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
}

/// Only root's word is taken for that, or any user could hide a VM from the policy.
fn is_self_test(arguments: &[&str], read_status: impl Fn() -> io::Result<String>) -> bool {
    let is_roots = |status: String| status.lines().any(|line| line == "Uid:\t0\t0\t0\t0");
    arguments.starts_with(&["louver", SELF_TEST]) && read_status().is_ok_and(is_roots)
}

/// The VM that this process holds, perhaps with no vCPU yet.
pub fn examine(pid: i32) -> io::Result<Option<VmProcess>> {
    let directory = Path::new("/proc").join(pid.to_string());
    let (mut vm_fds, mut vcpus, mut has_vsock) = (Vec::new(), 0, false);
    for fd in numbered_entries(&directory.join("fd"))? {
        let target = match fs::read_link(directory.join(format!("fd/{fd}"))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            target => target?,
        };
        match target.to_str() {
            Some("anon_inode:kvm-vm") => vm_fds.push(fd),
            // Without the colon it would fit each vCPU's statistics too.
            Some(target) if target.starts_with("anon_inode:kvm-vcpu:") => vcpus += 1,
            Some("/dev/vhost-vsock") => has_vsock = true,
            _ => {}
        }
    }
    if vm_fds.is_empty() {
        return Ok(None);
    }

    let command_line = fs::read(directory.join("cmdline"))?;
    let command_line = String::from_utf8_lossy(&command_line);
    let arguments: Vec<&str> = command_line.split('\0').collect();
    if is_self_test(&arguments, || fs::read_to_string(directory.join("status"))) {
        return Ok(None);
    }
    Ok(Some(VmProcess {
        pid,
        name: guest_name(&arguments),
        uuid: uuid(&arguments),
        vcpus,
        vm_fds,
        cid: cid(&arguments).filter(|_| has_vsock),
    }))
}

/// Whether we have CAP_SYS_PTRACE. With it, a process that is still closed to us is no VM that we could control.
fn may_see_all() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE))
}

/// Every process that holds a VM's descriptor, even for a VM with no vCPU yet. It fails with `PermissionDenied` if
/// some processes are closed to this user.
pub fn holders() -> io::Result<Vec<VmProcess>> {
    let mut found = Vec::new();
    for pid in numbered_entries(Path::new("/proc"))? {
        match examine(pid) {
            Ok(process) => found.extend(process),
            // Otherwise other users' VMs would go missing without a word.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !may_see_all() => {
                return Err(error);
            }
            // The process has ended.
            Err(_) => {}
        }
    }
    found.sort_by_key(|process| process.pid);
    Ok(found)
}

/// Every VM on this machine, by process id.
pub fn all() -> io::Result<Vec<VmProcess>> {
    let mut found = holders()?;
    // Another louver holds a VM's descriptor for a moment, but no vCPU.
    found.retain(|process| process.vcpus > 0);
    Ok(found)
}

/// When the process started.
pub fn start_time(pid: i32) -> Option<SystemTime> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let ticks: u64 = stat.rsplit(") ").next()?.split(' ').nth(19)?.parse().ok()?;
    let since_boot = Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32;
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    Some(SystemTime::now() - uptime.saturating_sub(since_boot))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_root_can_pass_for_the_self_test() {
        let passes = |command, ids: &str| {
            is_self_test(&["louver", command], || {
                Ok(format!("Name:\tx\nUid:\t{ids}\n"))
            })
        };
        assert!(passes(SELF_TEST, "0\t0\t0\t0"));
        assert!(!passes(SELF_TEST, "1000\t1000\t1000\t1000"));
        assert!(!passes(SELF_TEST, "1000\t0\t0\t0"));
        assert!(!passes("vm", "0\t0\t0\t0"));
    }

    #[test]
    fn reads_a_name_in_each_of_qemus_forms() {
        for (arguments, name) in [
            (&["-name", "web"][..], Some("web")),
            (&["--name", "web,process=qemu"], Some("web")),
            (&["-name", "guest=web,debug-threads=on"], Some("web")),
            (&["-name", "debug-threads=on,guest=a,,b=c"], Some("a,b=c")),
            (
                &["-name", "old", "-name", "new", "-name", "process=x"],
                Some("new"),
            ),
            (&["-m", "256", "-name"], None),
        ] {
            assert_eq!(guest_name(arguments).as_deref(), name, "{arguments:?}");
        }
    }

    #[test]
    fn reads_a_uuid_from_each_option_that_sets_it() {
        for (arguments, expected) in [
            (&["-uuid", "AB"][..], Some("ab")),
            (&["-smbios", "type=1,serial=a,,uuid=x,uuid=CD"], Some("cd")),
            (&["-uuid", "ab", "--smbios", "uuid=cd,type=1"], Some("cd")),
            (&["-smbios", "type=1,uuid=cd", "-uuid", "ab"], Some("ab")),
            (&["-uuid", "ab", "-smbios", "type=0,vendor=x"], Some("ab")),
            (&["--platform", "uuid=ef"], Some("ef")),
            (&["-device", "nvme-ns,uuid=ab"], None),
        ] {
            assert_eq!(uuid(arguments).as_deref(), expected, "{arguments:?}");
        }
    }

    #[test]
    fn reads_a_vsock_address_in_both_forms() {
        for (device, expected) in [
            ("vhost-vsock-pci,id=v,guest-cid=7", Some(7)),
            (r#"{"driver":"vhost-vsock-pci","guest-cid":8}"#, Some(8)),
            ("virtserialport,name=a,,guest-cid=7", None),
            ("vhost-vsock-pci,guest-cid=010", None),
        ] {
            assert_eq!(cid(&["-device", device]), expected, "{device}");
        }
    }
}
