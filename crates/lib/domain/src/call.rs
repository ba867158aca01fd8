//! Serves one call on the library's side: reads the caller's message, checks it against the manifest, waits for the
//! handles that it uses, calls the real function, and writes the reply.
//!
//! It runs on the worker thread that stands for the calling thread, under every back end. The caller is not trusted, so
//! a message that is malformed, or that the manifest does not allow, gets a refusal with the reason as its text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;

use louver_manifest::{Action, Body, Handle, Reference, Signature, Type};
use louver_marshal::board::Claim;
use louver_marshal::copy::Copier;
use louver_marshal::floats::FloatMode;
use louver_marshal::frame::{Values, errno, set_errno};
use louver_marshal::handles::Use;
use louver_marshal::memory::At;
use louver_marshal::wire::{MALFORMED, MAX_BYTES, Put, Reader, Result, TOO_LARGE, tag};

use crate::instance::Instance;
use crate::references::LibrarySide;
use crate::reservations::{self, Fills};
use crate::streams::Streams;
use crate::surroundings::Told;
use crate::worker::{self, DESK, Worker};
use crate::{exposed, stdio, variables};

const MAX_DEPTH: u32 = 200;

pub type Call<'w> = Copier<'static, LibrarySide<'w>>;

/// What a call brings beside its arguments. A compiled one brings nothing.
#[derive(Default)]
pub struct Luggage {
    fills: Fills,
    variables: variables::Values,
}

pub fn serve(instance: &'static Instance, worker: &Worker, call: &[u8], reply: &mut Vec<u8>) {
    let outcome = try_call(instance, worker, &mut Reader(call), reply);
    refuse_if_failed(outcome, reply);
}

pub fn refuse_if_failed(outcome: Result<()>, reply: &mut Vec<u8>) {
    if let Err(problem) = outcome {
        reply.restart(tag::REFUSAL);
        reply.extend_from_slice(problem.as_bytes());
    }
}

/// Begins a message that is not a refusal: its tag, the handles whose loans the caller may now free, and what the
/// library has printed.
pub fn start(message: &mut Vec<u8>, tag: u8, worker: &Worker) {
    message.restart(tag);
    DESK.with(|desk| desk.has_news.set(false));
    for release in worker.releases.borrow_mut().drain(..) {
        message.push(1 + u8::from(release.is_final));
        message.word(release.token);
    }
    message.push(0);
    worker.printed.borrow_mut().send(message);
}

fn check_callbacks(instance: &Instance, worker: &Worker, function: usize) -> Result<()> {
    let forbids = |allowed: &[usize]| !allowed.contains(&function);
    let under_way = worker.callbacks.borrow();
    match under_way.iter().find(|each| {
        each.may_call(instance.permits.trusts_caller)
            .is_some_and(forbids)
    }) {
        Some(callback) => Err(format!("the callback `{}` may not call it", callback.name)),
        None => Ok(()),
    }
}

/// Takes on the caller's zone and locale.
fn adopt(instance: &Instance, worker: &Worker, told: Told) -> Result<()> {
    let shared = &mut *instance.lock();
    if !shared.surroundings.has_variables(told) {
        shared.mark_desks_stale();
    }
    let has_new_locale = !shared.surroundings.has_locale(told);
    instance.board.hinder(has_new_locale.into());
    let is_alone = has_new_locale && shared.running() == 0;
    let adopted =
        (shared.surroundings).adopt(told, &instance.library.manifest, is_alone, &worker.locale);
    instance.board.hinder(-i32::from(has_new_locale));
    DESK.with(|desk| desk.is_stale.store(adopted.is_err(), Relaxed));
    adopted
}

pub fn enter_directory(from: &mut Reader) -> Result<()> {
    // If the caller's directory is out of reach, a relative path must not mean a file in the previous one.
    let _ = std::env::set_current_dir(OsStr::from_bytes(from.run()?))
        .or_else(|_| std::env::set_current_dir("/"));
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(from.word()? as u32));
    Ok(())
}

