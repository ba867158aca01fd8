//! For the author of a Rust `cdylib` that is written to be protected by `louver lib run`. Its one macro embeds the
//! library's *manifest*, which describes its functions to Louver, and lets the library tell whether it is protected.
//! The library runs without Louver too. `include/louver.h` does the same for C, and `examples/counter.rs` uses it.

/// Embeds the manifest, so that `--protect` takes the library's own path. It also defines
/// `fn back_end() -> Option<&'static CStr>`, which is None if the library is not protected.
///
/// ```
/// louver_author::manifest!("version = 1");
/// assert_eq!(back_end(), None);
/// ```
#[macro_export]
macro_rules! manifest {
    ($text:expr) => {
        #[unsafe(export_name = "louver_manifest")]
        static LOUVER_MANIFEST: [u8; $text.len()] = *$text.as_bytes().first_chunk().unwrap();

        #[unsafe(export_name = "louver_back_end")]
        static LOUVER_BACK_END: ::core::sync::atomic::AtomicPtr<::core::ffi::c_char> =
            ::core::sync::atomic::AtomicPtr::new(::core::ptr::null_mut());

        #[allow(dead_code)]
        fn back_end() -> Option<&'static ::core::ffi::CStr> {
            let name = LOUVER_BACK_END.load(::core::sync::atomic::Ordering::Relaxed);
            // SAFETY: `name` must be a C string that is never freed. It is not null, so Louver has set it, as it loaded
            // the library, and Louver sets it only to such a string.
            (!name.is_null()).then(|| unsafe { ::core::ffi::CStr::from_ptr(name) })
        }
    };
}
