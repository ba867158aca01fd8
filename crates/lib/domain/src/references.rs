//! The library's side of the pointers that a call cannot simply copy. `louver_marshal`'s `Copier` calls `LibrarySide`
//! for each, and `louver_runtime` has the program's side. What arrives from the program is not trusted.
//!
//! - A *handle*, which is an object of the library's, crosses as a token that is looked up in the instance's table.
//! - A callback of the program's becomes the address of a thunk in `callback`.
//! - A *loan* is bytes of the library's, of which the caller gets a copy that outlives the call.
//! - A *gift* is bytes that the receiver must free, so it gets them in a block of its own allocator's.

use louver_manifest::{Action, Amount, Body, Handle, Life, Loan, Reference, Signature, Type};
use louver_marshal::copy::Side;
use louver_marshal::frame::call_with_words;
use louver_marshal::handles::{Leftover, Use};
use louver_marshal::memory::{At, Scope, length, null};
use louver_marshal::wire::{MALFORMED, Put, Reader, Result, about};

use crate::instance::Instance;
use crate::worker::{self, Worker};
use crate::{callback, exposed};

const MAX_RETAINED: usize = 1024;
const MAX_RETAINED_SIZE: usize = 1 << 16;

pub struct LibrarySide<'w> {
    instance: &'static Instance,
    pub worker: &'w Worker,
    is_callback: bool,
    pub uses: Vec<Use<'static>>,
    /// The address of the object behind each of `uses`.
    addresses: Vec<u64>,
    /// The call frees a handle that has gone already, and so does nothing.
    pub is_spent: bool,
    /// Tokens that last for this callback.
    borrowed: Vec<u64>,
    /// Blocks from the library's allocator that hold the caller's gifts. They are ours to free unless the call is made.
    gifts: Vec<u64>,
}

impl Instance {
    /// Sets up an object that the library has made, and returns its token. One that cannot have a handle is closed.
    #[inline]
    pub fn add_handle(&self, kind: usize, address: u64, parent: u64) -> Result<u64> {
        let (library, setup) = (self.library, &self.library.manifest.kinds[kind].setup);
        let is_ready = if setup.is_empty() {
            Ok(())
        } else {
            library.set_up(setup, Some(address))
        };
        (is_ready.and_then(|()| self.lock().handles.add(kind, address, parent, worker::id())))
            .inspect_err(|_| library.close(vec![Leftover { kind, address }]))
    }

    /// Buffers with equal bytes share one copy, which is never freed.
    pub fn retain(&self, bytes: &[u8]) -> Result<u64> {
        let retained = &mut self.lock().retained;
        if let Some(address) = retained.get(bytes) {
            return Ok(*address);
        }
        if retained.len() == MAX_RETAINED || bytes.len() > MAX_RETAINED_SIZE {
            return Err(format!(
                "a library retains at most {MAX_RETAINED} different buffers, of 64 KiB each"
            ));
        }
        // SAFETY: the block must have room for `bytes`. It is allocated here with more than that, and never freed.
        let at = unsafe {
            At::new(
                vec![0u128; bytes.len() / 16 + 1]
                    .leak()
                    .as_mut_ptr()
                    .expose_provenance() as u64,
            )
        };
        at.write(bytes);
        retained.insert(bytes.into(), at.address());
        Ok(at.address())
    }
}

impl<'w> LibrarySide<'w> {
    pub fn new(instance: &'static Instance, worker: &'w Worker, is_callback: bool) -> Self {
        Self {
            instance,
            worker,
            is_callback,
            uses: Vec::new(),
            addresses: Vec::new(),
            is_spent: false,
            borrowed: Vec::new(),
            gifts: Vec::new(),
        }
    }

    pub fn hand_over_gifts(&mut self) {
        self.gifts.clear();
    }

    fn free(&self, address: u64) {
        let library = self.instance.library;
        if let Some(allocator) = &library.manifest.allocator {
            (self.instance).as_call(|| library.call(&allocator.free, &[address]));
        }
    }

