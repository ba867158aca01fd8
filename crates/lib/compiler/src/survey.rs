//! Decides which of a manifest's signatures are compiled, and how. Both halves of a call rely on coming to the same
//! answers.
//!
//! Compiled code never compares its place in the channel with the channel's end. Instead, each *run* (a part of a
//! message whose length varies) may have only an equal share of the room, and all other parts together are small.

use louver_crossing::Permits;
use louver_crossing::channel::ROOM;
use louver_manifest::{
    Action, Amount, Body, Buffer, Count, Handle, Life, Manifest, Member, Place, Reference,
    Signature, Type, Venue,
};
use louver_marshal::copy::{NARROWEST_BLANK, is_plain};

/// The most bytes of a message outside its runs, and the most that one type adds beside its own size.
const MAX_FIXED: usize = 4096;
const OVERHEAD: usize = 24;
/// As many as there are registers to hold their addresses.
const MAX_NESTED_BUFFERS: usize = 3;
pub const MAX_HANDLES: usize = 4;
/// The room for the caller's directory and umask.
pub const MAX_PATH_PART: usize = 4096 + 16;

/// One compiled signature.
pub struct Entry<'m> {
    /// Its place in the callee's table, from 1.
    pub number: usize,
    pub function: usize,
    pub signature: &'m Signature,
    /// It takes and gives only plain numbers, which stay in their registers through a gate.
    pub is_in_registers: bool,
    /// Compiled code claims its handles, makes the call, and writes the usual reply. Otherwise it only copies the
    /// arguments.
    pub is_whole: bool,
    /// Its reply may point into one of its buffers.
    pub(crate) has_within: bool,
    /// The most bytes in each run.
    pub(crate) share: i32,
    /// If it has an array of structs or pointers: how far into the message an element of one may start.
    pub(crate) loop_room: Option<i32>,
}

#[derive(Default)]
struct Survey {
    fixed: usize,
    runs: usize,
    has_loop: bool,
    has_loan: bool,
    has_within: bool,
    makes: bool,
    is_rare: bool,
}

/// The handles among a call's arguments, in the order in which they cross.
pub fn handles(signature: &Signature) -> impl Iterator<Item = (&Member, &Handle)> {
    let record = &signature.arguments;
    record
        .order
        .iter()
        .filter_map(|index| match &record.members[*index] {
            member @ Member {
                ty: Type::Reference(Reference::Handle(handle)),
                ..
            } => Some((member, handle)),
            _ => None,
        })
}

/// Whether a buffer's elements go to the callee as their bytes.
pub(crate) fn is_raw(buffer: &Buffer) -> bool {
    match (&buffer.sent, &buffer.returned) {
        _ if matches!(buffer.count, Count::Terminated) => true,
        (Some(sent), _) => matches!(sent, Type::Number(number) if number.is_free()),
        (None, returned) => returned.iter().all(is_plain),
    }
}

pub(crate) fn is_exclusive(handle: &Handle) -> bool {
    handle.action.is_exclusive()
}

fn signatures(manifest: &Manifest) -> impl Iterator<Item = (usize, &[Signature])> {
    (manifest.functions.iter().enumerate()).filter_map(|(index, function)| match &function.body {
        Body::Signatures(all) => Some((index, &all[..])),
        _ => None,
    })
}

impl Survey {
    /// A struct's members are counted by themselves.
    fn count(&mut self, ty: &Type) -> Option<()> {
        self.fixed += OVERHEAD
            + if matches!(ty, Type::Struct(_)) {
                0
            } else {
                ty.size()
            };
        (self.fixed <= MAX_FIXED).then_some(())
    }

    fn sent(&mut self, ty: &Type, is_argument: bool, depth: usize) -> Option<()> {
        self.count(ty)?;
        match ty {
            Type::Struct(definition) => {
                let (before, mut most) = (self.runs, self.runs);
                for record in &definition.variants {
                    self.runs = before;
                    (record.members.iter())
                        .try_for_each(|member| self.sent(&member.ty, false, depth))?;
                    most = most.max(self.runs);
                }
                self.runs = most;
            }
            Type::Buffer(buffer) => {
                let is_wide =
                    matches!(buffer.count, Count::Terminated) && buffer.element_size() > 1;
                (!(is_wide || buffer.is_tag || buffer.is_needed || buffer.start.is_some())
                    && ty.outer_length().is_none())
                .then_some(())?;
                let is_one = matches!(buffer.count, Count::One);
                let is_loop = !is_one && !is_raw(buffer);
                (depth < MAX_NESTED_BUFFERS || !(is_one || is_loop)).then_some(())?;
                self.runs += usize::from(!is_one && !is_loop);
                self.has_loop |= is_loop;
                self.is_rare |= buffer.stream.is_some();
                if let Some(element) = &buffer.returned {
                    self.is_rare |= !is_argument || !(is_one || is_plain(element));
                    self.returned(element)?;
                }
                buffer
                    .sent
                    .iter()
                    .try_for_each(|element| self.sent(element, false, depth + 1))?;
            }
            Type::Reference(Reference::Handle(_)) => is_argument.then_some(())?,
            Type::Reference(Reference::Loan(loan)) if loan.life == Life::Given => {
                is_argument.then_some(())?;
                (self.runs, self.is_rare) = (self.runs + 1, true);
            }
            Type::Reference(Reference::Disposer { .. } | Reference::Output) => return None,
            _ => {}
        }
        Some(())
    }

