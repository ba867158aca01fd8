//! Works out where the System V ABI for x86-64 puts each 8-byte word of a call's arguments and result: in which
//! register, or where on the stack. It is done once for each `Signature`, and `louver_marshal`'s `frame` follows those
//! places to take a call apart and to make one.

use crate::types::{Record, Signature, Type, Venue};

/// The most words in a call's arguments, and in its result.
pub const MAX_WORDS: usize = 32;
const INTEGER_REGISTERS: usize = 6;
const FLOAT_REGISTERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Integer(usize),
    Float(usize),
    Stack(usize),
}

fn mark_integers(ty: &Type, offset: usize, is_float: &mut [bool]) {
    match ty {
        Type::Number(number) | Type::Array(number, _) if number.is_float => {}
        Type::Struct(definition) => {
            for member in definition.variants.iter().flat_map(|each| &each.members) {
                mark_integers(&member.ty, offset + member.offset, is_float);
            }
        }
        _ => is_float[offset / 8..(offset + ty.size()).div_ceil(8)].fill(false),
    }
}

#[derive(Clone, Copy, Default)]
struct Taken {
    integers: usize,
    floats: usize,
}

impl Taken {
    /// Takes the registers for a value, or none if it must go in memory. A value goes into registers whole, or not at
    /// all.
    fn registers(&mut self, ty: &Type) -> Option<Vec<Place>> {
        if ty.size() > 16 {
            return None;
        }
        let mut is_float = vec![true; ty.size().div_ceil(8)];
        mark_integers(ty, 0, &mut is_float);
        let mut after = *self;
        let places = Vec::from_iter(is_float.into_iter().map(|is_float| {
            if is_float {
                after.floats += 1;
                Place::Float(after.floats - 1)
            } else {
                after.integers += 1;
                Place::Integer(after.integers - 1)
            }
        }));
        (after.integers <= INTEGER_REGISTERS && after.floats <= FLOAT_REGISTERS).then(|| {
            *self = after;
            places
        })
    }
}

impl Signature {
    pub(crate) fn new(arguments: Record, result: Option<Type>) -> Result<Self, String> {
        if arguments.size.max(result.as_ref().map_or(0, Type::size)) > MAX_WORDS * 8 {
            let limit = MAX_WORDS * 8;
            return Err(format!(
                "the arguments, and the result, take at most {limit} bytes"
            ));
        }
        let result_places = match &result {
            Some(ty) => Taken::default().registers(ty),
            None => Some(Vec::new()),
        };
        let mut taken = Taken {
            integers: result_places.is_none().into(),
            floats: 0,
        };
        let mut stack = (0..).map(Place::Stack);
        let types = || arguments.members.iter().map(|member| &member.ty);
        let argument_places = Vec::from_iter(types().flat_map(|ty| {
            let on_stack = || stack.by_ref().take(ty.size().div_ceil(8)).collect();
            taken.registers(ty).unwrap_or_else(on_stack)
        }));
        let has_path = types().any(|ty| matches!(ty, Type::Buffer(buffer) if buffer.is_path));
        let returns_pointers = types().any(Type::returns_pointer);
        Ok(Self {
            venue: Venue::Domain,
            doubt: None,
            returns_pointers,
            arguments,
            result,
            argument_places,
            result_places,
            has_path,
        })
    }
}
