//! Checks that each type of a manifest stands where it makes sense: that a new handle is only returned, say, or that a
//! buffer's length is known before the call.
//!
//! For each type it works out a `Flow`, the set of messages that can carry it, and a struct can go only where all its
//! members can. `document` runs these checks on each struct and signature. `louver_marshal`, which copies calls through
//! raw pointers, relies on them and does not repeat them.

use crate::tokens::Result;
use crate::types::*;

const MAX_DEPTH: usize = 8;

/// The messages in which a type can stand.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    call: bool,
    reply: bool,
    /// In the reply, if the call had it too.
    echo: bool,
    callback: bool,
    /// Only numbers, which is all that a callback can answer.
    plain: bool,
    /// Nothing in it would lose its meaning at the end of a call.
    lasts: bool,
    /// Only numbers, and buffers of them.
    is_data: bool,
    depth: usize,
}

const ANYWHERE: Flow = Flow {
    call: true,
    reply: true,
    echo: true,
    callback: true,
    plain: true,
    lasts: true,
    is_data: true,
    depth: 0,
};
const CALL: Flow = Flow {
    reply: false,
    echo: false,
    callback: false,
    plain: false,
    lasts: false,
    is_data: false,
    ..ANYWHERE
};
const REPLY: Flow = Flow {
    call: false,
    reply: true,
    ..CALL
};
const NOWHERE: Flow = Flow {
    call: false,
    ..CALL
};

impl Flow {
    fn and(self, other: Self) -> Self {
        Self {
            call: self.call && other.call,
            reply: self.reply && other.reply,
            echo: self.echo && other.echo,
            callback: self.callback && other.callback,
            plain: self.plain && other.plain,
            lasts: self.lasts && other.lasts,
            is_data: self.is_data && other.is_data,
            depth: self.depth.max(other.depth),
        }
    }

    fn deeper(self) -> Result<Self> {
        let depth = self.depth + 1;
        (depth <= MAX_DEPTH)
            .then_some(Self { depth, ..self })
            .ok_or_else(|| format!("types nest at most {MAX_DEPTH} deep"))
    }
}

struct Checker<'a> {
    record: &'a Record,
    is_call: bool,
    has_allocator: bool,
}

fn is_whole(ty: &Type) -> bool {
    matches!(ty, Type::Number(number) if !number.is_float && number.forced.is_none())
}

