//! The program's side of the pointers that a call cannot simply copy. `louver_marshal`'s `Copier` calls `ProgramSide`
//! for each, and `louver_domain` has the library's side.
//!
//! - A *handle*, which is an object of the library's, is only a number here.
//! - A callback crosses as its index in a list, so the library can call only what the program has passed.
//! - A *loan* is bytes of the library's, of which a copy is kept here until the library's side says that it has ended.
//! - A *gift* is bytes that the receiver must free, so it gets them in a block of its own allocator's.
//! - A table of the library's functions is rebuilt here from the stub's own.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

use louver_crossing::stub::JUMP_SIZE;
use louver_manifest::{Action, Amount, Entry, Life, Loan, Member, Reference, Type};
use louver_marshal::board::index_of;
use louver_marshal::copy::Side;
use louver_marshal::memory::{At, Scope, length, null};
use louver_marshal::wire::{MALFORMED, Put, Reader, Result};

use crate::loans::Pool;
use crate::{Stub, crash, lines};

const INTERRUPTED: &str =
    "a signal handler has made this call while its thread was copying for another";

/// So many handles that lend have a place that their token gives at once.
const NEAR_LENDERS: usize = 64;

/// The copies of what one handle has lent.
#[derive(Default)]
struct Loans {
    lent: Pool,
    kept: Pool,
    /// The latest copy that each function has lent, by the function's index.
    latest: Vec<(usize, Box<[u8]>)>,
    /// The copies of room that it no longer reserves, to which the caller may still have a pointer.
    unreserved: Vec<Box<[u8]>>,
}

/// By their lender's token, which is 0 for what no handle lends.
struct Lenders {
    near: Box<[(Option<u64>, Loans); NEAR_LENDERS]>,
    far: foldhash::HashMap<u64, Loans>,
}

impl Default for Lenders {
    fn default() -> Self {
        Self {
            near: Box::new(std::array::from_fn(|_| Default::default())),
            far: Default::default(),
        }
    }
}

impl Lenders {
    #[inline(always)]
    fn of(&mut self, token: u64) -> &mut Loans {
        #[cold]
        fn far(all: &mut foldhash::HashMap<u64, Loans>, token: u64) -> &mut Loans {
            all.entry(token).or_default()
        }
        let (owner, near) = &mut self.near[index_of(token) % NEAR_LENDERS];
        if *owner != Some(token) {
            if owner.is_some() || (!self.far.is_empty() && self.far.contains_key(&token)) {
                return far(&mut self.far, token);
            }
            *owner = Some(token);
        }
        near
    }
}

/// What outlives a call.
#[derive(Default)]
pub struct Kept {
    lenders: Lenders,
    /// The kind and address of each callback that the program has passed. The library can call no other.
    callbacks: Vec<(usize, u64)>,
    scratch: HashMap<u64, Box<[u128]>>,
    tables: HashMap<usize, Box<[u64]>>,
    /// The copy of each `reserved` room that the library still has, with its number and its lender.
    pub reserved: Vec<(u64, u64, Box<[u8]>)>,
}

thread_local! {
    /// The address of each copy that stands for a handle in a callback that is under way, and that handle.
    static ALIASES: RefCell<Vec<(u64, u64)>> = const { RefCell::new(Vec::new()) };
}

fn address<T>(block: &[T]) -> u64 {
    block.as_ptr().expose_provenance() as u64
}

impl Kept {
    pub fn callback(&self, number: u64) -> Option<(usize, u64)> {
        self.callbacks
            .get((number as usize).checked_sub(1)?)
            .copied()
    }

    pub fn number_of(&mut self, callback: (usize, u64)) -> u64 {
        let known = self.callbacks.iter().position(|each| *each == callback);
        self.callbacks.extend(known.is_none().then_some(callback));
        known.map_or(self.callbacks.len(), |index| index + 1) as u64
    }

    /// Returns the address of a copy of what `function` has lent.
    #[inline(always)]
    pub fn hold(
        &mut self,
        lender: u64,
        life: Life,
        function: usize,
        bytes: &[u8],
    ) -> std::io::Result<u64> {
        let loans = self.lenders.of(lender);
        match life {
            Life::Lent | Life::Reserved => loans.lent.hold(bytes),
            Life::Latest if lender != 0 => {
                let copy: Box<[u8]> = [bytes, &[0]].concat().into();
                let new = address(&copy);
                loans.latest.retain(|(other, _)| *other != function);
                loans.latest.push((function, copy));
                Ok(new)
            }
            _ => loans.kept.hold(bytes),
        }
    }

