//! The code that runs beside a protected library, in its *domain*: the memory that the program cannot reach. It loads
//! the library, checks each call that arrives as a message, and makes it. The library trusts this code, which trusts
//! the manifest and nothing that the caller sends.
//!
//! Each process that calls the library has an *instance* of it: a copy, with a thread for each of the caller's. Under
//! the `process` back end an instance is a process of its own (`process`). Under the others it lives in the caller's
//! process (`keyed`), on a second libc, whose loader runs the program in `bin/louver-host`.
//!
//! Read `instance` and `worker` first, then `call`, which serves one call with the help of `references`, `streams`,
//! `stdio` and `surroundings`. `disposals`, `objects`, `outputs`, `reservations` and `variables` each serve the types
//! of that name. Most calls go to code from `louver_compiler` instead, for which `compiled` does what is
//! rare. `callback` is the way back into the program. Then read `process`, or `keyed` with `introductions`, or
//! `detached`, which serves calls with no process around it. `exposed`, `probe` and `threads` are small helpers.
#![allow(unsafe_code)]

mod call;
mod callback;
mod compiled;
mod detached;
mod disposals;
pub mod exposed;
mod instance;
pub mod introductions;
pub mod keyed;
mod objects;
mod outputs;
pub mod probe;
mod process;
mod references;
mod reservations;
mod stdio;
mod streams;
mod surroundings;
mod threads;
mod variables;
mod worker;

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use louver_manifest::{Entry, Find, Manifest};
use louver_marshal::frame::call_with_words;
use louver_marshal::memory::At;
use louver_marshal::wire::Result;

pub use detached::Detached;
pub use instance::BeforeReply;
pub use process::serve;

/// The real library, loaded.
pub struct Library {
    manifest: Manifest,
    /// The address of each of the manifest's functions, in their order. An optional one that the library lacks has 0.
    functions: Vec<u64>,
    symbols: HashMap<String, u64>,
    /// The address of each of the manifest's variables.
    variables: Vec<u64>,
}

fn loader_error() -> String {
    // SAFETY: `dlerror` must not return null. This runs only straight after a failed `dlopen` on this thread, when it
    // returns a C string, which is copied before the next call to the loader.
    unsafe { CStr::from_ptr(libc::dlerror()) }
        .to_string_lossy()
        .into()
}

/// The arguments of a call that the manifest lists, and the strings that they point to.
fn words_of(arguments: &[Entry]) -> (Vec<u64>, Vec<String>) {
    let mut texts = Vec::new();
    let words = arguments.iter().map(|argument| match argument {
        Entry::Number(number) => number.cast_unsigned(),
        Entry::Text(text) => {
            texts.push(format!("{text}\0"));
            texts[texts.len() - 1].as_ptr().expose_provenance() as u64
        }
    });
    (words.collect(), texts)
}

/// Whether a table of the library's has the version that the manifest's starts with, if that starts with a number. Only
/// the first byte counts, since a later minor version has the same functions.
fn is_version_of(table: &[Entry], at: At) -> bool {
    !matches!(table.first(), Some(Entry::Number(version)) if at.bytes(1) != [*version as u8])
}

impl Library {
    /// Loads the library at `file`, which runs its constructors, and then makes the manifest's `setup` and `init`
    /// calls. The operator vouches for both the library and the manifest.
    pub fn load(manifest: Manifest, file: &Path, back_end: &'static CStr) -> Result<Self> {
        let text = |bytes: &[u8]| CString::new(bytes).map_err(|error| error.to_string());
        stdio::capture_stdout();
        // SAFETY: the path is a C string that outlives the call. `dlopen` runs the library's constructors, which are
        // trusted: the operator has chosen this library, and the domain exists to run it.
        let loaded =
            unsafe { libc::dlopen(text(file.as_os_str().as_bytes())?.as_ptr(), libc::RTLD_NOW) };
        if loaded.is_null() {
            return Err(loader_error());
        }
        // SAFETY: `loaded` is dlopen's handle. The symbol is absent, which gives null, or else a writable pointer to a
        // string, as louver.h and `louver_author` define it. No call has begun that could be reading it.
        if let Some(slot) = unsafe {
            libc::dlsym(loaded, c"louver_back_end".as_ptr())
                .cast::<*const libc::c_char>()
                .as_mut()
        } {
            *slot = back_end.as_ptr();
        }
        let find = |name: &str| -> Result<u64> {
            let name = text(name.as_bytes())?;
            // SAFETY: `loaded` is a handle from `dlopen` that is never closed, and `name` is a C string.
            Ok(unsafe { libc::dlsym(loaded, name.as_ptr()) } as u64)
        };
        // SAFETY: each address is that of the library's own function of that name, and the operator vouches that the
        // manifest is true of it.
        unsafe { Self::of_functions(manifest, find) }
    }

