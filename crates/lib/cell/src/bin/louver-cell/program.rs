//! Dispatches the system calls that the program makes in a cell. The monitor serves those on memory, signals and
//! threads itself, and passes others to the host's kernel once it has checked their pointers and descriptors. A call
//! that is not named here or in `shapes` is *absent*: it fails as on a kernel that lacks it.

use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::*;
use louver_crossing::keys::request;
use louver_crossing::say;
use louver_monitor::kernel::ARCH_SET_FS;
use louver_sys::blocking::Call;
use louver_sys::errno;

use crate::shapes;
use crate::thread::{Thread, pointer};

const ARCH_SET_GS: u64 = 0x1001;
const ARCH_GET_FS: u64 = 0x1003;
const ARCH_GET_GS: u64 = 0x1004;
const END_OF_LOWER_HALF: u64 = 1 << 47;
const MAX_NAMED: usize = 256;
pub const OWN_EXECUTABLE: &[u8] = b"/proc/self/exe";

/// True once for each key, but 0, until there have been too many.
fn is_news(key: u64) -> bool {
    static NAMED: [AtomicU64; MAX_NAMED] = [const { AtomicU64::new(0) }; MAX_NAMED];
    let outcomes = (NAMED.iter()).map(|place| place.compare_exchange(0, key, Relaxed, Relaxed));
    let mut outcomes = outcomes.take_while(|outcome| *outcome != Err(key));
    outcomes.any(|outcome| outcome.is_ok())
}

/// Some calls are absent only with these arguments, and fail as they would on a kernel that lacked those.
#[allow(non_upper_case_globals)]
pub fn absent(number: i64, [first, second, third, ..]: [u64; 6]) -> Result<u64> {
    let (error, form) = match number {
        // libc tries these in every program.
        SYS_rseq | SYS_clone3 => return Err(errno(ENOSYS)),
        SYS_ioctl => (ENOTTY, Some(second)),
        SYS_fcntl => (EINVAL, Some(second)),
        SYS_prctl => (EINVAL, Some(first)),
        SYS_socket | SYS_socketpair => (EAFNOSUPPORT, Some(first)),
        SYS_setsockopt | SYS_getsockopt => (ENOPROTOOPT, Some(third)),
        SYS_clone => (ENOSYS, Some(first)),
        _ => (ENOSYS, None),
    };
    if is_news((number as u64) << 32 | u64::from(form.unwrap_or(0) as u32)) {
        let name =
            syscalls::Sysno::new(number as usize).map_or(number.to_string(), |it| it.name().into());
        let form = form
            .map(|it| format!(" with {:#x}", it as u32))
            .unwrap_or_default();
        say(format_args!(
            "a cell does not support the system call {name}{form}"
        ));
    }
    Err(errno(error))
}