    /// Frees the copies of what a handle has `lent`, or all of them if it has ended.
    #[inline]
    pub fn release(&mut self, token: u64, is_final: bool) {
        #[cold]
        fn release_far(far: &mut foldhash::HashMap<u64, Loans>, token: u64, is_final: bool) {
            if is_final {
                far.remove(&token);
            } else if let Some(loans) = far.get_mut(&token) {
                loans.lent.clear();
            }
        }
        let (owner, loans) = &mut self.lenders.near[index_of(token) % NEAR_LENDERS];
        if *owner != Some(token) {
            return release_far(&mut self.lenders.far, token, is_final);
        }
        loans.lent.clear();
        if is_final {
            loans.kept.clear();
            if !(loans.latest.is_empty() && loans.unreserved.is_empty()) {
                (loans.latest, loans.unreserved) = Default::default();
            }
            *owner = None;
        }
    }

    pub fn after_fork(&mut self) {
        let Lenders { near, far } = &mut self.lenders;
        for loans in near
            .iter_mut()
            .map(|(_, loans)| loans)
            .chain(far.values_mut())
        {
            loans.lent.after_fork();
            loans.kept.after_fork();
        }
    }
}

impl Stub {
    /// For a compiled call, which has the thread's line. A signal handler's call then goes by `with_kept`.
    #[inline]
    pub(super) fn with_kept_on_line<T>(&self, work: impl FnOnce(&mut Kept) -> T) -> T {
        work(&mut self.kept.lock())
    }

    /// Fails in a signal handler that would wait for its own thread.
    pub(super) fn with_kept<T>(&self, work: impl FnOnce(&mut Kept) -> T) -> Result<T> {
        if self.kept.is_held_by_this_thread() {
            return Err(INTERRUPTED.into());
        }
        Ok(lines::reserving(self.link.index, || {
            self.with_kept_on_line(work)
        }))
    }
}

pub(super) fn take_releases(stub: &Stub, from: &mut Reader) -> Result<()> {
    loop {
        match from.byte()? {
            0 => return Ok(()),
            how => {
                let token = from.word()?;
                // A copy that outlasts its loan harms nobody, so this fails no call.
                let _ = stub.with_kept(|kept| {
                    for (_, lender, copy) in kept.reserved.extract_if(.., |it| it.0 == token) {
                        kept.lenders.of(lender).unreserved.push(copy);
                    }
                    kept.release(token, how == 2);
                });
            }
        }
    }
}

pub(super) struct ProgramSide {
    stub: &'static Stub,
    /// None in a callback.
    pub function: Option<usize>,
    /// The program's own blocks, of which the library has taken copies.
    gifts: Vec<u64>,
    /// The descriptors that the call has as `output`.
    outputs: Vec<i32>,
    /// In a callback: how many of `ALIASES` are its own, and where its objects have strings to give.
    aliases: usize,
    texts: Vec<At>,
}

impl ProgramSide {
    pub fn new(stub: &'static Stub, function: Option<usize>) -> Self {
        Self {
            stub,
            function,
            gifts: Vec::new(),
            outputs: Vec::new(),
            aliases: 0,
            texts: Vec::new(),
        }
    }

    /// Takes the place of sending the gifts among the arguments, which compiled code has done.
    pub fn note_gifts(&mut self, arguments: Scope) {
        let gifts = arguments
            .members()
            .filter(|(member, _)| matches!(member.ty, Type::Reference(Reference::Loan(_))));
        self.gifts.extend(
            gifts
                .map(|(_, at)| at.word())
                .filter(|_| !self.stub.manifest.exposes_blocks()),
        );
    }

    pub fn free_gifts(&mut self) {
        for gift in self.gifts.drain(..) {
            // SAFETY: the program has passed the block as `given`, so it has it from the library's allocator, and has
            // given it up. `drain` yields it once.
            unsafe { self.stub.take_back(gift) };
        }
    }

    /// After a callback's answer: gives the library the strings that the program has put in its objects.
    pub fn send_texts(&mut self, to: &mut Vec<u8>) {
        for at in std::mem::take(&mut self.texts) {
            to.push((at.word() != 0).into());
            if at.word() != 0 {
                to.run(at.follow().string());
                self.gifts.push(at.word());
                at.set_word(0);
            }
        }
    }

