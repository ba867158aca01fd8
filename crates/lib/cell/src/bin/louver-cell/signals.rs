//! The program's signal handlers, masks and signal stack, which the cell's monitor keeps in a kernel's place. The
//! host's kernel still queues each signal, and picks its thread. `interrupts` catches it there, and `deliver` then ends
//! the process, or has `frames` enter the program's handler.

use std::io::Result;
use std::sync::{Arc, Mutex};

use libc::*;
use louver_sys::errno;
use louver_sys::trace::stop::{bit, is_fatal_by_default};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::interrupts::{Control, Info, KICK, catcher, set_host_action, set_host_mask};
use crate::lock;
use crate::thread::Thread;
use crate::vcpu::Vcpu;

const DEFAULT: u64 = SIG_DFL as u64;
const IGNORE: u64 = SIG_IGN as u64;
pub const UNBLOCKABLE: u64 = 1 << (SIGKILL - 1) | 1 << (SIGSTOP - 1);
const LEAST_STACK: u64 = 2048;

/// The kernel's struct.
#[repr(C)]
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: u64,
}

#[derive(Clone)]
pub struct Actions([Action; 64]);

/// It has no size while it is disabled.
#[derive(Clone, Copy, Default)]
pub struct SignalStack {
    pub start: u64,
    pub size: u64,
}

impl Actions {
    fn of(&self, signal: i32) -> Action {
        self.0[signal as usize - 1]
    }

    pub fn is_fatal(&self, signal: i32) -> bool {
        self.of(signal).handler == DEFAULT && is_fatal_by_default(signal)
    }

    /// A fatal signal is caught too, since the process's end waits for calls.
    pub fn tell_host(&self, signal: i32) {
        let Action { handler, flags, .. } = self.of(signal);
        let flags = flags & (SA_RESTART | SA_NOCLDSTOP | SA_NOCLDWAIT) as u64;
        let action = match handler {
            _ if signal == KICK || self.is_fatal(signal) => (catcher(), SA_RESTART as u64),
            DEFAULT | IGNORE => (handler, flags),
            _ => (catcher(), flags),
        };
        set_host_action(signal, Some(action));
    }

    fn set(&mut self, signal: i32, action: Action) {
        self.0[signal as usize - 1] = action;
        self.tell_host(signal);
    }
}

impl SignalStack {
    pub fn holds(self, rsp: u64) -> bool {
        rsp > self.start && rsp - self.start <= self.size
    }

    /// A stack_t.
    pub fn described(self, rsp: u64) -> [u64; 3] {
        let flags = match self.size {
            0 => SS_DISABLE,
            _ if self.holds(rsp) => SS_ONSTACK,
            _ => 0,
        };
        [self.start, flags as u64, self.size]
    }
}

/// For a new image. Returns the mask that the program inherits.
pub fn take_over(vcpu: &mut Vcpu) -> Result<(Arc<Control>, Arc<Mutex<Actions>>, u64)> {
    let (mask, control) = (set_host_mask(u64::MAX), Arc::<Control>::default());
    control.become_current(vcpu.exit_flag());
    let mut actions = Actions([Action::default(); 64]);
    for signal in 1..=KICK {
        let handler = set_host_action(signal, None).min(IGNORE);
        actions.set(
            signal,
            Action {
                handler,
                ..Action::default()
            },
        );
    }
    set_host_mask(!bit(KICK));
    Ok((control, Arc::new(Mutex::new(actions)), mask & !bit(KICK)))
}

impl Thread {
    pub fn set_action(&mut self, [signal, new, old, size, ..]: [u64; 6]) -> Result<u64> {
        let signal = signal as i32;
        if size != 8
            || !(1..=KICK).contains(&signal)
            || (new != 0 && bit(signal) & UNBLOCKABLE != 0)
        {
            return Err(errno(EINVAL));
        }
        let mut actions = lock(&self.task.actions);
        let before: [u64; 4] = transmute!(actions.of(signal));
        if new != 0 {
            actions.set(signal, transmute!(self.task.words::<4>(new)?));
        }
        self.task.give(old, &before)
    }

    pub fn replace_mask(&mut self, mask: u64) -> Result<()> {
        self.control.set_mask(mask & !bit(KICK))?;
        self.task.mask = mask & !UNBLOCKABLE;
        Ok(())
    }

    pub fn change_mask(&mut self, [how, new, old, size, ..]: [u64; 6]) -> Result<u64> {
        let before = self.task.mask;
        if size != 8 {
            return Err(errno(EINVAL));
        }
        if new != 0 {
            let [set] = self.task.words(new)?;
            self.replace_mask(match how as i32 {
                SIG_BLOCK => before | set,
                SIG_UNBLOCK => before & !set,
                SIG_SETMASK => set,
                _ => return Err(errno(EINVAL)),
            })?;
        }
        self.task.give(old, &[before])
    }

    pub fn replace_signal_stack(&mut self, [start, flags, size]: [u64; 3]) -> Result<()> {
        self.task.signal_stack = match flags as i32 {
            _ if self.task.signal_stack.holds(self.task.frame.rsp) => return Err(errno(EPERM)),
            SS_DISABLE => SignalStack::default(),
            0 | SS_ONSTACK if size < LEAST_STACK => return Err(errno(ENOMEM)),
            0 | SS_ONSTACK => SignalStack { start, size },
            _ => return Err(errno(EINVAL)),
        };
        Ok(())
    }

    pub fn change_signal_stack(&mut self, new: u64, old: u64) -> Result<u64> {
        let before = self.task.signal_stack.described(self.task.frame.rsp);
        if new != 0 {
            self.replace_signal_stack(self.task.words(new)?)?;
        }
        self.task.give(old, &before)
    }

    /// In the program's view, and with all blocked on the host.
    pub fn deliver(&mut self, info: &Info) -> Result<()> {
        let (signal, mut actions) = (info[0] as i32, lock(&self.task.actions));
        let (action, is_fatal) = (actions.of(signal), actions.is_fatal(signal));
        if action.flags & SA_RESETHAND as u32 as u64 != 0 {
            actions.set(signal, Action::default());
        }
        drop(actions);
        if is_fatal {
            return self.die_of(signal);
        }
        if action.handler > IGNORE {
            if self.enter_handler(action, info).is_err() {
                return self.die_of(SIGSEGV);
            }
            let own = if action.flags & SA_NODEFER as u64 == 0 {
                bit(signal)
            } else {
                0
            };
            self.task.mask |= (action.mask | own) & !UNBLOCKABLE;
        }
        Ok(())
    }

    /// For a fault, which is fatal if the program blocks or ignores it.
    pub fn force(&mut self, signal: i32, code: i32, address: u64) -> Result<()> {
        if self.task.mask & bit(signal) != 0
            || lock(&self.task.actions).of(signal).handler == IGNORE
        {
            return self.die_of(signal);
        }
        set_host_mask(!bit(KICK));
        let mut info = [0; 16];
        info[..3].copy_from_slice(&[signal as u64, code as u64, address]);
        self.deliver(&info)?;
        // Otherwise that one is next.
        if self.control.caught_signal().is_none() {
            set_host_mask(self.task.host_mask());
        }
        Ok(())
    }
}