impl Thread {
    /// A child of a vfork has a table of its own, to which the monitor adds nothing.
    pub fn with_descriptors<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.task.is_vforked {
            true => work(),
            false => self.cell.descriptors.with_use(&self.control, work),
        }
    }

    pub fn with_file<T>(&self, file: u64, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.with_descriptors(|| match self.cell.descriptors.is_monitors(file) {
            true => Err(errno(EBADF)),
            false => work(),
        })
    }

    /// Passes a call that `shapes` knows to the host. `check` must refuse each pointer that is not the calling code's
    /// own.
    #[allow(unsafe_code)]
    pub fn pass_plain(
        &self,
        number: i64,
        arguments: [u64; 6],
        check: impl Fn(u64) -> Result<u64>,
    ) -> Result<u64> {
        let Some(shape) = shapes::of(number, &arguments) else {
            return absent(number, arguments);
        };
        let call = || {
            for (kind, argument) in shape.bytes().zip(arguments) {
                match kind {
                    b'p' | b's' if argument != 0 => _ = check(argument)?,
                    b'f' if self.cell.descriptors.is_monitors(argument) => {
                        return Err(errno(EBADF));
                    }
                    _ => {}
                }
            }
            // SAFETY: `pass` needs the calling code's own pointers and descriptors. `shape` says which arguments those
            // are, and the loop has checked each. The memory that they point to holds no others that the kernel would
            // use.
            unsafe { self.pass(number, arguments) }
        };
        match shape.bytes().any(|kind| matches!(kind, b'f' | b's')) {
            true => self.with_descriptors(call),
            false => call(),
        }
    }

    pub fn change_bases(&mut self, request: u64, address: u64) -> Result<u64> {
        match request {
            ARCH_SET_FS | ARCH_SET_GS if address >= END_OF_LOWER_HALF => return Err(errno(EPERM)),
            ARCH_SET_FS => self.task.frame.fs_base = address,
            ARCH_SET_GS => self.task.frame.gs_base = address,
            ARCH_GET_FS => return self.task.give(address, &[self.task.frame.fs_base]),
            ARCH_GET_GS => return self.task.give(address, &[self.task.frame.gs_base]),
            _ => return Err(errno(EINVAL)),
        }
        Ok(0)
    }

    /// Answers a `readlink` of /proc/self/exe, for which the kernel would name the monitor.
    fn read_own_link(&self, [path, buffer, size]: [u64; 3]) -> Option<Result<u64>> {
        self.task
            .text(path, PATH_MAX as usize)
            .ok()
            .filter(|path| path == OWN_EXECUTABLE && size as i32 > 0)?;
        let target = self.cell.executable.as_os_str().as_bytes();
        let target = &target[..target.len().min(size as u32 as usize)];
        Some(
            self.task
                .write(buffer, target)
                .map(|()| target.len() as u64),
        )
    }

    /// For the calls that the host's kernel makes.
    #[allow(non_upper_case_globals)]
    fn pass_on(&self, Call { number, arguments }: Call) -> Result<u64> {
        let [first, second, third, fourth, ..] = arguments;
        match number {
            SYS_readv | SYS_writev | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 => {
                self.transfer(number, arguments)
            }
            SYS_sendmsg => self.send(first, second, third),
            SYS_sendmmsg => self.send_many(arguments),
            SYS_recvmsg => self.receive(first, second, third),
            SYS_pselect6 => self.select_with_mask(arguments),
            SYS_close_range => self.close_range(first, second, third),
            _ => {
                let link = match number {
                    SYS_readlink => self.read_own_link([first, second, third]),
                    SYS_readlinkat => self.read_own_link([second, third, fourth]),
                    _ => None,
                };
                link.unwrap_or_else(|| self.pass_plain(number, arguments, pointer))
            }
        }
    }

    #[allow(non_upper_case_globals)]
    pub fn on_programs_call(&mut self) -> Result<()> {
        let (number, arguments) = self.task.frame.call();
        let [first, second, third, fourth, fifth, _] = arguments;
        let outcome = match number {
            _ if number == request::OPEN as i64 => self.open_domain(first as usize).map(|()| 1),
            // Its signals are due now.
            _ if number == request::HAS_LEFT as i64 => Ok(0),
            _ if number == request::GO_BACK as i64 => return self.go_back(),

            SYS_mmap if fourth & MAP_ANONYMOUS as u64 != 0 => self.map(arguments),
            SYS_mmap => self.with_file(fifth, || self.map(arguments)),
            SYS_munmap => self.unmap(first, second),
            SYS_mprotect => self.protect(first, second, third),
            SYS_mremap => self.remap(arguments),
            SYS_brk => Ok(self.move_break(first)),
            SYS_madvise | SYS_msync | SYS_mlock | SYS_mlock2 | SYS_munlock => {
                self.advise(number, arguments)
            }
            SYS_mincore => pointer(third).and_then(|_| self.advise(number, arguments)),

            SYS_rt_sigaction => self.set_action(arguments),
            SYS_rt_sigprocmask => self.change_mask(arguments),
            SYS_sigaltstack => self.change_signal_stack(first, second),
            SYS_rt_sigreturn => return self.leave_handler(),

            SYS_clone => self.clone(arguments),
            SYS_fork => self.clone([SIGCHLD as u64, 0, 0, 0, 0, 0]),
            SYS_vfork => self.clone([(CLONE_VM | CLONE_VFORK | SIGCHLD) as u64, 0, 0, 0, 0, 0]),
            SYS_execve => self.execute([AT_FDCWD as u64, first, second, third, 0]),
            SYS_execveat => self.execute([first, second, third, fourth, fifth]),
            SYS_exit => self.exit(first),
            SYS_exit_group => self.exit_all(first),
            SYS_arch_prctl => self.change_bases(first, second),
            SYS_set_tid_address => {
                self.task.tid_address = first;
                Ok(self.task.id.0 as u64)
            }
            // The kernel would follow a list's pointers, and servers take a failure of the other badly.
            SYS_set_robust_list => Ok(0),
            SYS_prctl if first as i32 == PR_SET_DUMPABLE => Ok(0),

            _ => self.see_through(Call { number, arguments }, Self::pass_on),
        };
        self.answer(outcome)
    }
}
