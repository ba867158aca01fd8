//! Tells the library, with each call, the caller's time zone and locale, and the variables that the manifest names. The
//! library has a libc and an environment of its own, and would not otherwise see a `setenv` or `setlocale` of the
//! program's. `louver_domain`'s module of this name checks and adopts them.

use std::ffi::CStr;

use louver_crossing::environ::{self, SEARCH_PATHS};
use louver_manifest::Manifest;
use louver_marshal::wire::Put;
use louver_sys::locale::{self, CATEGORIES};

/// glibc's `_NL_LOCALE_NAME`, without its category.
const NAME_ITEM: i32 = 0xffff;

pub fn tell(manifest: &Manifest, to: &mut Vec<u8>) {
    let named = manifest.environment.as_deref().unwrap_or_default();
    to.run_of(|to| {
        let may_matter = |first| {
            first == b'T'
                || first == b'L'
                || named
                    .binary_search_by_key(&first, |it| it.as_bytes()[0])
                    .is_ok()
        };
        for entry in environ::entries(may_matter) {
            let (name, _) = environ::split(entry.to_bytes());
            if locale::is_variable(name)
                || SEARCH_PATHS.map(str::as_bytes).contains(&name)
                || named.binary_search_by_key(&name, String::as_bytes).is_ok()
            {
                to.extend_from_slice(entry.to_bytes_with_nul());
            }
        }
    });
    to.run_of(|to| {
        for (category, _) in CATEGORIES {
            // SAFETY: `nl_langinfo` never returns null, and for this item gives the name of the category's locale. That
            // string lasts until the locale changes, and is copied at once.
            let name = unsafe { CStr::from_ptr(libc::nl_langinfo(category << 16 | NAME_ITEM)) };
            to.extend_from_slice(name.to_bytes_with_nul());
        }
    });
    // SAFETY: with a null argument, `uselocale` changes nothing, and only returns this thread's locale. That is
    // compared with LC_GLOBAL_LOCALE, which is -1, and never followed.
    to.push((unsafe { libc::uselocale(std::ptr::null_mut()) } as isize == -1).into());
}
