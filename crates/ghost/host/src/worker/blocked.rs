//! Keeps the worker's stops, for swap and for turns in the cache, from showing in a ghost's blocking calls.
//! `louver_sys::trace::resumer` does the work, and this tells it of each stop.

use std::io::Result;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Instant;

use louver_sys::blocking::{Caller, File};
use louver_sys::memory::Memory;
use louver_sys::trace::events::Event;
use louver_sys::trace::tracee::{Registers, Tracee};
use rustix::fs::FileType;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::jail::Jail;
use super::launch::Launch;

type Setting = Option<(Tracee, Instant)>;

/// Sends a ghost's thread the worker's own SIGSTOP at a given time. The launch cannot, while it waits for events.
#[derive(Default)]
pub struct Alarm {
    setting: Setting,
    /// To the thread that waits, which few launches need.
    sender: Option<Sender<Setting>>,
}

fn ring(settings: &Receiver<Setting>) -> Option<()> {
    let mut setting = None;
    loop {
        let Some((tracee, time)): Setting = setting.take() else {
            setting = settings.recv().ok()?;
            continue;
        };
        match settings.recv_timeout(time.duration_since(Instant::now())) {
            Err(RecvTimeoutError::Timeout) => tracee.signal(libc::SIGSTOP),
            other => setting = other.ok()?,
        }
    }
}

impl Alarm {
    fn set(&mut self, setting: Setting) -> Result<()> {
        if std::mem::replace(&mut self.setting, setting) == setting {
            return Ok(());
        }
        if self.sender.is_none() {
            let (sender, settings) = channel();
            std::thread::Builder::new().spawn(move || ring(&settings))?;
            self.sender = Some(sender);
        }
        self.sender.iter().for_each(|it| _ = it.send(setting));
        Ok(())
    }
}

struct Jailed<'a>(&'a Jail, Tracee);

impl Caller for Jailed<'_> {
    fn own_bytes(&self, address: u64, count: usize) -> Vec<u8> {
        self.1.read_some(address, count)
    }

    fn file(&self, descriptor: u64) -> Option<File> {
        let (&Self(jail, tracee), descriptor) = (self, descriptor as i32);
        // Closing a copy of a regular file would drop the worker's own locks on it.
        let kind = FileType::from_raw_mode(jail.examine(tracee, descriptor).ok()?.st_mode);
        (kind != FileType::RegularFile).then_some(())?;
        let process = Pid::from_raw(jail.status(tracee, "Tgid:", 10).ok()? as i32)?;
        let process = pidfd_open(process, PidfdFlags::empty()).ok()?;
        File::of(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?)
    }
}

impl Launch<'_> {
    /// Changes `registers` so that the thread's call goes on after this stop, or ends for this signal.
    pub fn carry_on(
        &mut self,
        tracee: Tracee,
        event: Event,
        registers: &mut Registers,
    ) -> Result<()> {
        let caller = Jailed(&self.worker.jail, tracee);
        let Some(resumer) = self.threads.get_mut(&tracee).map(|it| &mut it.resumer) else {
            return Ok(());
        };
        match event {
            Event::Syscall if tracee.is_leaving_syscall()? => resumer.on_return(registers, &caller),
            Event::Syscall => resumer.on_entry(registers),
            Event::Signal(_) => resumer.on_signal(registers),
            _ => resumer.on_pause(registers, &caller),
        }
        Ok(())
    }

    /// The same, with the registers that the thread has.
    pub fn let_carry_on(&mut self, tracee: Tracee, event: Event) -> Result<()> {
        let mut registers = tracee.registers()?;
        self.carry_on(tracee, event, &mut registers)?;
        tracee.set_registers(&registers)
    }

    /// Has the call whose time runs out first interrupted then.
    pub fn keep_time(&mut self) -> Result<()> {
        let all = self.threads.iter();
        let next = (all.filter_map(|(tracee, it)| Some((*tracee, it.resumer.deadline()?))))
            .min_by_key(|(_, deadline)| *deadline);
        self.alarm.set(next)
    }
}
