//! Handles that change their parent, as an LMDB cursor does when it is renewed for another transaction. Between two
//! parents such a handle is *asleep*: its object still points to the one that has gone, so it can only be freed or
//! moved. One that is *stunned* keeps its parent, but sleeps until a call wakes it. Compiled calls leave both to the
//! general path.

use std::sync::atomic::Ordering::{Relaxed, Release as Publish};

use louver_manifest::Orphan;

use super::{Descent, Handles, Use};
use crate::board::{Index, index_of};

impl Handles<'_> {
    /// No call may have the handle, and it has no children.
    fn give_parent(&mut self, index: Index, parent: Option<Index>) {
        let former = self.leave_parent(index);
        let descent = parent.map_or_else(Descent::default, |it| {
            self.adopt(index, self.kind(index), it)
        });
        let (latch, node) = (self.latch(index), &mut self.nodes[index]);
        (node.parent, node.place, node.is_asleep) = (parent, descent.place, parent.is_none());
        node.root = descent.root.unwrap_or(index);
        node.has_far_turn = descent.has_far_turn;
        latch
            .lender
            .store(descent.lender.unwrap_or(node.token), Relaxed);
        latch.pass.store(node.pass(), Publish);
        former.inspect(|former| self.collect(*former));
    }

    /// For a call that has the handle to itself.
    pub fn set_stunned(&mut self, token: u64, is_stunned: bool) {
        let index = index_of(token);
        self.nodes[index].is_asleep = is_stunned;
        self.latch(index)
            .pass
            .store(self.nodes[index].pass(), Publish);
    }

    /// Before a call that changes or frees their parent, and that has its turn.
    pub(super) fn let_children_sleep(&mut self, parent: Index) {
        if !self.latch(parent).is_marked.load(Relaxed) {
            return;
        }
        for child in self.nodes[parent].children.clone() {
            let may_sleep =
                self.kind(child).if_parent_ends == Orphan::Sleep && !self.kind(child).takes_parent;
            if may_sleep && self.is_live(child) && self.nodes[child].children.is_empty() {
                self.give_parent(child, None);
            }
        }
    }

    /// Takes the place of `release` for a handle that a call `Moves`, while that call still has the new parent. There is
    /// none if the call has failed.
    pub fn release_moved(&mut self, used: Use, parent: Option<u64>) {
        let index = index_of(used.token);
        self.release(used);
        let parent = parent
            .map(index_of)
            .filter(|it| *it != index && !self.kind(index).takes_parent);
        match parent {
            Some(_) => self.give_parent(index, parent),
            None => self
                .latch(index)
                .pass
                .store(self.nodes[index].pass(), Publish),
        }
    }
}
