//! The callee's code that claims a call's handles on the board, and lets them go. `louver_marshal::board` has the
//! rules, and `louver_marshal::handles` the checks that these stand in for. Whatever is not the usual case declines the
//! call.

use std::mem::offset_of;

use dynasmrt::DynamicLabel;
use dynasmrt::x64::Rq::*;
use louver_manifest::{Action, Handle, Manifest, Reference, Type};
use louver_marshal::board::{Board, INDEX_MASK, INDEX_SHIFT, Latch, Turn, mark_of};

use crate::callee::{Compiler, Desk, Held};
use crate::emitter::{Call, Emitter, Place};
use crate::survey::{handles, is_exclusive};

const LATCHES: i32 = offset_of!(Board, latches) as i32;
const HINDRANCES: i32 = offset_of!(Board, hindrances) as i32 - LATCHES;
const MASK: i32 = INDEX_MASK as i32;
const PASS: i32 = offset_of!(Latch, pass) as i32;
const TURN: i32 = offset_of!(Latch, turn) as i32;
const SHARERS: i32 = offset_of!(Latch, sharers) as i32;
const BORROWER: i32 = offset_of!(Latch, borrower) as i32;
const IS_MARKED: i32 = offset_of!(Latch, is_marked) as i32;
pub const HAS_LOANS: i32 = offset_of!(Latch, has_loans) as i32;
const _: () = assert!(
    size_of::<Latch>() == 4 << INDEX_SHIFT,
    "a token's index bits, times 4, are its latch's offset"
);

/// Where a call's frame has what it knows of one handle.
#[derive(Clone, Copy)]
pub struct Claimed {
    pub ty: &'static Handle,
    pub argument: Place,
    pub token: Place,
    pub latch: Place,
    /// The address of the turn that it has taken. A `concurrent` handle needs none.
    turn: Option<Place>,
    /// Lets go of this handle and of all that were claimed before it.
    undo: DynamicLabel,
}

/// All that a call holds.
pub struct Claims {
    pub handles: Vec<Claimed>,
    pub held: Place,
    /// What the pass of a handle was, which the call frees only if it succeeds.
    pass: Place,
    undo_serial: DynamicLabel,
    undo_depth: DynamicLabel,
}

/// Whether a callback is ever given a handle of this kind.
fn is_lent_to_callbacks(manifest: &Manifest, kind: usize) -> bool {
    fn has(ty: &Type, kind: usize) -> bool {
        match ty {
            Type::Struct(definition) => {
                (definition.variants.iter().flat_map(|it| &it.members)).any(|it| has(&it.ty, kind))
            }
            Type::Buffer(buffer) => {
                matches!(&buffer.alias, Some(Reference::Handle(it)) if it.kinds.contains(&kind))
                    || buffer.sent.iter().any(|it| has(it, kind))
            }
            Type::Reference(Reference::Handle(handle)) => handle.kinds.contains(&kind),
            _ => false,
        }
    }
    let passed = (manifest.callbacks.iter().flat_map(|it| &it.signatures))
        .flat_map(|it| &it.arguments.members);
    manifest.kinds[kind].is_borrowed || passed.into_iter().any(|it| has(&it.ty, kind))
}

impl Emitter {
    fn skip_if_null(&mut self, claimed: &Claimed) -> DynamicLabel {
        let skip = self.label();
        if claimed.ty.is_nullable {
            self.jump_if_zero(claimed.token, 8, skip);
        }
        skip
    }
}

