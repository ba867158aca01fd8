//! Has `louver_compiler` make code for a stub's functions, and does for that code what needs the heap or another
//! process, and the rest of any call that is not the usual one.

use std::sync::atomic::Ordering;

use louver_compiler::caller::{self, Callers, Crossed, Setting, UNREADABLE};
use louver_compiler::survey::{Entry, MAX_PATH_PART};
use louver_crossing::Permits;
use louver_crossing::channel::Party;
use louver_crossing::keys::outcome;
use louver_crossing::stub::{GATE_SIZE, Place};
use louver_crossing::switch::HAS_KEYS;
use louver_manifest::Life;
use louver_marshal::copy::Copier;
use louver_marshal::copy::notes::Note;
use louver_marshal::frame::{errno, set_errno};
use louver_marshal::memory::{At, Scope};
use louver_marshal::wire::Result;

use crate::link::SignalsBlocked;
use crate::references::ProgramSide;
use crate::surroundings::{self, Variables};
use crate::{Stub, crash, fork, lines, lock};

/// What a compiled call compares, to see that the library still knows its caller's locale and variables.
pub struct Surroundings {
    locale_changes: Option<u32>,
    variables: Option<Box<Variables>>,
}

/// Runs `work`, and leaves errno as it was.
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let before = errno();
    let result = work();
    set_errno(before);
    result
}

impl Stub {
    /// Where memory may not become executable, every call keeps to the general path.
    fn compile(&'static self) -> Option<Callers> {
        let [free, lines, line_offset] = lines::offsets(self.link.index);
        let has_gate = matches!(self.link.place, Place::Keyed(_)) && self.link.home.is_none();
        let setting = Setting {
            permits: Permits {
                calls_in_registers: self.permits.calls_in_registers && has_gate,
                ..self.permits
            },
            domain: has_gate.then_some(self.link.index),
            has_keys: HAS_KEYS.load(Ordering::Relaxed),
            free,
            lines,
            line_offset,
            locale: surroundings::locale()?,
        };
        let export_of = |function| {
            self.exports
                .iter()
                .position(|(_, it)| *it == Some(function))
        };
        let general =
            |function| export_of(function).map(|export| self.gates + (export * GATE_SIZE) as u64);
        // SAFETY: `lines` and `surroundings` have found offsets in static TLS, the library's domain has answered a
        // call, and each gate takes its function's calls.
        let callers = unsafe { Callers::compile(self, &self.manifest, setting, general) }.ok()?;
        for (export, address) in callers
            .functions
            .iter()
            .flat_map(|(function, address)| export_of(*function).zip(Some(*address)))
        {
            self.set_target(export, address);
        }
        crash::watch(self);
        Some(callers)
    }

    /// It is taken before they are told, since another thread may change them while the call lasts.
    pub(super) fn surroundings(&self) -> Surroundings {
        Surroundings {
            locale_changes: surroundings::locale_changes(),
            variables: (!self.permits.is_self_contained)
                .then(|| Variables::now(&self.manifest).into()),
        }
    }

    /// Lets compiled calls follow a general one, which has just told the library of the caller's surroundings.
    pub(super) fn allow_compiled_calls(&'static self, told: Surroundings) {
        if self.callers.get().is_none() {
            // A fork or a signal handler must not find it half done.
            let (_blocked, _known) = (SignalsBlocked::new(), lock(&fork::KNOWN));
            self.callers.get_or_init(|| self.compile());
        }
        if let Some(changes) = told.locale_changes {
            lines::note_surroundings(self.link.index, changes, told.variables);
        }
    }

    /// Ends a compiled call by the general path, once the crossing has had that outcome.
    fn take_over(
        &'static self,
        entry: &'static Entry<'static>,
        outcome: u64,
        copier: &mut Copier<'static, ProgramSide>,
        result: At,
    ) -> Result<i32> {
        let mut message = Vec::with_capacity(256);
        self.link
            .take_over((outcome == outcome::SUSPENDED).then_some(&mut message))?;
        match outcome {
            outcome::SUSPENDED => self.converse(entry.signature, copier, result, message),
            UNREADABLE => {
                Err("its reply is malformed, or no copy can be held of what it lends".into())
            }
            _ => Err(self.link.crashed()),
        }
    }
}

