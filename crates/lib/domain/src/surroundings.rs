//! Gives the library its caller's time zone and locale, which `louver_runtime` sends along with each call.
//!
//! The caller is not trusted, and libc opens a file for each of those names. So a caller may only name zones and
//! locales that are installed, or keep what the launcher had. No other variable of the caller's ever reaches the
//! library: a call is refused if its caller differs from the launcher in one that the library reads.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use louver_crossing::environ::{self, SEARCH_PATHS};
use louver_manifest::Manifest;
use louver_marshal::wire::{MALFORMED, Reader, Result};
use louver_sys::locale::{self, CATEGORIES};

/// The most different environments, and locales. Neither is ever freed, since another thread may still be using it.
const MAX_DIFFERENT: usize = 4096;
const MAX_TOLD: usize = 1 << 16;
/// LC_GLOBAL_LOCALE.
const PROCESS_LOCALE: usize = usize::MAX;

unsafe extern "C" {
    safe fn tzset();
}

/// What a call says of its caller. Each string in it ends in a NUL.
#[derive(Clone, Copy)]
pub struct Told<'a> {
    /// Each is `NAME=VALUE`.
    variables: &'a [u8],
    /// A name for each of `CATEGORIES`.
    locale: &'a [u8],
    /// The locale is that of the caller's whole process, and not one thread's own.
    is_process_locale: bool,
}

#[derive(Default)]
pub struct Surroundings {
    /// The launcher's environment, which is trusted.
    first: HashSet<&'static [u8]>,
    /// The caller's variables that were last adopted. None until the first call.
    variables: Option<Vec<u8>>,
    entries: HashSet<&'static CStr>,
    environments: Vec<&'static [AtomicPtr<c_char>]>,
    process_locale: Vec<u8>,
    /// The address of libc's object for each locale that has been loaded, by its names.
    locales: HashMap<Vec<u8>, usize>,
}

fn strings(all: &[u8]) -> impl Iterator<Item = &CStr> {
    (all.split_inclusive(|byte| *byte == 0)).flat_map(CStr::from_bytes_with_nul)
}

impl<'a> Told<'a> {
    pub fn read(from: &mut Reader<'a>) -> Result<Self> {
        Ok(Self {
            variables: from.run()?,
            locale: from.run()?,
            is_process_locale: from.flag()?,
        })
    }
}

/// Whether a caller must have the launcher's value of a variable.
fn is_fixed(name: &[u8], manifest: &Manifest) -> bool {
    let listed = manifest.environment.iter().flatten().map(String::as_str);
    listed.chain(SEARCH_PATHS).any(|it| it.as_bytes() == name)
}

fn load_locale(names: &[u8]) -> Result<usize> {
    if strings(names).count() != CATEGORIES.len() || names.last() != Some(&0) {
        return Err(MALFORMED.into());
    }
    let mut object: libc::locale_t = ptr::null_mut();
    for ((category, _), name) in CATEGORIES.into_iter().zip(strings(names)) {
        let extended = match locale::is_locale_name(name.to_bytes()) && !name.is_empty() {
            // SAFETY: `name` is a C string. `newlocale` consumes `object`, which is null or the result of the last
            // round, and which nothing else has.
            true => unsafe { libc::newlocale(1 << category, name.as_ptr(), object) },
            false => ptr::null_mut(),
        };
        if extended.is_null() {
            if !object.is_null() {
                // SAFETY: `object` must be a live locale that no thread uses. The last round has made it, a failure
                // leaves it as it was, and it has not been handed out.
                unsafe { libc::freelocale(object) };
            }
            return Err(format!(
                "the caller's locale, {name:?}, is not one that is installed"
            ));
        }
        object = extended;
    }
    Ok(object.expose_provenance())
}

impl Surroundings {
    pub fn of_launch() -> Self {
        Self {
            first: HashSet::from_iter(
                environ::entries(|_| true).map(|it| &*it.to_bytes().to_vec().leak()),
            ),
            process_locale: b"C\0".repeat(CATEGORIES.len()),
            ..Self::default()
        }
    }

    fn check(&self, entry: &CStr, manifest: &Manifest) -> Result<()> {
        let (name, value) = environ::split(entry.to_bytes());
        match locale::is_variable(name) {
            _ if self.first.contains(entry.to_bytes()) => Ok(()),
            true if locale::is_harmless(name, value) => Ok(()),
            true => Err(format!(
                "the caller has set {entry:?}, and a library takes only the names of installed zones and locales"
            )),
            false if is_fixed(name, manifest) => Err(format!(
                "the caller has set {entry:?}, and the library has only the launcher's value; set it before `louver lib run`"
            )),
            false => Err(MALFORMED.into()),
        }
    }

