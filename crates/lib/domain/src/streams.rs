//! *Streams*: structs that a caller allocates and that a library keeps state in, as zlib's `z_stream`.
//!
//! Such a library may remember the struct's address, and trusts the pointers that it has put there, so a new copy for
//! each call would not do. Each open stream has a *home*: a block on the library's side, which is a handle, and whose
//! token the caller has in the struct's `state` member. For a call, `call` moves the members that both sides use from
//! the call's copy into the home, and back. The others never leave the home.

use louver_manifest::{Member, Stream, Struct, Type};
use louver_marshal::handles::{Leftover, Use};
use louver_marshal::memory::{At, Scope};
use louver_marshal::wire::Result;

use crate::instance::Instance;
use crate::worker::{self, Worker};

/// Aligned as `malloc`'s blocks are.
pub type Home = Box<[u128]>;

struct Argument {
    ty: &'static Stream,
    definition: &'static Struct,
    /// Where the call has its pointer to the struct.
    pointer: At,
    /// The call's copy of the caller's struct.
    copy: At,
    state_offset: usize,
    /// 0 if the stream is not open.
    token: u64,
    /// The home of a stream that is not open yet.
    new_home: Option<Home>,
}

/// The streams among one call's arguments.
pub struct Streams(Vec<Argument>);

fn is_shared(member: &&Member) -> bool {
    !matches!(&member.ty, Type::Number(number) if number.secrecy.is_some())
}

impl Argument {
    fn of((member, pointer): (&'static Member, At)) -> Option<Self> {
        let Type::Buffer(buffer) = &member.ty else {
            return None;
        };
        let (ty, Some(Type::Struct(definition))) = (buffer.stream.as_ref()?, &buffer.sent) else {
            return None;
        };
        let (copy, state_offset) = (
            Some(pointer.follow()).filter(|it| !it.is_null())?,
            definition.state?,
        );
        let token = if ty.is_new {
            0
        } else {
            copy.plus(state_offset).word()
        };
        Some(Self {
            ty,
            definition,
            pointer,
            copy,
            state_offset,
            token,
            new_home: None,
        })
    }

    fn used(&self) -> Use<'static> {
        Use {
            token: self.token,
            ty: &self.ty.handle,
        }
    }

    fn shared_members(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.definition.variants[0].members.iter().filter(is_shared))
            .map(|it| (it.offset, it.ty.size()))
    }

    fn move_in(&mut self, instance: &Instance) -> Result<()> {
        let units = self.definition.variants[0].size.div_ceil(size_of::<u128>());
        let address = if self.token == 0 {
            self.new_home
                .insert(vec![0; units].into())
                .as_mut_ptr()
                .expose_provenance() as u64
        } else {
            let shared = instance.lock();
            let address = shared.handles.address(self.used(), worker::id())?;
            if shared
                .homes
                .get(&address)
                .is_none_or(|home| home.len() != units)
            {
                return Err("its handle is not a stream of that size".into());
            }
            address
        };
        // SAFETY: the home must have the struct's size, and no other user. A new one was allocated above with that
        // size, and only `self` has it. An open one's size was checked above, and this call has its handle to itself.
        let home = unsafe { At::new(address) };
        for (offset, size) in self.shared_members() {
            home.plus(offset).write(self.copy.plus(offset).bytes(size));
        }
        self.pointer.set_word(address);
        Ok(())
    }

    fn move_out(mut self, instance: &Instance, worker: &Worker) -> Result<()> {
        let home = self.pointer.follow();
        self.pointer.set_word(self.copy.address());
        for (offset, size) in self.shared_members() {
            self.copy.plus(offset).write(home.plus(offset).bytes(size));
            // Some of the members point into this call's buffers, which are about to be freed.
            home.plus(offset).clear(size);
        }
        let (kind, address) = (self.ty.handle.kinds[0], home.address());
        let is_open = home.plus(self.state_offset).word() != 0;
        let token = match self.new_home.take() {
            Some(new_home) if is_open => {
                let added = instance.lock().handles.add(kind, address, 0, worker::id());
                let token = added
                    .inspect_err(|_| instance.library.close(vec![Leftover { kind, address }]))?;
                instance.lock().homes.insert(address, new_home);
                token
            }
            Some(_) => 0,
            None if is_open => self.token,
            None => {
                let mut shared = instance.lock();
                shared
                    .handles
                    .give_back(self.token, &mut worker.releases.borrow_mut());
                shared.homes.remove(&address);
                0
            }
        };
        self.copy.plus(self.state_offset).set_word(token);
        Ok(())
    }
}

impl Streams {
    /// Finds the streams among a call's arguments, and adds each one that is open to the call's handles.
    pub fn among(arguments: Scope<'static>, uses: &mut Vec<Use<'static>>) -> Self {
        let all = Vec::from_iter(arguments.members().filter_map(Argument::of));
        uses.extend(all.iter().filter(|it| it.token != 0).map(Argument::used));
        Self(all)
    }

    /// Copies each stream into its home, and points its argument there. The call must have taken its handles, since
    /// another thread may be using a home until then.
    pub fn move_in(&mut self, instance: &Instance) -> Result<()> {
        self.0
            .iter_mut()
            .try_for_each(|each| each.move_in(instance))
    }

    /// Copies each stream back out of its home. It stays open for as long as the library leaves a pointer in its
    /// `state`.
    pub fn move_out(self, instance: &Instance, worker: &Worker) -> Result<()> {
        self.0
            .into_iter()
            .try_for_each(|each| each.move_out(instance, worker))
    }
}
