//! Keeps the monitor's *kicks*, the signals with which it brings a thread back from the host's kernel, from showing in
//! the program's blocking calls. `louver_sys::blocking` says how such a call goes on.

use std::io::Result;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use louver_sys::blocking::{Call, Caller, File, Next, Progress};

use crate::interrupts::Alarm;
use crate::thread::Thread;

impl Caller for Thread {
    fn own_bytes(&self, address: u64, count: usize) -> Vec<u8> {
        self.task.read(address, count).unwrap_or_default()
    }

    #[allow(unsafe_code)]
    fn file(&self, descriptor: u64) -> Option<File> {
        let number = Some(descriptor as i32).filter(|it| *it >= 0)?;
        // SAFETY: the number must not be -1, and should stay open. It is the program's, as `with_file` sees to, and is
        // only asked about. If the program closes it meanwhile, the answer is an error or of another of its own files.
        let look = || Ok(File::of(unsafe { BorrowedFd::borrow_raw(number) }));
        self.with_file(descriptor, look).ok()?
    }
}

impl Thread {
    /// Makes a call of the program's with `attempt`, as often as it takes. Only a signal for the program cuts it short.
    pub fn see_through(
        &mut self,
        mut call: Call,
        attempt: impl Fn(&Self, Call) -> Result<u64>,
    ) -> Result<u64> {
        let mut progress = Progress::new(call, Instant::now());
        let mut alarm = None;
        loop {
            let outcome = attempt(self, call);
            drop(alarm);
            let was_kicked = self.control.acknowledge(self.vcpu.exit_flag());
            if self.control.caught_signal().is_some() {
                return progress.total(outcome);
            }
            let deadline;
            (call, deadline) = match progress.after(outcome, was_kicked, self) {
                Next::Return(result) => return result,
                Next::Attempt(call, deadline) => (call, deadline),
            };
            // A timer of no time at all would never ring.
            let left = |end: Instant| end.duration_since(Instant::now()) + Duration::from_nanos(1);
            alarm = deadline.and_then(|end| Alarm::new(&self.control, left(end)).ok());
        }
    }
}
