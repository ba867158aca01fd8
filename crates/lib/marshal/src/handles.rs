//! The table of *handles*: the library's objects, such as a connection or a statement, that its caller has open.
//!
//! The table lives on the library's side. The caller never gets an object's address, only a *token*: a number made of
//! the handle's kind, its index in the table, and a generation that changes when that index is reused. So a token that
//! is forged, stale or of the wrong kind is refused before the library runs. No pointer is followed here.
//!
//! Handles form trees, as a statement belongs to its connection, and calls on one tree take turns unless the manifest
//! says otherwise. A call goes through `acquire`, `take_dependents`, the library's function, `settle` and `release`.
//! Nothing here locks or waits: `louver_domain` does both around this table.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};

use louver_manifest::{Action, Handle, Kind, Orphan};

use crate::wire::Result;

const INDEX_BITS: u32 = 20;
const GENERATIONS: u32 = 1 << 24;
/// No address has these top bits, so a program that follows a token faults at once.
const MARK: u64 = 0x4c << 56;

pub type Thread = usize;
pub type Index = usize;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    Live,
    /// The object is an argument of a callback on this thread, and its token lasts only for that callback.
    Borrowed(Thread),
    /// A call is freeing it.
    Ending,
    /// The handle has ended, but its node is still needed, by children that stay or by a call.
    Dead,
    #[default]
    Free,
}

#[derive(Default)]
struct Node {
    state: State,
    generation: u32,
    kind: usize,
    address: u64,
    parent: Option<Index>,
    children: BTreeSet<Index>,
    maker: Thread,
    /// How many calls have this handle as an argument, and how many have it or a descendant.
    users: u32,
    users_below: u32,
    /// The only thread that may now use this handle or a descendant, and how many of its calls hold it.
    owner: Option<(Thread, u32)>,
    has_loans: bool,
    is_marked: bool,
    /// How many of its children are of a kind that `takes_parent`, and so have this handle to themselves.
    takers: u32,
    /// The handle is from before a fork, so the parent process is the one to close it if it is abandoned.
    is_inherited: bool,
}

/// A handle among a call's arguments.
#[derive(Clone, Copy)]
pub struct Use<'m> {
    pub token: u64,
    pub ty: &'m Handle,
}

/// A notice to the caller that it may free its copies of the bytes that a handle has lent. If `is_final`, the handle
/// has ended. Otherwise it has only changed, which ends just the loans that are `lent`.
pub struct Release {
    pub token: u64,
    pub is_final: bool,
}

/// An object whose handle has ended, and that the library must still be told to close.
pub struct Leftover {
    pub kind: usize,
    pub address: u64,
}

pub struct Handles<'m> {
    kinds: &'m [Kind],
    nodes: Vec<Node>,
    free: Vec<Index>,
    by_address: HashMap<(usize, u64), Index>,
    /// Random, so that another instance's token is refused, and not taken for one of this one's.
    first_generation: u32,
}

fn index_of(token: u64) -> Index {
    (token >> 4) as usize % (1 << INDEX_BITS)
}

impl Use<'_> {
    pub fn is_exclusive(&self) -> bool {
        matches!(
            self.ty.action,
            Action::Changes | Action::ChangesUnmarked | Action::Frees { .. }
        )
    }
}

impl<'m> Handles<'m> {
    pub fn new(kinds: &'m [Kind]) -> Self {
        Self {
            kinds,
            nodes: Vec::new(),
            free: Vec::new(),
            by_address: HashMap::new(),
            first_generation: RandomState::new().hash_one(0) as u32 % GENERATIONS,
        }
    }

    fn token(&self, index: Index) -> u64 {
        let node = &self.nodes[index];
        MARK | (node.kind as u64) << 48 | u64::from(node.generation) << 24 | (index as u64) << 4
    }

