//! Reads and writes this side's own memory, the program's or the library's, as a manifest's types describe it.
//!
//! `At` is a raw address, `Scope` is a struct or a list of arguments at such an address, and `Arena` owns the callee's
//! copies of a call's buffers. Only making an `At` is `unsafe`. Its methods check nothing, so the code that calls them
//! must keep to the types and lengths that the manifest gives.

use std::ffi::CStr;
use std::{fmt, ptr, slice};

use louver_manifest::{Amount, Buffer, Count, Member, Number, Record, Reference, Type};

use crate::board::mark_of;
use crate::wire::{MAX_BYTES, Result, TOO_LARGE};

/// An address in this process, of whatever the type at hand says.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct At(usize);

impl At {
    /// # Safety
    /// `address` must be valid for every read and write that is made through the result, through an `At` that `plus`
    /// derives from it, or through a pointer that `follow` reads from it, for as long as any of those is used. It may
    /// be null only if nothing is accessed through it. All the methods rely on this, and check nothing.
    pub unsafe fn new(address: u64) -> Self {
        Self(address as usize)
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn plus(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    fn raw(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn bytes<'a>(self, count: usize) -> &'a [u8] {
        if count == 0 {
            return &[];
        }
        // SAFETY: `count` bytes must be readable here, which `new`'s contract promises. Nothing bounds the slice's
        // lifetime, so callers must be done with it before the memory is changed or freed.
        unsafe { slice::from_raw_parts(self.raw(), count) }
    }

    pub fn string<'a>(self) -> &'a [u8] {
        // SAFETY: the bytes up to a NUL must be readable here, which `new`'s contract promises. Nothing bounds the
        // slice's lifetime, so callers must be done with it before the memory is changed or freed.
        unsafe { CStr::from_ptr(self.raw().cast()) }.to_bytes()
    }

    /// The bytes before the first pair of zeros that starts a character.
    pub fn wide_string<'a>(self) -> &'a [u8] {
        let end = (0..)
            .step_by(2)
            .find(|at| self.plus(*at).bytes(2) == [0, 0]);
        self.bytes(end.unwrap_or(0))
    }

    pub fn write(self, bytes: &[u8]) {
        // SAFETY: `bytes.len()` bytes must be writable here, which `new`'s contract promises. `copy` allows the two
        // ranges to overlap.
        unsafe { ptr::copy(bytes.as_ptr(), self.raw(), bytes.len()) }
    }

    pub fn clear(self, count: usize) {
        // SAFETY: `count` bytes must be writable here, which `new`'s contract promises.
        unsafe { self.raw().write_bytes(0, count) }
    }

    pub fn word(self) -> u64 {
        // SAFETY: eight bytes must be readable here, which `new`'s contract promises. The read needs no alignment.
        unsafe { self.raw().cast::<u64>().read_unaligned() }
    }

    pub fn set_word(self, value: u64) {
        self.write(&value.to_le_bytes());
    }

    pub fn follow(self) -> Self {
        Self(self.word() as usize)
    }

    pub fn number(self, number: &Number) -> i64 {
        let bytes = self.bytes(number.size).iter().rev();
        number.of(bytes.fold(0, |word, byte| word << 8 | u64::from(*byte)))
    }
}

pub struct Misfit<'m>(&'m str, i64);

impl fmt::Display for Misfit<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self(name, value) = self;
        write!(out, "`{name}`: the manifest does not allow {value:#x}")
    }
}

/// A struct, or the arguments of a call, in memory. A length that names another member is looked up in it.
#[derive(Clone, Copy)]
pub struct Scope<'m> {
    pub record: &'m Record,
    pub base: At,
}

impl<'m> Scope<'m> {
    pub fn member(self, index: usize) -> (&'m Member, At) {
        let member = &self.record.members[index];
        (member, self.base.plus(member.offset))
    }

    pub fn members(self) -> impl Iterator<Item = (&'m Member, At)> {
        (self.record.order.iter()).map(move |index| self.member(*index))
    }

