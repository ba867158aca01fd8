//! Tells the library, with each call, the caller's time zone and locale, and the variables that the manifest names. The
//! library has a libc and an environment of its own, and would not otherwise see a `setenv` or `setlocale` of the
//! program's. `louver_domain`'s module of this name checks and adopts them.
//!
//! A compiled call tells of nothing, so it is made only while all of that is unchanged. `Variables` and `locale` let it
//! see so in a few instructions.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use louver_compiler::caller::Locale;
use louver_crossing::environ::{self, SEARCH_PATHS};
use louver_manifest::Manifest;
use louver_marshal::wire::Put;
use louver_sys::PAGE;
use louver_sys::locale::{self, CATEGORIES};

/// glibc's `_NL_LOCALE_NAME`, without its category.
const NAME_ITEM: i32 = 0xffff;

unsafe extern "C" {
    /// Each `setlocale` adds to it, so that `gettext` knows to forget what it has translated.
    safe static _nl_msg_cat_cntr: AtomicU32;
}

/// The environment as it was at one moment.
pub struct Variables {
    array: *const *const c_char,
    /// With the null pointer at their end.
    entries: Vec<*const c_char>,
    /// Those that the library is told of, each with its text, which the program may change in place after `putenv`.
    told: Vec<(*const c_char, CString)>,
}

/// The entries of the environment that the library is told of.
fn told_entries(manifest: &Manifest) -> impl Iterator<Item = &'static CStr> {
    let named = manifest.environment.as_deref().unwrap_or_default();
    let may_matter = |first| {
        first == b'T'
            || first == b'L'
            || named
                .binary_search_by_key(&first, |it| it.as_bytes()[0])
                .is_ok()
    };
    environ::entries(may_matter).filter(|entry| {
        let (name, _) = environ::split(entry.to_bytes());
        locale::is_variable(name)
            || SEARCH_PATHS.map(str::as_bytes).contains(&name)
            || named.binary_search_by_key(&name, String::as_bytes).is_ok()
    })
}

impl Variables {
    pub fn now(manifest: &Manifest) -> Self {
        Self {
            array: environ::array(),
            entries: environ::entries(|_| true)
                .map(CStr::as_ptr)
                .chain([ptr::null()])
                .collect(),
            told: told_entries(manifest)
                .map(|entry| (entry.as_ptr(), entry.into()))
                .collect(),
        }
    }

    #[inline]
    pub fn are_current(&self) -> bool {
        let (array, size) = (environ::array(), size_of_val(&self.entries[..]));
        if array != self.array || array.is_null() {
            return array == self.array;
        }
        let (mut done, mut end) = (0, size.min(PAGE as usize - array.addr() % PAGE as usize));
        while done < size {
            // SAFETY: the bytes must be readable, also if the array has become shorter. It has had no null pointer so
            // far, so it goes on at `done`, and they lie in the same page. `entries` has `size` bytes.
            if unsafe {
                libc::memcmp(
                    array.byte_add(done).cast(),
                    self.entries.as_ptr().byte_add(done).cast(),
                    end - done,
                )
            } != 0
            {
                return false;
            }
            (done, end) = (end, size.min(end + PAGE as usize));
        }
        // SAFETY: each entry is still in the environment, and so is a C string.
        (self.told.iter()).all(|(entry, text)| unsafe { libc::strcmp(*entry, text.as_ptr()) } == 0)
    }
}

/// How often the process's locale has changed, unless this thread has one of its own.
pub fn locale_changes() -> Option<u32> {
    // SAFETY: with a null argument, `uselocale` changes nothing, and only returns this thread's locale. That is
    // compared with LC_GLOBAL_LOCALE, which is -1, and never followed.
    (unsafe { libc::uselocale(ptr::null_mut()) } as isize == -1)
        .then(|| _nl_msg_cat_cntr.load(Ordering::Relaxed))
}

/// This thread's copy of libc's thread-local variables, which is the one that holds errno.
fn libcs_tls() -> Option<*const [usize]> {
    /// # Safety
    /// `object` must be as `dl_iterate_phdr` passes it, and `found` must point to this function's result.
    unsafe extern "C" fn look(
        object: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: this function's contract says that both pointers are valid, and the loader vouches for the headers.
        unsafe {
            let (start, headers) = ((*object).dlpi_tls_data, (*object).dlpi_phdr);
            let mut headers =
                std::slice::from_raw_parts(headers, (*object).dlpi_phnum.into()).iter();
            let size = headers
                .find(|it| it.p_type == libc::PT_TLS)
                .map_or(0, |it| it.p_memsz as usize);
            if libc::__errno_location().addr().wrapping_sub(start.addr()) < size {
                *found.cast() = Some(ptr::slice_from_raw_parts(
                    start.cast::<usize>(),
                    size / size_of::<usize>(),
                ));
            }
        }
        0
    }
    let mut found = None::<*const [usize]>;
    // SAFETY: `look` takes its last argument for what `found` is, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(look), (&raw mut found).cast()) };
    found
}

/// Finds the word in which libc keeps a thread's locale, by giving this thread another for a moment. Asking libc would
/// take a compiled call four times as many instructions.
pub fn locale() -> Option<Locale> {
    let tls = libcs_tls()?;
    let mut words = (0..tls.len()).map(|index| tls.cast::<usize>().wrapping_add(index));
    // SAFETY: the words are this thread's own. Each locale is valid while it is in use, and the thread's own is put
    // back before the copy is freed.
    unsafe {
        let global = ptr::without_provenance_mut(usize::MAX);
        let copy = Some(libc::duplocale(global)).filter(|it| !it.is_null())?;
        let before = libc::uselocale(copy);
        let current = words.find(|word| word.read_volatile() == copy.addr());
        libc::uselocale(global);
        let found = current.map(|word| Locale {
            changes: _nl_msg_cat_cntr.as_ptr(),
            current: louver_compiler::thread_offset(word),
            global: word.read_volatile() as u64,
        });
        libc::uselocale(before);
        libc::freelocale(copy);
        found
    }
}

pub fn tell(manifest: &Manifest, to: &mut Vec<u8>) {
    to.run_of(|to| {
        told_entries(manifest).for_each(|entry| to.extend_from_slice(entry.to_bytes_with_nul()))
    });
    to.run_of(|to| {
        for (category, _) in CATEGORIES {
            // SAFETY: `nl_langinfo` never returns null, and for this item gives the name of the category's locale. That
            // string lasts until the locale changes, and is copied at once.
            let name = unsafe { CStr::from_ptr(libc::nl_langinfo(category << 16 | NAME_ITEM)) };
            to.extend_from_slice(name.to_bytes_with_nul());
        }
    });
    to.push(locale_changes().is_some().into());
}

/// Reads the umask from /proc, since the system call would change it for a moment, under other threads.
fn umask() -> u32 {
    let status = std::fs::read("/proc/thread-self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits
        .and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok())
        .unwrap_or(0o077)
}

/// For a call that takes a path.
pub fn tell_directory(to: &mut Vec<u8>) {
    to.run(
        std::env::current_dir()
            .unwrap_or_default()
            .as_os_str()
            .as_bytes(),
    );
    to.word(umask().into());
}
