//! The table of *handles*: the library's objects, such as a connection or a statement, that its caller has open.
//!
//! The table lives on the library's side. The caller never gets an object's address, only a *token*: a number made of
//! the handle's kind, its index in the table, and a generation that changes when that index is reused. So a token that
//! is forged, stale or of the wrong kind is refused before the library runs. No pointer is followed here.
//!
//! Handles form trees, as a statement belongs to its connection, and calls on one tree take turns unless the manifest
//! says otherwise. A call goes through `acquire`, `take_dependents`, the library's function, `settle` and `release`.
//! Nothing here waits, and `louver_domain` holds a lock around this table. Compiled calls do without that lock, by the
//! `board`, so each check here also counts the claims that they have made there.

mod moves;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::{Relaxed, Release as Publish, SeqCst};

use louver_manifest::{Action, Handle, Kind, Orphan};

use crate::board::{
    Board, Claim, INDEX_MASK, INDEX_SHIFT, Index, Latch, MAX_HANDLES, Thread, Turn, index_of,
    mark_of, owner_of,
};
use crate::wire::Result;

/// The lowest bit of a token's generation, and all of them.
const GENERATION: u64 = 1 << 24;
const GENERATIONS: u64 = (1 << 48) - GENERATION;
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// It may be used, unless its latch has no pass because a call is freeing it.
    Live,
    /// The object is an argument of a callback on its maker's thread, and its token lasts only for that callback.
    Borrowed,
    /// The handle has ended, but its node is still needed, by children that stay or by a call.
    Dead,
    #[default]
    Free,
}

#[derive(Default)]
struct Node {
    state: State,
    /// It is kept while the node is free, for the generation in it.
    token: u64,
    kind: usize,
    address: u64,
    parent: Option<Index>,
    children: Vec<Index>,
    /// Its position among its parent's children.
    place: usize,
    /// The topmost of this handle and its ancestors below any that is `concurrent`, whose turn guards them all, since
    /// they share state that the library does not lock. One that is `concurrent` has itself here.
    root: Index,
    /// A call on it must also wait for a turn above its root, of which compiled calls know nothing.
    has_far_turn: bool,
    maker: Thread,
    /// How many handles were made before this one.
    birth: u64,
    /// Whether `by_address` has had this handle, and whether `unlisted` has this index.
    is_listed: bool,
    awaits_listing: bool,
    /// How many general calls have this handle as an argument, and how many have it or a descendant.
    users: u32,
    users_below: u32,
    /// How the first of the general calls that have this node's turn got it, and how many they are.
    holders: Option<(Claim, u32)>,
    /// How many of its children are of a kind that `takes_parent`, and so have this handle to themselves.
    takers: u32,
    /// The handle is from before a fork, so the parent process is the one to close it if it is abandoned.
    is_inherited: bool,
    /// It has outlived its parent or is stunned, and can only be freed, moved or woken.
    is_asleep: bool,
}

/// What a new handle has from its parent. Where that is None, it has itself.
#[derive(Default)]
struct Descent {
    place: usize,
    root: Option<Index>,
    has_far_turn: bool,
    lender: Option<u64>,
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
    board: &'m Board,
    nodes: Vec<Node>,
    free: Vec<Index>,
    by_address: foldhash::HashMap<(usize, u64), Index>,
    /// The handles that `by_address` lacks. Most end before anyone asks for one by its address.
    unlisted: Vec<Index>,
    births: u64,
    /// Random, so that another instance's token is refused, and not taken for one of this one's.
    first_generation: u64,
}

impl Node {
    /// What its latch holds while calls may use it.
    fn pass(&self) -> u64 {
        self.token & !INDEX_MASK
            | (self.root as u64) << INDEX_SHIFT
            | u64::from(self.has_far_turn | self.is_asleep) << 63
    }
}

impl Use<'_> {
    pub fn is_exclusive(&self) -> bool {
        self.ty.action.is_exclusive()
    }

    fn takes_sleeper(&self) -> bool {
        self.ty.wakes
            || matches!(
                self.ty.action,
                Action::Frees { .. } | Action::Moves(_) | Action::Stuns(_)
            )
    }
}