    /// The first member that is a number with a value that the manifest does not allow.
    pub fn misfit(self) -> Option<Misfit<'m>> {
        self.members().find_map(|(member, at)| match &member.ty {
            Type::Number(number) if !number.is_free() && !number.allows(at.number(number)) => {
                Some(Misfit(&member.name, at.number(number)))
            }
            _ => None,
        })
    }

    /// The number that a member is, or points to.
    fn length_in(self, index: usize) -> Result<(&'m Number, At)> {
        let (member, at) = self.member(index);
        let (ty, at) = match &member.ty {
            Type::Buffer(buffer) => (
                buffer.returned.as_ref().or(buffer.sent.as_ref()),
                at.follow(),
            ),
            ty => (Some(ty), at),
        };
        match ty {
            Some(Type::Number(number)) if !at.is_null() => Ok((number, at)),
            _ => Err(format!("its length, `{}`, is missing", member.name)),
        }
    }

    pub fn amount(self, amount: &Amount) -> Result<i64> {
        match amount {
            Amount::Fixed(value) => Ok(*value),
            Amount::Member(index) => self.length_in(*index).map(|(number, at)| at.number(number)),
            Amount::Call(..) => Err("only the library knows its length".into()),
            Amount::Formula(formula) => {
                let first = self.amount(&Amount::Member(formula.member))?;
                let times = formula.times.as_ref().map_or(Ok(1), |it| self.amount(it))?;
                let sum = first.checked_add(formula.plus.into());
                let sum = sum.filter(|sum| first >= 0 && *sum >= 0 && times >= 0);
                let (product, over) = (
                    sum.and_then(|it| it.checked_mul(times)),
                    i64::from(formula.over),
                );
                (product.filter(|it| it % over == 0).map(|it| it / over)).ok_or_else(|| {
                    let name = &self.member(formula.member).0.name;
                    format!("it has no length where `{name}` is {first}")
                })
            }
        }
    }

    /// Whether a handle among them is some other pointer than a token.
    pub fn has_foreign_handle(self) -> bool {
        self.members().any(|(member, at)| {
            matches!(member.ty, Type::Reference(Reference::Handle(_)))
                && at.word() != 0
                && at.word() >> 56 != u64::from(mark_of(0) >> 8)
        })
    }

    /// For a loan of one byte. A narrow length starts as 1 on the callee's side, so that change has not come back.
    pub fn note_lone_byte(self, amount: &Amount) {
        if let Amount::Member(index) = amount
            && let Ok((number, at)) = self.length_in(*index)
            && number.measures_loan
        {
            at.write(&1u64.to_le_bytes()[..number.size]);
        }
    }

    /// How many elements a buffer that is not null has.
    pub fn count(self, buffer: &Buffer, at: At) -> Result<usize> {
        match &buffer.count {
            Count::One => Ok(1),
            Count::Terminated if buffer.element_size() == 2 => {
                length(at.wide_string().len() as i64 / 2, 2)
            }
            Count::Terminated => length(at.string().len() as i64, 1),
            Count::Of(amount) => length(self.amount(amount)?, buffer.element_size()),
        }
    }
}

/// The address that the receiver gets for a null pointer, or the refusal if it may not be null.
#[inline]
pub fn null(is_allowed: bool) -> Result<u64> {
    is_allowed.then_some(0).ok_or_else(|| "it is null".into())
}

pub fn length(count: i64, element_size: usize) -> Result<usize> {
    match usize::try_from(count) {
        Ok(count) if count.saturating_mul(element_size) <= MAX_BYTES => Ok(count),
        _ => Err(format!("its length is {count}, and {TOO_LARGE}")),
    }
}

/// The callee's copies of a call's buffers.
#[derive(Default)]
pub struct Arena {
    blocks: Vec<Box<[u128]>>,
    spent: usize,
}

impl Arena {
    /// Returns `size` zeroed bytes with a NUL after them, which last until the arena is dropped.
    pub fn allocate(&mut self, size: usize) -> Result<At> {
        const BOOKKEEPING: usize = 128;
        self.spent += size + BOOKKEEPING;
        if self.spent > MAX_BYTES {
            return Err(TOO_LARGE.into());
        }
        self.blocks.push(vec![0; size / 16 + 1].into());
        let block = self.blocks.last_mut().map(|block| block.as_mut_ptr());
        Ok(At(block.map_or(0, |block| block.expose_provenance())))
    }
}
