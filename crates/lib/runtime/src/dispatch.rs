//! Where each call through a stub's gate arrives. This chooses the signature that allows it, and so where it runs: in the
//! domain, in the local copy of the library's code, or nowhere.

use std::sync::atomic::{AtomicU64, Ordering};

use louver_crossing::stub::{LOAD_GATE, StubHeader};
use louver_manifest::{Amount, Body, Place, Signature, Type, Venue};
use louver_marshal::frame::{Frame, Values, errno, set_errno};
use louver_marshal::wire::Result;

use crate::{Stub, imports};

/// Saves a call's registers in a `Frame`, and passes that to `cross`.
///
/// # Safety
/// Control must come by jumps from a stub's gate, with the stub's header in RAX, the gate's number in R11, and the
/// caller's arguments and return address untouched.
#[unsafe(naked)]
pub unsafe extern "C" fn enter() {
    louver_marshal::enter_with_frame!(cross)
}

/// The whole of a call through a stub's gate.
extern "C" fn cross(frame: &mut Frame, export: u32, header: &StubHeader) {
    let before = errno();
    if export == LOAD_GATE {
        imports::check(header);
        return set_errno(before);
    }
    let stub = Stub::of(header);
    let (name, function) = &stub.exports[export as usize];
    let body = function.map(|index| (index, &stub.manifest.functions[index].body));
    let first = frame.integers[0];
    let done = match body {
        None if stub.manifest.is_public(name) => Err("the manifest does not declare it".into()),
        None => Err("it is not one of the library's public functions".into()),
        Some((_, Body::Malloc)) => {
            // SAFETY: `malloc` takes any size, and the program gets its result as it is.
            frame.integer_results[0] = unsafe { libc::malloc(first as usize) } as u64;
            return;
        }
        // SAFETY: the block must be null, or live and from `malloc`. The program has passed it to the library's
        // function for freeing, so it has it from the `Malloc` above or as something `given`, which is `malloc`'s.
        Some((_, Body::Free)) => return unsafe { libc::free(first as *mut _) },
        Some((index, Body::Signatures(all))) => stub.dispatch((export as usize, index), all, frame),
    };
    if let Some(refusal) = stub.conclude(name, *function, done, before) {
        frame.integer_results[0] = refusal;
    }
}

impl Stub {
    /// Has the stub's symbol of that declared export lead straight to this address.
    pub(super) fn set_target(&self, export: usize, address: u64) {
        let target = std::ptr::with_exposed_provenance_mut(self.targets as usize + 8 * export);
        // SAFETY: the stub, which a call has come through, has an aligned word there for each declared export. Its
        // jump only reads that.
        unsafe { AtomicU64::from_ptr(target) }.store(address, Ordering::Release);
    }

    /// The first signature that allows the call. If none does, it is the first whose numbers fit, for the domain to
    /// word its refusal.
    fn choose(&self, signatures: &'static [Signature], frame: &Frame) -> Result<usize> {
        let (mut fallback, mut misfit) = (None, String::new());
        for (variant, signature) in signatures.iter().enumerate() {
            let values = Values::new(signature);
            values.take_arguments(frame);
            let is_doubted = signature.doubt.is_some() && !self.permits.trusts_caller;
            match values.arguments().misfit() {
                Some(problem) if variant + 1 == signatures.len() => misfit = problem.to_string(),
                Some(_) => {}
                None if is_doubted || values.arguments().has_foreign_handle() => {
                    fallback = fallback.or(Some(variant))
                }
                // The manifest's own reason would be that of other calls.
                None if matches!(signature.venue, Venue::Refused { value: None, .. }) => {
                    return Ok(fallback.unwrap_or(variant));
                }
                None => return Ok(variant),
            }
        }
        fallback.ok_or(misfit)
    }

    /// Returns the library's errno, which is 0 if it has set none.
    fn dispatch(
        &'static self,
        (export, function): (usize, usize),
        signatures: &'static [Signature],
        frame: &mut Frame,
    ) -> Result<i32> {
        let (name, variant) = (&self.exports[export].0, self.choose(signatures, frame)?);
        let (signature, values) = (&signatures[variant], Values::new(&signatures[variant]));
        values.take_arguments(frame);
        match &signature.venue {
            Venue::Domain | Venue::Mirrored => {
                let errno = self.call(function, variant, &values)?;
                values.give_result(frame);
                if signature.venue == Venue::Mirrored {
                    // SAFETY: this is the call that the program has made, with its own arguments.
                    unsafe { values.call(self.local.function(name)?) };
                }
                return Ok(errno);
            }
            Venue::Local => {
                frame.jump = self.local.function(name)?;
                for (member, place) in signature
                    .arguments
                    .members
                    .iter()
                    .zip(&signature.argument_places)
                {
                    if let (Type::Number(number), Place::Integer(register)) = (&member.ty, place)
                        && let Some(Amount::Fixed(value)) = number.forced
                    {
                        frame.integers[*register] = value.cast_unsigned();
                    }
                }
                if signatures.len() == 1 && signature.arguments.members.is_empty() {
                    self.set_target(export, frame.jump);
                }
            }
            Venue::Constant(value) => frame.integer_results[0] = value.cast_unsigned(),
            Venue::Refused { reason, value } => {
                let colon = if reason.is_empty() { "" } else { ": " };
                louver_crossing::say(format_args!(
                    "{}: {name}: the manifest refuses it{colon}{reason}",
                    self.manifest.name
                ));
                frame.integer_results[0] = value.unwrap_or(self.manifest.refusal).cast_unsigned();
            }
        }
        Ok(0)
    }
}
