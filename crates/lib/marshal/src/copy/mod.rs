//! Copies a call's arguments from caller to callee, and its results back, by walking the manifest's types.
//!
//! Each side has a `Copier` for the call. The caller's runs `send_call` and then `receive_reply`, and the callee's runs
//! `receive_call` and then `send_reply`. The callee is the library, or the program in a callback. Pointers that are not
//! simply copied, such as handles and callbacks, are left to each side's implementation of `Side`.
//!
//! The receiver does not trust the message. A buffer's length never crosses by itself: the callee takes it from its own
//! copy of the arguments, so the length that it is told and the size of its buffer cannot disagree.

mod changes;
pub mod notes;

use louver_manifest::{
    Buffer, Count, Level, Life, Member, Number, Reference, Signature, Struct, Type,
};

use crate::frame::Values;
use crate::memory::{Arena, At, Scope, null};
use crate::wire::{MALFORMED, Put, Reader, Result, about};
use changes::Awaited;
pub use changes::{BLANK, NARROWEST_BLANK, changed_range, is_plain};

/// It keeps a caller's `tag` from being any name that the library uses itself.
const TAG_PREFIX: &[u8] = b"louver:";

/// What the program and the library do differently: how each sends and receives a `Reference`, which is a pointer that
/// has another value on each side.
pub trait Side<'m> {
    fn send(
        &mut self,
        ty: &'m Reference,
        value: u64,
        scope: Scope<'m>,
        to: &mut Vec<u8>,
    ) -> Result<()>;
    fn receive(&mut self, ty: &'m Reference, scope: Scope<'m>, from: &mut Reader) -> Result<u64>;
    /// Returns the address of a copy of `bytes` that outlives the call. Equal bytes share one.
    fn retain(&mut self, _bytes: &[u8]) -> Result<u64> {
        Err(MALFORMED.into())
    }
    /// Is told that the callback's copy at this address stands for that handle.
    fn alias(&mut self, _address: u64, _token: u64) {}
    /// Is told of each argument before its pointers are followed, so that a fault can be blamed on it.
    fn note(&mut self, _argument: &'m Member) {}
}

/// One call, as one side sees it.
pub struct Copier<'m, S> {
    pub side: S,
    arguments: Scope<'m>,
    argument: Option<&'m Member>,
    awaited: Vec<Awaited<'m>>,
    /// The start and size of each buffer of the call, where the reply may point into one. Both sides list them
    /// in the same order.
    spans: Option<Vec<(At, usize)>>,
    arena: Arena,
    is_reply: bool,
    is_callback: bool,
    /// This is a callback into a program that may mean harm, which must not see what the library's `out` buffers held.
    is_callee_hostile: bool,
}