    fn returned(&mut self, ty: &Type) -> Option<()> {
        self.count(ty)?;
        match ty {
            Type::Struct(definition) => {
                (definition.variants[0].members.iter())
                    .try_for_each(|member| self.returned(&member.ty))?;
            }
            Type::Number(number) => {
                self.is_rare |= number.is_exposed
                    || number.is_const
                    || (number.measures_loan && number.size < NARROWEST_BLANK)
            }
            Type::Reference(Reference::Handle(handle)) => match handle.action {
                Action::Uses => {}
                Action::Makes {
                    may_exist: false, ..
                } => self.makes = true,
                _ => self.is_rare = true,
            },
            Type::Reference(Reference::Loan(loan)) if loan.life == Life::Reserved => return None,
            Type::Reference(Reference::Loan(loan)) if loan.life != Life::Given && !loan.is_wide => {
                (self.runs, self.has_loan) = (self.runs + 1, true);
                self.is_rare |=
                    matches!(&loan.length, Some(Amount::Call(_, arguments)) if arguments.len() > 6);
            }
            Type::Within(_) => self.has_within = true,
            Type::Array(..) | Type::Reference(Reference::Callback { .. }) => {}
            _ => self.is_rare = true,
        }
        Some(())
    }
}

struct Surveyor<'m> {
    manifest: &'m Manifest,
    /// The kinds that some call uses without their turn.
    shared_kinds: Vec<usize>,
}

impl<'m> Surveyor<'m> {
    /// Whether the handle's turn, or its count of sharers, is all that the call needs.
    fn is_simple(&self, handle: &Handle) -> bool {
        let is_concurrent = |kind: &usize| self.manifest.kinds[*kind].concurrent;
        let mut kinds = handle.kinds.iter();
        match handle.action {
            Action::Shares
            | Action::Holds
            | Action::Releases
            | Action::Moves(_)
            | Action::Stuns(_) => false,
            _ if is_exclusive(handle) => {
                !kinds.any(|it| is_concurrent(it) || self.shared_kinds.contains(it))
            }
            _ => kinds.all(|it| is_concurrent(it) == is_concurrent(&handle.kinds[0])),
        }
    }

    fn entry(&self, function: usize, signature: &'m Signature) -> Option<Entry<'m>> {
        let mut survey = Survey::default();
        (signature.arguments.members.iter())
            .try_for_each(|member| survey.sent(&member.ty, true, 0))?;
        signature
            .result
            .iter()
            .try_for_each(|ty| survey.returned(ty))?;

        let used = Vec::from_iter(handles(signature).map(|(_, handle)| handle));
        let frees = used
            .iter()
            .any(|it| matches!(it.action, Action::Frees { .. }));
        let has_one_lender = used.len() <= 1 || !used[0].is_nullable;
        let is_whole = !survey.is_rare
 && !self.manifest.makes_taker(signature)
            && used.len() <= MAX_HANDLES
            && used.iter().all(|it| self.is_simple(it))
            && used.iter().filter(|it| is_exclusive(it)).count() <= 1
            // A loan may prove too long, and the general path then starts the reply anew.
            && [frees, survey.makes, survey.has_loan].into_iter().filter(|it| *it).count() <= 1
            && (has_one_lender || !survey.has_loan);
        let room = (ROOM - MAX_FIXED - MAX_PATH_PART) / if survey.has_loop { 2 } else { 1 };
        Some(Entry {
            number: 0,
            function,
            signature,
            is_in_registers: false,
            is_whole,
            has_within: survey.has_within,
            share: (room / survey.runs.max(1)) as i32,
            loop_room: survey.has_loop.then_some(room as i32),
        })
    }
}

fn fits_registers(signature: &Signature) -> bool {
    // A narrower number would need widening.
    let is_plain =
        |ty: &Type| matches!(ty, Type::Number(number) if number.is_free() && number.size >= 4);
    (signature
        .arguments
        .members
        .iter()
        .map(|it| &it.ty)
        .chain(&signature.result))
    .all(is_plain)
        && !signature
            .argument_places
            .iter()
            .any(|place| matches!(place, Place::Stack(_)))
}

/// The signatures to compile, in the manifest's order. A function has its first few here, up to one that only the general
/// path knows.
pub fn entries(manifest: &Manifest, permits: Permits) -> Vec<Entry<'_>> {
    let all_handles = signatures(manifest)
        .flat_map(|(_, all)| all)
        .flat_map(handles);
    let shared = all_handles.filter(|(_, handle)| handle.action == Action::Shares);
    let surveyor = Surveyor {
        manifest,
        shared_kinds: shared
            .flat_map(|(_, handle)| handle.kinds.clone())
            .collect(),
    };
    let mut entries = Vec::new();
    for (function, all) in signatures(manifest) {
        // Only a call that is declined gets the chance of a variant that runs in the caller.
        let must_decline = manifest.functions[function].runs_locally();
        let own = all.iter().map_while(|signature| {
            let is_usual = signature.venue == Venue::Domain
                && (signature.doubt.is_none() || permits.trusts_caller)
                && !manifest.has_variables(function);
            let entry = is_usual.then(|| surveyor.entry(function, signature))?;
            entry.filter(|it| it.is_whole || !must_decline)
        });
        let is_in_registers = permits.calls_in_registers
            && !manifest.serial
            && !manifest.functions[function].is_optional
            && matches!(all, [only] if fits_registers(only));
        for entry in own {
            entries.push(Entry {
                number: entries.len() + 1,
                is_in_registers,
                ..entry
            });
        }
    }
    entries
}
