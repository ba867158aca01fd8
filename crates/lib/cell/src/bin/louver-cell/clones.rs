//! Serves `clone`, `fork` and `vfork` in a cell. A new thread is a thread of the monitor's with a vCPU of its own. A
//! fork forks the monitor, and the child makes a new VM, since KVM serves only the process that made one. The child of
//! a vfork borrows its parent's vCPU. A protected library may only start threads.

use std::io::{self, Result};
use std::mem;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};

use libc::*;
use louver_monitor::broker::Broker;
use louver_monitor::life::{Life, Stopped};
use louver_monitor::vital;
use louver_sys::errno;

use crate::crossings::Visit;
use crate::interrupts::{Control, set_host_mask};
use crate::program::absent;
use crate::stub::Frame;
use crate::thread::{Id, Thread};
use crate::vcpu::Vcpu;
use crate::{ends, lock};

const STACK_SIZE: usize = 256 << 10;
const THREAD: u64 = (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD) as u64;
const FORK: u64 = SIGCHLD as u64;
const VFORK: u64 = (CLONE_VM | CLONE_VFORK | SIGCHLD) as u64;
const OPTIONAL: u64 = (CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_SYSVSEM) as u64;
/// The monitor's libc takes these for itself when it first starts a thread.
const LIBCS_SIGNALS: [i32; 2] = [32, 33];

#[derive(Clone, Copy)]
struct Request {
    flags: u64,
    stack: u64,
    parent_tid: u64,
    child_tid: u64,
    tls: u64,
}

impl Request {
    fn if_asked(self, flag: i32, value: u64) -> Option<u64> {
        (self.flags & flag as u64 != 0).then_some(value)
    }

    fn frame(self, mut frame: Frame) -> Frame {
        *frame.register(REG_RAX) = 0;
        frame.rsp = if self.stack == 0 {
            frame.rsp
        } else {
            self.stack
        };
        frame.fs_base = self
            .if_asked(CLONE_SETTLS, self.tls)
            .unwrap_or(frame.fs_base);
        frame
    }
}

impl Thread {
    /// Writes a thread id where a clone has asked for it. Returns whether it could. Linux ignores a failure too.
    pub fn put_id(&self, address: Option<u64>, id: i32) -> bool {
        let written = address.map(|address| match self.domain() {
            Some(domain) => self.reach(domain).checked_write(address, &id.to_le_bytes()),
            None => self.task.write(address, &id.to_le_bytes()),
        });
        matches!(written, Some(Ok(())))
    }

    /// In the new thread or process.
    fn start_as(&mut self, request: Request) {
        self.task.id = Id::current();
        self.task.frame = request.frame(self.task.frame);
        self.task.tid_address = request
            .if_asked(CLONE_CHILD_CLEARTID, request.child_tid)
            .unwrap_or(0);
        self.put_id(
            request.if_asked(CLONE_CHILD_SETTID, request.child_tid),
            self.task.id.0,
        );
    }

    fn another_vcpu(&self) -> Result<Vcpu> {
        let idle = lock(&self.cell.space).machine.idle.pop();
        idle.map(Ok).unwrap_or_else(|| {
            let _sole = self.cell.take_descriptors();
            lock(&self.cell.space).new_vcpu(&self.cell.descriptors)
        })
    }

    fn start_thread(&mut self, request: Request) -> Result<u64> {
        let (cell, control, extended) =
            (self.cell, Arc::<Control>::default(), self.vcpu.extended()?);
        let vcpu = self.another_vcpu().map_err(|_| errno(EAGAIN))?;
        let mut thread = Thread::new(
            cell,
            control,
            vcpu,
            self.task.frame,
            self.task.actions.clone(),
            self.task.mask,
        );
        vital(thread.vcpu.set_extended(&extended), "start a thread")?;
        if self.domain().is_some() {
            (thread.task.is_librarys, thread.task.mask) = (true, u64::MAX);
        }
        // It is handed over only once the thread exists, so that a failure does not drop its vCPU.
        let ((give, take), (report, hear)) = (mpsc::channel::<Thread>(), mpsc::channel());
        let spawned = std::thread::Builder::new()
            .stack_size(STACK_SIZE)
            .spawn(move || {
                set_host_mask(u64::MAX);
                let Ok(mut thread) = take.recv() else { return };
                thread.control.become_current(thread.vcpu.exit_flag());
                thread.start_as(request);
                thread.put_id(
                    request.if_asked(CLONE_PARENT_SETTID, request.parent_tid),
                    thread.task.id.0,
                );
                if let Some(domain) = thread.domain() {
                    cell.domains[domain].own_threads.fetch_add(1, SeqCst);
                }
                lock(&cell.threads).push(thread.control.clone());
                let _ = report.send(thread.task.id.0);
                drop((take, report));
                thread.live();
            });
        set_host_mask(u64::MAX);
        LIBCS_SIGNALS
            .into_iter()
            .for_each(|it| lock(&self.task.actions).tell_host(it));
        if spawned.is_err() {
            lock(&cell.space).machine.idle.push(thread.vcpu);
            return Err(errno(EAGAIN));
        }
        let _ = give.send(thread);
        hear.recv().map(|id| id as u64).map_err(io::Error::other)
    }

