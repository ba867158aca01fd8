//! Confines a reader, the process that parses a guest's memory for the daemon, in case that guest subverts it.
//!
//! The reader becomes a user that owns nothing, with bounded memory. A seccomp filter then lets it open no file, and
//! make only those ioctls that examine or protect the VM that it is bound to.

use std::collections::BTreeMap;
use std::io;

use louver_ioctl::abi::{self, Request};
use rustix::process::{DumpableBehavior, Resource, Rlimit, set_dumpable_behavior, setrlimit};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};

/// Debian assigns this id to nobody, not even to `nobody`, so no other process can signal it.
const UNUSED_ID: u32 = 65533;
const MAX_MEMORY: u64 = 1 << 30;

/// None of these turns protection off, changes forced bits, ends a hold, or reaches another VM.
const REQUESTS: [u32; 8] = [
    abi::Protect::NUMBER,
    abi::Plan::NUMBER,
    abi::Trial::NUMBER,
    abi::Status::NUMBER,
    abi::VcpuState::NUMBER,
    abi::Read::NUMBER,
    abi::Hold::NUMBER,
    abi::Roots::NUMBER,
];

const FREE_CALLS: [i64; 12] = [
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_close,
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_getrandom,
    // For glibc's getrandom(), from 2.41 on.
    libc::SYS_rt_sigprocmask,
    libc::SYS_clock_nanosleep,
    libc::SYS_restart_syscall,
    libc::SYS_sigaltstack,
    libc::SYS_exit_group,
];

fn argument_is(index: u8, value: u64) -> Result<SeccompRule, BackendError> {
    let test = SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)?;
    SeccompRule::new(vec![test])
}

fn filter(otherwise: SeccompAction) -> Result<BpfProgram, BackendError> {
    let mut rules = BTreeMap::from(FREE_CALLS.map(|call| (call, Vec::new())));
    let requests = REQUESTS.map(|request| argument_is(1, request.into()));
    rules.insert(libc::SYS_ioctl, Result::from_iter(requests)?);
    let data = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    rules.insert(libc::SYS_mmap, vec![argument_is(2, data)?]);
    SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

/// The process must have one thread, since each has its own credentials.
pub fn enter() -> io::Result<()> {
    let limit = Rlimit {
        current: Some(MAX_MEMORY),
        maximum: Some(MAX_MEMORY),
    };
    setrlimit(Resource::As, limit)?;
    louver_service::become_user(UNUSED_ID)?;
    // A core dump would hold the guest's memory.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let program = filter(SeccompAction::KillProcess).map_err(io::Error::other)?;
    seccompiler::apply_filter(&program).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::net::UdpSocket;
    use std::os::fd::OwnedFd;
    use std::sync::mpsc;
    use std::thread;

    use louver_ioctl::Control;

    use super::*;

    const REFUSED: i32 = libc::EDOM;

    /// Which of six things the filter refuses, to a thread whose "device" is /dev/null.
    fn refusals(confined: bool) -> [bool; 6] {
        let control = Control::from(OwnedFd::from(File::open("/dev/null").unwrap()));
        let (sender, receiver) = mpsc::channel();
        // The thread cannot end, nor wake the receiver, once it is confined.
        thread::spawn(move || {
            if confined {
                let program = filter(SeccompAction::Errno(REFUSED as u32)).unwrap();
                seccompiler::apply_filter(&program).unwrap();
            }
            let errors = [
                File::open("/dev/null").err(),
                UdpSocket::bind("127.0.0.1:0").err(),
                control.unprotect().err(),
                control.stand_by(0).err(),
                control
                    .attend(abi::Attend {
                        required: 0,
                        answered: 0,
                        action: 0,
                        kernel_changes: 0,
                    })
                    .err(),
                control.status().err(),
            ];
            let refused = errors.map(|error| error.and_then(|e| e.raw_os_error()) == Some(REFUSED));
            sender.send(refused).unwrap();
            loop {
                thread::sleep(std::time::Duration::MAX);
            }
        });
        loop {
            match receiver.try_recv() {
                Err(mpsc::TryRecvError::Empty) => thread::yield_now(),
                answer => return answer.unwrap(),
            }
        }
    }

    #[test]
    fn only_the_harmless_requests_pass() {
        assert_eq!(refusals(true), [true, true, true, true, true, false]);
        assert_eq!(refusals(false), [false; 6]);
    }
}
