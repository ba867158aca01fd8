//! Picks a library's *direct* functions: those that take and give only plain numbers in registers. Such a call has
//! nothing to copy or check, so the gate into a library in the caller's address space can make it without a message.
//!
//! The launcher puts these functions first in the stub, and the library's side makes a table of them for the gate. Both
//! use the order of `functions`, so that one number means the same function to both.

use louver_manifest::{Body, Manifest, Place, Signature, Type};

/// The bits of RAX and XMM0 that are a function's result.
pub type Masks = [u64; 2];

fn mask_of(ty: &Type, is_float: bool) -> Option<u64> {
    match ty {
        // A narrower one would need widening.
        Type::Number(number) if number.is_free() && number.size >= 4 => {
            Some(if number.is_float == is_float {
                u64::MAX >> (64 - 8 * number.size)
            } else {
                0
            })
        }
        _ => None,
    }
}

fn masks_of(signature: &Signature) -> Option<Masks> {
    let is_on_stack = |place: &Place| matches!(place, Place::Stack(_));
    let mut arguments = signature.arguments.members.iter();
    if signature.argument_places.iter().any(is_on_stack)
        || arguments.any(|member| mask_of(&member.ty, false).is_none())
    {
        return None;
    }
    match &signature.result {
        Some(ty) => Some([mask_of(ty, false)?, mask_of(ty, true)?]),
        None => Some([0, 0]),
    }
}

/// The direct functions, each as its index in the manifest and the masks of its result.
pub fn functions(manifest: &Manifest) -> impl Iterator<Item = (usize, Masks)> {
    // Such a call can neither be suspended for a callback, nor wait for its turn.
    let may_be_direct = manifest.callbacks.is_empty() && !manifest.serial;
    let all = manifest.functions.iter().enumerate();
    all.filter_map(move |(index, function)| match &function.body {
        Body::Signatures(all) if may_be_direct && all.len() == 1 && !function.is_optional => {
            Some((index, masks_of(&all[0])?))
        }
        _ => None,
    })
}