    fn become_child(&mut self, request: Request, brokers: Vec<Option<Broker>>) -> Result<()> {
        let cell = self.cell;
        let mut space = lock(&cell.space);
        space.machine.renew(&cell.descriptors)?;
        mem::forget(mem::replace(
            &mut self.vcpu,
            space.new_vcpu(&cell.descriptors)?,
        ));
        drop(space);
        self.control.become_current(self.vcpu.exit_flag());
        *lock(&cell.threads) = vec![self.control.clone()];
        self.start_as(request);
        // A call that a handler has interrupted goes on only in the parent.
        self.visit = Visit::default();
        for (index, broker) in brokers.into_iter().enumerate() {
            if let Some(old) = cell.domains[index].broker().take() {
                cell.descriptors.close(old.0.as_raw_fd());
                mem::forget(old);
            }
            self.inherit_domain(index, broker)?;
        }
        Ok(())
    }

    /// Every lock is held across it, so that the child finds none taken.
    #[allow(unsafe_code)]
    fn fork(&mut self, request: Request) -> Result<u64> {
        let (cell, extended) = (self.cell, self.vcpu.extended()?);
        let _sole = cell.take_descriptors();
        let mut lines = Vec::from_iter(cell.domains.iter().map(Life::broker));
        let brokers = Vec::from_iter(lines.iter_mut().map(|line| line.as_mut()?.fork().ok()));
        let held = (
            lines,
            lock(&cell.space),
            lock(&cell.threads),
            lock(&self.task.actions),
        );
        // SAFETY: the child has only this thread, so it must need no lock that another thread held. This thread holds
        // all of the monitor's, and glibc's `fork` sees to its own, such as malloc's.
        let child = unsafe { libc::fork() };
        let error = io::Error::last_os_error();
        drop(held);
        match child {
            -1 => return Err(error),
            0 => {
                let ready = self
                    .become_child(request, brokers)
                    .and_then(|()| self.vcpu.set_extended(&extended));
                vital(ready, "make a cell for the child of a fork")?;
            }
            _ => {
                _ = self.put_id(
                    request.if_asked(CLONE_PARENT_SETTID, request.parent_tid),
                    child,
                )
            }
        }
        Ok(child as u64)
    }

    /// The child shares all memory, the monitor's too, and runs on this thread's vCPU while that waits.
    #[allow(unsafe_code)]
    fn vfork(&mut self, request: Request) -> Result<u64> {
        extern "C" fn run_child(argument: *mut c_void) -> i32 {
            // SAFETY: the pointer must be valid, and nothing else may use what it points to. It is `argument` below, on
            // the stack of a parent that CLONE_VFORK suspends until this process has exited or has other memory.
            let (thread, request) = unsafe { &mut *argument.cast::<(&mut Thread, Request)>() };
            thread.control.uses_descriptors.store(false, SeqCst);
            thread.start_as(*request);
            ends::abandon(thread.run().err().unwrap_or(errno(EINVAL)))
        }

        let (own, extended) = (self.task.clone(), self.vcpu.extended()?);
        let (visit, control) = (mem::take(&mut self.visit), self.control.clone());
        self.task.actions = Arc::new(Mutex::new(lock(&own.actions).clone()));
        self.task.is_vforked = true;
        let mut stack = Vec::<u128>::with_capacity(STACK_SIZE / 16);
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        let descriptors = &self.cell.descriptors;
        let mut argument = (&mut *self, request);
        // SAFETY: the child needs a stack of its own and a valid argument, for as long as it shares our memory. `top`
        // is the aligned end of `stack`, and CLONE_VFORK keeps this call from returning until the child is done with
        // both.
        let child = descriptors.with_use(&control, || unsafe {
            libc::clone(
                run_child,
                top.cast(),
                VFORK as i32,
                (&raw mut argument).cast(),
            )
        });
        let error = io::Error::last_os_error();
        if child > 0 && !control.is_leaving.swap(false, SeqCst) {
            ends::abandon_at_once(
                "louver: a process is ended, since its child was killed in a vfork\n",
            );
        }

        (self.task, self.visit, self.departure) = (own, visit, None);
        control.take_caught();
        vital(
            self.vcpu
                .reset()
                .and_then(|()| self.vcpu.set_extended(&extended)),
            "go on after a vfork",
        )?;
        u64::try_from(child).map_err(|_| error)
    }

    pub fn clone(&mut self, arguments: [u64; 6]) -> Result<u64> {
        let [flags, stack, parent_tid, child_tid, tls, _] = arguments;
        let request = Request {
            flags: flags & 0xffff_ffff,
            stack,
            parent_tid,
            child_tid,
            tls,
        };
        let start = match (request.flags & !OPTIONAL, self.domain()) {
            _ if self.task.is_vforked => return absent(SYS_clone, arguments),
            (THREAD, _) => Self::start_thread,
            (FORK, None) => Self::fork,
            (VFORK, None) => Self::vfork,
            _ => return absent(SYS_clone, arguments),
        };
        let before = set_host_mask(u64::MAX);
        // A signal for the program comes first. One for a domain's thread waits anyway.
        let started = match self
            .control
            .caught_signal()
            .filter(|_| self.domain().is_none())
        {
            Some(_) => Err(errno(crate::interrupts::RESTART)),
            None => start(self, request),
        };
        set_host_mask(before);
        started
    }
}
