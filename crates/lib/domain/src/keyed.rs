//! An instance of a library in its caller's own address space, as under every back end but `process`.
//!
//! The library's *domain* is a range of addresses that the program cannot reach, with a loader and libc of its own. The
//! *monitor*, which supervises the program, sets it up and starts `louver-host` there, which calls `attend`. The
//! threads of that libc are *slots*: each has a stack and TLS, but runs only while a thread of the program has come in
//! through the domain's *gate*, the code that switches rights, and is lent to it.
//!
//! Slot 0 loads the library, and then serves the program's requests to start another slot, to prepare for a fork, and
//! to end. The other slots serve calls. The program is not trusted, and may resume any slot at any time, so a slot
//! first looks at the *door*: a state that says whether calls may start or go on. `louver_crossing::keys` has the
//! layout.

use std::ffi::CStr;
use std::path::Path;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{ptr, thread};

use louver_crossing::channel::{Channel, Party};
use louver_crossing::keys::{self, Books, Door, MAX_DOMAINS, MAX_SLOTS, Slot, gate, state};
use louver_crossing::passage::{Passage, Role, Seat};
use louver_crossing::{Permits, switch};
use louver_manifest::Manifest;
use louver_marshal::board::OWNING;
use louver_marshal::wire::{MALFORMED, Put, Result, tag};
use louver_sys::lock;

use crate::instance::{Instance, PATIENCE_TO_FORK, die, instance};
use crate::worker::{self, TAKES_DIRECT_CALLS, WORKER};
use crate::{Library, introductions, probe, threads};

pub type ForkHandlers = [Option<unsafe extern "C" fn()>; 3];
const BEFORE: usize = 0;
const IN_PARENT: usize = 1;
const IN_CHILD: usize = 2;

static DOMAIN: AtomicUsize = AtomicUsize::new(0);
/// No slot with this index or a higher one has been used.
static SLOTS_USED: AtomicUsize = AtomicUsize::new(1);
/// Whether the library is at rest for a fork. A child that finds this false has it in the middle of something.
static IS_READY_TO_FORK: AtomicBool = AtomicBool::new(false);
/// Slot 0 runs the library's destructors or fork handlers, whose calls to another library may suspend it.
static IS_IN_HANDLERS: AtomicBool = AtomicBool::new(false);

static FORK_HANDLERS: Mutex<Vec<ForkHandlers>> = Mutex::new(Vec::new());

/// The `T` at that offset in this domain.
///
/// # Safety
/// `attend` must have set `DOMAIN`, and the monitor must have mapped a `T` at that offset. `T` must consist of atomics,
/// since the gate and the monitor write there too.
unsafe fn at<T>(offset: u64) -> &'static T {
    // SAFETY: this function's contract says that a `T` of atomics is mapped there, so a shared reference is valid. A
    // domain's pages are never unmapped, so it may be `'static`.
    unsafe { &*ptr::with_exposed_provenance((keys::slice(DOMAIN.load(Relaxed)) + offset) as usize) }
}

pub(super) fn domain() -> usize {
    DOMAIN.load(Relaxed)
}

pub(super) fn is_in_domain(address: u64) -> bool {
    (keys::slice(domain()) + keys::HEAP..keys::slice(domain() + 1)).contains(&address)
}

fn door() -> &'static Door {
    // SAFETY: this runs only after `attend` has set `DOMAIN`. The monitor maps a `Door`, all atomics, at this offset.
    unsafe { at(keys::DOOR) }
}

fn books() -> &'static Books {
    // SAFETY: this runs only after `attend` has set `DOMAIN`. The monitor maps `Books`, all atomics, at this offset.
    unsafe { at(keys::BOOKS) }
}

fn slots() -> &'static [Slot] {
    let first = keys::SLOTS + keys::slot_offset(0);
    // SAFETY: this runs only after `attend` has set `DOMAIN`. The monitor maps MAX_SLOTS slots, all atomics, at this
    // offset.
    unsafe { &at::<[Slot; MAX_SLOTS]>(first)[..SLOTS_USED.load(Relaxed)] }
}

