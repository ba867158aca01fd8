//! A *trial* makes a call in a child process, with one pointer moved to a copy that ends at a page with no access. So it
//! shows whether the library needs more bytes than that copy has. The program does not notice: the child can make no
//! system call that has an effect, cannot write to shared memory, and sends no signal as it ends.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::*;
use louver_marshal::frame::call_with_words;
use louver_marshal::memory::At;
use louver_sys::memory::Memory;
use louver_sys::{PAGE, bpf, maps};

const GUARD: u64 = 1 << 24;
const SECONDS: u32 = 1;
const HARMLESS: [c_long; 15] = [
    SYS_exit_group,
    SYS_mmap,
    SYS_munmap,
    SYS_mremap,
    SYS_brk,
    SYS_mprotect,
    SYS_madvise,
    SYS_mlock,
    SYS_munlock,
    SYS_futex,
    SYS_getrandom,
    SYS_getpid,
    SYS_gettid,
    SYS_clock_gettime,
    SYS_gettimeofday,
];

/// Each is the child's exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Returns = 101,
    Overruns,
    /// It has tried a system call with that pointer's string for a path.
    Opens,
    Unclear,
}

/// In the child: where the pointer starts, and where its guard does.
static START: AtomicU64 = AtomicU64::new(0);
static END: AtomicU64 = AtomicU64::new(0);

/// This process's memory, which may not be there.
#[derive(Clone, Copy)]
pub struct Own;

impl Memory for Own {
    fn thread_id(self) -> i32 {
        std::process::id() as i32
    }
}

impl Own {
    pub fn number(self, address: u64, size: u8) -> Option<u64> {
        let bytes = self.read(address, size.into()).ok()?;
        Some(
            bytes
                .iter()
                .rev()
                .fold(0, |word, byte| word << 8 | u64::from(*byte)),
        )
    }

    pub fn text(self, address: u64) -> Vec<u8> {
        let bytes = self.read_some(address, 1 << 16);
        bytes.split(|it| *it == 0).next().unwrap_or_default().into()
    }
}

pub struct Trial<'a> {
    function: u64,
    words: &'a [u64],
    /// The program's writable shared mappings. If they are not known, no call is made.
    shared: Option<Vec<Range<u64>>>,
    filter: bpf::Code,
}

fn end(outcome: Outcome) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { _exit(outcome as i32) }
}

/// # Safety
/// Only the kernel may call it, in a trial's child.
#[allow(non_upper_case_globals)]
unsafe extern "C" fn on_signal(signal: i32, info: &siginfo_t, context: &ucontext_t) {
    // SAFETY: each such signal has an address. A bad pointer faults, and the child then dies of that.
    unsafe {
        let (start, guard) = (START.load(Relaxed), END.load(Relaxed));
        if signal == SIGSEGV && (info.si_addr().addr() as u64).wrapping_sub(guard) < GUARD {
            end(Outcome::Overruns);
        }
        let register = |index: i32| context.uc_mcontext.gregs[index as usize] as u64;
        let path = match register(REG_RAX) as c_long {
            SYS_open | SYS_creat | SYS_stat | SYS_lstat | SYS_access | SYS_mkdir => {
                register(REG_RDI)
            }
            SYS_openat | SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2 => {
                register(REG_RSI)
            }
            _ => 0,
        };
        let is_named = || {
            let (path, own) = (At::new(path).string(), At::new(start).string());
            !own.is_empty() && path.windows(own.len()).any(|it| it == own)
        };
        end(if signal == SIGSYS && path != 0 && is_named() {
            Outcome::Opens
        } else {
            Outcome::Unclear
        })
    }
}

impl<'a> Trial<'a> {
    pub fn new(function: u64, words: &'a [u64]) -> Self {
        let is_shared_mapping = [
            bpf::load(bpf::low(3)),
            bpf::when(BPF_JSET, MAP_SHARED as u32, Self::stop()),
            bpf::allow(),
        ];
        let filter = [
            bpf::only_x86_64(),
            bpf::for_each([SYS_mmap], is_shared_mapping.concat()),
            bpf::for_each(HARMLESS, bpf::allow()),
            Self::stop(),
        ];
        Self {
            function,
            words,
            shared: Self::shared_ranges(),
            filter: filter.concat(),
        }
    }