impl<'m> Handles<'m> {
    /// No latch of the board may have a pass.
    pub fn new(kinds: &'m [Kind], board: &'m Board) -> Self {
        Self::with_seed(kinds, board, RandomState::new().hash_one(0))
    }

    /// The same calls then get the same tokens, as a test needs whose messages may have a token in place of data.
    pub fn with_seed(kinds: &'m [Kind], board: &'m Board, seed: u64) -> Self {
        Self {
            kinds,
            board,
            nodes: Vec::new(),
            free: Vec::new(),
            by_address: Default::default(),
            unlisted: Vec::new(),
            births: 0,
            first_generation: seed & GENERATIONS,
        }
    }

    fn token(&self, index: Index) -> u64 {
        self.nodes[index].token
    }

    fn kind(&self, index: Index) -> &'m Kind {
        &self.kinds[self.nodes[index].kind]
    }

    fn latch(&self, index: Index) -> &'m Latch {
        &self.board.latches[index % MAX_HANDLES]
    }

    fn is_live(&self, index: Index) -> bool {
        self.nodes[index].state == State::Live && self.latch(index).pass.load(SeqCst) != 0
    }

    fn lineage(&self, index: Index) -> impl Iterator<Item = Index> {
        std::iter::successors(Some(index), |index| self.nodes[*index].parent)
    }

    /// These handles and their descendants, parents first.
    fn trees(&self, mut all: Vec<Index>) -> Vec<Index> {
        let mut visited = 0;
        while let Some(index) = all.get(visited) {
            all.extend(&self.nodes[*index].children);
            visited += 1;
        }
        all
    }

    fn has_compiled_user(&self, index: Index) -> bool {
        self.latch(index).sharers.load(SeqCst) > 0
            || self.latch(self.nodes[index].root).turn.is_for(index)
    }

    /// Whether a call has this handle or a descendant.
    fn has_user_below(&self, index: Index) -> bool {
        self.nodes[index].users_below > 0
            || (self.trees(vec![index]).into_iter()).any(|it| self.has_compiled_user(it))
    }

    fn find(&self, token: u64, thread: Thread) -> Option<Index> {
        let index = index_of(token);
        let node = self.nodes.get(index)?;
        let is_usable =
            (node.state == State::Borrowed && node.maker == thread) || self.is_live(index);
        let is_open = [0, owner_of(thread)].contains(&self.latch(index).owner.load(Relaxed));
        (is_usable && is_open && self.token(index) == token).then_some(index)
    }

    pub fn address(&self, used: Use, thread: Thread) -> Result<u64> {
        match self
            .find(used.token, thread)
            .map(|index| &self.nodes[index])
        {
            Some(node) if node.is_asleep && !used.takes_sleeper() => Err(format!(
                "this {} must be renewed or reset first",
                self.kinds[node.kind].name
            )),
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
            && used.token >> 48 == mark_of(kind).into()
            && used.ty.kinds.contains(&kind)
            && (matches!(
                self.kinds[kind].if_parent_ends,
                Orphan::Close | Orphan::Sleep
            ) || self.kinds[kind].nests
                || self.kinds[kind].dies_on_fork)
            && self.find(used.token, thread).is_none()
    }

    /// The node whose turn a call needs.
    fn lock_of(&self, used: Use) -> Option<Index> {
        let index = index_of(used.token);
        let is_needed = used.ty.action != Action::Shares
            && (used.is_exclusive() || !self.kind(index).concurrent);
        is_needed.then_some(self.nodes[index].root)
    }

    fn must_wait(&self, used: Use, thread: Thread) -> bool {
        let is_taken = |each: Index| self.latch(each).turn.is_anothers(thread);
        used.ty.action != Action::Shares && self.lineage(index_of(used.token)).any(is_taken)
    }

    /// Takes the turn that the call needs, unless it must wait. Compiled calls do not look at the turn of a
    /// `concurrent` handle, so taking that one hinders them.
    fn lock(&mut self, used: Use, thread: Thread) -> bool {
        let Some(root) = self.lock_of(used) else {
            return true;
        };
        let claim = self.latch(root).turn.take(thread);
        if claim == Claim::Wait {
            return false;
        }
        self.nodes[root].holders.get_or_insert((claim, 0)).1 += 1;
        self.board.hinder(self.kind(root).concurrent.into());
        true
    }

    fn unlock(&mut self, used: Use) {
        let Some(root) = self.lock_of(used) else {
            return;
        };
        self.board.hinder(-i32::from(self.kind(root).concurrent));
        match self.nodes[root].holders.take() {
            Some((claim, 1)) => self.latch(root).turn.give_up(claim),
            other => self.nodes[root].holders = other.map(|(claim, calls)| (claim, calls - 1)),
        }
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
            _ if matches!(used.ty.action, Action::Moves(_)) => true,
            _ if self.is_freed_along(child, used) => self.has_user_below(child),
            Orphan::Stay => false,
            Orphan::Refuse if is_freed => true,
            _ => self.has_user_below(child),
        };
        let is_twice = others
            .iter()
            .filter(|other| other.token == used.token)
            .count()
            > 1;
        if !self.is_live(index) || node.users > 0 || self.has_compiled_user(index) || is_twice {
            Err(format!("this {name} is in use by another call"))
        } else if used.ty.action == Action::ChangesUnmarked
            && self.latch(index).is_marked.load(Relaxed)
        {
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
        let locked = uses
            .iter()
            .take_while(|used| self.lock(**used, thread))
            .count();
        let check = |used: &Use| {
            self.check_takers(*used)?;
            if used.is_exclusive() {
                self.check_exclusive(*used, uses)
            } else {
                Ok(())
            }
        };
        let outcome = if locked < uses.len() {
            Ok(false)
        } else {
            uses.iter().try_for_each(check).map(|()| true)
        };
        if outcome != Ok(true) {
            uses[..locked].iter().for_each(|used| self.unlock(*used));
            return outcome;
        }
        for used in uses {
            self.count(*used, 1);
            let latch = self.latch(index_of(used.token));
            match used.ty.action {
                Action::Frees { .. } | Action::Moves(_) => latch.pass.store(0, SeqCst),
                Action::Marks => latch.is_marked.store(true, Relaxed),
                _ => {}
            }
        }
        outcome
    }

    fn count(&mut self, used: Use, change: i32) {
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
        let index = index_of(used.token);
        if !used.is_exclusive() || self.nodes[index].children.is_empty() {
            return Vec::new();
        }
        self.let_children_sleep(index);
        let goes = |child: &Index| {
            matches!(
                self.kind(*child).if_parent_ends,
                Orphan::Close | Orphan::Sleep
            ) || self.is_freed_along(*child, used)
        };
        let roots = self.nodes[index]
            .children
            .iter()
            .copied()
            .filter(goes)
            .collect();
        self.take_trees(roots, releases)
    }

    /// Ends these handles and their descendants. Returns the objects to close, each once, children before parents.
    fn take_trees(&mut self, roots: Vec<Index>, releases: &mut Vec<Release>) -> Vec<Leftover> {
        let all = self.trees(roots);
        let (mut leftovers, taken) = (Vec::new(), BTreeSet::from_iter(all.iter().copied()));
        for index in all.into_iter().rev() {
            let Node { kind, address, .. } = self.nodes[index];
            if self.is_live(index) {
                // A nested one goes with its parent, which commits or aborts it as the caller has asked.
                let parent = self.nodes[index].parent.filter(|_| self.is_nested(index));
                if parent.is_none_or(|it| self.is_live(it) && !taken.contains(&it)) {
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
        if used.ty.wakes {
            self.set_stunned(token, false);
        }
        match used.ty.action {
            Action::Frees { only_if_ok: true } if !is_ok => self
                .latch(index)
                .pass
                .store(self.nodes[index].pass(), Publish),
            Action::Frees { .. } => self.end(index, releases),
            Action::Changes | Action::ChangesUnmarked | Action::Stuns(_)
                if self.latch(index).has_loans.load(Relaxed) =>
            {
                releases.push(Release {
                    token,
                    is_final: false,
                })
            }
            _ => {}
        }
    }

    pub fn release(&mut self, used: Use) {
        self.unlock(used);
        self.count(used, -1);
        self.collect(index_of(used.token));
    }

    fn end(&mut self, index: Index, releases: &mut Vec<Release>) {
        if self.latch(index).has_loans.load(Relaxed) {
            releases.push(Release {
                token: self.token(index),
                is_final: true,
            });
        }
        self.remove(index);
    }

    /// Ends a handle, and leaves it to the caller of this function to announce the end of its loans.
    #[inline]
    pub fn remove(&mut self, index: Index) {
        self.latch(index).pass.store(0, Relaxed);
        let node = &mut self.nodes[index];
        node.state = State::Dead;
        let (kind, parent) = (node.kind, node.parent);
        if node.is_listed {
            self.unlist(index);
        }
        if let Some(parent) = parent.filter(|_| self.kinds[kind].takes_parent) {
            self.nodes[parent].takers -= 1;
            self.board.hinder(-1);
        }
        self.collect(index);
    }

    #[inline(never)]
    fn unlist(&mut self, index: Index) {
        let key = (self.nodes[index].kind, self.nodes[index].address);
        // The library may have reused the address already.
        if self.by_address.get(&key) == Some(&index) {
            self.by_address.remove(&key);
        }
    }

    #[inline]
    fn collect(&mut self, mut index: Index) {
        loop {
            let node = &mut self.nodes[index];
            if node.state != State::Dead || node.users_below > 0 || !node.children.is_empty() {
                return;
            }
            node.state = State::Free;
            self.free.push(index);
            let Some(parent) = self.leave_parent(index) else {
                return;
            };
            index = parent;
        }
    }

    /// Takes a handle off its parent's list, and returns that parent.
    #[inline(always)]
    fn leave_parent(&mut self, index: Index) -> Option<Index> {
        let (parent, place) = (self.nodes[index].parent?, self.nodes[index].place);
        let siblings = &mut self.nodes[parent].children;
        siblings.swap_remove(place);
        match (siblings.get(place).copied(), siblings.is_empty()) {
            (Some(moved), _) => self.nodes[moved].place = place,
            (None, is_last) => self.latch(parent).has_children.store(!is_last, Relaxed),
        }
        Some(parent)
    }

    #[cold]
    fn grow(&mut self) -> Result<Index> {
        if self.nodes.len() == MAX_HANDLES {
            return Err(format!("at most {MAX_HANDLES} handles may be open"));
        }
        self.nodes.push(Node {
            token: self.first_generation,
            ..Node::default()
        });
        Ok(self.nodes.len() - 1)
    }

    /// Makes `parent` take a new child of that kind, and returns what the child has from it.
    #[inline]
    fn adopt(&mut self, index: Index, kind: &Kind, parent: Index) -> Descent {
        let (above, node) = (self.latch(parent), &mut self.nodes[parent]);
        let shares_turn = !self.kinds[node.kind].concurrent;
        node.children.push(index);
        above.has_children.store(true, Relaxed);
        if kind.takes_parent {
            node.takers += 1;
            self.board.hinder(1);
        }
        Descent {
            place: node.children.len() - 1,
            root: (shares_turn && !kind.concurrent).then_some(node.root),
            has_far_turn: node.has_far_turn || (shares_turn && kind.concurrent),
            lender: kind.lends_from_parent.then(|| above.lender.load(Relaxed)),
        }
    }

    /// Fills a free node, whose counts are all 0, and publishes it. Returns its token.
    #[inline(always)]
    fn insert(
        &mut self,
        (kind, address): (usize, u64),
        parent: Option<Index>,
        state: State,
        maker: Thread,
    ) -> Result<u64> {
        let index = self.free.pop().map_or_else(|| self.grow(), Ok)?;
        let descent = parent.map_or_else(Descent::default, |it| {
            self.adopt(index, &self.kinds[kind], it)
        });
        let (latch, node) = (self.latch(index), &mut self.nodes[index]);
        let generation = (node.token + GENERATION) & GENERATIONS;
        let token = u64::from(mark_of(kind)) << 48 | generation | (index as u64) << INDEX_SHIFT;
        (node.token, node.state, node.kind, node.address) = (token, state, kind, address);
        (node.parent, node.place, node.maker) = (parent, descent.place, maker);
        (node.root, node.has_far_turn) = (descent.root.unwrap_or(index), descent.has_far_turn);
        (node.is_listed, node.is_inherited, node.is_asleep) = (false, false, false);

        let is_borrowed = state == State::Borrowed;
        let borrower = if is_borrowed {
            Turn::of_compiled(maker)
        } else {
            0
        };
        latch.address.store(address, Relaxed);
        latch.lender.store(descent.lender.unwrap_or(token), Relaxed);
        latch.borrower.store(borrower, Relaxed);
        latch.has_loans.store(false, Relaxed);
        latch.is_marked.store(false, Relaxed);
        latch.owner.store(owner_of(maker), Relaxed);
        latch.pass.store(node.pass(), Publish);
        if !is_borrowed {
            (node.birth, self.births) = (self.births, self.births + 1);
            if !std::mem::replace(&mut node.awaits_listing, true) {
                self.unlisted.push(index);
            }
        }
        Ok(token)
    }

    /// `parent` is a token that the call holds, or 0.
    #[inline]
    pub fn add(&mut self, kind: usize, address: u64, parent: u64, thread: Thread) -> Result<u64> {
        let parent = Some(index_of(parent))
            .filter(|at| parent != 0 && self.token(*at) == parent && self.is_live(*at));
        self.insert((kind, address), parent, State::Live, thread)
    }

    #[inline]
    pub fn mark(&self, token: u64) {
        self.latch(index_of(token)).is_marked.store(true, Relaxed);
    }

    /// The token of the handle whose turn guards this one, if that is still open.
    pub fn root_of(&self, token: u64) -> Option<u64> {
        let node = self.nodes.get(index_of(token))?;
        (node.token == token && matches!(node.state, State::Live | State::Borrowed))
            .then(|| self.token(node.root))
    }

    /// The handle that was made last, if it is still open.
    pub fn newest(&self) -> Option<u64> {
        let is_newest =
            |index: &Index| self.is_live(*index) && self.nodes[*index].birth + 1 == self.births;
        (0..self.nodes.len())
            .find(is_newest)
            .map(|index| self.token(index))
    }

    /// The newest handle of an object.
    pub fn token_at(&mut self, kind: usize, address: u64) -> Option<u64> {
        for index in self.unlisted.drain(..) {
            let node = &mut self.nodes[index];
            (node.awaits_listing, node.is_listed) = (false, node.state == State::Live);
            if node.is_listed {
                let (birth, known) = (
                    node.birth,
                    self.by_address
                        .entry((node.kind, node.address))
                        .or_insert(index),
                );
                if self.nodes[*known].birth < birth {
                    *known = index;
                }
            }
        }
        let index = *self.by_address.get(&(kind, address))?;
        // One that a call is freeing is of no use, even to a callback from that call.
        self.is_live(index).then(|| self.token(index))
    }

    pub fn borrow(&mut self, kind: usize, address: u64, thread: Thread) -> Result<u64> {
        self.insert((kind, address), None, State::Borrowed, thread)
    }

    pub fn give_back(&mut self, token: u64, releases: &mut Vec<Release>) {
        self.end(index_of(token), releases);
    }

    /// The handle for whose life the caller keeps what a call on `token` lends.
    pub fn lender(&self, token: u64) -> u64 {
        let lender = self.latch(index_of(token)).lender.load(Relaxed);
        self.latch(index_of(lender)).has_loans.store(true, Relaxed);
        lender
    }

    /// Ends the handles that a caller has left open, and returns the objects to close. With a `thread`, it takes only
    /// the children that this thread has made, which it must close itself since they may hold a lock.
    pub fn take_abandoned(&mut self, thread: Option<Thread>) -> Vec<Leftover> {
        let is_due = |index: &Index| {
            let node = &self.nodes[*index];
            self.is_live(*index)
                && !node.is_inherited
                && thread.is_none_or(|thread| node.maker == thread && node.parent.is_some())
                && self
                    .lineage(*index)
                    .all(|each| self.latch(each).turn.is_free())
                && !self.has_user_below(*index)
        };
        let roots = (0..self.nodes.len()).filter(is_due).collect();
        self.take_trees(roots, &mut Vec::new())
    }

    /// Runs in the child of a fork. The handles that it has inherited are still the parent process's to close.
    pub fn after_fork(&mut self) {
        for index in 0..self.nodes.len() {
            self.nodes[index].is_inherited = true;
            if self.is_live(index) && self.kind(index).dies_on_fork {
                self.end(index, &mut Vec::new());
            }
        }
    }
}