impl Checker<'_> {
    /// Checks a length, and returns whether it is known before the call.
    fn amount(&self, amount: &Amount) -> Result<bool> {
        let member = match amount {
            Amount::Fixed(_) => return Ok(true),
            Amount::Member(index) => &self.record.members[*index],
            Amount::Call(_, arguments) => {
                let fits = |index: &usize| {
                    let ty = &self.record.members[*index].ty;
                    self.is_call
                        && (is_whole(ty) || matches!(ty, Type::Reference(Reference::Handle(_))))
                };
                let problem = "a function that gives a length takes arguments that are whole numbers or handles";
                return (arguments.iter().all(fits).then_some(false)).ok_or(problem.into());
            }
        };
        match &member.ty {
            ty if is_whole(ty) => Ok(true),
            Type::Buffer(buffer)
                if matches!(buffer.count, Count::One)
                    && !buffer.is_nullable
                    && buffer.sent.iter().chain(&buffer.returned).all(is_whole) =>
            {
                Ok(buffer.sent.is_some())
            }
            _ => Err(format!("`{}` cannot be a length", member.name)),
        }
    }

    fn argument(&self, index: usize, what: &str, fits: impl Fn(&Type) -> bool) -> Result<()> {
        let member = &self.record.members[index];
        (self.is_call && fits(&member.ty))
            .then_some(())
            .ok_or_else(|| format!("`{}` is not an argument that is {what}", member.name))
    }

    fn number(&self, number: &Number, is_member: bool) -> Result<Flow> {
        match &number.forced {
            _ if number.secrecy.is_some() => {
                Err("`private` and `state` are for a struct that has one `state`".into())
            }
            None if number.is_exposed => Err("only a function's own result is `exposed`".into()),
            None => Ok(ANYWHERE),
            Some(Amount::Fixed(_)) if is_member => Ok(Flow {
                lasts: true,
                ..CALL
            }),
            Some(Amount::Member(index))
                if is_member && is_whole(&self.record.members[*index].ty) =>
            {
                Ok(CALL)
            }
            _ => Err("only a member takes `:=`, and then a number or another member".into()),
        }
    }

    fn buffer(&self, buffer: &Buffer) -> Result<Flow> {
        let is_echo = match (&buffer.sent, &buffer.returned) {
            (Some(Type::Struct(a)), Some(Type::Struct(b))) => std::sync::Arc::ptr_eq(a, b),
            _ => false,
        };
        if buffer.stream.is_some() {
            let has_state = matches!(&buffer.sent, Some(Type::Struct(it)) if it.state.is_some());
            let fits = self.is_call && is_echo && has_state && matches!(buffer.count, Count::One);
            let problem = "`as` is for an `inout` argument, of one struct that has a `state`";
            return fits.then_some(CALL).ok_or_else(|| problem.into());
        }
        if let Count::Of(amount) = &buffer.count
            && !self.amount(amount)?
        {
            return Err("a buffer's length must be known before the call".into());
        }
        // Such an element would cross before the length that it needs.
        let is_measured = |ty: &Type| {
            ty.loan_length().is_some()
                || matches!(ty, Type::Buffer(inner) if matches!(inner.count, Count::Of(_)))
        };
        if buffer.sent.iter().chain(&buffer.returned).any(is_measured) {
            return Err("a pointer with a length needs a struct around it here".into());
        }
        let flow_of = |ty: &Option<Type>| ty.as_ref().map_or(Ok(ANYWHERE), |ty| self.ty(ty, false));
        let (sent, returned) = (flow_of(&buffer.sent)?, flow_of(&buffer.returned)?);
        if buffer.is_retained && !sent.lasts {
            return Err("what is `retained` holds only numbers and callbacks".into());
        }
        let flow = Flow {
            call: sent.call && (returned.reply || (is_echo && returned.echo)),
            echo: true,
            callback: sent.callback
                && !buffer.is_retained
                && (returned.plain || (is_echo && returned.is_data)),
            is_data: sent.is_data && returned.is_data,
            depth: sent.depth.max(returned.depth),
            ..CALL
        };
        flow.deeper()
    }

    fn reference(&self, reference: &Reference) -> Result<Flow> {
        let is_handle = |ty: &Type| matches!(ty, Type::Reference(Reference::Handle(_)));
        Ok(match reference {
            Reference::Handle(handle) => match &handle.action {
                Action::Uses if handle.kinds.len() == 1 => Flow {
                    plain: false,
                    lasts: false,
                    is_data: false,
                    ..ANYWHERE
                },
                Action::Makes { .. } if handle.kinds.len() > 1 => {
                    return Err("a new handle has one kind".into());
                }
                Action::Makes { parents } => {
                    (parents.iter())
                        .try_for_each(|at| self.argument(*at, "a handle", is_handle))?;
                    REPLY
                }
                _ => CALL,
            },
            Reference::Callback { .. } => Flow {
                echo: true,
                lasts: true,
                ..CALL
            },
            Reference::Loan(loan) => {
                let is_given = loan.life == Life::Given;
                if is_given && !self.has_allocator {
                    return Err("`given` needs an `allocator`".into());
                }
                let is_early = loan.length.as_ref().map_or(Ok(true), |n| self.amount(n))?;
                Flow {
                    call: is_given && is_early,
                    ..REPLY
                }
            }
            Reference::Scratch(size) if self.is_call && self.amount(size)? => REPLY,
            Reference::Scratch(_) => return Err("`scratch` takes its size from an argument".into()),
            Reference::Table(_) => REPLY,
        })
    }

    fn ty(&self, ty: &Type, is_member: bool) -> Result<Flow> {
        match ty {
            Type::Number(number) => self.number(number, is_member),
            Type::Array(..) if self.is_call || !is_member => {
                Err("only a struct holds an array in place; a pointer takes `in` or `out`".into())
            }
            Type::Array(..) => Ok(ANYWHERE),
            Type::Struct(definition) if definition.state.is_some() => {
                Err("a struct that has a `state` is passed as `inout STRUCT as HANDLE`".into())
            }
            Type::Struct(definition) => Ok(definition.flow),
            Type::Buffer(buffer) if buffer.stream.is_some() && !is_member => {
                Err("only an argument takes `as`".into())
            }
            Type::Buffer(buffer) => self.buffer(buffer),
            Type::Within(index) => {
                let is_input = |ty: &Type| matches!(ty, Type::Buffer(b) if b.returned.is_none());
                self.argument(*index, "an `in` buffer", is_input)
                    .map(|()| REPLY)
            }
            Type::Reference(reference) => self.reference(reference),
        }
    }

    fn member(&self, member: &Member) -> Result<Flow> {
        (self.ty(&member.ty, true)).map_err(|problem| format!("`{}`: {problem}", member.name))
    }
}

