//! The part of `Copier` that brings back what a callee has changed in its copies of the caller's buffers, and nothing
//! else.
//!
//! The callee's copy of an `out` buffer starts as the caller's buffer is, and is compared with that afterwards. So
//! bytes that the callee does not write stay as they were, as a caller expects after a call that fails. The exception
//! is a callback into a program that may be hostile, which must not see what the library's buffer held: see `baseline`.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};

use louver_manifest::{Buffer, Count, Member, Reference, Type};

use super::{Copier, Side};
use crate::differences;
use crate::memory::{At, Scope};
use crate::wire::{MALFORMED, Put, Reader, Result, about};

/// Stands in an `out` buffer for a value of the caller's that the callee must not have: a pointer, or the length
/// of a loan. It is no address and no length, so whatever the callee writes there, even zero, differs from it.
pub const BLANK: [u8; 8] = [0xa5; 8];
/// `BLANK`'s first bytes are a length that a narrower number could really have, and would lend what follows a loan. So
/// 1 stands in there.
pub const NARROWEST_BLANK: usize = 4;
/// In place of a buffer's number, for a pointer that the callee has cleared.
const NULL_SPAN: u64 = u64::MAX;

/// A buffer that the reply fills. Both sides list them in the same order.
pub(super) struct Awaited<'m> {
    pub argument: &'m Member,
    buffer: &'m Buffer,
    element: &'m Type,
    scope: Scope<'m>,
    at: At,
    count: usize,
    /// On the callee's side, its copy as the call began. It is None there if the copy has started as zeros, against
    /// which no change shows.
    before: Option<Cow<'m, [u8]>>,
}

/// Whether an array of these crosses as its bytes.
pub fn is_plain(ty: &Type) -> bool {
    matches!(ty, Type::Number(number) if number.is_free() && !number.measures_loan && !number.is_const)
}

/// Sends what the caller has in one element of an `out` buffer. Of a pointer or a loan's length, which the callee must
/// not have, it sends only whether that is zero.
pub(super) fn send_old(ty: &Type, at: At, to: &mut Vec<u8>) {
    match ty {
        Type::Struct(definition) => (definition.variants[0].members.iter())
            .for_each(|member| send_old(&member.ty, at.plus(member.offset), to)),
        Type::Array(..) => to.extend_from_slice(at.bytes(ty.size())),
        Type::Number(number) if !number.measures_loan => to.extend_from_slice(at.bytes(ty.size())),
        _ => to.push(at.bytes(ty.size()).iter().any(|byte| *byte != 0).into()),
    }
}

pub(super) fn receive_old(ty: &Type, at: At, from: &mut Reader) -> Result<()> {
    match ty {
        Type::Struct(definition) => (definition.variants[0].members.iter())
            .try_for_each(|member| receive_old(&member.ty, at.plus(member.offset), from))?,
        Type::Array(..) => at.write(from.bytes(ty.size())?),
        Type::Number(number) if !number.measures_loan => at.write(from.bytes(ty.size())?),
        _ if !from.flag()? => {}
        _ if ty.size() < NARROWEST_BLANK => at.write(&[1]),
        _ => at.write(&BLANK[..ty.size()]),
    }
    Ok(())
}

fn has_changed(ty: &Type, before: &[u8], now: &[u8]) -> bool {
    match ty {
        Type::Number(_) | Type::Array(..) => before != now,
        // The callee may have copied a blank from one struct to another.
        _ => before != now && now != BLANK,
    }
}

/// The range of bytes from the first element that differs to the last.
pub fn changed_range(before: &[u8], now: &[u8], element_size: usize) -> std::ops::Range<usize> {
    let Some(end) = differences::last(before, now).map(|at| at + 1) else {
        return 0..0;
    };
    let start = differences::first(&before[..end], &now[..end]).unwrap_or(0);
    start - start % element_size..end.next_multiple_of(element_size)
}

