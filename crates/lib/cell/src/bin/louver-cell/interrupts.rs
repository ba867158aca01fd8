//! The host's signals, as the cell's monitor takes them. The one handler, `catch`, only leaves a note in the thread's
//! `Control`, and stops the thread's vCPU or its system call. The thread's loop later delivers the signal to the
//! program. A *kick* is a signal of the monitor's own, which only brings a thread back to that loop.
//!
//! A signal that came just before a blocking call would wait for as long as that call does. So `louver_call` tests for
//! a note first, and the handler calls the call off if it interrupts between that test and the `syscall`.
#![allow(unsafe_code)]

use std::arch::global_asm;
use std::cell::Cell;
use std::io::{self, Result};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64};
use std::time::Duration;
use std::{mem, ptr};

use libc::*;
use louver_sys::memory::exposed;
use louver_sys::outcome;
use louver_sys::trace::stop::bit;

/// The monitor's own signal, which the program never gets.
pub const KICK: i32 = 64;
/// In place of an errno: the call has had no effect, and is to be made again.
pub const RESTART: i32 = 512;
const SA_RESTORER: u64 = 0x0400_0000;

/// A siginfo_t.
pub type Info = [u64; 16];

/// What a thread shares with its handler, and with other threads.
#[derive(Default)]
pub struct Control {
    pub id: AtomicI32,
    pub uses_descriptors: AtomicBool,
    /// It holds no lock, has no change half made, and is about to exit or exec.
    pub is_leaving: AtomicBool,
    needs_attention: AtomicBool,
    /// The `Info` of a signal that awaits delivery. All signals but `KICK` are blocked for as long as there is one.
    caught: [AtomicU64; 16],
}

thread_local! {
    static CURRENT: Cell<Option<(*const Control, &'static AtomicU8)>> = const { Cell::new(None) };
}

global_asm!(
    ".irp name, louver_call, louver_call_check, louver_call_done, louver_call_refused, louver_restorer",
    ".globl \\name", ".hidden \\name",
    ".endr",
    "louver_call:",
    "mov r11, rdi", "mov rax, rsi",
    "mov rdi, [rdx]", "mov rsi, [rdx + 8]", "mov r10, [rdx + 24]",
    "mov r8, [rdx + 32]", "mov r9, [rdx + 40]", "mov rdx, [rdx + 16]",
    // A handler that comes between here and the call's start, or its restart, calls it off.
    "louver_call_check:",
    "cmp byte ptr [r11], 0", "jne louver_call_refused",
    "syscall",
    "louver_call_done:",
    "ret",
    "louver_call_refused:",
    "mov rax, -{restart}",
    "ret",
    "louver_restorer:",
    "mov eax, {sigreturn}", "syscall",
    restart = const RESTART,
    sigreturn = const SYS_rt_sigreturn,
);

unsafe extern "C" {
    fn louver_call(needs_attention: &AtomicBool, number: i64, arguments: &[u64; 6]) -> u64;
    static louver_call_check: u8;
    static louver_call_done: u8;
    static louver_call_refused: u8;
    static louver_restorer: u8;
}

/// Makes a system call on the host, which no signal calls off.
///
/// # Safety
/// Each pointer among the arguments must be valid for what the call does with it. The call must not overwrite or unmap
/// memory that the monitor relies on, nor close or replace a descriptor that it owns.
pub unsafe fn host_call(number: i64, [a, b, c, d, e, f]: [u64; 6]) -> Result<u64> {
    // SAFETY: this function's contract says that the call, with these arguments, leaves the monitor's memory and
    // descriptors intact.
    match unsafe { syscall(number, a, b, c, d, e, f) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result.cast_unsigned()),
    }
}

/// Sets this thread's signal mask on the host, and returns the old one.
pub fn set_host_mask(mask: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: the kernel reads 8 bytes from `mask` and writes 8 to `old`, which are both local words.
    unsafe { syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, &mut old, 8) };
    old
}

/// With None, it only asks. Returns the old handler. libc's wrapper would refuse two of the signals.
pub fn set_host_action(signal: i32, new: Option<(u64, u64)>) -> u64 {
    let restorer = exposed(&raw const louver_restorer);
    let new = new.map(|(handler, flags)| {
        [
            handler,
            flags | SA_SIGINFO as u64 | SA_RESTORER,
            restorer,
            u64::MAX,
        ]
    });
    let (new, mut old) = (new.as_ref().map_or(ptr::null(), ptr::from_ref), [0u64; 4]);
    // SAFETY: `new` is null or, like `old`, four local words, which is the kernel's struct sigaction. Every caller
    // passes SIG_DFL, SIG_IGN or `catcher()`, which is fit to be a handler, and the restorer only calls `sigreturn`.
    unsafe { syscall(SYS_rt_sigaction, signal, new, &mut old, 8) };
    old[0]
}

