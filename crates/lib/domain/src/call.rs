//! Serves one call on the library's side: reads the caller's message, checks it against the manifest, waits for the
//! handles that it uses, calls the real function, and writes the reply.
//!
//! It runs on the worker thread that stands for the calling thread, under every back end. The caller is not trusted, so
//! a message that is malformed, or that the manifest does not allow, gets a refusal with the reason as its text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering;

use louver_manifest::{Body, Type};
use louver_marshal::copy::Copier;
use louver_marshal::floats::FloatMode;
use louver_marshal::frame::{Values, errno, set_errno};
use louver_marshal::handles::Use;
use louver_marshal::wire::{MALFORMED, MAX_BYTES, Put, Reader, Result, TOO_LARGE, tag};

use crate::instance::{Instance, Worker};
use crate::references::LibrarySide;
use crate::streams::Streams;
use crate::surroundings::Told;
use crate::{exposed, stdio};

const MAX_DEPTH: usize = 200;

pub fn serve(instance: &'static Instance, worker: &Worker, call: &[u8], reply: &mut Vec<u8>) {
    if let Err(problem) = try_call(instance, worker, &mut Reader(call), reply) {
        reply.restart(tag::REFUSAL);
        reply.extend_from_slice(problem.as_bytes());
    }
}

/// Begins a message that is not a refusal: its tag, the handles whose loans the caller may now free, and what the
/// library has printed.
pub fn start(message: &mut Vec<u8>, tag: u8, worker: &Worker) {
    message.restart(tag);
    for release in worker.releases.borrow_mut().drain(..) {
        message.push(1 + u8::from(release.is_final));
        message.word(release.token);
    }
    message.push(0);
    worker.printed.borrow_mut().send(message);
}

fn check_callbacks(worker: &Worker, function: usize) -> Result<()> {
    let forbids = |allowed: &Vec<usize>| !allowed.contains(&function);
    let under_way = worker.callbacks.borrow();
    match under_way
        .iter()
        .find(|each| each.may_call.as_ref().is_some_and(forbids))
    {
        Some(callback) => Err(format!("the callback `{}` may not call it", callback.name)),
        None => Ok(()),
    }
}

/// Waits until the call may run, and takes its handles.
fn enter(instance: &Instance, worker: &Worker, uses: &[Use], told: Told) -> Result<()> {
    let depth = worker.depth.get();
    if depth >= MAX_DEPTH {
        return Err(format!("calls and callbacks nest at most {MAX_DEPTH} deep"));
    }
    let mut shared = instance.lock();
    let is_alone = shared.running == 0;
    (shared.surroundings).adopt(told, &instance.library.manifest, is_alone, &worker.locale)?;
    loop {
        if shared.is_ending {
            return Err("its caller has ended".into());
        }
        let may_start = depth > 0 || !instance.is_closed(&shared);
        if may_start && shared.handles.acquire(uses, worker.id.get())? {
            break;
        }
        shared = instance.wait(shared);
    }
    shared.running += usize::from(depth == 0);
    instance.calls.fetch_add(1, Ordering::Relaxed);
    worker.depth.set(depth + 1);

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
    Ok(())
}

fn leave(instance: &Instance, worker: &Worker, uses: &[Use]) {
    let mut shared = instance.lock();
    uses.iter()
        .for_each(|used| shared.handles.release(*used, worker.id.get()));
    worker.depth.set(worker.depth.get() - 1);
    shared.running -= usize::from(worker.depth.get() == 0);
    instance.notify(&shared);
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
    check_callbacks(worker, function)?;
    let signature = from.choice(signatures)?;
    let told = Told::read(from)?;
    let float_mode = FloatMode(from.word()?);
    if signature.has_path {
        // If the caller's directory is out of reach, a relative path must not mean a file in the previous one.
        let _ = std::env::set_current_dir(OsStr::from_bytes(from.run()?))
            .or_else(|_| std::env::set_current_dir("/"));
        rustix::process::umask(rustix::fs::Mode::from_bits_truncate(from.word()? as u32));
    }
    let values = Values::new(signature);
    let mut copier = Copier::for_call(LibrarySide::new(instance, worker, false), &values);
    copier.receive_call(from)?;

    let mut uses = std::mem::take(&mut copier.side.uses);
    let lenders = uses.len();
    let mut streams = Streams::among(values.arguments(), &mut uses);
    if copier.side.is_spent && signature.result.is_some() {
        return Err("its handle is not open".into());
    }
    if copier.side.is_spent {
        start(reply, tag::RETURN, worker);
        reply.extend_from_slice(&0u32.to_le_bytes());
        reply.word(float_mode.0);
        return copier.send_reply(signature.result.as_ref(), values.result(), reply);
    }
    enter(instance, worker, &uses, told)?;
    (streams.move_in(instance, worker)).inspect_err(|_| leave(instance, worker, &uses))?;
    copier.side.hand_over_gifts();
    copier.side.measure_early(signature, values.arguments());
    set_errno(0);
    float_mode.adopt();
    // SAFETY: the function must have this signature and get valid arguments. The library has it, as checked above, and
    // the manifest, which is trusted, gives it this signature. Each pointer that the manifest declares is to this
    // side's own copy or thunk, or to an open handle's object, which `enter` keeps other calls from freeing.
    exposed::wanted(signature.exposes_result(), || unsafe {
        values.call(library.functions[function])
    });
    let (errno, float_mode) = (errno(), FloatMode::current());
    let flushed = stdio::flush(worker);
    if uses.iter().any(Use::is_exclusive) {
        let is_ok = !matches!(signature.result, Some(Type::Number(_)))
            || values.result().word() as u32 == 0;
        let (mut shared, mut releases) = (instance.lock(), worker.releases.borrow_mut());
        uses.iter()
            .for_each(|used| shared.handles.settle(*used, is_ok, &mut releases));
    }
    let moved = streams.move_out(instance, worker).and(flushed);
    start(reply, tag::RETURN, worker);
    reply.extend_from_slice(&errno.to_le_bytes());
    reply.word(float_mode.0);
    // A stream lends nothing: its library's messages are constants, which callers read after its end.
    copier.side.uses = uses;
    let stream_uses = copier.side.uses.split_off(lenders);
    let sent =
        moved.and_then(|()| copier.send_reply(signature.result.as_ref(), values.result(), reply));
    copier.side.uses.extend(stream_uses);
    leave(instance, worker, &copier.side.uses);
    sent.and_then(|()| {
        (reply.len() <= MAX_BYTES)
            .then_some(())
            .ok_or_else(|| TOO_LARGE.into())
    })
    .map_err(|problem| format!("it has run, but its results are lost: {problem}"))
}
