//! Decides each system call of a ghost's that the seccomp filter has stopped.
//!
//! [`Call`] is one such call, with its thread stopped in the worker. This file dispatches it by number to a handler in
//! `paths`, `opening`, `descriptors`, `sockets`, `commit` or a neighbour of theirs. The handler's [`Verdict`] lets the
//! kernel run the call, answers it in the kernel's place, or has it start again. A call with no handler fails with
//! ENOSYS.

use std::io::Result;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use libc::*;
use louver_sys::errno;
use louver_sys::memory::Memory;
use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::stop::{Gadget, Stop};
use louver_sys::trace::tracee::Tracee;
use rustix::fs::Stat;

use super::commit::Space;
use super::file_calls::Transfer;
use super::launch::Launch;
use super::stand_ins::{StandIn, inode};

const RED_ZONE: u64 = 128;
/// The kernel's own result for a call that starts again, unless a handler without SA_RESTART runs first.
const RESTART: i64 = -512;
const MOMENT: Duration = Duration::from_millis(2);
pub const HERE: u64 = AT_FDCWD as u64;
const NO_FOLLOW: u64 = AT_SYMLINK_NOFOLLOW as u64;

pub enum Verdict {
    /// The kernel runs the call, on the ghost's own root and descriptors. Nothing there is the host's, so it is
    /// harmless if another thread changes an argument.
    Run,
    Answer(u64),
    /// It starts anew.
    Again,
    /// It starts anew in a moment, unless a signal interrupts it, as a call that blocks would be.
    Wait,
}

pub const DONE: Verdict = Verdict::Answer(0);

pub struct Call<'a, 'b> {
    pub launch: &'a mut Launch<'b>,
    pub stop: Stop<'a>,
    pub space: Rc<Space>,
}

impl Call<'_, '_> {
    pub fn tracee(&self) -> Tracee {
        self.stop.tracee
    }

    /// The status of what the caller has open as `descriptor`, as the host's kernel sees it.
    pub fn examine(&self, descriptor: u64) -> Result<Stat> {
        let jail = &self.launch.worker.jail;
        jail.examine(self.tracee(), descriptor as i32)
    }

    /// The path, inside the jail, of what the caller has open as `descriptor`.
    pub fn path_of(&self, descriptor: u64) -> Result<PathBuf> {
        let jail = &self.launch.worker.jail;
        jail.path_of(self.tracee(), descriptor as i32)
    }

    /// Puts bytes where a call that the worker makes for the ghost can name them.
    pub fn scratch(&self, bytes: &[u8]) -> Result<u64> {
        let address = self
            .stop
            .registers
            .rsp
            .wrapping_sub(RED_ZONE + bytes.len() as u64)
            & !7;
        self.tracee().write(address, bytes).map(|()| address)
    }

    pub fn stand_in(&mut self, descriptor: u64) -> Result<Option<&mut StandIn>> {
        let about = self.examine(descriptor)?;
        Ok(self.launch.stand_ins.get(inode(&about)))
    }

    /// Runs the ghost's call now, unchanged, and returns its result.
    pub fn complete(&mut self) -> Result<u64> {
        self.stop.call(
            self.stop.registers.orig_rax as c_long,
            &self.stop.arguments(),
        )
    }