    fn kind(&self, index: Index) -> &'m Kind {
        &self.kinds[self.nodes[index].kind]
    }

    fn lineage(&self, index: Index) -> impl Iterator<Item = Index> {
        std::iter::successors(Some(index), |index| self.nodes[*index].parent)
    }

    fn find(&self, token: u64, thread: Thread) -> Option<Index> {
        let index = index_of(token);
        let state = self.nodes.get(index)?.state;
        let is_usable = state == State::Live || state == State::Borrowed(thread);
        (is_usable && self.token(index) == token).then_some(index)
    }

    pub fn address(&self, used: Use, thread: Thread) -> Result<u64> {
        match self
            .find(used.token, thread)
            .map(|index| &self.nodes[index])
        {
            Some(node) if used.ty.kinds.contains(&node.kind) => Ok(node.address),
            _ => {
                let (token, kind) = (used.token, &self.kinds[used.ty.kinds[0]].name);
                Err(format!("{token:#x} is not an open {kind}"))
            }
        }
    }

    /// Whether the call frees a handle that has gone already, and may have gone with its parent or in a fork. Such a
    /// call is no mistake of the caller's.
    pub fn is_spent(&self, used: Use, thread: Thread) -> bool {
        let kind = (used.token >> 48) as u8 as usize;
        matches!(used.ty.action, Action::Frees { .. })
            && used.token >> 56 == MARK >> 56
            && used.ty.kinds.contains(&kind)
            && (self.kinds[kind].if_parent_ends == Orphan::Close
                || self.kinds[kind].nests
                || self.kinds[kind].dies_on_fork)
            && self.find(used.token, thread).is_none()
    }

    /// The handle that a call must have to itself: the topmost of the used one and its ancestors below any that is
    /// `concurrent`, since those share state that the library does not lock.
    fn lock_of(&self, used: Use) -> Option<Index> {
        let index = index_of(used.token);
        let family = self
            .lineage(index)
            .take_while(|each| !self.kind(*each).concurrent);
        match used.ty.action {
            Action::Shares => None,
            _ => family.last().or(used.is_exclusive().then_some(index)),
        }
    }

    fn must_wait(&self, used: Use, thread: Thread) -> bool {
        let is_taken = |each: Index| {
            self.nodes[each]
                .owner
                .is_some_and(|(owner, _)| owner != thread)
        };
        used.ty.action != Action::Shares && self.lineage(index_of(used.token)).any(is_taken)
    }

    /// Whether the library frees this child by itself, in a call that frees its parent.
    fn is_freed_along(&self, child: Index, parent: Use) -> bool {
        parent.ty.action == Action::Frees { only_if_ok: false } && self.is_nested(child)
    }

    fn is_nested(&self, index: Index) -> bool {
        let Node { kind, parent, .. } = self.nodes[index];
        self.kinds[kind].nests && parent.is_some_and(|parent| self.nodes[parent].kind == kind)
    }

    fn check_exclusive(&self, used: Use, others: &[Use]) -> Result<()> {
        let index = index_of(used.token);
        let (node, name) = (&self.nodes[index], &self.kind(index).name);
        let is_freed = matches!(used.ty.action, Action::Frees { .. });
        let children = || node.children.iter().copied();
        let is_needed = |child: Index| match self.kind(child).if_parent_ends {
            _ if self.is_freed_along(child, used) => self.nodes[child].users_below > 0,
            Orphan::Stay => false,
            Orphan::Refuse if is_freed => true,
            _ => self.nodes[child].users_below > 0,
        };
        let is_twice = others
            .iter()
            .filter(|other| other.token == used.token)
            .count()
            > 1;
        if node.state != State::Live || node.users > 0 || is_twice {
            Err(format!("this {name} is in use by another call"))
        } else if used.ty.action == Action::ChangesUnmarked && node.is_marked {
            Err(format!(
                "this {name} has been used, and the call needs a new one"
            ))
        } else if let Some(child) = children().find(|child| is_needed(*child)) {
            Err(format!(
                "a {} of this {name} is still in use",
                self.kind(child).name
            ))
        } else {
            Ok(())
        }
    }

    /// Refuses the use of a handle that a child has to itself (`takes_parent`), and of any descendant of that handle
    /// but through that child.
    fn check_takers(&self, used: Use) -> Result<()> {
        let mut is_through_taker = false;
        for each in self.lineage(index_of(used.token)) {
            if self.nodes[each].takers > u32::from(is_through_taker) {
                let mut kinds = self.nodes[each]
                    .children
                    .iter()
                    .map(|child| self.kind(*child));
                let taker = kinds
                    .find(|kind| kind.takes_parent)
                    .map_or("", |kind| &kind.name);
                return Err(format!(
                    "a {taker} has this {} to itself",
                    self.kind(each).name
                ));
            }
            is_through_taker = self.kind(each).takes_parent;
        }
        Ok(())
    }

    /// Takes all of a call's handles, or none. False if it must wait for another thread.
    pub fn acquire(&mut self, uses: &[Use], thread: Thread) -> Result<bool> {
        for used in uses {
            self.address(*used, thread)?;
        }
        if uses.iter().any(|used| self.must_wait(*used, thread)) {
            return Ok(false);
        }
        for used in uses {
            self.check_takers(*used)?;
            if used.is_exclusive() {
                self.check_exclusive(*used, uses)?;
            }
        }
        for used in uses {
            self.count(*used, 1, thread);
            let node = &mut self.nodes[index_of(used.token)];
            match used.ty.action {
                Action::Frees { .. } => node.state = State::Ending,
                Action::Marks => node.is_marked = true,
                _ => {}
            }
        }
        Ok(true)
    }

    fn count(&mut self, used: Use, change: i32, thread: Thread) {
        if let Some(lock) = self.lock_of(used) {
            let owner = &mut self.nodes[lock].owner;
            let calls = owner
                .map_or(0, |(_, calls)| calls)
                .wrapping_add_signed(change);
            *owner = (calls > 0).then_some((thread, calls));
        }
        let node = &mut self.nodes[index_of(used.token)];
        node.users = node.users.wrapping_add_signed(change);
        let mut next = Some(index_of(used.token));
        while let Some(node) = next.map(|index| &mut self.nodes[index]) {
            node.users_below = node.users_below.wrapping_add_signed(change);
            next = node.parent;
        }
    }

    /// Before a call that changes or frees a handle, ends the children that go with it. Returns the objects to close.
    pub fn take_dependents(&mut self, used: Use, releases: &mut Vec<Release>) -> Vec<Leftover> {
        let children = &self.nodes[index_of(used.token)].children;
        if !used.is_exclusive() || children.is_empty() {
            return Vec::new();
        }
        let goes = |child: &Index| {
            self.kind(*child).if_parent_ends == Orphan::Close || self.is_freed_along(*child, used)
        };
        let roots = children.iter().copied().filter(goes).collect();
        self.take_trees(roots, releases)
    }

    /// Ends these handles and their descendants. Returns the objects to close, each once, children before parents.
    fn take_trees(&mut self, mut all: Vec<Index>, releases: &mut Vec<Release>) -> Vec<Leftover> {
        let mut visited = 0;
        while let Some(index) = all.get(visited) {
            all.extend(&self.nodes[*index].children);
            visited += 1;
        }
        let (mut leftovers, taken) = (Vec::new(), BTreeSet::from_iter(all.iter().copied()));
        for index in all.into_iter().rev() {
            let Node {
                kind,
                address,
                state,
                ..
            } = self.nodes[index];
            if state == State::Live {
                // A nested one goes with its parent, which commits or aborts it as the caller has asked.
                let parent = self.nodes[index].parent.filter(|_| self.is_nested(index));
                if parent
                    .is_none_or(|it| self.nodes[it].state == State::Live && !taken.contains(&it))
                {
                    leftovers.push(Leftover { kind, address });
                }
                self.end(index, releases);
            }
        }
        leftovers
    }

    /// Applies what a call has done to a handle: ends it if it was freed, or its loans if it was changed. It runs after
    /// the library has returned, and before the reply is made.
    pub fn settle(&mut self, used: Use, is_ok: bool, releases: &mut Vec<Release>) {
        let (index, token) = (index_of(used.token), used.token);
        match used.ty.action {
            Action::Frees { only_if_ok: true } if !is_ok => self.nodes[index].state = State::Live,
            Action::Frees { .. } => self.end(index, releases),
            Action::Changes | Action::ChangesUnmarked if self.nodes[index].has_loans => releases
                .push(Release {
                    token,
                    is_final: false,
                }),
            _ => {}
        }
    }

    pub fn release(&mut self, used: Use, thread: Thread) {
        self.count(used, -1, thread);
        self.collect(index_of(used.token));
    }

    fn end(&mut self, index: Index, releases: &mut Vec<Release>) {
        let token = self.token(index);
        let node = &mut self.nodes[index];
        node.state = State::Dead;
        if node.has_loans {
            releases.push(Release {
                token,
                is_final: true,
            });
        }
        let key = (node.kind, node.address);
        if let Some(parent) = node.parent.filter(|_| self.kinds[key.0].takes_parent) {
            self.nodes[parent].takers -= 1;
        }
        // The library may have reused the address already.
        if self.by_address.get(&key) == Some(&index) {
            self.by_address.remove(&key);
        }
        self.collect(index);
    }

    fn collect(&mut self, index: Index) {
        let mut next = Some(index);
        while let Some(index) = next {
            let node = &mut self.nodes[index];
            if node.state != State::Dead || node.users_below > 0 || !node.children.is_empty() {
                return;
            }
            (node.state, next) = (State::Free, node.parent);
            self.free.push(index);
            next.map(|parent| self.nodes[parent].children.remove(&index));
        }
    }

    fn insert(
        &mut self,
        kind: usize,
        address: u64,
        state: State,
        parent: Option<Index>,
        maker: Thread,
    ) -> Result<Index> {
        let index = self.free.pop().unwrap_or(self.nodes.len());
        if index >> INDEX_BITS != 0 {
            return Err(format!("at most {} handles may be open", 1 << INDEX_BITS));
        }
        let node = Node {
            state,
            generation: (self.nodes.get(index)).map_or(self.first_generation, |old| {
                (old.generation + 1) % GENERATIONS
            }),
            kind,
            address,
            parent,
            maker,
            ..Node::default()
        };
        match self.nodes.get_mut(index) {
            Some(slot) => *slot = node,
            None => self.nodes.push(node),
        }
        if let Some(parent) = parent.map(|parent| &mut self.nodes[parent]) {
            parent.children.insert(index);
            parent.takers += u32::from(self.kinds[kind].takes_parent);
        }
        Ok(index)
    }

    pub fn add(
        &mut self,
        kind: usize,
        address: u64,
        parent: Option<u64>,
        thread: Thread,
    ) -> Result<u64> {
        let parent = parent
            .map(index_of)
            .filter(|at| self.nodes[*at].state == State::Live);
        let index = self.insert(kind, address, State::Live, parent, thread)?;
        self.by_address.insert((kind, address), index);
        Ok(self.token(index))
    }

    pub fn token_at(&self, kind: usize, address: u64) -> Option<u64> {
        Some(self.token(*self.by_address.get(&(kind, address))?))
    }

    pub fn borrow(&mut self, kind: usize, address: u64, thread: Thread) -> Result<u64> {
        let index = self.insert(kind, address, State::Borrowed(thread), None, thread)?;
        Ok(self.token(index))
    }

    pub fn give_back(&mut self, token: u64, releases: &mut Vec<Release>) {
        self.end(index_of(token), releases);
    }

    /// The handle for whose life the caller keeps what a call on `token` lends.
    pub fn lender(&mut self, token: u64) -> u64 {
        let keeps = |each: &Index| !self.kind(*each).lends_from_parent;
        let index = self
            .lineage(index_of(token))
            .find(keeps)
            .unwrap_or(index_of(token));
        self.nodes[index].has_loans = true;
        self.token(index)
    }

    /// Ends the handles that a caller has left open, and returns the objects to close. With a `thread`, it takes only
    /// the children that this thread has made, which it must close itself since they may hold a lock.
    pub fn take_abandoned(&mut self, thread: Option<Thread>) -> Vec<Leftover> {
        let is_due = |index: &Index| {
            let node = &self.nodes[*index];
            node.state == State::Live
                && !node.is_inherited
                && node.users_below == 0
                && thread.is_none_or(|thread| node.maker == thread && node.parent.is_some())
                && !self
                    .lineage(*index)
                    .any(|each| self.nodes[each].owner.is_some())
        };
        let roots = (0..self.nodes.len()).filter(is_due).collect();
        self.take_trees(roots, &mut Vec::new())
    }

    /// Runs in the child of a fork. The handles that it has inherited are still the parent process's to close.
    pub fn after_fork(&mut self) {
        for index in 0..self.nodes.len() {
            self.nodes[index].is_inherited = true;
            if self.nodes[index].state == State::Live && self.kind(index).dies_on_fork {
                self.end(index, &mut Vec::new());
            }
        }
    }
}
