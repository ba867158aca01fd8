//! Keeps a tracer's own stops from showing in a thread's blocking calls. `blocking` says how a call goes on, and this
//! is its ptrace side: the thread is put back on its `syscall` instruction with another *attempt* in its registers,
//! and followed until that returns. Then it gets its own registers back, with the result of all attempts.

use std::io::Result;
use std::time::Instant;

use libc::*;

use super::stop::{NO_SYSCALL, Stop, bit, hide_interruption};
use super::tracee::Registers;
use crate::blocking::{Call, Caller, Next, Progress};
use crate::bpf::{Code, allow, for_each, high, load, low, trap, unless, when};
use crate::{errno, outcome};

/// The state of one thread.
#[derive(Default)]
pub struct Resumer {
    /// Its tracer has interrupted it, and no stop has followed yet that would explain a short count.
    pub is_disturbed: bool,
    /// Its latest call that the filter has stopped, and when.
    began: Option<(Call, Instant)>,
    active: Option<Box<Resumption>>,
    /// The last call whose time has run out, and its result. A late stop must not take that for a call cut short.
    expired: Option<(Call, u64)>,
}

struct Resumption {
    progress: Progress,
    /// As the call first returned.
    own: Registers,
    deadline: Option<Instant>,
    /// The thread has entered its attempt, so an interrupt would end that.
    has_begun: bool,
}

/// The part of a seccomp filter that stops each of these waits if it has a timeout. Linux tells nobody how much of that
/// is left, so the tracer must see it begin. The call's number must be loaded.
pub fn stop_timed_waits() -> Code {
    let has_count = [
        load(low(3)),
        when(BPF_JGT, 0, unless(BPF_JSET, 1 << 31, trap())),
        allow(),
    ];
    let has_time = |index| {
        let halves = [low(index), high(index)].map(|it| [load(it), when(BPF_JGT, 0, trap())]);
        [halves.concat().concat(), allow()].concat()
    };
    [
        for_each([SYS_epoll_wait, SYS_epoll_pwait], has_count.concat()),
        for_each([SYS_rt_sigtimedwait], has_time(2)),
        for_each([SYS_epoll_pwait2, SYS_semtimedop], has_time(3)),
    ]
    .concat()
}

/// Whether a signal has no effect, given the masks SigCgt and SigIgn. It then wakes only a thread that is traced.
pub fn is_ignored(signal: i32, caught: u64, ignored: u64) -> bool {
    ignored & bit(signal) != 0
        || caught & bit(signal) == 0 && [SIGCHLD, SIGCONT, SIGURG, SIGWINCH].contains(&signal)
}

pub fn call_of(all: &Registers) -> Call {
    Call {
        number: all.orig_rax as i64,
        arguments: [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9],
    }
}

impl Resumer {
    /// Whether the thread must be resumed until its next system call's start or end.
    pub fn is_active(&self) -> bool {
        self.active.is_some()
    }

    /// When the tracer must interrupt the thread.
    pub fn deadline(&self) -> Option<Instant> {
        self.active.as_ref().filter(|it| it.has_begun)?.deadline
    }

    pub fn is_due(&self) -> bool {
        self.deadline().is_some_and(|it| it <= Instant::now())
    }

    /// Forgets the call, if the thread is elsewhere. Another thread has then replaced its code.
    fn check_place(&mut self, registers: &Registers) {
        self.active.take_if(|it| {
            it.own.rip.wrapping_sub(registers.rip) > 2 || it.own.rsp != registers.rsp
        });
    }

    fn end(&mut self, registers: &mut Registers, last: Result<u64>) {
        if let Some(resumption) = self.active.take() {
            *registers = resumption.own;
            registers.rax = raw(resumption.progress.total(last));
        }
    }

    /// At a call's start.
    pub fn on_entry(&mut self, registers: &Registers) {
        self.check_place(registers);
        self.active.iter_mut().for_each(|it| it.has_begun = true);
    }

    /// When the tracer has decided a call that the filter has stopped.
    pub fn after_trap(&mut self, stop: &mut Stop) {
        self.check_place(&stop.registers);
        let Registers {
            rip, rax, orig_rax, ..
        } = stop.registers;
        match &self.active {
            None => self.began = Some((call_of(&stop.registers), Instant::now())),
            // The tracer has answered the attempt itself.
            Some(it) if orig_rax == NO_SYSCALL && rip == it.own.rip => {
                self.end(&mut stop.registers, outcome(rax));
            }
            Some(_) => {}
        }
    }

    /// At a call's end.
    pub fn on_return(&mut self, registers: &mut Registers, caller: &impl Caller) {
        self.check_place(registers);
        // Otherwise the tracer has had the thread start the call anew, or has answered it.
        if registers.orig_rax == NO_SYSCALL {
            return;
        }
        let last = outcome(registers.rax);
        let (call, was_due) = (call_of(registers), self.is_due());
        let was_disturbed = std::mem::take(&mut self.is_disturbed);
        let mut resumption = match self.active.take() {
            Some(resumption) => resumption,
            // SYSCALL has left its return address in RCX. So the kernel has put this thread back to restart its call.
            None if registers.rcx != registers.rip => return,
            None if self.expired.take() == Some((call, registers.rax)) => return,
            // The kernel itself restarts a call with any other error, and keeps its time.
            None if registers.rax == -EINTR as u64 || was_disturbed && last.is_ok() => {
                let began = self.began.take_if(|(trapped, _)| *trapped == call);
                Box::new(Resumption {
                    progress: Progress::new(call, began.map_or_else(Instant::now, |it| it.1)),
                    own: *registers,
                    deadline: None,
                    has_begun: false,
                })
            }
            None => return,
        };
        *registers = resumption.own;
        match resumption.progress.after(last, was_disturbed, caller) {
            Next::Return(result) => {
                registers.rax = raw(result);
                self.expired = was_due.then_some((call_of(registers), registers.rax));
            }
            // Nothing is left to keep track of.
            Next::Attempt(attempt, None) if attempt == call_of(registers) => {
                hide_interruption(registers);
            }
            Next::Attempt(Call { number, arguments }, deadline) => {
                let all = registers;
                [all.rdi, all.rsi, all.rdx, all.r10, all.r8, all.r9] = arguments;
                (all.rip, all.rax, all.orig_rax) = (all.rip - 2, number as u64, NO_SYSCALL);
                (resumption.deadline, resumption.has_begun) = (deadline, false);
                self.active = Some(resumption);
            }
        }
    }

    /// At a stop that the tracer has asked for, or at a signal that it discards. Not at SIGPIPE, which a call raises as
    /// it ends of itself.
    pub fn on_pause(&mut self, registers: &mut Registers, caller: &impl Caller) {
        self.check_place(registers);
        self.is_disturbed = true;
        // An active one has not begun its attempt, or that would have returned first.
        if self.active.is_none() {
            self.on_return(registers, caller);
        }
    }

    /// At a signal that the thread gets, which ends the call as it would have natively.
    pub fn on_signal(&mut self, registers: &mut Registers) {
        self.check_place(registers);
        self.end(registers, Err(errno(EINTR)));
    }
}

fn raw(result: Result<u64>) -> u64 {
    result.unwrap_or_else(|error| -i64::from(error.raw_os_error().unwrap_or(EIO)) as u64)
}
