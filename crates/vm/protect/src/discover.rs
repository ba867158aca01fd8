//! Finds the VM that an operator means by a name, a UUID or a process id, among those that `louver_discover` lists. A
//! VM's owner chooses its name, so a word that fits several VMs is refused rather than guessed at.

use std::io;
use std::path::Path;

use louver_discover::VmProcess;

use crate::{Error, Result};

fn explain(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Error::Privilege,
        _ => error.into(),
    }
}

/// Every process that holds a VM's descriptor, even for a VM with no vCPU yet.
pub(crate) fn holders() -> Result<Vec<VmProcess>> {
    louver_discover::holders().map_err(explain)
}

/// Every VM on this machine, by process id.
pub fn all() -> Result<Vec<VmProcess>> {
    louver_discover::all().map_err(explain)
}

fn choose(mut processes: Vec<VmProcess>, wanted: &str) -> Result<VmProcess> {
    let pid = wanted.parse::<i32>().ok().filter(|pid| *pid > 0);
    // A VM must not be able to take another's UUID as its name, so both count.
    processes.retain(|process| {
        Some(process.pid) == pid
            || process.name.as_deref() == Some(wanted)
            || process
                .uuid
                .as_ref()
                .is_some_and(|uuid| uuid.eq_ignore_ascii_case(wanted))
    });
    if processes.len() > 1 {
        let pids = processes.iter().map(|process| process.pid).collect();
        return Err(Error::Ambiguous {
            name: wanted.to_owned(),
            pids,
        });
    }
    processes.pop().ok_or_else(|| match pid {
        Some(pid) if Path::new("/proc").join(pid.to_string()).exists() => Error::NotAVm(pid),
        Some(pid) => Error::NoSuchProcess(pid),
        None => Error::NoSuchVm(wanted.to_owned()),
    })
}

/// The one VM with this process id, UUID or name. libvirt names QEMU after the domain.
pub fn find(wanted: &str) -> Result<VmProcess> {
    choose(all()?, wanted)
}

/// The VM that each of these stands for, once each. One that fits none fails them all.
pub fn find_each(wanted: &[String]) -> Result<Vec<VmProcess>> {
    let (running, mut found) = (all()?, Vec::<VmProcess>::new());
    for wanted in wanted {
        let process = choose(running.clone(), wanted)?;
        if found.iter().all(|earlier| earlier.pid != process.pid) {
            found.push(process);
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(pid: i32, name: &str) -> VmProcess {
        let uuid = Some(format!("abcd-{pid}"));
        VmProcess {
            pid,
            name: Some(name.into()),
            uuid,
            vcpus: 1,
            vm_fds: vec![3],
            cid: None,
        }
    }

    #[test]
    fn chooses_by_pid_name_or_uuid_and_refuses_doubt() {
        let all = vec![
            process(10, "web"),
            process(11, "db"),
            process(12, "db"),
            process(13, "11"),
        ];
        let pid = |wanted| choose(all.clone(), wanted).map(|process| process.pid);
        assert_eq!(pid("web").unwrap(), 10);
        assert_eq!(pid("12").unwrap(), 12);
        assert_eq!(pid("ABCD-11").unwrap(), 11);
        assert!(matches!(pid("db"), Err(Error::Ambiguous { pids, .. }) if pids == [11, 12]));
        assert!(matches!(pid("11"), Err(Error::Ambiguous { pids, .. }) if pids == [11, 13]));
        assert!(matches!(pid("mail"), Err(Error::NoSuchVm(_))));
        assert!(matches!(pid("1"), Err(Error::NotAVm(1))));
        assert!(matches!(pid("2147483647"), Err(Error::NoSuchProcess(_))));
    }
}
