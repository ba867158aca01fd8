//! What a stub tells the runtime. A *stub* is the shared object that the program loads in place of a protected library.
//! Each of its functions is a *gate*: a few instructions that jump to `liblouver_runtime.so`.
//!
//! The launcher writes a `StubHeader` and `StubSettings` into each stub. From them the runtime learns where the gates
//! are, what the manifest says, and where the real library is.

use std::sync::atomic::AtomicPtr;

use louver_marshal::memory::At;
use louver_marshal::wire::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Permits;
use crate::control::Address;

/// Each of a stub's exports has a gate of this size, which jumps to the runtime with its own number
/// in R11 and the address of the header in RAX.
pub const GATE_SIZE: usize = 16;
/// The symbol of an export that the manifest declares is a jump of this size, through its word among the *targets*.
/// That leads to its gate, until the runtime has compiled code for it. Such exports come first.
pub const JUMP_SIZE: usize = 8;
/// The number of the gate that the loader calls as it loads the stub.
pub const LOAD_GATE: u32 = u32::MAX;

/// In a stub's writable data. Its offsets count from itself.
#[repr(C)]
pub struct StubHeader {
    /// Where the gates jump. The loader fills it in.
    pub entry: u64,
    pub state: AtomicPtr<()>,
    pub gates: i64,
    pub jumps: i64,
    pub targets: i64,
    /// `StubSettings`, or the orders of a watcher, as JSON.
    pub settings: i64,
    pub settings_size: u64,
    /// The real library's file, if the manifest runs any of it in the caller.
    pub image: i64,
    pub image_size: u64,
    /// The address of each of the manifest's variables, which the loader may have moved into the program.
    pub variables: i64,
}

impl StubHeader {
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T> {
        let base = std::ptr::from_ref(self).expose_provenance() as u64;
        // SAFETY: `settings_size` bytes must be readable there. The only headers are those that the launcher writes
        // into stubs, with the offset and size of the settings in the same file, which is mapped while `self` is.
        let text = unsafe { At::new(base.wrapping_add_signed(self.settings)) };
        serde_json::from_slice(text.bytes(self.settings_size as usize))
            .map_err(|error| error.to_string())
    }
}

#[derive(Serialize, Deserialize)]
pub struct StubSettings {
    pub name: String,
    pub manifest: String,
    /// In the order of their gates.
    pub exports: Vec<String>,
    /// Those of them that the manifest lacks.
    pub undeclared: Vec<String>,
    pub place: Place,
    /// The library's place among those of the launch.
    pub index: usize,
    pub library_count: usize,
    pub permits: Permits,
}

/// Where a library is.
#[derive(Serialize, Deserialize)]
pub enum Place {
    Process(Address),
    /// In this domain of the caller's own process.
    Keyed(usize),
}
