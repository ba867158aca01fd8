//! The library's side of the pointers that a call cannot simply copy. `louver_marshal`'s `Copier` calls `LibrarySide`
//! for each, and `louver_runtime` has the program's side. What arrives from the program is not trusted.
//!
//! - A *handle*, which is an object of the library's, crosses as a token that is looked up in the instance's table.
//! - A callback of the program's becomes the address of a thunk in `callback`.
//! - A *loan* is bytes of the library's, of which the caller gets a copy that outlives the call.
//! - A *gift* is bytes that the receiver must free, so it gets them in a block of its own allocator's.

use louver_manifest::{Action, Amount, Body, Handle, Life, Loan, Reference, Signature, Type};
use louver_marshal::board::{MARKED, kind_of_new};
use louver_marshal::copy::Side;
use louver_marshal::frame::call_with_words;
use louver_marshal::handles::{Leftover, Use};
use louver_marshal::memory::{At, Scope, length, null};
use louver_marshal::wire::{MALFORMED, Put, Reader, Result, about};

use crate::instance::Instance;
use crate::objects::{self, Passed};
use crate::outputs::Output;
use crate::worker::{self, Worker};
use crate::{callback, disposals, exposed, is_version_of, reservations};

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
    /// The same for the copies that the library is to let go of.
    disposals: Vec<u64>,
    pub outputs: Vec<Output>,
    objects: Vec<Passed>,
    /// The call has returned 0, or no number.
    pub is_ok: bool,
}