    fn receive_handle(&mut self, ty: &'static Handle, token: u64) -> Result<u64> {
        if token == 0 {
            return null(ty.is_nullable);
        }
        let (used, thread) = (Use { token, ty }, worker::id());
        let shared = self.instance.lock();
        if shared.handles.is_spent(used, thread) {
            self.is_spent = true;
            return Ok(0);
        }
        let address = shared.handles.address(used, thread)?;
        drop(shared);
        self.note_use(used, address);
        Ok(address)
    }

    pub fn note_use(&mut self, used: Use<'static>, address: u64) {
        self.uses.push(used);
        self.addresses.push(address);
    }

    /// Finishes arguments that compiled code has copied. That leaves a token for each handle, and a plain copy of each
    /// gift.
    pub fn take_over(&mut self, arguments: Scope<'static>) -> Result<()> {
        for (member, at) in arguments.members() {
            let taken = match &member.ty {
                Type::Reference(Reference::Handle(handle)) => {
                    self.receive_handle(handle, at.word())
                }
                Type::Reference(Reference::Loan(loan)) if at.word() != 0 => {
                    let bytes = self.bytes_of(loan, at.follow(), arguments)?;
                    self.copy_of(bytes)
                        .inspect(|address| self.gifts.push(*address))
                }
                _ => continue,
            };
            at.set_word(taken.map_err(about(&member.name))?);
        }
        Ok(())
    }

    fn bytes_of<'a>(&self, loan: &Loan, at: At, scope: Scope) -> Result<&'a [u8]> {
        Ok(match &loan.length {
            Some(amount) => at.bytes(length(self.measure(amount, scope)?, 1)?),
            None => at.string(),
        })
    }

    fn receive_gift(&mut self, loan: &Loan, scope: Scope, from: &mut Reader) -> Result<u64> {
        let stated = loan.length.as_ref().map(|size| scope.amount(size));
        if !from.flag()? {
            return null(stated == Some(Ok(0)));
        }
        let bytes = from.run()?;
        if stated.is_some_and(|size| size != Ok(bytes.len() as i64)) {
            return Err(MALFORMED.into());
        }
        self.copy_of(bytes)
            .inspect(|address| self.gifts.push(*address))
    }

    /// Copies the bytes, and a NUL, into a new block from the library's own allocator.
    fn copy_of(&self, bytes: &[u8]) -> Result<u64> {
        let library = self.instance.library;
        let block = (library.manifest.allocator.as_ref()).map_or(0, |it| {
            let allocate = || library.call(&it.allocate, &[bytes.len() as u64 + 1]);
            self.instance.as_call(allocate)
        });
        // SAFETY: the block must have room for the bytes and a NUL, which is the size that the library's allocator was
        // asked for. Nothing is written if it is null.
        let at = unsafe { At::new(block) };
        if at.is_null() {
            return Err("the library is out of memory".into());
        }
        at.write(bytes);
        at.plus(bytes.len()).write(&[0]);
        Ok(block)
    }

    fn token_for(&mut self, ty: &Handle, address: u64, scope: Scope) -> Result<u64> {
        let (kind, thread) = (ty.kinds[0], worker::id());
        if address == 0 {
            return Ok(0);
        }
        let Action::Makes { parents } = &ty.action else {
            let mut shared = self.instance.lock();
            return Ok(match shared.handles.token_at(kind, address) {
                None if self.is_callback => {
                    self.borrowed
                        .push(shared.handles.borrow(kind, address, thread)?);
                    self.borrowed[self.borrowed.len() - 1]
                }
                known => known.unwrap_or(0),
            });
        };
        let parent = parents.iter().find_map(|index| {
            let address = scope.member(*index).1.word();
            self.addresses.iter().position(|each| *each == address)
        });
        self.instance.add_handle(
            kind,
            address,
            parent.map_or(0, |index| self.uses[index].token),
        )
    }

