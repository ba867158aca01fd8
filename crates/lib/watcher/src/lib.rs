//! `liblouver_watcher.so`, which `louver lib manifest --watch` preloads into a program, with a stub whose gates jump
//! here. It passes each call on to the real library, in the same process and unprotected, and logs what a header does
//! not say: which pointers were null, how many bytes the library needed at each, and which handles it made or freed.
//!
//! `extents` finds the sizes, by way of `trial`, and `frees` sees what is freed.
#![allow(unsafe_code)]

mod extents;
mod frees;
mod trial;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Mutex, OnceLock};

use louver_crossing::stub::{LOAD_GATE, StubHeader};
use louver_crossing::watching::{Argument, Call, Orders, Seen, Shape};
use louver_marshal::frame::{Frame, call_with_words, errno, set_errno};
use louver_marshal::memory::At;
use louver_sys::lock;

use extents::Survey;
use trial::Own;

/// Of one function, in one process. Past them, a call is logged only if it shows something new of nulls or handles.
const MAX_LOGGED: usize = 32;

struct Watcher {
    orders: Orders,
    addresses: Vec<u64>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    handles: HashSet<u64>,
    surveys: HashMap<usize, Survey>,
    logged: HashMap<usize, usize>,
    patterns: HashSet<(usize, Vec<Option<bool>>)>,
}

thread_local! {
    /// The library's calls of its own functions come through the stub too.
    static IS_IN_LIBRARY: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
/// Only a stub's gate may jump here, with the stub's header in RAX, the gate's number in R11, and the caller's
/// arguments and return address untouched.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn louver_cross() {
    louver_marshal::enter_with_frame!(cross)
}

extern "C" fn cross(frame: &mut Frame, export: u32, header: &StubHeader) {
    static WATCHER: OnceLock<Watcher> = OnceLock::new();
    if export == LOAD_GATE {
        return;
    }
    let (before, function) = (errno(), export as usize);
    let watcher = WATCHER.get_or_init(|| Watcher::new(header));
    set_errno(before);
    match &watcher.orders.functions[function].1 {
        Some(shape) if !IS_IN_LIBRARY.replace(true) => {
            frame.integer_results[0] =
                watcher.watch(function, shape, &frame.words(shape.arguments.len()));
            IS_IN_LIBRARY.set(false);
        }
        _ => frame.jump = watcher.addresses[function],
    }
}

impl Watcher {
    fn new(header: &StubHeader) -> Self {
        let orders: Orders = header
            .settings()
            .expect("the stub has the watcher's orders");
        let text = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        // SAFETY: each name is a C string. The library is preloaded, so this only finds it.
        let addresses = unsafe {
            let loaded = libc::dlopen(
                text(orders.library.as_os_str().as_bytes()).as_ptr(),
                libc::RTLD_LAZY,
            );
            assert!(!loaded.is_null(), "cannot load {:?}", orders.library);
            Vec::from_iter(
                (orders.functions.iter())
                    .map(|(name, _)| libc::dlsym(loaded, text(name.as_bytes()).as_ptr()) as u64),
            )
        };
        Self {
            orders,
            addresses,
            notes: Mutex::default(),
        }
    }

    /// Makes the call, and returns its result.
    fn watch(&self, function: usize, shape: &Shape, words: &[u64]) -> u64 {
        let (address, before) = (self.addresses[function], errno());
        let mut arguments =
            Vec::from_iter(shape.arguments.iter().zip(words).map(|(kind, word)| Seen {
                is_null: *word == 0,
                number: match *kind {
                    Argument::Number(size) => Some(word & u64::MAX >> (64 - 8 * size)),
                    Argument::Numbers(size) => Own.number(*word, size),
                    _ => None,
                },
                ..Seen::default()
            }));
        // No lock is held while a trial runs, since a child would find it taken.
        let mut survey = lock(&self.notes)
            .surveys
            .remove(&function)
            .unwrap_or_default();
        let is_measured = survey.measure(address, shape, words, &mut arguments);
        lock(&self.notes).surveys.insert(function, survey);

        set_errno(before);
        // SAFETY: this is the call that the program has made, and its header says that all its words are integers.
        let (result, freed) = frees::among(words, || unsafe { call_with_words(address, words) });
        let after = errno();
        let mut notes = lock(&self.notes);
        for (index, (kind, seen)) in shape.arguments.iter().zip(&mut arguments).enumerate() {
            seen.is_freed = freed >> index & 1 != 0;
            if seen.is_freed {
                notes.handles.remove(&words[index]);
            }
            if *kind == Argument::NewHandle && !seen.is_null && result as u32 == 0 {
                // SAFETY: the program has passed the place, and the call has succeeded.
                seen.is_known = notes.meet(unsafe { At::new(words[index]) }.word());
            }
        }
        let call = Call {
            function,
            arguments,
            is_result_known: shape.returns_handle.then(|| notes.meet(result)).flatten(),
        };
        if notes.is_news(&call, shape) | is_measured {
            self.log(&call);
        }
        set_errno(after);
        result
    }

    /// The file is opened each time, since programs close descriptors that they do not know.
    fn log(&self, call: &Call) {
        let line = serde_json::to_string(call).unwrap_or_default() + "\n";
        let written = (File::options().append(true).open(&self.orders.log))
            .and_then(|mut it| it.write_all(line.as_bytes()));
        if let Err(error) = written {
            louver_crossing::say(format_args!(
                "cannot log a call in {:?}: {error}",
                self.orders.log
            ));
        }
    }
}

impl Notes {
    /// Whether a handle is open already, unless it is null.
    fn meet(&mut self, handle: u64) -> Option<bool> {
        (handle != 0).then(|| !self.handles.insert(handle))
    }

    fn is_news(&mut self, call: &Call, shape: &Shape) -> bool {
        let pointers = (call.arguments.iter().zip(&shape.arguments))
            .filter(|it| !matches!(it.1, Argument::Number(_)));
        let facts = pointers.flat_map(|(it, _)| [Some(it.is_null), Some(it.is_freed), it.is_known]);
        let count = self.logged.entry(call.function).or_default();
        *count += 1;
        self.patterns
            .insert((call.function, facts.chain([call.is_result_known]).collect()))
            || *count <= MAX_LOGGED
    }
}