impl Instance {
    /// Sets up an object that the library has made, and returns its token. One that cannot have a handle is closed.
    /// `kind` may have `MARKED`.
    #[inline]
    pub fn add_handle(&self, kind: usize, address: u64, parent: u64) -> Result<u64> {
        let (is_marked, kind) = (kind & MARKED != 0, kind % MARKED);
        let (library, setup) = (self.library, &self.library.manifest.kinds[kind].setup);
        let is_ready = if setup.is_empty() {
            Ok(())
        } else {
            library.set_up(setup, Some(address))
        };
        let add = |()| {
            let handles = &mut self.lock().handles;
            let token = handles.add(kind, address, parent, worker::id())?;
            is_marked.then(|| handles.mark(token));
            Ok(token)
        };
        (is_ready.and_then(add)).inspect_err(|_| library.close(vec![Leftover { kind, address }]))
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
            disposals: Vec::new(),
            outputs: Vec::new(),
            objects: Vec::new(),
            is_ok: true,
        }
    }

    pub fn hand_over_gifts(&mut self) {
        self.gifts.clear();
        self.disposals.clear();
    }

    /// After a callback's answer: takes the strings that the caller has put in its objects, and frees the stand-ins
    /// that have ended.
    pub fn settle_objects(&mut self, from: &mut Reader) -> Result<()> {
        let objects = std::mem::take(&mut self.objects);
        for at in objects
            .iter()
            .flat_map(|it| it.texts(&self.instance.library.manifest))
        {
            if from.flag()? {
                let (old, new) = (at.word(), self.copy_of(from.run()?)?);
                at.set_word(new);
                (old != 0).then(|| self.free(old));
            }
        }
        objects.into_iter().for_each(|it| it.end(self.is_ok));
        Ok(())
    }

    /// After a call that `stuns` a handle, if the manifest's test says so.
    pub fn stun(&self) {
        for (used, address) in self.uses.iter().zip(&self.addresses) {
            if let Action::Stuns(test) = used.ty.action {
                let test = self.instance.library.functions[test];
                // SAFETY: the manifest, which is trusted, names this function for a handle that the call holds.
                let is_stunned =
                    test == 0 || unsafe { call_with_words(test, &[*address]) } as i32 != 0;
                (self.instance.lock().handles).set_stunned(used.token, is_stunned);
            }
        }
    }

    /// The token of the handle in that argument.
    pub fn token_in(&self, arguments: Scope, index: usize) -> Option<u64> {
        let address = arguments.member(index).1.word();
        let place = self.addresses.iter().position(|each| *each == address);
        place.map(|place| self.uses[place].token)
    }

    fn free(&self, address: u64) {
        let library = self.instance.library;
        match &library.manifest.allocator {
            Some(allocator) => {
                _ = (self.instance).as_call(|| library.call(&allocator.free, &[address]))
            }
            // SAFETY: the manifest names no allocator, so what is given is from `malloc`, and it has been given up.
            None => unsafe { libc::free(address as *mut _) },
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
            None if loan.is_wide => at.wide_string(),
            None => at.string(),
        })
    }

    fn receive_gift(&mut self, loan: &Loan, scope: Scope, from: &mut Reader) -> Result<u64> {
        let stated = loan.length.as_ref().map(|size| scope.amount(size));
        if !from.flag()? {
            return null(self.is_callback || stated == Some(Ok(0)));
        }
        let bytes = from.run()?;
        if stated.is_some_and(|size| size != Ok(bytes.len() as i64)) {
            return Err(MALFORMED.into());
        }
        self.copy_of(bytes)
            .inspect(|address| self.gifts.push(*address))
    }

    /// Copies the bytes, and a NUL, into a new block from the library's own allocator.
    /// Without one it is `malloc`.
    pub fn copy_of(&self, bytes: &[u8]) -> Result<u64> {
        let library = self.instance.library;
        // SAFETY: `malloc` takes any size.
        let from_libc = || unsafe { libc::malloc(bytes.len() + 1) } as u64;
        let block = (library.manifest.allocator.as_ref()).map_or_else(from_libc, |it| {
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
        let known = || self.instance.lock().handles.token_at(kind, address);
        let borrow = || self.instance.lock().handles.borrow(kind, address, thread);
        match &ty.action {
            Action::Makes {
                parents, may_exist, ..
            } => {
                if let Some(token) = may_exist.then(known).flatten() {
                    return Ok(token);
                }
                let parent = parents
                    .iter()
                    .find_map(|index| self.token_in(scope, *index));
                (self.instance).add_handle(kind_of_new(ty), address, parent.unwrap_or(0))
            }
            Action::Borrows if self.worker.callbacks.borrow().is_empty() => {
                Err("its result lasts for a callback, and none is under way".into())
            }
            Action::Borrows => {
                borrow().inspect(|token| self.worker.borrowed.borrow_mut().push(*token))
            }
            _ => match known() {
                None if self.is_callback => borrow().inspect(|token| self.borrowed.push(*token)),
                known => Ok(known.unwrap_or(0)),
            },
        }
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
        if let Some(length) = signature.result.as_ref().and_then(Type::early_measure) {
            let _ = self.measure(length, arguments);
        }
    }

    fn send_loan(&mut self, loan: &Loan, at: At, scope: Scope, to: &mut Vec<u8>) -> Result<()> {
        to.push((!at.is_null()).into());
        if at.is_null() {
            return Ok(());
        }
        let bytes = self.bytes_of(loan, at, scope)?;
        if loan.life == Life::Reserved {
            to.push(self.is_ok.into());
        }
        if loan.life == Life::Reserved && self.is_ok {
            let token = self.uses.first().map_or(0, |it| it.token);
            to.run(bytes);
            return reservations::add(self.instance, token, at, bytes)
                .map(|words| words.into_iter().for_each(|it| to.word(it)));
        }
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

    fn send_texts(
        &mut self,
        (count, free): (&Amount, usize),
        at: At,
        scope: Scope,
        to: &mut Vec<u8>,
    ) -> Result<()> {
        to.push((!at.is_null()).into());
        if at.is_null() {
            return Ok(());
        }
        let count = length(self.measure(count, scope)?, 8)?;
        to.word(count as u64);
        for text in (0..count).map(|index| at.plus(8 * index).follow()) {
            to.push((!text.is_null()).into());
            (!text.is_null()).then(|| to.run(text.string()));
        }
        let function = self.instance.library.functions[free];
        if function == 0 {
            return Err("the library lacks the function that frees it".into());
        }
        // SAFETY: the manifest, which is trusted, names this function to free the array.
        unsafe { call_with_words(function, &[at.address()]) };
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
        // SAFETY: `at` is accessed only for what the library lends or passes, and only if it is not null. Then it has
        // just done so, and the manifest vouches for its length. The call still holds its handles, so no call that
        // ends the loan can have run since.
        let at = unsafe { At::new(value) };
        let manifest = &self.instance.library.manifest;
        match ty {
            Reference::Handle(handle) => to.word(self.token_for(handle, value, scope)?),
            Reference::Loan(loan) => self.send_loan(loan, at, scope, to)?,
            Reference::Scratch(_) => self.send_scratch(at, to),
            Reference::Texts { count, free } => self.send_texts((count, *free), at, scope, to)?,
            Reference::Object { kind, action } => {
                objects::send(manifest, (*kind, action), at, &mut self.objects, to)
            }
            Reference::Table(all) => {
                let fits =
                    |table: &usize| all.len() == 1 || is_version_of(&manifest.tables[*table], at);
                let place = (value != 0).then(|| all.iter().position(fits)).flatten();
                if value != 0 && place.is_none() {
                    return Err("the manifest has no table of that version".into());
                }
                to.push(place.is_some().into());
                to.extend(place.filter(|_| all.len() > 1).map(|it| it as u8));
            }
            Reference::Callback { .. } | Reference::Disposer { .. } | Reference::Output => {
                to.push((value != 0).into())
            }
        }
        Ok(())
    }

    fn receive(&mut self, ty: &'static Reference, scope: Scope, from: &mut Reader) -> Result<u64> {
        match ty {
            Reference::Handle(handle) => self.receive_handle(handle, from.word()?),
            Reference::Callback { index, is_nullable } => match from.word()? {
                0 => null(*is_nullable || self.is_callback),
                number => callback::address(self.instance, *index, number),
            },
            Reference::Loan(loan) => self.receive_gift(loan, scope, from),
            Reference::Object { kind, .. } => {
                objects::make(&self.instance.library.manifest, *kind, from.word()?)
            }
            Reference::Disposer { callback, buffer } => {
                let (destructor, copy) =
                    disposals::receive(self.instance, (*callback, *buffer), scope, from)?;
                self.disposals.push(copy);
                Ok(destructor)
            }
            Reference::Output => {
                self.outputs.push(Output::new()?);
                Ok(self.outputs[self.outputs.len() - 1].descriptor())
            }
            Reference::Scratch(_) | Reference::Table(_) | Reference::Texts { .. } => {
                Err(MALFORMED.into())
            }
        }
    }
}

impl Drop for LibrarySide<'_> {
    fn drop(&mut self) {
        self.gifts.iter().for_each(|address| self.free(*address));
        for address in &self.disposals {
            self.instance.lock().disposals.remove(address);
        }
        for token in &self.borrowed {
            (self.instance.lock().handles)
                .give_back(*token, &mut self.worker.releases.borrow_mut());
        }
    }
}
