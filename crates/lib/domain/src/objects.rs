//! *Objects*: blocks that a callback allocates and the library then takes for its own, such as a virtual table of
//! SQLite's. The library gets a *stand-in* with the members that the manifest lists. The caller's address lies just
//! before it, and is only ever handed back. So only the library says which stand-in a callback is about.

use louver_manifest::{Action, Manifest, Reference, Type};
use louver_marshal::memory::At;
use louver_marshal::wire::{Put, Result};

/// The room for the caller's address, which keeps the stand-in aligned.
const HEAD: usize = 16;

/// A stand-in that a callback has been given.
pub struct Passed {
    kind: usize,
    at: At,
    /// If the callback frees it: whether it does so only if it returns 0.
    is_freed: Option<bool>,
}

pub fn make(manifest: &Manifest, kind: usize, callers_address: u64) -> Result<u64> {
    if callers_address == 0 {
        return Ok(0);
    }
    // SAFETY: `calloc` takes any size, and the block is written only if it is not null.
    let block = unsafe { At::new(libc::calloc(HEAD + manifest.objects[kind].size, 1) as u64) };
    if block.is_null() {
        return Err("the library is out of memory".into());
    }
    block.set_word(callers_address);
    Ok(block.plus(HEAD).address())
}

/// Sends the caller's address of the object, and then of each that it points to. Adds them to `passed` in that order.
pub fn send(
    manifest: &Manifest,
    (kind, action): (usize, &Action),
    at: At,
    passed: &mut Vec<Passed>,
    to: &mut Vec<u8>,
) {
    if at.is_null() {
        return to.word(0);
    }
    to.word(at.plus(HEAD.wrapping_neg()).word());
    let is_freed = match action {
        Action::Frees { only_if_ok } => Some(*only_if_ok),
        _ => None,
    };
    passed.push(Passed { kind, at, is_freed });
    for member in &manifest.objects[kind].members {
        if let Type::Reference(Reference::Object { kind, action }) = &member.ty {
            send(
                manifest,
                (*kind, action),
                at.plus(member.offset).follow(),
                passed,
                to,
            );
        }
    }
}

impl Passed {
    /// Where the stand-in has the strings that its caller may have given meanwhile.
    pub fn texts(&self, manifest: &Manifest) -> Vec<At> {
        let members = manifest.objects[self.kind]
            .members
            .iter()
            .filter(|_| self.is_freed.is_none());
        let texts = members.filter(|it| matches!(it.ty, Type::Reference(Reference::Loan(_))));
        texts.map(|member| self.at.plus(member.offset)).collect()
    }

    /// Frees the stand-in, if the callback has freed its object.
    pub fn end(self, is_ok: bool) {
        if self.is_freed.is_some_and(|only_if_ok| is_ok || !only_if_ok) {
            // SAFETY: the block is from `make`, and the manifest says that the library is done with it now.
            unsafe { libc::free(self.at.plus(HEAD.wrapping_neg()).address() as *mut _) };
        }
    }
}
