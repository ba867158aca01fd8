//! Warns of functions that the program may call and the manifest lacks. It runs when the program loads a *stub*, the
//! shared object that stands in for a protected library, and reads the imports of each file that is loaded so far. A
//! call of such a function aborts, and that must not come as a surprise in the middle of the program's work.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use louver_elf::Elf;
use rustix::mm::ProtFlags;

use louver_crossing::stub::{StubHeader, StubSettings};
use louver_sys::mapping::Mapping;

/// The files of the program, and of the libraries that it has loaded or is loading.
fn loaded_files() -> Vec<PathBuf> {
    /// # Safety
    /// `object` must be as `dl_iterate_phdr` passes it, and `files` must point to a `Vec<PathBuf>` with no other user.
    unsafe extern "C" fn add(
        object: *mut libc::dl_phdr_info,
        _: usize,
        files: *mut c_void,
    ) -> c_int {
        // SAFETY: only `dl_iterate_phdr`, below, calls this. It passes a valid object whose name is a C string, and the
        // pointer that it was given, to a vector that nothing else uses meanwhile.
        let (name, files) = unsafe {
            (
                CStr::from_ptr((*object).dlpi_name),
                &mut *files.cast::<Vec<PathBuf>>(),
            )
        };
        // The program itself has no name.
        files.extend(if name.is_empty() {
            std::env::current_exe().ok()
        } else {
            Some(OsStr::from_bytes(name.to_bytes()).into())
        });
        0
    }
    let mut files: Vec<PathBuf> = Vec::new();
    // SAFETY: `add` takes its last argument for a `Vec<PathBuf>`, which `files` is, and `files` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut files).cast()) };
    files
}

/// The functions of `undeclared` that a file imports. None if it cannot be read, as the vDSO cannot. The launcher's own
/// line about the functions that the manifest lacks covers such files.
fn imports_among(path: &Path, undeclared: &HashSet<&str>) -> Option<Vec<String>> {
    let file = File::open(path).ok()?;
    let size = file.metadata().ok()?.len() as usize;
    let mapping = Mapping::of_file(&file, 0, size, ProtFlags::READ).ok()?;
    // SAFETY: `size` bytes are readable there until `mapping` is dropped, and the imports are copies. The file is one
    // that the loader has mapped too, so the program already relies on its not changing.
    let bytes = unsafe { std::slice::from_raw_parts(mapping.start(), size) };
    let imports = Elf::parse(bytes).and_then(|elf| elf.imports()).ok()?;
    let forms = imports
        .into_iter()
        .flat_map(|(name, version)| [version.map(|it| format!("{name}@{it}")), Some(name)]);
    Some(
        forms
            .flatten()
            .filter(|it| undeclared.contains(&it[..]))
            .collect(),
    )
}

pub fn check(header: &StubHeader) {
    let Some(settings) = header
        .settings::<StubSettings>()
        .ok()
        .filter(|it| !it.undeclared.is_empty())
    else {
        return;
    };
    let undeclared = HashSet::from_iter(settings.undeclared.iter().map(String::as_str));
    for path in loaded_files() {
        if let Some(names) = imports_among(&path, &undeclared).filter(|it| !it.is_empty()) {
            louver_crossing::say(format_args!(
                "{}: {path:?} imports what the manifest lacks, and aborts if it calls that: {}",
                settings.name,
                names.join(", ")
            ));
        }
    }
}
