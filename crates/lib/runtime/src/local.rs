//! The *local copy*: the protected library's code, loaded once more in the program, for the functions that a manifest
//! calls `local`. Those work on the caller's own memory, as a formatter or an allocator does, and need nothing of the
//! domain's. The copy has data of its own, so nothing that is done to it reaches the protected library.

use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use louver_marshal::frame::call_with_words;
use louver_marshal::memory::At;
use louver_marshal::wire::Result;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::fcntl_dupfd_cloexec;

use crate::Stub;
use crate::link::LOWEST_DESCRIPTOR;

pub struct LocalCopy {
    /// The library's file, which the stub holds.
    image: &'static [u8],
    loaded: AtomicPtr<c_void>,
}

impl LocalCopy {
    pub fn new(image: &'static [u8]) -> Self {
        Self {
            image,
            loaded: AtomicPtr::default(),
        }
    }

    fn load(&self) -> Result<*mut c_void> {
        static LOADS: AtomicUsize = AtomicUsize::new(0);
        let file = memfd_create("louver-local", MemfdFlags::CLOEXEC).map(File::from);
        let file =
            (file.map_err(Into::into)).and_then(|mut it| it.write_all(self.image).map(|()| it));
        let file = file.map_err(|error| error.to_string())?;
        // A debugger opens the loader's path in its own process, where a low number could be a pipe.
        let file = fcntl_dupfd_cloexec(&file, LOWEST_DESCRIPTOR).unwrap_or(file.into());
        // The loader takes a path that it has seen for the same file, and the number may have been used before.
        let detour = "./".repeat(LOADS.fetch_add(1, Relaxed));
        let path = CString::new(format!("/proc/thread-self/fd/{detour}{}", file.as_raw_fd()))
            .unwrap_or_default();
        // SAFETY: the path is a C string, and this is the code that the program would have loaded without Louver. With
        // DEEPBIND its calls of its own functions stay in it. `dlerror` gives a string after a failure.
        unsafe {
            match libc::dlopen(
                path.as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_LOCAL | libc::RTLD_DEEPBIND,
            ) {
                loaded if loaded.is_null() => {
                    Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into())
                }
                loaded => Ok(loaded),
            }
        }
    }

    /// It takes no lock, since its thread may hold the loader's. Of two copies that are loaded at once, the first is
    /// used.
    pub fn function(&self, name: &str) -> Result<u64> {
        if self.loaded.load(Acquire).is_null() {
            let new = (self.load())
                .map_err(|problem| format!("cannot load its code into the program: {problem}"))?;
            let _ = (self.loaded).compare_exchange(std::ptr::null_mut(), new, AcqRel, Acquire);
        }
        let name = CString::new(name).unwrap_or_default();
        // SAFETY: the handle is from `dlopen` and never closed, and the name is a C string.
        match unsafe { libc::dlsym(self.loaded.load(Acquire), name.as_ptr()) } as u64 {
            0 => Err("this version of the library lacks it".into()),
            address => Ok(address),
        }
    }
}

impl Stub {
    /// The function of the manifest's allocator that has this name, if the program's calls of it run locally.
    fn local_allocator(&self, name: Option<&String>) -> Option<Result<u64>> {
        let function = &self.manifest.functions[self.manifest.function(name?)?];
        function
            .runs_locally()
            .then(|| self.local.function(&function.name))
    }

    /// A copy of `given` bytes and a NUL, in a block that the program can free as the library's own. Null if there is no
    /// memory.
    pub(super) fn give(&self, bytes: &[u8]) -> Result<u64> {
        let local = self.local_allocator(self.manifest.allocator.as_ref().map(|it| &it.allocate));
        let allocate = local.unwrap_or(Ok(libc::malloc as *const () as u64))?;
        // SAFETY: either function takes a size, and returns null or a block of that size.
        let at = unsafe { At::new(call_with_words(allocate, &[bytes.len() as u64 + 2])) };
        if !at.is_null() {
            at.write(bytes);
            at.plus(bytes.len()).write(&[0, 0]);
        }
        Ok(at.address())
    }

    /// # Safety
    /// The block must be null, or one that the program has from the library's allocator and has given up.
    pub(super) unsafe fn take_back(&self, block: u64) {
        let local = self.local_allocator(self.manifest.allocator.as_ref().map(|it| &it.free));
        if let Ok(free) = local.unwrap_or(Ok(libc::free as *const () as u64)) {
            // SAFETY: by this function's contract. That allocator is the local copy's, or else `malloc`.
            unsafe { call_with_words(free, &[block]) };
        }
    }
}