/// The offset of a stream's `state`. None if the record has not exactly one.
fn state_of(record: &Record) -> Option<usize> {
    let is_state = |member: &&Member| matches!(&member.ty, Type::Number(it) if it.secrecy == Some(Secrecy::State));
    match Vec::from_iter(record.members.iter().filter(is_state))[..] {
        [only] => Some(only.offset),
        _ => None,
    }
}

/// Each member of a stream crosses both ways, or is the library's to fill.
fn check_stream(checker: &Checker) -> Result<()> {
    for member in &checker.record.members {
        let fits = match &member.ty {
            Type::Number(number) if number.secrecy.is_some() => true,
            Type::Reference(Reference::Loan(loan)) => {
                loan.life != Life::Given && loan.length.is_none()
            }
            _ => checker.member(member).map(|flow| flow.call && flow.echo)?,
        };
        if !fits {
            return Err(format!("`{}` cannot be a member of a stream", member.name));
        }
    }
    Ok(())
}

pub fn check_struct(variants: Vec<Record>, has_allocator: bool) -> Result<Struct> {
    let shape = |record: &Record| (record.size, record.align);
    if variants
        .iter()
        .any(|each| shape(each) != shape(&variants[0]))
    {
        return Err("its variants differ in size".into());
    }
    let checker = |record| Checker {
        record,
        is_call: false,
        has_allocator,
    };
    if let [only] = &variants[..]
        && let state @ Some(_) = state_of(only)
    {
        check_stream(&checker(only))?;
        return Ok(Struct {
            variants,
            state,
            flow: NOWHERE,
        });
    }
    // A struct with several variants may only go to the library. In a reply, the library could choose a variant that
    // puts a number where the caller has a pointer.
    let mut flow = if variants.len() > 1 { CALL } else { ANYWHERE };
    for record in &variants {
        for member in &record.members {
            flow = flow.and(checker(record).member(member)?);
        }
    }
    let flow = flow.deeper()?;
    Ok(Struct {
        variants,
        state: None,
        flow,
    })
}

pub fn check_signature(
    signature: &Signature,
    is_callback: bool,
    has_allocator: bool,
) -> Result<()> {
    let checker = Checker {
        record: &signature.arguments,
        is_call: true,
        has_allocator,
    };
    let callee = if is_callback {
        "a callback"
    } else {
        "the library"
    };
    for member in &signature.arguments.members {
        let flow = checker.member(member)?;
        if !(if is_callback {
            flow.callback
        } else {
            flow.call
        }) {
            return Err(format!("`{}` cannot be passed to {callee}", member.name));
        }
    }
    let result = signature
        .result
        .as_ref()
        .filter(|_| is_callback || !signature.exposes_result());
    let result = result.map_or(Ok(ANYWHERE), |ty| checker.ty(ty, false))?;
    if is_callback && !result.plain {
        Err("a callback returns only numbers".into())
    } else if !result.reply {
        Err(
            "it cannot return that; bytes that it returns are `lent`, `kept`, `latest` or `given`"
                .into(),
        )
    } else {
        Ok(())
    }
}
