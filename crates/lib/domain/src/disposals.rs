//! Buffers that a library keeps until it calls a destructor of its caller's, as SQLite does with the text of a
//! parameter. The library gets a copy that lasts, and `dispose` for a destructor. That frees the copy, and calls the
//! caller's own destructor with the caller's own pointer.

use louver_manifest::Type;
use louver_marshal::frame::call_with_words;
use louver_marshal::memory::{At, Scope};
use louver_marshal::wire::{MALFORMED, Reader, Result};

use crate::callback;
use crate::instance::{Instance, instance};

pub struct Disposal {
    _copy: Box<[u128]>,
    thunk: u64,
    callers_pointer: u64,
}

extern "C" fn dispose(address: u64) {
    let disposal = instance().and_then(|it| it.lock().disposals.remove(&address));
    if let Some(Disposal {
        thunk,
        callers_pointer,
        ..
    }) = disposal
    {
        // SAFETY: the thunk is that of a callback whose one argument is a word, as the manifest's parser has checked.
        unsafe { call_with_words(thunk, &[callers_pointer]) };
    }
}

/// Replaces the copy that the argument `buffer` points to with one that lasts. Returns the destructor for the library,
/// and the new copy's address, which is 0 if the buffer is null.
pub fn receive(
    instance: &Instance,
    (kind, buffer): (usize, usize),
    arguments: Scope,
    from: &mut Reader,
) -> Result<(u64, u64)> {
    let (number, callers_pointer) = (from.word()?, from.word()?);
    let (member, at) = arguments.member(buffer);
    let (Type::Buffer(buffer), 1..) = (&member.ty, number) else {
        return Err(MALFORMED.into());
    };
    let thunk = callback::address(instance, kind, number)?;
    if at.word() != 0 {
        let bytes = at
            .follow()
            .bytes(arguments.count(buffer, at.follow())? * buffer.element_size());
        // It ends in a NUL of any width.
        let mut copy: Box<[u128]> = vec![0; bytes.len() / 16 + 2].into();
        at.set_word(copy.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: the copy has room for the bytes, and does not move while its box is in the table.
        unsafe { At::new(at.word()) }.write(bytes);
        let disposal = Disposal {
            _copy: copy,
            thunk,
            callers_pointer,
        };
        instance.lock().disposals.insert(at.word(), disposal);
    }
    Ok(((dispose as *const ()).expose_provenance() as u64, at.word()))
}