    fn shared_ranges() -> Option<Vec<Range<u64>>> {
        let bytes = std::fs::read("/proc/self/maps").ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let all = maps::parse(&text).ok()?.into_iter();
        let shared = all.filter(|it| it.flags.contains('s') && it.flags.contains('w'));
        Some(shared.map(|it| it.range).collect())
    }

    fn stop() -> bpf::Code {
        bpf::one(BPF_RET, SECCOMP_RET_TRAP, 0, 0)
    }

    /// # Safety
    /// Only for the child, which takes no lock that another thread of its parent may have held.
    unsafe fn be_child(&self, words: &mut [u64], index: usize, copy: Option<&[u8]>) -> ! {
        if let Some(copy) = copy {
            // SAFETY: the mapping is new and private, and the copy is written to the end of its writable part.
            unsafe {
                let room = (copy.len() as u64).next_multiple_of(PAGE);
                let start = mmap(
                    ptr::null_mut(),
                    (room + GUARD) as usize,
                    PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS,
                    -1,
                    0,
                );
                if start == MAP_FAILED
                    || mprotect(start, room as usize, PROT_READ | PROT_WRITE) != 0
                {
                    end(Outcome::Unclear);
                }
                END.store(start as u64 + room, Relaxed);
                words[index] = END.load(Relaxed) - copy.len() as u64;
                At::new(words[index]).write(copy);
            }
        }
        START.store(words[index], Relaxed);
        // SAFETY: zeroes are valid for both structs, and `on_signal` has the type that SA_SIGINFO asks for. Handlers,
        // the mask and the alarm are the child's own.
        unsafe {
            let (mut action, mut all): (sigaction, sigset_t) = (mem::zeroed(), mem::zeroed());
            (action.sa_sigaction, action.sa_flags) = (on_signal as *const () as usize, SA_SIGINFO);
            sigfillset(&mut all);
            for signal in [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS, SIGALRM] {
                sigaction(signal, &action, ptr::null_mut());
                sigdelset(&mut all, signal);
            }
            sigprocmask(SIG_SETMASK, &all, ptr::null_mut());
            alarm(SECONDS);
        }
        // SAFETY: the call is the program's own, with a copy for one buffer. It runs only once shared memory is read-only
        // and the filter is in place, so whatever it does stays in the child, which never returns to the program.
        unsafe {
            let is_sealed = |range: &Range<u64>| {
                mprotect(
                    range.start as *mut c_void,
                    (range.end - range.start) as usize,
                    PROT_READ,
                ) == 0
            };
            if !self
                .shared
                .as_ref()
                .is_some_and(|it| it.iter().all(is_sealed))
                || prctl(PR_SET_DUMPABLE, 0) != 0
                || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0
                || bpf::install(&self.filter).is_err()
            {
                end(Outcome::Unclear);
            }
            call_with_words(self.function, words);
        }
        end(Outcome::Returns)
    }

    /// With no `size`, the pointer stays as it is.
    pub fn run(&self, index: usize, size: Option<u64>) -> Outcome {
        let copy = size.map(|size| Own.read_padded(self.words[index], size as usize));
        let (mut words, mut status) = (self.words.to_vec(), 0);
        // SAFETY: this is `fork` with no signal at the child's end, and without libc's handlers. Locks that the program's
        // other threads held stay taken in the child, so all that `be_child` needs is allocated above. If the library
        // waits for one, the alarm ends the child.
        unsafe {
            match syscall(SYS_clone, 0, 0, 0, 0, 0) as pid_t {
                0 => self.be_child(&mut words, index, copy.as_deref()),
                -1 => return Outcome::Unclear,
                child => {
                    while waitpid(child, &mut status, __WALL) < 0
                        && louver_marshal::frame::errno() == EINTR
                    {}
                }
            }
        }
        let known = [Outcome::Returns, Outcome::Overruns, Outcome::Opens].into_iter();
        (known
            .into_iter()
            .find(|it| WIFEXITED(status) && WEXITSTATUS(status) == *it as i32))
        .unwrap_or(Outcome::Unclear)
    }
}