    /// A library whose functions `find` gives by name, with 0 for one that it lacks. It is set up as for `load`.
    ///
    /// # Safety
    /// Each function must stay loaded for good, and the manifest must be true of it.
    pub unsafe fn of_functions(
        manifest: Manifest,
        find: impl Fn(&str) -> Result<u64>,
    ) -> Result<Self> {
        let mut symbols = HashMap::new();
        for name in manifest.symbols() {
            match find(name)? {
                0 => return Err(format!("it has no function {name:?}")),
                address => symbols.insert(name.to_owned(), address),
            };
        }
        let functions = manifest.functions.iter().map(|each| find(&each.name));
        let variables = manifest
            .variables
            .iter()
            .map(|each| match find(&each.name)? {
                0 => Err(format!("it has no variable {:?}", each.name)),
                address => Ok(address),
            });
        let mut library = Self {
            functions: functions.collect::<Result<_>>()?,
            variables: variables.collect::<Result<_>>()?,
            manifest,
            symbols,
        };
        for index in 0..library.manifest.finds.len() {
            library.read_table(index, &find)?;
        }
        library.set_up(&library.manifest.setup, None)?;
        // `init` is one more setup call, which has no arguments.
        let init = (library.manifest.init.clone()).map(|name| vec![Entry::Text(name)]);
        library.set_up(init.as_slice(), None)?;
        Ok(library)
    }

    /// Takes functions from a table, as the library's callers would. It need not have that table.
    fn read_table(&mut self, index: usize, find: impl Fn(&str) -> Result<u64>) -> Result<()> {
        let Find { table, call, word } = &self.manifest.finds[index];
        let [Entry::Text(name), arguments @ ..] = &call[..] else {
            return Ok(());
        };
        let (function, mut address) = (find(name)?, 0u64);
        let (mut words, _texts) = words_of(arguments);
        for (word, _) in words.iter_mut().zip(arguments).filter(|it| it.1.is_place()) {
            *word = (&raw mut address).expose_provenance() as u64;
        }
        // SAFETY: the manifest, which is trusted, says that the function takes these arguments, and that on success it
        // leaves the address of such a table, or of a struct that has one in that word.
        let at = unsafe {
            if function == 0 || call_with_words(function, &words) as i32 != 0 || address == 0 {
                return Ok(());
            }
            word.map_or(At::new(address), |word| {
                At::new(address).plus(8 * usize::from(word)).follow()
            })
        };
        let entries = &self.manifest.tables[*table];
        if at.is_null() || !is_version_of(entries, at) {
            return Ok(());
        }
        for (place, entry) in entries.iter().enumerate() {
            if let Entry::Text(name) = entry
                && let Some(function) = self.manifest.function(name)
            {
                self.functions[function] = at.plus(8 * place).word();
            }
        }
        Ok(())
    }

    /// Calls a function that the manifest names for Louver's own use: `init`, a `setup` or `close`, or the allocator's.
    fn call(&self, name: &str, words: &[u64]) -> u64 {
        // SAFETY: the function must take these words. `load` has found its address, and each caller passes what the
        // function's role in the manifest, which is trusted, prescribes: a size, a block, an object or constants.
        unsafe { call_with_words(self.symbols[name], words) }
    }

    fn close(&self, leftovers: Vec<louver_marshal::handles::Leftover>) {
        for each in leftovers {
            if let Some(close) = &self.manifest.kinds[each.kind].close {
                self.call(close, &[each.address]);
            }
        }
    }

    /// Makes the `setup` calls of the manifest, or those for a new handle. It fails if one does not return 0, since
    /// what could not be set up must not serve the caller.
    fn set_up(&self, calls: &[Vec<Entry>], handle: Option<u64>) -> Result<()> {
        for call in calls {
            let [Entry::Text(name), arguments @ ..] = &call[..] else {
                continue;
            };
            let (words, _texts) = words_of(arguments);
            let words = Vec::from_iter(handle.into_iter().chain(words));
            match self.call(name, &words) as i32 {
                0 => {}
                status => {
                    return Err(format!(
                        "{name} has returned {status}, and the manifest needs 0"
                    ));
                }
            }
        }
        Ok(())
    }
}
