//! Callbacks from the library into its caller. The library never gets the address of a function of the program's. It
//! gets a *thunk* from this module, which sends the arguments to the program as a message, serves any calls that the
//! callback makes meanwhile, and returns the program's answer.
//!
//! The program names each callback by a number of its own choosing, and its answer is not trusted.

use std::arch::naked_asm;

use louver_crossing::channel::Closed;
use louver_marshal::board::owner_of;
use louver_marshal::copy::Copier;
use louver_marshal::frame::{Frame, Values};
use louver_marshal::wire::{MALFORMED, Put, Reader, Result, tag};

use crate::instance::{Instance, die, instance};
use crate::references::LibrarySide;
use crate::worker::{self, WORKER, Worker};
use crate::{call, exposed, stdio};

const MAX_CALLBACKS: usize = 1024;
const THUNK_SIZE: usize = 16;

/// MAX_CALLBACKS thunks of THUNK_SIZE bytes, each of which jumps to `enter` with its own index in R11.
///
/// # Safety
/// Only a thunk whose address `address` has returned may be called, and only with that callback's signature.
#[unsafe(naked)]
unsafe extern "C" fn thunks() {
    naked_asm!(
        ".set louver_thunk, 0",
        ".rept {count}",
        "2:",
        "endbr64",
        "mov r11d, offset louver_thunk",
        // A jump in its long form, so that all have one size.
        ".byte 0xe9",
        ".long {enter} - . - 4",
        "int3",
        ".set louver_thunk, louver_thunk + 1",
        ".endr",
        count = const MAX_CALLBACKS,
        enter = sym enter,
    )
}

/// Saves a callback's registers in a `Frame`, and passes that to `call_back`.
///
/// # Safety
/// Only a thunk may jump here, with its index in R11 and the callback's arguments as the library has passed them.
#[unsafe(naked)]
unsafe extern "C" fn enter() {
    louver_marshal::enter_with_frame!(call_back)
}

/// A callback of a second-level library's may be passed, and run, only on a thread that has come from there.
fn refuse_anothers(instance: &Instance, number: u64) -> Result<()> {
    // Its upper half names the domain that it is in.
    let (origin, resistant) = (number >> 32, instance.permits.resistant);
    let is_owned = (1..=u64::BITS.into()).contains(&origin) && resistant >> (origin - 1) & 1 != 0;
    if is_owned && origin != u64::from(owner_of(worker::id())) {
        return Err("this callback is another library's".into());
    }
    Ok(())
}

/// Returns the thunk for the caller's callback of that kind and number. The same callback always gets the same thunk,
/// which is never given to another.
pub fn address(instance: &Instance, kind: usize, number: u64) -> Result<u64> {
    refuse_anothers(instance, number)?;
    let callbacks = &mut instance.lock().callbacks;
    let known = callbacks.iter().position(|each| *each == (kind, number));
    let index = known.unwrap_or(callbacks.len());
    if index == MAX_CALLBACKS {
        return Err(format!(
            "a library takes at most {MAX_CALLBACKS} different callbacks"
        ));
    }
    callbacks.extend(known.is_none().then_some((kind, number)));
    Ok((thunks as *const () as usize + index * THUNK_SIZE) as u64)
}

/// `exchange` replaces the message with the caller's answer.
pub fn try_callback(
    instance: &'static Instance,
    worker: &Worker,
    frame: &mut Frame,
    (kind, number): (usize, u64),
    exchange: impl FnOnce(&mut Vec<u8>) -> std::result::Result<(), Closed>,
) -> Result<()> {
    refuse_anothers(instance, number)?;
    let callback = &instance.library.manifest.callbacks[kind];
    let fits = |signature| {
        let values = Values::new(signature);
        values.take_arguments(frame);
        values.arguments().misfit().is_none()
    };
    let variant = match &callback.signatures[..] {
        [_] => 0,
        all => all
            .iter()
            .position(fits)
            .ok_or("none of its variants allows its arguments")?,
    };
    let signature = &callback.signatures[variant];
    let values = Values::new(signature);
    values.take_arguments(frame);
    let mut copier = Copier::for_callback(
        LibrarySide::new(instance, worker, true),
        &values,
        instance.library.manifest.level,
    );
    let mut message = Vec::with_capacity(256);
    stdio::flush(worker)?;
    call::start(&mut message, tag::CALLBACK, worker);
    message.word(number);
    message.push(variant as u8);
    copier.send_call(&mut message)?;
    worker.callbacks.borrow_mut().push(callback);
    let borrowed_before = worker.borrowed.borrow().len();
    let answered = exposed::wanted(false, || exchange(&mut message));
    worker.callbacks.borrow_mut().pop();
    for token in worker.borrowed.borrow_mut().drain(borrowed_before..) {
        (instance.lock().handles).give_back(token, &mut worker.releases.borrow_mut());
    }
    answered.map_err(|_| "its caller has ended")?;

    let mut from = Reader(&message);
    if from.byte()? != tag::RETURN {
        return Err(MALFORMED.into());
    }
    copier.receive_reply(signature.result.as_ref(), values.result(), &mut from)?;
    copier.side.is_ok = values.is_ok();
    copier.side.settle_objects(&mut from)?;
    copier.side.hand_over_gifts();
    values.give_result(frame);
    Ok(())
}

/// Runs the callback of the thunk `index`. A failure ends the instance, since the library would act on any answer that
/// was made up.
extern "C" fn call_back(frame: &mut Frame, index: u32) {
    let Some(instance) = instance() else { return };
    let shared = instance.lock();
    let (callback, is_ending) = (shared.callbacks[index as usize], shared.is_ending);
    drop(shared);
    let done = WORKER.try_with(|worker| match worker.has_caller() {
        true => Some(worker::within_call(|| {
            try_callback(instance, worker, frame, callback, |it| {
                worker.exchange(instance, it)
            })
        })),
        false => None,
    });
    let name = &instance.library.manifest.callbacks[callback.0].name;
    match done.ok().flatten() {
        Some(Ok(())) => {}
        Some(Err(problem)) => die(&format!("stopped in the callback `{name}`: {problem}")),
        // The handles of a caller that has gone are being closed.
        None if is_ending => {}
        None => die(&format!(
            "the library has called `{name}` on a thread of its own, which is not supported"
        )),
    }
}