/// The handler of every signal that the monitor catches.
///
/// # Safety
/// Only the kernel may call this, as an SA_SIGINFO handler with all signals blocked.
unsafe extern "C" fn catch(signal: i32, info: &Info, context: &mut ucontext_t) {
    if [SIGSEGV, SIGBUS, SIGILL, SIGFPE].contains(&signal) && info[1] as i32 > 0 {
        // The fault is the monitor's own. It comes again when this returns, and is then fatal.
        set_host_action(signal, Some((SIG_DFL as u64, 0)));
        return;
    }
    let Some((control, exit_flag)) = CURRENT.get() else {
        return;
    };
    // SAFETY: the `Control` must be alive. `CURRENT` owns a count of its `Arc`, which only this thread gives up, in
    // `forget_current`, with all signals blocked.
    let control = unsafe { &*control };
    if signal != KICK {
        (control.caught.iter().zip(info)).for_each(|(place, word)| place.store(*word, SeqCst));
        // SAFETY: the write must stay within the kernel's frame, whose mask is shorter than libc's `sigset_t`. That
        // mask is exactly this first, aligned word.
        unsafe {
            (&raw mut context.uc_sigmask)
                .cast::<u64>()
                .write(!bit(KICK))
        };
    }
    control.needs_attention.store(true, SeqCst);
    exit_flag.store(1, SeqCst);
    let rip = &mut context.uc_mcontext.gregs[REG_RIP as usize];
    if (exposed(&raw const louver_call_check)..exposed(&raw const louver_call_done))
        .contains(&rip.cast_unsigned())
    {
        *rip = exposed(&raw const louver_call_refused).cast_signed();
    }
}

pub fn catcher() -> u64 {
    catch as *const () as u64
}

/// All signals must be blocked.
pub fn forget_current() {
    if let Some((control, _)) = CURRENT.take() {
        // SAFETY: the pointer must come from `Arc::into_raw`, and be used up once. `become_current` made it so, and
        // `take` has just removed the only copy.
        drop(unsafe { Arc::from_raw(control) });
    }
}

impl Control {
    /// All signals must be blocked.
    pub fn become_current(self: &Arc<Self>, exit_flag: &'static AtomicU8) {
        forget_current();
        self.id.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        CURRENT.set(Some((Arc::into_raw(self.clone()), exit_flag)));
    }

    /// Returns whether a signal or a kick has come. Whatever comes after this stops the thread anew.
    pub fn acknowledge(&self, exit_flag: &AtomicU8) -> bool {
        let has_come = self.needs_attention.swap(false, SeqCst);
        if has_come {
            exit_flag.store(0, SeqCst);
        }
        has_come
    }

    pub fn caught_signal(&self) -> Option<i32> {
        Some(self.caught[0].load(SeqCst) as i32).filter(|signal| *signal != 0)
    }

    pub fn take_caught(&self) -> Option<Info> {
        self.caught_signal()?;
        Some(self.caught.each_ref().map(|word| word.swap(0, SeqCst)))
    }

    pub fn send(&self, signal: i32) {
        // SAFETY: `tkill` takes two numbers, and touches no memory.
        unsafe { syscall(SYS_tkill, self.id.load(SeqCst), signal) };
    }

    /// Makes a system call on the host, but fails with `RESTART` if a signal or a kick comes before it starts.
    ///
    /// # Safety
    /// As for `host_call`: the call's pointers must be valid, and it must leave the monitor's memory and descriptors
    /// intact.
    pub unsafe fn call(&self, number: i64, arguments: [u64; 6]) -> Result<u64> {
        // SAFETY: `louver_call` follows the C ABI, reads only the flag and the array, and makes at most this one system
        // call, which this function's contract says leaves the monitor's memory and descriptors intact.
        outcome(unsafe { louver_call(&self.needs_attention, number, &arguments) })
    }

    /// Sets this thread's signal mask on the host. If that succeeds, no signal has been caught under the old mask.
    pub fn set_mask(&self, mask: u64) -> Result<()> {
        if self.caught_signal().is_some() {
            return Err(io::Error::from_raw_os_error(RESTART));
        }
        // SAFETY: the call only reads 8 bytes from `mask`, which outlives it. The pointer for the old mask is null.
        unsafe {
            self.call(
                SYS_rt_sigprocmask,
                [SIG_SETMASK as u64, exposed(&mask), 0, 8, 0, 0],
            )
        }
        .map(drop)
    }
}

/// Kicks a thread after a while, and then again and again.
pub struct Alarm(i32);

impl Alarm {
    pub fn new(control: &Control, delay: Duration) -> Result<Self> {
        let times = [0, 10_000_000, delay.as_secs(), delay.subsec_nanos().into()];
        // SAFETY: all zeroes are a valid `sigevent`. `timer_create` reads `event` and writes the int `id`, and
        // `timer_settime` reads `times`, which has the layout of an itimerspec. All three outlive the calls.
        unsafe {
            let (mut event, mut id): (sigevent, i32) = (mem::zeroed(), 0);
            (event.sigev_notify, event.sigev_signo) = (SIGEV_THREAD_ID, KICK);
            event.sigev_notify_thread_id = control.id.load(SeqCst);
            host_call(
                SYS_timer_create,
                [
                    CLOCK_MONOTONIC as u64,
                    exposed(&event),
                    exposed(&raw mut id),
                    0,
                    0,
                    0,
                ],
            )?;
            let alarm = Self(id);
            host_call(SYS_timer_settime, [id as u64, 0, exposed(&times), 0, 0, 0]).map(|_| alarm)
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: `timer_delete` takes the id of the timer that this `Alarm` has made, and touches no memory.
        unsafe { syscall(SYS_timer_delete, self.0) };
    }
}