/// Whether the handlers of a fork's child are running, while the channel holds the call that has woken the library.
pub(super) fn is_parting() -> bool {
    door().state.load(SeqCst) == state::PARTING
}

/// Tells the monitor that a call on that slot waits for its caller, or no longer does.
pub(super) fn count_talks(slot: usize, change: i64) {
    slots()[slot]
        .talks
        .fetch_add(change.cast_unsigned(), SeqCst);
}

pub fn register_fork_handlers(handlers: ForkHandlers) {
    lock(&FORK_HANDLERS).push(handlers);
}

fn run_fork_handlers(when: usize) {
    let mut all = lock(&FORK_HANDLERS).clone();
    if when == BEFORE {
        all.reverse();
    }
    IS_IN_HANDLERS.store(true, SeqCst);
    // SAFETY: each handler was registered as for `pthread_atfork`, to be called without arguments at this stage of a
    // fork. The protected library is never unloaded, so its handlers stay valid.
    all.iter()
        .flat_map(|handlers| handlers[when])
        .for_each(|handler| unsafe { handler() });
    IS_IN_HANDLERS.store(false, SeqCst);
}

fn after_fork(when: usize) {
    if !IS_READY_TO_FORK.swap(false, SeqCst) {
        if when == IN_CHILD {
            die("this process was forked in the middle of a call, or not by libc");
        }
        return;
    }
    if let (IN_CHILD, Some(instance)) = (when, instance()) {
        instance.lock().handles.after_fork();
    }
    run_fork_handlers(when);
    door().state.store(state::OPEN, SeqCst);
}

/// Gives the thread back to the program, until that lends one at a time when the slot may run. Meanwhile the gate may
/// run direct calls below this frame, which may suspend the slot in turn. So this puts back what it has found.
fn suspend(index: usize) {
    let (slot, takes_calls) = (&slots()[index], TAKES_DIRECT_CALLS.replace(false));
    let servers = instance()
        .filter(|_| takes_calls)
        .map_or(0, |it| it.servers(false).0.len());
    let outer_mask = slot.direct_mask.swap(
        (servers.saturating_sub(1) * size_of::<u64>()) as u64,
        Relaxed,
    );
    let outer_stack = slot.stack.load(Relaxed);
    loop {
        // SAFETY: `through` needs a domain that is set up, and lets only its own code suspend a slot. This code runs in
        // that domain, and each caller passes the slot that it is running on.
        unsafe { switch::through(DOMAIN.load(Relaxed), gate::SUSPEND, index) };
        if may_run(index) {
            break;
        }
    }
    slot.stack.store(outer_stack, Relaxed);
    slot.direct_mask.store(outer_mask, Relaxed);
    TAKES_DIRECT_CALLS.set(takes_calls);
}

fn may_run(slot: usize) -> bool {
    let claim = || {
        door()
            .state
            .compare_exchange(state::FORKED, state::PARTING, SeqCst, SeqCst)
    };
    match door().state.load(SeqCst) {
        state::OPEN => true,
        state::FORKED => claim().map(|_| after_fork(IN_CHILD)).is_ok(),
        state::PARTING => false,
        _ if slot == 0 => IS_READY_TO_FORK.load(SeqCst) || IS_IN_HANDLERS.load(SeqCst),
        now => now == state::HELD && worker::depth() > 0,
    }
}