impl caller::Stub for Stub {
    extern "C" fn has_same_variables(line: *const caller::Line) -> bool {
        // SAFETY: compiled code passes the first field of one of this thread's lines. Only a call that has the line
        // changes its variables, and this one has it.
        unsafe { &*(*line.cast::<lines::Line>()).variables.as_ptr() }
            .as_ref()
            .is_some_and(|it| it.are_current())
    }

    extern "C" fn tell_directory(&'static self, message: At) -> u64 {
        let mut part = Vec::new();
        keeping_errno(|| surroundings::tell_directory(&mut part));
        if part.len() > MAX_PATH_PART {
            return 0;
        }
        message.write(&part);
        message.plus(part.len()).address()
    }

    extern "C" fn number_of(&'static self, kind: usize, callback: u64) -> u64 {
        if callback == 0 {
            0
        } else {
            self.with_kept_on_line(|kept| kept.number_of((kind, callback))) + self.link.origin
        }
    }

    extern "C" fn cross(&'static self, entry: u32, end: usize) -> Crossed {
        let crossed = lines::line(self.link.index).with_channel(|channel| {
            (!self.link.is_severed()).then_some(())?;
            channel.pass_compiled(Party::Program, entry, 0, end).ok()?;
            channel
                .wait(Party::Program, Some(&|| self.link.is_alive()))
                .ok()?;
            Some(match channel.take_compiled() {
                Some((0, errno)) => Crossed(outcome::DONE, errno.cast_unsigned().into()),
                Some(_) => Crossed(outcome::DECLINED, 0),
                None => Crossed(outcome::SUSPENDED, 0),
            })
        });
        crossed.flatten().unwrap_or(Crossed(outcome::CRASHED, 0))
    }

    extern "C" fn release(&'static self, token: u64, is_final: bool) {
        self.with_kept_on_line(|kept| kept.release(token, is_final));
    }

    extern "C" fn hold_lent(&'static self, lender: u64, bytes: At, size: usize) -> u64 {
        self.with_kept_on_line(|kept| kept.hold(lender, Life::Lent, 0, bytes.bytes(size)))
            .unwrap_or(0)
    }

    extern "C" fn hold_kept(&'static self, lender: u64, bytes: At, size: usize) -> u64 {
        self.with_kept_on_line(|kept| kept.hold(lender, Life::Kept, 0, bytes.bytes(size)))
            .unwrap_or(0)
    }

    extern "C" fn hold_latest(
        &'static self,
        lender: u64,
        bytes: At,
        size: usize,
        function: usize,
    ) -> u64 {
        self.with_kept_on_line(|kept| kept.hold(lender, Life::Latest, function, bytes.bytes(size)))
            .unwrap_or(0)
    }

    extern "C" fn finish(
        &'static self,
        entry: &'static Entry<'static>,
        outcome: u64,
        arguments: At,
        notes: Option<&'static Note<'static>>,
        result: At,
    ) {
        let (before, signature) = (errno(), entry.signature);
        let mut copier = Copier::for_call(
            ProgramSide::new(self, Some(entry.function)),
            signature,
            arguments,
        );
        copier.take_notes(notes);
        copier.side.note_gifts(Scope {
            record: &signature.arguments,
            base: arguments,
        });
        let done = self.take_over(entry, outcome, &mut copier, result);
        let name = &self.manifest.functions[entry.function].name;
        self.conclude(name, Some(entry.function), done, before)
            .inspect(|refusal| result.set_word(*refusal));
    }

    extern "C" fn finish_in_registers(
        &'static self,
        entry: &'static Entry<'static>,
        outcome: u64,
    ) -> u64 {
        let mut result = 0u64;
        // SAFETY: the call's result is a number, for which the local has room. No argument of such a call is looked at
        // again.
        let at = unsafe { At::new((&raw mut result).expose_provenance() as u64) };
        self.finish(entry, outcome, at, None, at);
        result
    }
}
