//! Tells the broker of each robust mutex in a shared file, before a thread first locks it.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use libc::{pthread_mutex_t, syscall, timespec};
use louver_crossing::keys::request;

use crate::libcs;

/// Words of glibc's mutex, whose layout is part of its ABI.
const OWNER: usize = 2;
const KIND: usize = 4;
const ROBUST: u32 = 16;

/// The start of each mapping that the broker has too.
static SHARED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
/// It changes when an address or a thread's id may have come to mean another.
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
    // SAFETY: the monitor takes them as numbers. A failure must not show in the library's errno.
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

/// What libc takes for this thread's id, which the kernel would not give.
fn own_id() -> u32 {
    let mut mutex = libc::PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    // SAFETY: nobody else has it, and it needs no destroying.
    unsafe {
        pthread_mutex_lock(&raw mut mutex);
        (&raw const mutex).cast::<u32>().add(OWNER).read_volatile()
    }
}

/// # Safety
/// It must be a mutex.
unsafe fn watch(mutex: *mut pthread_mutex_t) {
    // SAFETY: by our caller. That word does not change.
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
        /// As for libc's.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(mutex: *mut pthread_mutex_t, $($argument: $type),*) -> c_int {
            // SAFETY: by our caller.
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

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    // SAFETY: by our caller.
    let start =
        unsafe { syscall(libc::SYS_mmap, start, length, access, flags, file, offset) } as usize;
    let is_shared = flags & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED
        && access & libc::PROT_WRITE != 0;
    if start != usize::MAX
        && is_shared
        && tell(request::SHARE, [start, length, file as usize, offset])
    {
        SHARED
            .lock()
            .into_iter()
            .for_each(|mut all| all.push(start));
        start_era();
    }
    std::ptr::with_exposed_provenance_mut(start)
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: usize,
    length: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: usize,
) -> *mut c_void {
    // SAFETY: by our caller.
    unsafe { mmap(start, length, access, flags, file, offset) }
}

/// # Safety
/// As for libc's.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: usize, length: usize) -> c_int {
    if let Ok(mut all) = SHARED.lock() {
        let before = all.len();
        all.retain(|each| each.wrapping_sub(start) >= length);
        if all.len() < before {
            tell(request::UNSHARE, [start, length, 0, 0]);
        }
    }
    // SAFETY: by our caller.
    unsafe { syscall(libc::SYS_munmap, start, length) as c_int }
}