/// Stops the library for a fork or for its end: waits until only `own_calls` are under way, and no slot but the first
/// runs. Returns whether that came about in time. If not, the door is opened again.
fn freeze(instance: &Instance, own_calls: usize) -> bool {
    let started = Instant::now();
    let eventually = |holds: &dyn Fn() -> bool| {
        while !holds() && started.elapsed() < PATIENCE_TO_FORK {
            thread::yield_now();
        }
        holds()
    };
    let is_idle = || instance.lock().running() == own_calls;
    // Whoever takes a slot after it was seen at rest finds the door frozen.
    let has_rested = |slot: &Slot| {
        let seen = std::cell::Cell::new(slot.is_lost.load(SeqCst) != 0);
        eventually(&|| {
            seen.set(seen.get() || slot.is_free.load(SeqCst) != 0 || slot.tls.load(SeqCst) == 0);
            seen.get()
        })
    };
    while started.elapsed() < PATIENCE_TO_FORK {
        door().state.store(state::HELD, SeqCst);
        if eventually(&is_idle) {
            door().state.store(state::FROZEN, SeqCst);
            if slots()[1..].iter().all(has_rested) && is_idle() {
                return true;
            }
        }
    }
    door().state.store(state::OPEN, SeqCst);
    false
}

/// Does what `exit` would, since this libc never exits. Returns whether the library has ended, so that the door stays
/// frozen for good. One that is still in a call only has its streams written out, as its destructors could crash that.
fn end(instance: &Instance, is_in_call: bool) -> bool {
    unsafe extern "C" {
        fn __cxa_finalize(object: *mut libc::c_void);
    }
    let has_ended = !is_in_call && freeze(instance, 0);
    if has_ended {
        IS_IN_HANDLERS.store(true, SeqCst);
        // SAFETY: destructors must not run under a call. `freeze` has found none under way, and the frozen door lets
        // none start. Null stands for all exit handlers, of which the loader's runs the destructors.
        unsafe { __cxa_finalize(ptr::null_mut()) };
        IS_IN_HANDLERS.store(false, SeqCst);
    } else {
        let name = &instance.library.manifest.name;
        louver_crossing::say(format_args!(
            "{name}: the program ends in the middle of a call, so the library's destructors do not run"
        ));
    }
    // SAFETY: null stands for all streams. `fflush` takes each one's lock, so it does not race with a call.
    unsafe { libc::fflush(ptr::null_mut()) };
    has_ended
}

fn calls_another(runtime: &CStr) -> bool {
    // SAFETY: `runtime` is a C string. With RTLD_NOLOAD, `dlopen` loads no file, and so runs no new code.
    !unsafe { libc::dlopen(runtime.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_NOW) }.is_null()
}

/// `guest` is where its thread comes from, if that is another domain.
fn start_slot(instance: &'static Instance, guest: Option<Seat>) -> Result<usize> {
    let unused = slots().iter().position(|slot| slot.tls.load(SeqCst) == 0);
    let index = unused.unwrap_or(slots().len());
    if index == MAX_SLOTS || door().state.load(SeqCst) != state::OPEN {
        return Err(format!(
            "at most {} threads may call it, and none during a fork",
            MAX_SLOTS - 1
        ));
    }
    SLOTS_USED.fetch_max(index + 1, SeqCst);
    let word = guest.map_or(0, |(domain, slot)| keys::guest_word(domain, slot));
    slots()[index].guest.store(word, SeqCst);
    let channel = Arc::new(if guest.is_some() {
        instance.compile(true);
        // SAFETY: only the thread of that slot, which is one for a guest, gets the channel.
        let passage = unsafe { Passage::new((domain(), index), Role::Host { may_run }) };
        Channel::by_passage(passage.map_err(|error| error.to_string())?).map_err(|_| MALFORMED)?
    } else {
        // SAFETY: `in_slot` needs a domain that is set up, and the side that runs this as the owner. This is the
        // library's side, running in that domain.
        let channel = unsafe { Channel::in_slot(domain(), index, Party::Library, suspend) };
        channel.reset();
        channel
    });
    let owner = guest.filter(|(domain, _)| instance.permits.resistant >> domain & 1 != 0);
    let id = index | owner.map_or(0, |(domain, _)| OWNING | (domain + 1) << 16);
    books().birth.store(index as u64, SeqCst);
    let started = threads::spawn(move || {
        if guest.is_some() {
            let _ = channel.wait(Party::Library, None);
        } else if !may_run(index) {
            suspend(index);
        }
        instance.work(id, channel);
    });
    books().birth.store(0, SeqCst);
    started.map(|()| index).map_err(|error| error.to_string())
}