    fn set_variables(&mut self, variables: &[u8], manifest: &Manifest) -> Result<()> {
        if variables.len() > MAX_TOLD || self.environments.len() == MAX_DIFFERENT {
            return Err(format!(
                "a library takes at most {MAX_DIFFERENT} different settings of zone and locale, of 64 KiB each"
            ));
        }
        strings(variables).try_for_each(|entry| self.check(entry, manifest))?;
        let is_unset = |name: &&[u8]| {
            is_fixed(name, manifest)
                && !strings(variables).any(|it| environ::split(it.to_bytes()).0 == *name)
        };
        if let Some(name) = self
            .first
            .iter()
            .map(|it| environ::split(it).0)
            .find(is_unset)
        {
            return Err(format!(
                "the caller has unset {}, and the library has only the launcher's value; unset it before `louver lib run`",
                name.escape_ascii()
            ));
        }
        let is_passed = |entry: &&CStr| locale::is_variable(environ::split(entry.to_bytes()).0);
        let mut wanted = Vec::from_iter(
            environ::entries(|_| true)
                .filter(|it| !is_passed(it))
                .map(CStr::as_ptr),
        );
        for entry in strings(variables).filter(is_passed) {
            let lasting = self
                .entries
                .get(entry)
                .copied()
                .unwrap_or_else(|| Box::leak(entry.into()));
            self.entries.insert(lasting);
            wanted.push(lasting.as_ptr());
        }
        wanted.push(ptr::null());
        let is_same = |known: &&[AtomicPtr<c_char>]| {
            (known
                .iter()
                .map(|it| it.load(Ordering::Relaxed).cast_const()))
            .eq(wanted.iter().copied())
        };
        let array = self
            .environments
            .iter()
            .copied()
            .find(is_same)
            .unwrap_or_else(|| {
                self.environments.push(
                    Vec::from_iter(wanted.iter().map(|it| AtomicPtr::new(it.cast_mut()))).leak(),
                );
                self.environments[self.environments.len() - 1]
            });
        // SAFETY: `replace` needs C strings that are never freed, and then a null pointer, which is pushed above. Each
        // string is leaked above, or was in the environment already, whose strings libc does not free.
        unsafe { environ::replace(array) };
        // `localtime_r` reads TZ only once by itself.
        tzset();
        self.variables = Some(variables.into());
        Ok(())
    }

    pub fn has_variables(&self, told: Told) -> bool {
        self.variables.as_deref() == Some(told.variables)
    }

    pub fn has_locale(&self, told: Told) -> bool {
        told.locale == self.process_locale
    }

    /// The object that a thread must use to have that locale.
    fn locale_for(&mut self, told: Told, is_alone: bool) -> Result<usize> {
        if self.has_locale(told) {
            return Ok(PROCESS_LOCALE);
        }
        let object = match self.locales.get(told.locale) {
            Some(known) => *known,
            None if self.locales.len() == MAX_DIFFERENT => {
                return Err(format!(
                    "a library takes at most {MAX_DIFFERENT} different locales"
                ));
            }
            None => *self
                .locales
                .entry(told.locale.into())
                .or_insert(load_locale(told.locale)?),
        };
        if !(told.is_process_locale && is_alone) {
            return Ok(object);
        }
        for ((category, _), name) in CATEGORIES.into_iter().zip(strings(told.locale)) {
            // SAFETY: `name` is a C string that `load_locale` has accepted. `setlocale` must not race with a use of the
            // locale: `is_alone` says that no call is under way, and that none can start. Calls in registers are not
            // counted, but the launcher allows them only for a library that imports none of the usual functions of the
            // locale.
            unsafe { libc::setlocale(category, name.as_ptr()) };
        }
        self.process_locale = told.locale.into();
        Ok(PROCESS_LOCALE)
    }

    /// Takes on the caller's zone and locale before a call. `is_alone` says that no other call is under way or can
    /// start, and `in_use` is the locale that this thread was last given.
    pub fn adopt(
        &mut self,
        told: Told,
        manifest: &Manifest,
        is_alone: bool,
        in_use: &Cell<Option<usize>>,
    ) -> Result<()> {
        if !self.has_variables(told) {
            self.set_variables(told.variables, manifest)?;
        }
        let object = self.locale_for(told, is_alone)?;
        if in_use.replace(Some(object)) != Some(object) {
            // SAFETY: the locale must stay valid while this thread uses it. `locale_for` returns LC_GLOBAL_LOCALE, or
            // an object from `self.locales`, which is never freed.
            unsafe { libc::uselocale(ptr::with_exposed_provenance_mut(object)) };
        }
        Ok(())
    }
}