    /// Writes a part of an `output`, and returns an errno.
    pub fn write_output(&self, from: &mut Reader) -> Result<i32> {
        let descriptor = *self.outputs.get(from.word()? as usize).ok_or(MALFORMED)?;
        if descriptor < 0 {
            return Ok(libc::EBADF);
        }
        // SAFETY: the program has passed this descriptor to be written to, and it is not closed here.
        let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        Ok((file.write_all(from.0))
            .map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0))
    }

    /// Takes the address of one of the program's objects, and points its members to the objects that follow.
    fn receive_object(&mut self, kind: usize, action: &Action, from: &mut Reader) -> Result<u64> {
        // SAFETY: the program has given this address for an object of this kind, and the domain only hands it back.
        let at = unsafe { At::new(from.word()?) };
        for member in self.stub.manifest.objects[kind]
            .members
            .iter()
            .filter(|_| !at.is_null())
        {
            match &member.ty {
                Type::Reference(Reference::Object { kind, action }) => {
                    at.plus(member.offset)
                        .set_word(self.receive_object(*kind, action, from)?);
                }
                Type::Reference(_) if *action == Action::Uses => {
                    self.texts.push(at.plus(member.offset))
                }
                _ => {}
            }
        }
        Ok(at.address())
    }

    /// One block from `malloc`, with the pointers and then the strings.
    fn receive_texts(&self, from: &mut Reader) -> Result<u64> {
        let count = length(from.word()?.cast_signed(), 8)?;
        let texts = (0..count).map(|_| from.flag()?.then(|| from.run()).transpose());
        let texts = texts.collect::<Result<Vec<_>>>()?;
        let size = 8 * (count + 1) + texts.iter().flatten().map(|it| it.len() + 1).sum::<usize>();
        // SAFETY: `calloc` takes any size. Unless the block is null, which is checked, it has room for all of this.
        let block = unsafe { At::new(libc::calloc(size, 1) as u64) };
        if block.is_null() {
            return Err("the program is out of memory".into());
        }
        let mut next = block.plus(8 * (count + 1));
        for (index, text) in texts
            .iter()
            .enumerate()
            .filter_map(|(index, it)| Some((index, (*it)?)))
        {
            block.plus(8 * index).set_word(next.address());
            next.write(text);
            next = next.plus(text.len() + 1);
        }
        Ok(block.address())
    }

    fn receive_loan(&self, loan: &Loan, scope: Scope, from: &mut Reader) -> Result<u64> {
        if loan.life == Life::Given && self.stub.manifest.exposes_blocks() {
            return from.word();
        }
        if let (Life::Reserved, Some(size)) = (loan.life, &loan.length)
            && from.flag()?
        {
            let (copy, number, lender): (Box<[u8]>, _, _) =
                (from.run()?.into(), from.word()?, from.word()?);
            let start = (copy.len() as i64 == scope.amount(size)?)
                .then(|| address(&copy))
                .ok_or(MALFORMED)?;
            return self
                .stub
                .with_kept(|kept| kept.reserved.push((number, lender, copy)))
                .map(|()| start);
        }
        let bytes = from.run()?;
        if let (Some(size), [_]) = (&loan.length, bytes) {
            scope.note_lone_byte(size);
        }
        // Only the library knows the result of a call, or a length that the program has not asked for.
        if (loan.length.iter().flat_map(|size| scope.amount(size)))
            .any(|size| size != bytes.len() as i64)
        {
            return Err(MALFORMED.into());
        }
        if loan.life != Life::Given {
            let (lender, function) = (from.word()?, self.function.unwrap_or(0));
            // A copy has one NUL after it anyway.
            let padded = loan.is_wide.then(|| [bytes, &[0]].concat());
            let bytes = padded.as_deref().unwrap_or(bytes);
            let held =
                (self.stub).with_kept(|kept| kept.hold(lender, loan.life, function, bytes))?;
            return held.map_err(|error| format!("cannot hold a copy of it: {error}"));
        }
        self.stub.give(bytes)
    }

    fn receive_scratch(&self, size: i64, from: &mut Reader) -> Result<u64> {
        let (number, is_new) = (from.word()?, from.flag()?);
        let units = length(size.max(0), 1)?.div_ceil(16);
        self.stub.with_kept(|Kept { scratch, .. }| {
            if is_new {
                scratch.insert(number, vec![0; units].into());
            }
            let block = scratch
                .get_mut(&number)
                .filter(|block| block.len() >= units);
            Ok(block.ok_or(MALFORMED)?.as_mut_ptr().expose_provenance() as u64)
        })?
    }

    /// The address of a table of functions for the program. It holds the stub's own gates, whatever the library's
    /// holds.
    fn table(&self, index: usize) -> Result<u64> {
        let stub = self.stub;
        let word = |entry: &Entry| match entry {
            Entry::Number(number) => number.cast_unsigned(),
            Entry::Text(name) => (stub.exports.iter().position(|(export, _)| export == name))
                .map_or(0, |gate| stub.jumps + (gate * JUMP_SIZE) as u64),
        };
        let build = || stub.manifest.tables[index].iter().map(word).collect();
        stub.with_kept(|kept| address(kept.tables.entry(index).or_insert_with(build)))
    }
}