impl<'m, S: Side<'m>> Copier<'m, S> {
    /// Whether the callee's copy starts as the caller's buffer is.
    pub(super) fn shows_contents(&self, buffer: &Buffer) -> bool {
        buffer.sent.is_some() || !self.is_callee_hostile
    }

    /// The type of the elements that come back, if the callee's copy starts with the caller's.
    fn shown_element<'b>(&self, buffer: &'b Buffer) -> Option<&'b Type> {
        (buffer.returned.as_ref()).filter(|_| self.shows_contents(buffer))
    }

    /// Returns the callee's copy as its call begins, if changes will show against that. A hostile callee gets zeros,
    /// which do not tell a write of zero from none. So a lone number that is wide enough starts as a random one.
    pub(super) fn baseline(&self, buffer: &Buffer, at: At, size: usize) -> Option<Cow<'m, [u8]>> {
        let element = buffer.returned.as_ref()?;
        if !self.shows_contents(buffer) {
            if !is_plain(element) || size != element.size() || size < NARROWEST_BLANK {
                return None;
            }
            at.write(&RandomState::new().hash_one(()).to_le_bytes()[..size]);
        }
        Some(at.bytes(size).to_vec().into())
    }

    pub(super) fn send_old_contents(
        &self,
        buffer: &Buffer,
        at: At,
        count: usize,
        to: &mut Vec<u8>,
    ) {
        match self.shown_element(buffer) {
            Some(ty) if is_plain(ty) => to.extend_from_slice(at.bytes(count * ty.size())),
            Some(ty) => (0..count).for_each(|index| send_old(ty, at.plus(index * ty.size()), to)),
            None => {}
        }
    }

    pub(super) fn receive_old_contents(
        &self,
        buffer: &Buffer,
        at: At,
        count: usize,
        from: &mut Reader,
    ) -> Result<()> {
        match self.shown_element(buffer) {
            Some(ty) if is_plain(ty) => from.bytes(count * ty.size()).map(|bytes| at.write(bytes)),
            Some(ty) => {
                (0..count).try_for_each(|index| receive_old(ty, at.plus(index * ty.size()), from))
            }
            None => Ok(()),
        }
    }

    pub(super) fn await_buffer(
        &mut self,
        buffer: &'m Buffer,
        scope: Scope<'m>,
        at: At,
        count: usize,
        before: Option<Cow<'m, [u8]>>,
    ) {
        if let Some((argument, element)) = self.argument.zip(buffer.returned.as_ref()) {
            self.awaited.push(Awaited {
                argument,
                buffer,
                element,
                scope,
                at,
                count,
                before,
            });
        }
    }

    pub(super) fn send_changes(&mut self, awaited: &Awaited<'m>, to: &mut Vec<u8>) -> Result<()> {
        let Awaited {
            buffer,
            element,
            scope,
            at,
            count,
            ..
        } = *awaited;
        let (size, before) = (element.size(), awaited.before.as_deref());
        let range = match (before, &buffer.count) {
            (Some(before), _) if is_plain(element) => {
                changed_range(before, at.bytes(count * size), size)
            }
            // With nothing to compare, only a length that the callee has lowered says how much it wrote.
            (None, Count::Of(_)) => 0..scope.count(buffer, at).unwrap_or(0).min(count) * size,
            _ => 0..count * size,
        };
        to.word((range.start / size) as u64);
        to.word((range.len() / size) as u64);
        if is_plain(element) {
            to.extend_from_slice(at.plus(range.start).bytes(range.len()));
            return Ok(());
        }
        range.step_by(size).try_for_each(|offset| {
            self.send_change(
                element,
                at.plus(offset),
                before.map(|it| &it[offset..]),
                scope,
                to,
            )
        })
    }

    pub(super) fn receive_changes(
        &mut self,
        awaited: &Awaited<'m>,
        from: &mut Reader,
    ) -> Result<()> {
        let Awaited { element, scope, .. } = *awaited;
        let (first, count) = (from.word()? as usize, from.word()? as usize);
        if first.saturating_add(count) > awaited.count {
            return Err(MALFORMED.into());
        }
        let at = awaited.at.plus(first * element.size());
        if is_plain(element) {
            return from
                .bytes(count * element.size())
                .map(|bytes| at.write(bytes));
        }
        (0..count).try_for_each(|index| {
            self.receive_change(element, at.plus(index * element.size()), scope, from)
        })
    }

    fn never_comes_back(&self, ty: &Type) -> bool {
        match ty {
            Type::Reference(Reference::Callback { .. }) => !self.is_callback,
            Type::Number(number) => number.is_const,
            _ => false,
        }
    }

    fn send_change(
        &mut self,
        ty: &'m Type,
        at: At,
        before: Option<&[u8]>,
        scope: Scope<'m>,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        match ty {
            // The manifest's parser sees to it that the first variant describes a struct that comes back.
            Type::Struct(definition) => {
                let scope = Scope {
                    record: &definition.variants[0],
                    base: at,
                };
                scope.members().try_for_each(|(member, at)| {
                    let before = before.map(|it| &it[member.offset..]);
                    self.send_change(&member.ty, at, before, scope, to)
                        .map_err(about(&member.name))
                })
            }
            _ if self.never_comes_back(ty) => Ok(()),
            _ => {
                let is_changed =
                    before.is_none_or(|it| has_changed(ty, &it[..ty.size()], at.bytes(ty.size())));
                to.push(is_changed.into());
                match ty {
                    _ if !is_changed => Ok(()),
                    Type::Buffer(_) => self.send_moved(at.word(), to),
                    _ => self.send(ty, at, scope, to),
                }
            }
        }
    }

    fn receive_change(
        &mut self,
        ty: &'m Type,
        at: At,
        scope: Scope<'m>,
        from: &mut Reader,
    ) -> Result<()> {
        match ty {
            Type::Struct(definition) => {
                let scope = Scope {
                    record: &definition.variants[0],
                    base: at,
                };
                scope.members().try_for_each(|(member, at)| {
                    self.receive_change(&member.ty, at, scope, from)
                        .map_err(about(&member.name))
                })
            }
            _ if self.never_comes_back(ty) => Ok(()),
            Type::Number(number) if self.is_callback && number.forced.is_some() => {
                if from.flag()? {
                    from.bytes(number.size)?;
                }
                super::limit(number, at, scope)
            }
            _ if !from.flag()? => Ok(()),
            Type::Buffer(_) => self.receive_moved(at, from),
            _ => self.receive(ty, at, scope, from),
        }
    }

    /// A pointer that the callee has moved crosses as a buffer of the call, and an offset in that.
    fn send_moved(&self, address: u64, to: &mut Vec<u8>) -> Result<()> {
        let mut spans = self.spans.iter().flatten().zip(0..);
        let place = spans.find_map(|((start, size), number)| {
            let offset = address.wrapping_sub(start.address());
            (offset <= *size as u64).then_some([number, offset])
        });
        let place = place.or((address == 0).then_some([NULL_SPAN, 0]));
        place
            .ok_or("it now points outside the call's buffers")?
            .into_iter()
            .for_each(|word| to.word(word));
        Ok(())
    }

    fn receive_moved(&self, at: At, from: &mut Reader) -> Result<()> {
        let (number, offset) = (from.word()?, from.word()? as usize);
        let span = self.spans.as_ref().and_then(|all| all.get(number as usize));
        match span {
            // The callee could leave the length beside the pointer as it was, and so stretch the buffer.
            _ if self.is_callee_hostile => {
                return Err("a caller that may mean harm cannot move this pointer".into());
            }
            None if number == NULL_SPAN => at.set_word(0),
            Some((start, size)) if offset <= *size => at.set_word(start.plus(offset).address()),
            _ => return Err("it now points outside its buffer".into()),
        }
        Ok(())
    }
}

#[test]
fn a_change_comes_back_in_whole_elements() {
    let before = [7; 1000];
    let range_of = |changed: &[usize], size| {
        let mut now = before;
        changed.iter().for_each(|at| now[*at] = 0);
        changed_range(&before, &now, size)
    };
    assert_eq!(range_of(&[], 4), 0..0);
    assert_eq!(range_of(&[255, 256], 1), 255..257);
    assert_eq!(range_of(&[5, 993], 8), 0..1000);
}