/// Waits until the call may run, and takes its handles.
fn enter(instance: &Instance, worker: &Worker, uses: &[Use]) -> Result<Claim> {
    if worker::depth() >= MAX_DEPTH {
        return Err(format!("calls and callbacks nest at most {MAX_DEPTH} deep"));
    }
    let mut shared = instance.lock();
    let claim = loop {
        if shared.is_ending {
            return Err("its caller has ended".into());
        }
        let claim = instance.admit(&shared);
        if claim != Claim::Wait {
            let acquired = shared.handles.acquire(uses, worker::id());
            if acquired == Ok(true) {
                break claim;
            }
            instance.board.turn.give_up(claim);
            acquired?;
        }
        shared = instance.wait(shared);
    };
    instance.calls.fetch_add(1, Relaxed);
    worker::change_depth(1);

    let mut dependents = Vec::new();
    for used in uses {
        dependents.extend(
            shared
                .handles
                .take_dependents(*used, &mut worker.releases.borrow_mut()),
        );
    }
    drop(shared);
    instance.library.close(dependents);
    Ok(claim)
}

/// Gives the handles back, but for those that the call `holds`. `parent_of` has a call's outcome: it gives the handle in
/// an argument, if the call has succeeded. It is None if the library has not run.
fn leave(
    instance: &Instance,
    worker: &Worker,
    (uses, claim): (&[Use<'static>], Claim),
    parent_of: Option<&dyn Fn(usize) -> Option<u64>>,
) {
    let (mut shared, mut held) = (instance.lock(), worker.held.borrow_mut());
    for used in uses {
        if let Action::Moves(parent) = used.ty.action {
            shared
                .handles
                .release_moved(*used, parent_of.and_then(|it| it(parent)));
        }
    }
    for used in uses {
        match used.ty.action {
            Action::Moves(_) => continue,
            Action::Holds if parent_of.is_some() => {
                held.push(*used);
                continue;
            }
            Action::Releases if parent_of.is_some() => {
                let place = held.iter().rposition(|it| it.token == used.token);
                place.inspect(|place| shared.handles.release(held.remove(*place)));
            }
            _ => {}
        }
        shared.handles.release(*used);
    }
    instance.dismiss(&shared, claim);
}

/// Calls the library. An iterator is called again until it gives an object that the caller has.
///
/// # Safety
/// The library must have the function, and the arguments must be valid for it.
unsafe fn call_library(instance: &Instance, function: usize, values: &Values) {
    loop {
        // SAFETY: by this function's contract. The manifest, which is trusted, gives the function this signature, and
        // says that an iterator takes its own result.
        unsafe { values.call(instance.library.functions[function]) };
        let (
            Some(Type::Reference(Reference::Handle(Handle {
                kinds,
                action: Action::Follows(previous),
                ..
            }))),
            found @ 1..,
        ) = (&values.signature.result, values.result().word())
        else {
            return;
        };
        if instance.lock().handles.token_at(kinds[0], found).is_some() {
            return;
        }
        values.arguments().member(*previous).1.set_word(found);
    }
}

fn try_call(
    instance: &'static Instance,
    worker: &Worker,
    from: &mut Reader,
    reply: &mut Vec<u8>,
) -> Result<()> {
    let library = instance.library;
    let function = usize::from(u16::from_le_bytes([from.byte()?, from.byte()?]));
    let Some(Body::Signatures(signatures)) =
        library.manifest.functions.get(function).map(|it| &it.body)
    else {
        return Err(MALFORMED.into());
    };
    if library.functions[function] == 0 {
        return Err("this version of the library lacks it".into());
    }
    check_callbacks(instance, worker, function)?;
    let signature = from.choice(signatures)?;
    if !signature.crosses() {
        return Err(MALFORMED.into());
    }
    if let Some(doubt) = signature.doubt.filter(|_| !instance.permits.trusts_caller) {
        return Err(doubt.refusal().into());
    }
    let told = Told::read(from)?;
    FloatMode(from.word()? as u32).adopt();
    if signature.has_path {
        enter_directory(from)?;
    }
    let values = Values::new(signature);
    let mut call = Copier::for_call(
        LibrarySide::new(instance, worker, false),
        signature,
        values.arguments().base,
    );
    call.receive_call(from)?;
    let luggage = Luggage {
        variables: variables::Values::read(instance, function, from)?,
        fills: Fills::read(from),
    };
    adopt(instance, worker, told)?;
    run(instance, worker, (function, luggage), &values, call, reply)
}

/// Writes the reply to a call that has returned `result` and set `errno`. `before` is how all else has gone since then.
pub fn write_reply(
    call: &mut Call,
    signature: &'static Signature,
    (result, errno): (At, i32),
    before: Result<()>,
    reply: &mut Vec<u8>,
) -> Result<()> {
    let write = |()| {
        start(reply, tag::RETURN, call.side.worker);
        reply.extend_from_slice(&errno.to_le_bytes());
        reply.word(FloatMode::current().0.into());
        call.send_reply(signature.result.as_ref(), result, reply)?;
        (reply.len() <= MAX_BYTES)
            .then_some(())
            .ok_or_else(|| TOO_LARGE.into())
    };
    before
        .and_then(write)
        .map_err(|problem| format!("it has run, but its results are lost: {problem}"))
}

/// Makes a call whose arguments have been copied and checked, and writes its reply.
pub fn run(
    instance: &'static Instance,
    worker: &Worker,
    (function, luggage): (usize, Luggage),
    values: &Values<'static>,
    mut call: Call,
    reply: &mut Vec<u8>,
) -> Result<()> {
    let signature = values.signature;
    let mut uses = call.side.uses.clone();
    let mut streams = Streams::among(values.arguments(), &mut uses);
    if call.side.is_spent && signature.result.is_some() {
        return Err("its handle is not open".into());
    }
    if call.side.is_spent {
        call.side.uses.clear();
        write_reply(&mut call, signature, (values.result(), 0), Ok(()), reply)?;
        variables::send(instance, function, reply);
        return Ok(());
    }
    let is_held = |used: &Use| worker.held.borrow().iter().any(|it| it.token == used.token);
    if uses
        .iter()
        .any(|it| it.ty.action == Action::Releases && !is_held(it))
    {
        return Err("this thread does not hold it".into());
    }
    let manifest = &instance.library.manifest;
    let is_in_callback = !worker.callbacks.borrow().is_empty();
    if is_in_callback && !instance.permits.trusts_caller && manifest.makes_taker(signature) {
        return Err(
            "its result needs a handle to itself, which a call that is under way may be using"
                .into(),
        );
    }
    let claim = enter(instance, worker, &uses)?;
    if manifest.reserves {
        let only_reads = manifest.functions[function].only_reads;
        reservations::settle(instance, worker, &uses, &luggage.fills, only_reads);
    }
    (luggage
        .variables
        .store(instance, |text| call.side.copy_of(text)))
    .and_then(|()| streams.move_in(instance))
    .inspect_err(|_| leave(instance, worker, (&uses, claim), None))?;
    call.side.hand_over_gifts();
    call.side.measure_early(signature, values.arguments());
    set_errno(0);
    // SAFETY: both callers have checked that the library has the function. Each pointer that the manifest declares is
    // to this side's own copy or thunk, or to an open handle's object, which `enter` keeps other calls from freeing.
    exposed::wanted(signature.exposes_result(), || unsafe {
        call_library(instance, function, values)
    });
    let (errno, flushed, is_ok) = (errno(), stdio::flush(worker), values.is_ok());
    call.side.is_ok = is_ok;
    call.side.stun();
    if uses.iter().any(Use::is_exclusive) {
        let (mut shared, mut releases) = (instance.lock(), worker.releases.borrow_mut());
        uses.iter()
            .for_each(|used| shared.handles.settle(*used, is_ok, &mut releases));
    }
    // The side's own `uses` lack the streams, which lend nothing: their library's messages are constants, which callers
    // read after a stream's end.
    let moved = streams.move_out(instance, worker).and(flushed);
    let mut outputs = std::mem::take(&mut call.side.outputs)
        .into_iter()
        .enumerate();
    let sent =
        moved.and_then(|()| outputs.try_for_each(|(index, it)| it.send(index, instance, worker)));
    let written = write_reply(&mut call, signature, (values.result(), errno), sent, reply);
    variables::send(instance, function, reply);
    let parent_of = |index| {
        call.side
            .token_in(values.arguments(), index)
            .filter(|_| is_ok)
    };
    leave(instance, worker, (&uses, claim), Some(&parent_of));
    written
}
