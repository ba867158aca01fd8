//! Lets a `Copier` finish a call whose arguments compiled code has copied. That code handles only the usual replies.
//! For any other, it leaves a chain of `Note`s on its stack, one for each buffer, which say what a `Copier` would have
//! recorded.

use louver_manifest::{Buffer, Member};

use super::{Copier, Side};
use crate::memory::At;

/// A buffer in a signature, and the argument that leads to it.
pub struct Site<'m> {
    pub argument: &'m Member,
    pub buffer: &'m Buffer,
}

#[repr(C)]
pub struct Note<'m> {
    pub previous: Option<&'m Note<'m>>,
    pub site: &'m Site<'m>,
    pub at: At,
    pub count: usize,
    /// On the callee's side, a copy of the buffer as the call began. Otherwise it is null.
    pub before: At,
}

impl<'m, S: Side<'m>> Copier<'m, S> {
    /// Takes the place of `send_call` or `receive_call`.
    pub fn take_notes(&mut self, last: Option<&'m Note<'m>>) {
        for note in Vec::from_iter(std::iter::successors(last, |it| it.previous))
            .into_iter()
            .rev()
        {
            let Site { argument, buffer } = *note.site;
            let size = note.count * buffer.element_size();
            let before = (!note.before.is_null()).then(|| note.before.bytes(size).into());
            self.argument = Some(argument);
            self.note_span(note.at, size);
            // Only a type among the arguments themselves can refer to a member beside its buffer.
            self.await_buffer(buffer, self.arguments, note.at, note.count, before);
        }
    }
}
