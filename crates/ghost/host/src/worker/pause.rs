//! Stops all of a launch's threads, and makes system calls with them meanwhile.
//!
//! Swapping a ghost out and flushing its cache lines both need code to run inside each of its processes, while none of
//! the ghost's own does. The stopped thread that the worker borrows for that is the process's *lender*.

use std::collections::HashSet;
use std::io::Result;
use std::rc::Rc;

use louver_sys::trace::events::{Event, Events};
use louver_sys::trace::stop::{Gadget, Stop};
use louver_sys::trace::tracee::Tracee;

use super::launch::Launch;

impl Launch<'_> {
    /// None runs before the launch has returned to its loop. Returns one thread of each process that can lend itself.
    pub fn pause(&mut self, events: &mut Events) -> Result<Vec<Tracee>> {
        self.seats.unpark(events);
        (self.threads.values_mut()).for_each(|it| it.resumer.is_disturbed = true);
        events.halt(
            self.threads
                .iter()
                .filter(|(_, it)| !it.is_in_vfork)
                .map(|(tracee, _)| *tracee),
        )?;
        let busy = self
            .threads
            .values()
            .filter(|it| it.is_in_vfork || it.must_commit || it.space.gadget.get().is_none());
        let mut seen = HashSet::<_>::from_iter(busy.map(|it| Rc::as_ptr(&it.space)));
        // A thread whose call is being finished for it stops at that call's end instead.
        let can_lend = |tracee: Tracee| match events.peek(tracee) {
            Some(Event::Syscall) if self.threads[&tracee].resumer.is_active() => {
                tracee.is_leaving_syscall().unwrap_or(false)
            }
            event => matches!(event, Some(Event::Pause | Event::Trap)),
        };
        Ok(self
            .threads
            .iter()
            .filter(|(tracee, it)| can_lend(**tracee) && seen.insert(Rc::as_ptr(&it.space)))
            .map(|it| *it.0)
            .collect())
    }

    /// Has `work` make calls with a paused thread, which is still paused afterwards. `work` must make at least one.
    pub fn borrow(
        &mut self,
        events: &mut Events,
        tracee: Tracee,
        work: impl FnOnce(&mut Stop) -> Result<()>,
    ) -> Result<()> {
        let event = events.take(tracee).ok_or(rustix::io::Errno::SRCH)?;
        let gadget = Gadget::Plain(self.threads[&tracee].space.gadget.get().unwrap_or(0));
        let mut stop = Stop::new(tracee, event, gadget, events)?;
        stop.block_signals()?;
        // This reads the thread's memory, which `work` may take away.
        if event == Event::Syscall {
            self.carry_on(tracee, event, &mut stop.registers)?;
        }
        work(&mut stop)?;
        if event == Event::Trap {
            stop.rewind();
        }
        // On its way out of that stop, the kernel restarts the call that it was in.
        tracee.interrupt()?;
        stop.resume(self.until(tracee), 0)?;
        let next = events.next_of(tracee)?;
        events.keep(tracee, next);
        Ok(())
    }
}
