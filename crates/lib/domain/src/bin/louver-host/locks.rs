//! Replaces libc's functions that map files and lock mutexes, so that a library's robust mutexes are released when the
//! program dies.
//!
//! The kernel would do that from each thread's robust list, but gets no such list from a domain. The *broker*, the
//! process that makes the library's system calls on files, outlives the program and does it instead. So this module has
//! the broker map each shared, writable file too, and tells it of each robust mutex before a thread first locks that.
//! Those mappings are also what the broker can give a device.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{pthread_mutex_t, syscall, timespec};
use louver_crossing::keys::request;

use crate::libcs;

/// Indices of 32-bit words in glibc's mutex, whose layout is part of its ABI, and a bit of the word `KIND`.
const OWNER: usize = 2;
const KIND: usize = 4;
const ROBUST: u32 = 16;

/// Each mapping that the broker has too.
static SHARED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
/// Counts the forks and new shared mappings, after which an address or a thread's id may mean another. A thread that
/// sees it change tells the broker of its mutexes anew.
static ERA: AtomicU64 = AtomicU64::new(1);

#[derive(Default)]
struct Watched {
    era: u64,
    id: u32,
    mutexes: Vec<usize>,
}

thread_local! {
    static WATCHED: RefCell<Watched> = RefCell::default();
}

fn tell(request: u64, words: [usize; 4]) -> bool {
    // SAFETY: the broker takes the words of these requests as numbers, and writes nothing through them. The pointer is
    // to this thread's own errno, which is put back so that a failure does not show to the library.
    unsafe {
        let errno = *libc::__errno_location();
        let result = syscall(request as i64, words[0], words[1], words[2], words[3]);
        *libc::__errno_location() = errno;
        result == 0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        tell(request::END_THREAD, [self.id as usize, 0, 0, 0]);
    }
}

pub extern "C" fn start_era() {
    ERA.fetch_add(1, Ordering::SeqCst);
}

/// The id that libc writes into a mutex as its owner on this thread. The kernel would give another: that of the
/// program's thread which is lent to this one.
fn own_id() -> u32 {
    let mut mutex = libc::PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    // SAFETY: the mutex is initialised, and no other thread has it, so locking it returns at once. `OWNER` is an
    // aligned word within it. It is not robust, so libc keeps no pointer to it, and it may go while it is locked.
    unsafe {
        pthread_mutex_lock(&raw mut mutex);
        (&raw const mutex).cast::<u32>().add(OWNER).read_volatile()
    }
}

/// If the mutex is robust, tells the broker that this thread may come to hold it.
///
/// # Safety
/// `mutex` must point to an initialised mutex.
unsafe fn watch(mutex: *mut pthread_mutex_t) {
    // SAFETY: this function's contract says that this is a mutex, in which `KIND` is an aligned word. Locking and
    // unlocking a robust mutex do not change that word.
    if unsafe { mutex.cast::<u32>().add(KIND).read() } & ROBUST == 0 {
        return;
    }
    let _ = WATCHED.try_with(|watched| {
        let (watched, era) = (&mut *watched.borrow_mut(), ERA.load(Ordering::SeqCst));
        if watched.era != era {
            (watched.era, watched.id) = (era, own_id());
            watched.mutexes.clear();
        }
        if let Err(place) = watched.mutexes.binary_search(&mutex.addr()) {
            tell(request::WATCH, [mutex.addr(), watched.id as usize, 0, 0]);
            watched.mutexes.insert(place, mutex.addr());
        }
    });
}

macro_rules! watch_before {
    ($name:ident($($argument:ident: $type:ty),*)) => {
        /// # Safety
        /// As for libc's function of this name: `mutex` must point to an initialised mutex, and a `time` must be
        /// readable.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(mutex: *mut pthread_mutex_t, $($argument: $type),*) -> c_int {
            // SAFETY: this function's contract says that `mutex` is initialised, which is all that `watch` needs.
            // `libcs!` is given the type of libc's function, which has the same contract and gets the same arguments.
            unsafe {
                watch(mutex);
                libcs!($name: fn(*mut pthread_mutex_t, $($type),*) -> c_int)(mutex, $($argument),*)
            }
        }
    };
}

watch_before!(pthread_mutex_lock());
watch_before!(pthread_mutex_trylock());
watch_before!(pthread_mutex_timedlock(time: *const timespec));
watch_before!(pthread_mutex_clocklock(clock: c_int, time: *const timespec));

fn forget_shared(start: usize, length: usize) {
    let end = start.saturating_add(length);
    if let Ok(mut all) = SHARED.lock()
        && all.iter().any(|each| each.start < end && start < each.end)
    {
        all.retain(|each| each.start < start || end < each.end);
        tell(request::UNSHARE, [start, length, 0, 0]);
    }
}

/// # Safety
/// As for libc's `mmap`: with MAP_FIXED, the range must hold nothing that is still in use.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    // SAFETY: the arguments go to the system call unchanged, and this function's contract says that the mapping
    // replaces nothing in use.
    let start =
        unsafe { syscall(libc::SYS_mmap, start, length, access, flags, file, offset) } as usize;
    if start != usize::MAX {
        forget_shared(start, length);
    }
    let is_shared = flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED
        && access & libc::PROT_WRITE != 0;
    if start != usize::MAX
        && is_shared
        && tell(request::SHARE, [start, length, file as usize, offset])
    {
        SHARED
            .lock()
            .into_iter()
            .for_each(|mut all| all.push(start..start + length));
        start_era();
    }
    std::ptr::with_exposed_provenance_mut(start)
}

/// # Safety
/// As for libc's `mmap64`: with MAP_FIXED, the range must hold nothing that is still in use.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    // SAFETY: `mmap` gets the same arguments, and has the same contract: the mapping replaces nothing in use.
    unsafe { mmap(start, length, access, flags, file, offset) }
}

/// # Safety
/// As for libc's `munmap`: nothing in the range may be used afterwards.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: usize, length: usize) -> c_int {
    forget_shared(start, length);
    // SAFETY: this function's contract says that nothing in the range is used afterwards.
    unsafe { syscall(libc::SYS_munmap, start, length) as c_int }
}