impl<'m, S: Side<'m>> Copier<'m, S> {
    /// `base` is where this side has the arguments, laid out as the signature says.
    pub fn for_call(side: S, signature: &'m Signature, base: At) -> Self {
        Self {
            side,
            arguments: Scope {
                record: &signature.arguments,
                base,
            },
            argument: None,
            awaited: Vec::new(),
            spans: signature.returns_pointers.then(Vec::new),
            arena: Arena::default(),
            is_reply: false,
            is_callback: false,
            is_callee_hostile: false,
        }
    }

    pub fn for_callback(side: S, values: &Values<'m>, level: Level) -> Self {
        Self {
            is_callback: true,
            is_callee_hostile: level == Level::HostileCaller,
            ..Self::for_call(side, values.signature, values.arguments().base)
        }
    }

    fn turn_to(&mut self, argument: &'m Member) {
        self.argument = Some(argument);
        self.side.note(argument);
    }

    fn note_span(&mut self, at: At, size: usize) {
        if let Some(spans) = &mut self.spans {
            spans.push((at, size));
        }
    }

    /// Whether this is a member that only the callee fills, such as zlib's `msg`, on its way there.
    fn is_callees_to_fill(&self, ty: &Type) -> bool {
        match ty {
            _ if self.is_reply => false,
            Type::Reference(Reference::Loan(loan)) => {
                (loan.life == Life::Given) == self.is_callback
            }
            Type::Reference(Reference::Callback { .. }) => self.is_callback,
            _ => false,
        }
    }

    /// The limits of a number hold for what the library gets.
    fn is_for_library(&self) -> bool {
        self.is_reply == self.is_callback
    }

    pub fn send_call(&mut self, to: &mut Vec<u8>) -> Result<()> {
        self.arguments.members().try_for_each(|(member, at)| {
            self.turn_to(member);
            (self.send(&member.ty, at, self.arguments, to)).map_err(about(&member.name))
        })
    }

    pub fn send_reply(&mut self, result: Option<&'m Type>, at: At, to: &mut Vec<u8>) -> Result<()> {
        self.is_reply = true;
        for each in std::mem::take(&mut self.awaited) {
            self.send_changes(&each, to)
                .map_err(about(&each.argument.name))?;
        }
        result.map_or(Ok(()), |ty| self.send(ty, at, self.arguments, to))
    }

    fn send_many(
        &mut self,
        ty: &'m Type,
        at: At,
        count: usize,
        scope: Scope<'m>,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        if matches!(ty, Type::Number(number) if number.is_free()) {
            to.extend_from_slice(at.bytes(count * ty.size()));
            return Ok(());
        }
        (0..count).try_for_each(|index| self.send(ty, at.plus(index * ty.size()), scope, to))
    }

    fn send(&mut self, ty: &'m Type, at: At, scope: Scope<'m>, to: &mut Vec<u8>) -> Result<()> {
        match ty {
            _ if self.is_callees_to_fill(ty) => changes::send_old(ty, at, to),
            Type::Number(_) | Type::Array(..) => to.extend_from_slice(at.bytes(ty.size())),
            Type::Struct(definition) => self.send_struct(definition, at, to)?,
            Type::Kept(definition) => {
                to.push((at.word() != 0).into());
                if at.word() != 0 {
                    self.send_struct(definition, at.follow(), to)?;
                }
            }
            Type::Buffer(buffer) => self.send_buffer(buffer, at.follow(), scope, to)?,
            Type::Within(index) => {
                let start = self.arguments.member(*index).1.word();
                to.word(if at.word() == 0 {
                    u64::MAX
                } else {
                    at.word().wrapping_sub(start)
                });
            }
            Type::Reference(reference) => self.side.send(reference, at.word(), scope, to)?,
        }
        Ok(())
    }

    /// A struct crosses member by member, so that whatever is in its padding stays behind.
    fn send_struct(&mut self, definition: &'m Struct, at: At, to: &mut Vec<u8>) -> Result<()> {
        let mut variants = (definition.variants.iter()).map(|record| Scope { record, base: at });
        let index = variants.position(|each| each.misfit().is_none());
        let index = index.unwrap_or(definition.variants.len() - 1);
        let record = &definition.variants[index];
        let scope = Scope { record, base: at };
        if let Some(problem) = scope.misfit().filter(|_| !self.is_reply) {
            return Err(problem.to_string());
        }
        to.extend((definition.variants.len() > 1).then_some(index as u8));
        (scope.members()).try_for_each(|(member, at)| {
            self.send(&member.ty, at, scope, to)
                .map_err(about(&member.name))
        })
    }

    fn send_buffer(
        &mut self,
        buffer: &'m Buffer,
        at: At,
        scope: Scope<'m>,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        to.extend(buffer.may_be_null().then_some(u8::from(!at.is_null())));
        if at.is_null() {
            return null(buffer.may_be_null()).map(drop);
        }
        let count = scope.count(buffer, at)?;
        match (&buffer.count, &buffer.sent) {
            (Count::Terminated, _) => to.run(at.bytes(count * buffer.element_size())),
            (_, Some(element)) => self.send_many(element, at, count, scope, to)?,
            (_, None) => self.send_old_contents(buffer, at, count, to),
        }
        if let Some(alias) = &buffer.alias {
            self.side.send(alias, at.address(), scope, to)?;
        }
        self.note_span(at, count * buffer.element_size());
        self.await_buffer(buffer, scope, at, count, None);
        Ok(())
    }

    pub fn receive_call(&mut self, from: &mut Reader) -> Result<()> {
        self.arguments.members().try_for_each(|(member, at)| {
            self.turn_to(member);
            (self.receive(&member.ty, at, self.arguments, from)).map_err(about(&member.name))
        })
    }

    pub fn receive_reply(
        &mut self,
        result: Option<&'m Type>,
        at: At,
        from: &mut Reader,
    ) -> Result<()> {
        self.is_reply = true;
        for each in std::mem::take(&mut self.awaited) {
            self.turn_to(each.argument);
            self.receive_changes(&each, from)
                .map_err(about(&each.argument.name))?;
        }
        result.map_or(Ok(()), |ty| self.receive(ty, at, self.arguments, from))
    }

    fn receive_many(
        &mut self,
        ty: &'m Type,
        at: At,
        count: usize,
        scope: Scope<'m>,
        from: &mut Reader,
    ) -> Result<()> {
        if matches!(ty, Type::Number(number) if number.is_free()) {
            at.write(from.bytes(count * ty.size())?);
            return Ok(());
        }
        (0..count).try_for_each(|index| self.receive(ty, at.plus(index * ty.size()), scope, from))
    }

    fn receive(&mut self, ty: &'m Type, at: At, scope: Scope<'m>, from: &mut Reader) -> Result<()> {
        match ty {
            _ if self.is_callees_to_fill(ty) => changes::receive_old(ty, at, from)?,
            Type::Number(number) if self.is_for_library() && !number.is_free() => {
                at.write(from.bytes(number.size)?);
                limit(number, at, scope)?;
            }
            Type::Number(_) | Type::Array(..) => at.write(from.bytes(ty.size())?),
            Type::Struct(definition) => self.receive_struct(definition, at, from)?,
            Type::Kept(_) if !from.flag()? => at.set_word(0),
            Type::Kept(definition) => {
                let size = definition.variants[0].size;
                let copy = self.arena.allocate(size)?;
                self.receive_struct(definition, copy, from)?;
                at.set_word(self.side.retain(copy.bytes(size))?);
            }
            Type::Buffer(buffer) => at.set_word(self.receive_buffer(buffer, scope, from)?),
            Type::Within(index) => at.set_word(self.within(*index, from.word()?)?),
            Type::Reference(reference) => at.set_word(self.side.receive(reference, scope, from)?),
        }
        Ok(())
    }

    fn receive_struct(&mut self, definition: &'m Struct, at: At, from: &mut Reader) -> Result<()> {
        let record = match &definition.variants[..] {
            [only] => only,
            all => from.choice(all)?,
        };
        let scope = Scope { record, base: at };
        (scope.members()).try_for_each(|(member, at)| {
            self.receive(&member.ty, at, scope, from)
                .map_err(about(&member.name))
        })
    }

    fn receive_buffer(
        &mut self,
        buffer: &'m Buffer,
        scope: Scope<'m>,
        from: &mut Reader,
    ) -> Result<u64> {
        if buffer.may_be_null() && !from.flag()? {
            if buffer.is_needed {
                return self.arena.allocate(buffer.element_size()).map(At::address);
            }
            let is_empty =
                matches!(&buffer.count, Count::Of(amount) if scope.amount(amount) == Ok(0));
            return null(buffer.is_nullable || is_empty);
        }
        if matches!(buffer.count, Count::Terminated) {
            let text = from.run()?;
            if let Some(start) = buffer.start.as_ref().filter(|it| !it.allows(text)) {
                let must = if start.is_excluded {
                    "must not"
                } else {
                    "must"
                };
                return Err(format!("it {must} start with {}", start.words.join(" ")));
            }
            if buffer.is_tag {
                return self.side.retain(&[TAG_PREFIX, text].concat());
            }
            // A wide string ends, even if its length is odd.
            let at = self.arena.allocate(text.len() + 2)?;
            at.write(text);
            self.note_span(at, text.len());
            return Ok(at.address());
        }
        let count = scope.count(buffer, scope.base)?;
        let size = count * buffer.element_size();
        let at = self.arena.allocate(size)?;
        match &buffer.sent {
            Some(element) => self.receive_many(element, at, count, scope, from)?,
            None => self.receive_old_contents(buffer, at, count, from)?,
        }
        if buffer.alias.is_some() {
            self.side.alias(at.address(), from.word()?);
        }
        self.note_span(at, size);
        if buffer.is_retained {
            return self.side.retain(at.bytes(size));
        }
        let before = self.baseline(buffer, at, size);
        self.await_buffer(buffer, scope, at, count, before);
        Ok(at.address())
    }

    fn within(&self, index: usize, offset: u64) -> Result<u64> {
        let (member, at) = self.arguments.member(index);
        let start = at.follow();
        Ok(match &member.ty {
            Type::Buffer(buffer)
                if !start.is_null()
                    && offset
                        <= (self.arguments.count(buffer, start)? * buffer.element_size())
                            as u64 =>
            {
                start.address() + offset
            }
            _ => 0,
        })
    }
}

fn limit(number: &Number, at: At, scope: Scope) -> Result<()> {
    let value = at.number(number);
    if !number.allows(value) {
        return Err(format!("the manifest does not allow {value:#x}"));
    }
    let value = number
        .forced
        .as_ref()
        .map_or(Ok(value & !number.cleared), |it| scope.amount(it))?;
    at.write(&value.to_le_bytes()[..number.size]);
    Ok(())
}