    fn measure(&self, amount: &Amount, scope: Scope) -> Result<i64> {
        let Amount::Call(function, arguments) = amount else {
            return scope.amount(amount);
        };
        let library = self.instance.library;
        let words = Vec::from_iter(arguments.iter().map(|index| scope.member(*index).1.word()));
        let Body::Signatures(signatures) = &library.manifest.functions[*function].body else {
            return Err("the function that gives its length has no signature".into());
        };
        let Some(Type::Number(number)) = &signatures[0].result else {
            return Err("the function that gives its length returns no number".into());
        };
        if library.functions[*function] == 0 {
            return Err("the library lacks the function that gives its length".into());
        }
        // SAFETY: the function must take these words. The library has it, as checked above, and the manifest, which is
        // trusted, names these arguments for it. Each is a whole number or a handle that the call holds.
        let result = unsafe { call_with_words(library.functions[*function], &words) };
        Ok(number.of(result))
    }

    /// Calls the function that measures the result once before the call itself. Such a function may convert the value,
    /// and so free the bytes that the call has returned. When it is called again afterwards, it has no cause to.
    pub fn measure_early(&self, signature: &Signature, arguments: Scope) {
        let length = signature.result.as_ref().and_then(Type::loan_length);
        if let Some(length @ Amount::Call(..)) = length {
            let _ = self.measure(length, arguments);
        }
    }

    fn send_loan(&mut self, loan: &Loan, at: At, scope: Scope, to: &mut Vec<u8>) -> Result<()> {
        to.push((!at.is_null()).into());
        if at.is_null() {
            return Ok(());
        }
        let bytes = self.bytes_of(loan, at, scope)?;
        if loan.life == Life::Given && self.instance.library.manifest.exposes_blocks() {
            to.word(exposed::wanted(true, || self.copy_of(bytes)).unwrap_or(0));
        } else {
            to.run(bytes);
        }
        match self.uses.first() {
            _ if loan.life == Life::Given => self.free(at.address()),
            Some(used) => to.word(self.instance.lock().handles.lender(used.token)),
            None => to.word(0),
        }
        Ok(())
    }

    /// Sends a number for a block of scratch memory, and whether the block is new. The memory that the caller uses is
    /// the caller's own. The library's block, zeroed when new, is only marked in its first byte.
    fn send_scratch(&mut self, at: At, to: &mut Vec<u8>) {
        to.push((!at.is_null()).into());
        if !at.is_null() {
            let scratch = &mut self.instance.lock().scratch;
            let next = scratch.len() as u64;
            to.word(*scratch.entry(at.address()).or_insert(next));
            to.push((at.bytes(1) == [0]).into());
            at.write(&[1]);
        }
    }
}

impl Side<'static> for LibrarySide<'_> {
    fn retain(&mut self, bytes: &[u8]) -> Result<u64> {
        self.instance.retain(bytes)
    }

    fn send(
        &mut self,
        ty: &'static Reference,
        value: u64,
        scope: Scope,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        // SAFETY: `at` is accessed only for a loan or scratch memory, and only if it is not null. Then the library has
        // just returned it, and the manifest vouches for its length. The call still holds its handles, so no call that
        // ends the loan can have run since.
        let at = unsafe { At::new(value) };
        match ty {
            Reference::Handle(handle) => to.word(self.token_for(handle, value, scope)?),
            Reference::Loan(loan) => self.send_loan(loan, at, scope, to)?,
            Reference::Scratch(_) => self.send_scratch(at, to),
            Reference::Table(_) | Reference::Callback { .. } => to.push((value != 0).into()),
        }
        Ok(())
    }

    fn receive(&mut self, ty: &'static Reference, scope: Scope, from: &mut Reader) -> Result<u64> {
        match ty {
            Reference::Handle(handle) => self.receive_handle(handle, from.word()?),
            Reference::Callback { index, is_nullable } => match from.word()? {
                0 => null(*is_nullable),
                number => callback::address(self.instance, *index, number),
            },
            Reference::Loan(loan) => self.receive_gift(loan, scope, from),
            Reference::Scratch(_) | Reference::Table(_) => Err(MALFORMED.into()),
        }
    }
}

impl Drop for LibrarySide<'_> {
    fn drop(&mut self) {
        self.gifts.iter().for_each(|address| self.free(*address));
        for token in &self.borrowed {
            (self.instance.lock().handles)
                .give_back(*token, &mut self.worker.releases.borrow_mut());
        }
    }
}
