//! The program's side of the pointers that a call cannot simply copy. `louver_marshal`'s `Copier` calls `ProgramSide`
//! for each, and `louver_domain` has the library's side.
//!
//! - A *handle*, which is an object of the library's, is only a number here.
//! - A callback crosses as its index in a list, so the library can call only what the program has passed.
//! - A *loan* is bytes of the library's, of which a copy is kept here until the library's side says that it has ended.
//! - A *gift* is bytes that the receiver must free, so it gets them in a block of its own allocator's.
//! - A table of the library's functions is rebuilt here from the stub's own.

use std::collections::HashMap;

use louver_crossing::stub::JUMP_SIZE;
use louver_manifest::{Amount, Entry, Life, Loan, Member, Reference, Type};
use louver_marshal::board::index_of;
use louver_marshal::copy::Side;
use louver_marshal::memory::{At, Scope, length};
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
            Life::Lent => loans.lent.hold(bytes),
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
            if !loans.latest.is_empty() {
                loans.latest = Vec::new();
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
                let _ = stub.with_kept(|kept| kept.release(token, how == 2));
            }
        }
    }
}

pub(super) struct ProgramSide {
    stub: &'static Stub,
    /// None in a callback.
    function: Option<usize>,
    /// The program's own blocks, of which the library has taken copies.
    gifts: Vec<u64>,
}

impl ProgramSide {
    pub fn new(stub: &'static Stub, function: Option<usize>) -> Self {
        Self {
            stub,
            function,
            gifts: Vec::new(),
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
            // SAFETY: the block must be null, or live and from `malloc`. The program has passed it as `given`, so it
            // has it from the library's allocator, for which the stub has `malloc`, and has given it up. `drain` yields
            // it once.
            unsafe { libc::free(gift as *mut _) };
        }
    }

    fn receive_loan(&self, loan: &Loan, scope: Scope, from: &mut Reader) -> Result<u64> {
        if loan.life == Life::Given && self.stub.manifest.exposes_blocks() {
            return from.word();
        }
        let bytes = from.run()?;
        if let (Some(size), [_]) = (&loan.length, bytes) {
            scope.note_lone_byte(size);
        }
        if let Some(size @ (Amount::Fixed(_) | Amount::Member(_))) = &loan.length
            && scope.amount(size)? != bytes.len() as i64
        {
            return Err(MALFORMED.into());
        }
        if loan.life != Life::Given {
            let (lender, function) = (from.word()?, self.function.unwrap_or(0));
            let held =
                (self.stub).with_kept(|kept| kept.hold(lender, loan.life, function, bytes))?;
            return held.map_err(|error| format!("cannot hold a copy of it: {error}"));
        }
        // SAFETY: `calloc` takes any size. Unless the block is null, which is checked, it has room for the bytes and a
        // NUL.
        let at = unsafe { At::new(libc::calloc(bytes.len() + 1, 1) as u64) };
        if !at.is_null() {
            at.write(bytes);
        }
        Ok(at.address())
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

impl Side<'static> for ProgramSide {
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
                self.gifts
                    .extend((!self.stub.manifest.exposes_blocks()).then_some(value));
            }
            _ => to.word(value),
        }
        Ok(())
    }

    fn receive(&mut self, ty: &'static Reference, scope: Scope, from: &mut Reader) -> Result<u64> {
        match ty {
            Reference::Handle(_) => from.word(),
            _ if !from.flag()? => Ok(0),
            Reference::Loan(loan) => self.receive_loan(loan, scope, from),
            Reference::Scratch(size) => self.receive_scratch(scope.amount(size)?, from),
            Reference::Table(index) => self.table(*index),
            Reference::Callback { .. } => Err(MALFORMED.into()),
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