impl Compiler<'_> {
    /// Points RDI to the first latch.
    fn load_latches(&mut self) {
        self.out.load_pointer(RDI, &self.setting.board.latches);
    }

    /// Points RCX to the latch of the token in RAX.
    pub(super) fn find_latch(&mut self) {
        self.load_latches();
        emit!(self.out; and eax, MASK; lea rcx, [rdi + rax * 4]);
    }

    fn claim_handle(&mut self, claimed: Claimed, if_unclaimed: DynamicLabel) {
        let Claimed {
            ty,
            argument,
            token,
            latch,
            turn,
            undo,
        } = claimed;
        let (done, id) = (self.out.label(), self.desk(offset_of!(Desk, id)));
        emit!(self.out; mov rdx, [rbp + argument.1]; mov [rbp + token.1], rdx);
        if ty.is_nullable {
            emit!(self.out; test rdx, rdx; jz =>done);
        }
        emit!(self.out; mov esi, edx; and esi, MASK; lea r8, [rdi + rsi * 4]; mov [rbp + latch.1], r8);
        if let Some(turn) = turn {
            emit!(self.out
                ; mov rcx, [r8 + PASS]
                ; xor rdx, rcx
                ; test rdx, !MASK
                ; jnz =>if_unclaimed
                ; mov edx, ecx
                ; and edx, MASK
                ; lea rdx, [rdi + rdx * 4 + TURN]
                ; fs or rsi, [DWORD id]
                ; xor eax, eax
                ; lock cmpxchg [rdx], rsi
                ; jnz =>if_unclaimed
                ; mov [rbp + turn.1], rdx
                ; cmp DWORD [rdi + HINDRANCES], 0
                ; jne =>undo
                ; cmp rcx, [r8 + PASS]
                ; jne =>undo
            );
        } else {
            emit!(self.out
                ; lock inc DWORD [r8 + SHARERS]
                ; cmp DWORD [rdi + HINDRANCES], 0
                ; jne =>undo
                ; xor rdx, [r8 + PASS]
                ; test rdx, !MASK
                ; jnz =>undo
            );
        }
        // The mark is read from the token, which has just matched the pass: a latch that had no pass then may have one
        // by now. Once this holds, only the return of a callback can end the handle.

        let is_of_kind = self.out.label();
        for (index, kind) in ty.kinds.iter().enumerate() {
            emit!(self.out; cmp WORD [rbp + token.1 + 6], mark_of(*kind) as i16);
            if index + 1 < ty.kinds.len() {
                emit!(self.out; je =>is_of_kind);
            }
        }
        emit!(self.out; jne =>undo; =>is_of_kind);
        if self.setting.permits.has_neighbours && self.setting.permits.resistant != 0 {
            // In a domain, that byte of a thread's number is 0 unless it is `OWNING`.
            let (is_open, owner) = (self.out.label(), offset_of!(Latch, owner) as i32);
            emit!(self.out; mov al, [r8 + owner]; test al, al; jz =>is_open);
            emit!(self.out; fs cmp al, [DWORD id + 6]; jne =>undo; =>is_open);
        }

        let may_be_borrowed =
            (ty.kinds.iter()).any(|kind| is_lent_to_callbacks(self.setting.manifest, *kind));
        if may_be_borrowed {
            let (may_use, is_exclusive) = (self.out.label(), is_exclusive(ty));
            let borrowed = self.out.cold(move |this| {
                if !is_exclusive {
                    emit!(this; mov rax, [r8 + BORROWER]; fs cmp rax, [DWORD id]; je =>may_use);
                }
                emit!(this; jmp =>undo);
            });
            emit!(self.out; cmp QWORD [r8 + BORROWER], 0; jne =>borrowed; =>may_use);
        }
        if is_exclusive(ty) {
            self.out
                .jump_unless_zero(Place(R8, offset_of!(Latch, has_children) as i32), 1, undo);
        }
        if ty.action == Action::ChangesUnmarked {
            self.out.jump_unless_zero(Place(R8, IS_MARKED), 1, undo);
        }
        self.out
            .copy(argument, Place(R8, offset_of!(Latch, address) as i32), 8);
        // A callback's argument ends without a turn, so what was read above may have been its successor's.
        if may_be_borrowed {
            emit!(self.out; mov rax, [r8 + PASS]; xor rax, [rbp + token.1]; test rax, !MASK; jnz =>undo);
        }

        emit!(self.out; =>done);
    }

    /// Counts the call as under way, claims all that it needs, and puts each handle's address in place of its token.
    pub(super) fn claim(&mut self, call: &Call) -> Claims {
        let (held, depth) = (
            self.out.allocate(size_of::<Held>()),
            self.desk(offset_of!(Desk, depth)),
        );
        let (undo_depth, undo_serial, is_serial) = (
            self.out.label(),
            self.out.label(),
            self.setting.manifest.serial,
        );
        self.load_latches();
        // Claiming a handle is a locked instruction too, and is followed by the same check.
        if !is_serial && handles(call.entry.signature).any(|(_, ty)| !ty.is_nullable) {
            emit!(self.out; fs inc DWORD [DWORD depth]);
        } else {
            emit!(self.out; fs lock inc DWORD [DWORD depth]; cmp DWORD [rdi + HINDRANCES], 0; jne =>undo_depth);
        }
        let mut undo_all = undo_depth;
        if is_serial {
            let (id, turn) = (
                self.desk(offset_of!(Desk, id)),
                offset_of!(Board, turn) as i32 - LATCHES,
            );
            emit!(self.out; fs mov rsi, [DWORD id]; xor eax, eax; lock cmpxchg [rdi + turn], rsi; jnz =>undo_depth);
            undo_all = undo_serial;
        }
        let mut all = Vec::new();
        for (index, (member, ty)) in handles(call.entry.signature).enumerate() {
            let is_concurrent = self.setting.manifest.kinds[ty.kinds[0]].concurrent;
            let claimed = Claimed {
                ty,
                argument: call.arguments.base.plus(member.offset),
                token: held.plus(offset_of!(Held, tokens) + 8 * index),
                latch: self.out.allocate(8),
                turn: (!is_concurrent).then(|| self.out.allocate(8)),
                undo: self.out.label(),
            };
            self.claim_handle(claimed, undo_all);
            undo_all = claimed.undo;
            all.push(claimed);
        }
        let claims = Claims {
            handles: all,
            held,
            pass: self.out.allocate(8),
            undo_serial,
            undo_depth,
        };
        self.begin_uses(&claims);
        claims
    }

    /// Does to the handles what the call does before the library runs. Nothing can decline it any more.
    fn begin_uses(&mut self, claims: &Claims) {
        for claimed in claims
            .handles
            .iter()
            .filter(|it| matches!(it.ty.action, Action::Marks | Action::Frees { .. }))
        {
            let skip = self.out.skip_if_null(claimed);
            self.out.load_word(RCX, claimed.latch);
            if claimed.ty.action == (Action::Frees { only_if_ok: true }) {
                self.out.copy(claims.pass, Place(RCX, PASS), 8);
            }
            match claimed.ty.action {
                Action::Marks => self.out.store_number(Place(RCX, IS_MARKED), 1, 1),
                _ => self.out.store_number(Place(RCX, PASS), 0, 8),
            }
            emit!(self.out; =>skip);
        }
    }

    /// Applies what the library has done to the handle that it has changed or freed, if there is one. Returns where the
    /// frame then says whether that one's loans have ended.
    pub(super) fn settle(&mut self, call: &Call, claims: &Claims) -> Option<Place> {
        let claimed = claims.handles.iter().find(|it| is_exclusive(it.ty))?;
        let (has_ended_loans, done) = (
            claims.held.plus(offset_of!(Held, has_ended_loans)),
            self.out.label(),
        );
        let may_fail = claimed.ty.action == Action::Frees { only_if_ok: true }
            && matches!(call.entry.signature.result, Some(Type::Number(_)));
        if claimed.ty.is_nullable || may_fail {
            self.out.store_number(has_ended_loans, 0, 1);
        }
        let skip = self.out.skip_if_null(claimed);
        self.out.load_word(RCX, claimed.latch);
        if may_fail {
            let pass = claims.pass;
            let has_failed = self.out.cold(move |this| {
                this.copy(Place(RCX, PASS), pass, 8);
                emit!(this; jmp =>done);
            });
            let size = call.entry.signature.result.as_ref().map_or(0, Type::size);
            self.out
                .jump_unless_zero(call.result, size.min(4), has_failed);
        }
        self.out.copy(has_ended_loans, Place(RCX, HAS_LOANS), 1);
        if matches!(claimed.ty.action, Action::Frees { .. }) {
            self.out.load_word(RSI, claimed.token);
            self.help(self.helpers.remove);
        }
        emit!(self.out; =>skip; =>done);
        Some(has_ended_loans)
    }

    /// Gives up the turn at RCX.
    fn give_up_turn(&mut self) {
        let (done, instance, wake) = (self.out.label(), self.instance, self.helpers.wake);
        let has_waiter = self.out.cold(move |this| {
            this.load_pointer(RDI, instance);
            this.call(wake);
            emit!(this; jmp =>done);
        });
        emit!(self.out; xor eax, eax; xchg [rcx], rax; test al, Turn::HAS_WAITER as i8; jnz =>has_waiter; =>done);
    }

    /// Lets go of everything. It is emitted twice, and the second copy has the labels by which a claim is undone.
    pub(super) fn let_go(&mut self, claims: &Claims, has_labels: bool) {
        let place = |this: &mut Self, label| {
            if has_labels {
                emit!(this.out; =>label);
            }
        };
        for claimed in claims.handles.iter().rev() {
            place(self, claimed.undo);
            let skip = self.out.skip_if_null(claimed);
            self.out
                .load_word(RCX, claimed.turn.unwrap_or(claimed.latch));
            match claimed.turn {
                Some(_) => self.give_up_turn(),
                None => emit!(self.out; lock dec DWORD [rcx + SHARERS]),
            }
            emit!(self.out; =>skip);
        }
        place(self, claims.undo_serial);
        if self.setting.manifest.serial {
            self.out.load_pointer(RCX, &self.setting.board.turn);
            self.give_up_turn();
        }
        place(self, claims.undo_depth);
        let depth = self.desk(offset_of!(Desk, depth));
        emit!(self.out; fs dec DWORD [DWORD depth]);
    }
}