/// The whole life of slot 0: loads the library, and then serves the program's requests. `runtime` is the path of
/// `liblouver_runtime.so`, which is loaded here only if the library calls another protected one. `permits` is JSON.
///
/// # Safety
/// The monitor must have mapped the domain of that number, and started this code in it as slot 0. Call it only once.
pub unsafe fn attend(
    domain: usize,
    back_end: &'static CStr,
    manifest: &[u8],
    file: &Path,
    runtime: &CStr,
    permits: &[u8],
) -> ! {
    let permits: Permits =
        serde_json::from_slice(permits).unwrap_or_else(|error| die(&error.to_string()));
    introductions::RESISTANT.store(permits.resistant, Relaxed);
    DOMAIN.store(domain, Relaxed);
    books()
        .probe
        .store((probe::touch as *const ()).addr() as u64, SeqCst);
    door().state.store(state::OPEN, SeqCst);
    // SAFETY: this function's contract says that the monitor has set the domain up, and that this is the library's side
    // of it.
    let channel = Arc::new(unsafe { Channel::in_slot(domain, 0, Party::Library, suspend) });
    WORKER.with(|worker| worker.adopt(Some(channel.clone())));
    let mut message = Vec::new();
    let mut heard = channel.receive(Party::Library, &mut message, None);
    let manifest = Manifest::parse(manifest).map_err(|mistake| mistake.to_string());
    let library = manifest.and_then(|manifest| Library::load(manifest, file, back_end));
    let library = library.map_err(|problem| format!("{file:?}: {problem}"));
    let library = Box::leak(Box::new(library.unwrap_or_else(|problem| die(&problem))));
    // SAFETY: this request to the monitor takes no argument, and touches none of our memory.
    unsafe { libc::syscall(keys::request::HAS_STARTED as i64) };
    let instance = Instance::install(library, None, permits, &books().calls);
    (books().direct).store(
        instance.servers(false).0.as_ptr().expose_provenance() as u64,
        SeqCst,
    );

    let mut has_ended = false;
    while heard.is_ok() {
        let answer = match message[..] {
            // No request may open the door to a library whose destructors have run.
            _ if has_ended => Err("the library has ended".into()),
            [tag::THREAD] => start_slot(instance, None),
            [tag::THREAD, domain, low, high] if usize::from(domain) < MAX_DOMAINS => start_slot(
                instance,
                Some((domain.into(), u16::from_le_bytes([low, high]).into())),
            ),
            [tag::FORK, is_in_call] if !IS_READY_TO_FORK.load(SeqCst) => {
                if freeze(instance, usize::from(is_in_call != 0)) {
                    run_fork_handlers(BEFORE);
                    IS_READY_TO_FORK.store(true, SeqCst);
                }
                Ok(0)
            }
            [tag::FORKED] => {
                after_fork(IN_PARENT);
                Ok(0)
            }
            [tag::CALLS_ANOTHER] => Ok(calls_another(runtime).into()),
            [tag::END, is_in_call] if !IS_READY_TO_FORK.load(SeqCst) => {
                has_ended = end(instance, is_in_call != 0);
                Ok(has_ended.into())
            }
            _ => Ok(0),
        };
        message.restart(if answer.is_ok() {
            tag::RETURN
        } else {
            tag::REFUSAL
        });
        match answer {
            Ok(number) => message.word(number as u64),
            Err(problem) => message.extend_from_slice(problem.as_bytes()),
        }
        heard = channel.exchange(Party::Library, &mut message, None);
    }
    die("its caller has closed the first channel")
}