    #[allow(non_upper_case_globals)]
    fn dispatch(&mut self) -> Result<Verdict> {
        if self.space.is_new() {
            return self.commit_image();
        }
        let refreshed = self.launch.stand_ins.refresh_shared(&self.launch.guest);
        self.explain(refreshed)?;
        let arguments @ [a, b, c, d, e, _] = self.stop.arguments();
        match self.stop.registers.orig_rax as c_long {
            SYS_read => self.read(a, Transfer::Plain(b, c), None),
            SYS_readv => self.read(a, Transfer::Vectors(b, c), None),
            SYS_pread64 => self.read(a, Transfer::Plain(b, c), Some(d)),
            SYS_preadv => self.read(a, Transfer::Vectors(b, c), Some(d)),
            SYS_write => self.write(a, Transfer::Plain(b, c), None),
            SYS_writev => self.write(a, Transfer::Vectors(b, c), None),
            SYS_pwrite64 => self.write(a, Transfer::Plain(b, c), Some(d)),
            SYS_pwritev => self.write(a, Transfer::Vectors(b, c), Some(d)),
            SYS_lseek => self.seek(a, b as i64, c as c_int),
            SYS_ftruncate => self.truncate(a, b),
            SYS_fallocate => self.allocate(a, b as u32, c, d),
            SYS_flock => self.lock_file(a, b as c_int),
            SYS_fcntl if super::locks::COMMANDS.contains(&(b as c_int)) => {
                self.lock_range(a, b as c_int, c)
            }
            SYS_fcntl if b as c_int == F_SETFL => self.set_flags(a, c as c_int),
            SYS_statfs => self.file_system_of(Some(a), 0),
            SYS_fstatfs => self.file_system_of(None, a),
            SYS_recvfrom | SYS_recvmsg => self.await_input([a]),
            SYS_dup | SYS_fcntl => self.lose_sight_of(a),
            SYS_dup2 | SYS_dup3 => self.duplicate_onto(a, b),
            SYS_close_range => self.close_many(),
            SYS_epoll_ctl => self.let_flow(c, true),
            SYS_poll | SYS_ppoll => self.poll(a, b),
            SYS_select | SYS_pselect6 => self.select(a, b),
            SYS_close => self.close(a),
            SYS_ioctl => self.control(a, b, c),
            SYS_fsync | SYS_fdatasync => self.sync(a),
            SYS_getdents64 => self.list(a, b, c),
            SYS_open => self.open(HERE, a, b, c),
            SYS_creat => self.open(HERE, a, (O_CREAT | O_WRONLY | O_TRUNC) as u64, b),
            SYS_openat => self.open(a, b, c, d),
            SYS_stat => self.status(HERE, a, b, 0),
            SYS_lstat => self.status(HERE, a, b, NO_FOLLOW),
            SYS_fstat => self.status_of_descriptor(a, b),
            SYS_newfstatat => self.status(a, b, c, d),
            SYS_access => self.access(HERE, a, b),
            SYS_faccessat | SYS_faccessat2 => self.access(a, b, c),
            SYS_readlink => self.read_link(HERE, a, b, c),
            SYS_readlinkat => self.read_link(a, b, c, d),
            SYS_unlink => self.remove(HERE, a, 0),
            SYS_rmdir => self.remove(HERE, a, AT_REMOVEDIR as u64),
            SYS_unlinkat => self.remove(a, b, c),
            SYS_mkdir => self.make_directory(HERE, a, b),
            SYS_mkdirat => self.make_directory(a, b, c),
            SYS_rename => self.rename([HERE, a, HERE, b], 0),
            SYS_renameat => self.rename([a, b, c, d], 0),
            SYS_renameat2 => self.rename([a, b, c, d], e),
            SYS_link => self.link([HERE, a, HERE, b]),
            SYS_linkat => self.link([a, b, c, d]),
            SYS_chmod => self.change_mode(HERE, Some(a), b),
            SYS_fchmod => self.change_mode(a, None, b),
            SYS_fchmodat => self.change_mode(a, Some(b), c),
            SYS_chown => self.change_owner(HERE, Some(a), [b, c], 0),
            SYS_lchown => self.change_owner(HERE, Some(a), [b, c], NO_FOLLOW),
            SYS_fchown => self.change_owner(a, None, [b, c], 0),
            SYS_fchownat => self.change_owner(a, Some(b), [c, d], e),
            SYS_utimensat => self.change_times(a, (b != 0).then_some(b), c, d),
            SYS_chdir => self.change_directory(a),
            SYS_socket => self.socket(a, b, c),
            SYS_socketpair => Err(errno(EOPNOTSUPP)),
            SYS_connect => self.connect(a, b, c),
            SYS_getsockname => self.address(a, b, c, false),
            SYS_getpeername => self.address(a, b, c, true),
            SYS_setsockopt => self.set_option(arguments),
            SYS_getsockopt => self.get_option(arguments),
            SYS_mmap => self.map(arguments),
            SYS_munmap => self.unmap(),
            SYS_mprotect | SYS_madvise => self.refill(a, b),
            SYS_mremap => self.remap(b, c, d),
            SYS_brk => self.move_break(a),
            SYS_fork | SYS_clone => self.fork(),
            SYS_epoll_wait | SYS_epoll_pwait | SYS_rt_sigtimedwait => Ok(Verdict::Run),
            other => {
                let name = syscalls::Sysno::new(other as usize)
                    .map_or(other.to_string(), |it| it.to_string());
                Err(self.launch.deny(
                    format!("a ghost cannot make the system call {name}"),
                    ENOSYS,
                ))
            }
        }
    }
}

impl Launch<'_> {
    pub fn decide(&mut self, events: &mut Events, tracee: Tracee) -> Result<()> {
        let mut stop = Stop::new(tracee, Event::Trap, Gadget::Plain(0), events)?;
        stop.gadget = Gadget::Plain(stop.registers.rip - 2);
        let space = self.threads.get(&tracee).ok_or(errno(ESRCH))?.space.clone();
        let mut call = Call {
            launch: self,
            stop,
            space,
        };
        match call.dispatch() {
            Ok(Verdict::Run) => {}
            Ok(Verdict::Answer(value)) => call.stop.answer(value),
            Ok(Verdict::Again) => call.stop.rewind(),
            Ok(Verdict::Wait) => {
                std::thread::sleep(MOMENT);
                // Another call takes its place. The kernel looks for a call to restart only on its way out of a stop.
                call.stop.call(SYS_getpid, &[])?;
                call.stop.registers.rax = RESTART as u64;
                tracee.interrupt()?;
            }
            // It has been killed, and may be another thread by now.
            Err(error) if error.raw_os_error() == Some(ESRCH) => return Err(error),
            Err(error) => call
                .stop
                .answer(-i64::from(error.raw_os_error().unwrap_or(EIO)) as u64),
        }
        if let Some(thread) = call.launch.threads.get_mut(&tracee) {
            thread.resumer.after_trap(&mut call.stop);
        }
        call.stop.resume(call.launch.until(tracee), 0)
    }
}