impl Drop for ProgramSide {
    fn drop(&mut self) {
        if self.aliases > 0 {
            ALIASES.with_borrow_mut(|all| all.truncate(all.len() - self.aliases));
        }
    }
}

impl Side<'static> for ProgramSide {
    fn retain(&mut self, bytes: &[u8]) -> Result<u64> {
        let held = self
            .stub
            .with_kept(|kept| kept.hold(0, Life::Kept, 0, bytes))?;
        held.map_err(|error| format!("cannot hold a copy of it: {error}"))
    }

    fn alias(&mut self, address: u64, token: u64) {
        ALIASES.with_borrow_mut(|all| all.push((address, token)));
        self.aliases += 1;
    }

    fn send(
        &mut self,
        ty: &'static Reference,
        value: u64,
        scope: Scope,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        match ty {
            Reference::Callback { index, .. } if value != 0 => {
                let number = self
                    .stub
                    .with_kept(|kept| kept.number_of((*index, value)))?;
                to.word(number + self.stub.link.origin);
            }
            Reference::Disposer { callback, buffer } => {
                let number = self
                    .stub
                    .with_kept(|kept| kept.number_of((*callback, value)))?;
                null(value != 0)?;
                to.word(number + self.stub.link.origin);
                to.word(scope.member(*buffer).1.word());
            }
            Reference::Output => self.outputs.push(value as i32),
            // No token has zeros there. Another pointer may be a callback's copy, which stands for one.
            Reference::Handle(_) if value != 0 && value >> 56 == 0 => {
                let alias =
                    ALIASES.try_with(|all| all.borrow().iter().rfind(|it| it.0 == value).copied());
                to.word(alias.ok().flatten().map_or(value, |(_, token)| token));
            }
            Reference::Loan(loan) => {
                // SAFETY: the bytes must be readable. The program has passed this pointer for bytes of the length that
                // the manifest gives, and null is not followed. A bad one faults here, as it would have in the library.
                let at = unsafe { At::new(value) };
                to.push((!at.is_null()).into());
                match &loan.length {
                    _ if at.is_null() => {}
                    Some(size) => to.run(at.bytes(length(scope.amount(size)?, 1)?)),
                    None => to.run(at.string()),
                }
                let is_given_up =
                    (loan.only_if).is_none_or(|flag| scope.amount(&Amount::Member(flag)) != Ok(0));
                if is_given_up && value != 0 && !self.stub.manifest.exposes_blocks() {
                    self.gifts.push(value);
                }
            }
            _ => to.word(value),
        }
        Ok(())
    }

    fn receive(&mut self, ty: &'static Reference, scope: Scope, from: &mut Reader) -> Result<u64> {
        match ty {
            Reference::Handle(_) => from.word(),
            Reference::Object { kind, action } => self.receive_object(*kind, action, from),
            _ if !from.flag()? => Ok(0),
            Reference::Loan(loan) => self.receive_loan(loan, scope, from),
            Reference::Scratch(size) => self.receive_scratch(scope.amount(size)?, from),
            Reference::Texts { .. } => self.receive_texts(from),
            Reference::Table(all) if all.len() == 1 => self.table(all[0]),
            Reference::Table(all) => self.table(*from.choice(all)?),
            Reference::Callback { .. } | Reference::Disposer { .. } | Reference::Output => {
                Err(MALFORMED.into())
            }
        }
    }

    fn note(&mut self, argument: &'static Member) {
        let manifest = &self.stub.manifest;
        if let Some(function) = self.function {
            crash::note([
                &manifest.name,
                &manifest.functions[function].name,
                &argument.name,
            ]);
        }
    }
}
