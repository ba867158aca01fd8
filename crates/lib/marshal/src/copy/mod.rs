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
    Amount, Buffer, Count, Level, Life, Member, Number, Reference, Signature, Type,
};

use crate::frame::Values;
use crate::memory::{Arena, At, Scope, null};
use crate::wire::{MALFORMED, Put, Reader, Result, about};
use changes::Awaited;
pub use changes::{BLANK, NARROWEST_BLANK, changed_range, is_plain};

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
    /// Returns the address of a copy of `bytes` that outlives the call. Only the library's side makes one.
    fn retain(&mut self, _bytes: &[u8]) -> Result<u64> {
        Err(MALFORMED.into())
    }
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
            is_callee_hostile: false,
        }
    }

    pub fn for_callback(side: S, values: &Values<'m>, level: Level) -> Self {
        Self {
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

    /// Whether this is a stream's member that only the library fills, such as zlib's `msg`, on its way to the library.
    fn is_callees_to_fill(&self, ty: &Type) -> bool {
        !self.is_reply
            && matches!(ty, Type::Reference(Reference::Loan(loan)) if loan.life != Life::Given)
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
            // A struct crosses member by member, so that whatever is in its padding stays behind.
            Type::Struct(definition) => {
                let mut variants =
                    (definition.variants.iter()).map(|record| Scope { record, base: at });
                let index = variants.position(|each| each.misfit().is_none());
                let index = index.unwrap_or(definition.variants.len() - 1);
                let record = &definition.variants[index];
                let scope = Scope { record, base: at };
                if let Some(problem) = scope.misfit().filter(|_| !self.is_reply) {
                    return Err(problem.to_string());
                }
                to.extend((definition.variants.len() > 1).then_some(index as u8));
                for (member, at) in scope.members() {
                    (self.send(&member.ty, at, scope, to)).map_err(about(&member.name))?;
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
            (Count::Terminated, _) => to.run(at.bytes(count)),
            (_, Some(element)) => self.send_many(element, at, count, scope, to)?,
            (_, None) => self.send_old_contents(buffer, at, count, to),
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
            Type::Number(number) if !self.is_reply && !number.is_free() => {
                at.write(from.bytes(number.size)?);
                limit(number, at, scope)?;
            }
            Type::Number(_) | Type::Array(..) => at.write(from.bytes(ty.size())?),
            Type::Struct(definition) => {
                let record = match &definition.variants[..] {
                    [only] => only,
                    all => from.choice(all)?,
                };
                let scope = Scope { record, base: at };
                for (member, at) in scope.members() {
                    (self.receive(&member.ty, at, scope, from)).map_err(about(&member.name))?;
                }
            }
            Type::Buffer(buffer) => at.set_word(self.receive_buffer(buffer, scope, from)?),
            Type::Within(index) => at.set_word(self.within(*index, from.word()?)?),
            Type::Reference(reference) => at.set_word(self.side.receive(reference, scope, from)?),
        }
        Ok(())
    }

    fn receive_buffer(
        &mut self,
        buffer: &'m Buffer,
        scope: Scope<'m>,
        from: &mut Reader,
    ) -> Result<u64> {
        if buffer.may_be_null() && !from.flag()? {
            let is_empty =
                matches!(&buffer.count, Count::Of(amount) if scope.amount(amount) == Ok(0));
            return null(buffer.is_nullable || is_empty);
        }
        if matches!(buffer.count, Count::Terminated) {
            let text = from.run()?;
            let at = self.arena.allocate(text.len())?;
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
    if let Some(forced @ (Amount::Fixed(_) | Amount::Member(_))) = &number.forced {
        at.write(&scope.amount(forced)?.to_le_bytes()[..number.size]);
    }
    Ok(())
}
