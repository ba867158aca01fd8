//! Checks that each type of a manifest stands where it makes sense: that a new handle is only returned, say, or that a
//! buffer's length is known before the call.
//!
//! For each type it works out a `Flow`, the set of messages that can carry it, and a struct can go only where all its
//! members can. `resolve` runs these checks on each struct and signature. `louver_marshal`, which copies calls through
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
    /// Only numbers, which is all that a callback can return.
    plain: bool,
    /// In an `out` buffer of a callback's.
    answer: bool,
    /// Nothing in it would lose its meaning at the end of a call.
    lasts: bool,
    /// In an `inout` struct of a callback's.
    is_data: bool,
    depth: usize,
}

const ANYWHERE: Flow = Flow {
    call: true,
    reply: true,
    echo: true,
    callback: true,
    plain: true,
    answer: true,
    lasts: true,
    is_data: true,
    depth: 0,
};
const CALL: Flow = Flow {
    reply: false,
    echo: false,
    callback: false,
    plain: false,
    answer: false,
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
            answer: self.answer && other.answer,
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
}

fn is_whole(ty: &Type) -> bool {
    matches!(ty, Type::Number(number) if !number.is_float && number.forced.is_none() && number.cleared == 0)
}

impl Checker<'_> {
    /// Checks a length, and returns whether it is known before the call.
    fn amount(&self, amount: &Amount) -> Result<bool> {
        let member = match amount {
            Amount::Fixed(_) => return Ok(true),
            Amount::Member(index) => &self.record.members[*index],
            Amount::Formula(_) => {
                let mut members = amount.members().into_iter().map(Amount::Member);
                return members.try_fold(true, |all, it| Ok(self.amount(&it)? && all));
            }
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
                    && (!buffer.is_nullable || buffer.is_needed)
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
            None if number.cleared != 0 => Ok(Flow {
                lasts: true,
                ..CALL
            }),
            None => Ok(ANYWHERE),
            Some(Amount::Fixed(_)) if is_member => Ok(Flow {
                lasts: true,
                callback: !self.is_call,
                is_data: true,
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
        let is_lone_loan = buffer.sent.is_none()
            && matches!(buffer.count, Count::One)
            && buffer
                .returned
                .as_ref()
                .and_then(Type::loan_length)
                .is_some();
        if !is_lone_loan && buffer.sent.iter().chain(&buffer.returned).any(is_measured) {
            return Err("a pointer with a length needs a struct around it here".into());
        }
        let flow_of = |ty: &Option<Type>| ty.as_ref().map_or(Ok(ANYWHERE), |ty| self.ty(ty, false));
        let (sent, returned) = (flow_of(&buffer.sent)?, flow_of(&buffer.returned)?);
        if buffer.is_retained && !sent.lasts {
            return Err("what is `retained` holds only numbers and callbacks".into());
        }
        let flow = Flow {
            call: sent.call
                && buffer.alias.is_none()
                && (returned.reply || (is_echo && returned.echo)),
            echo: true,
            callback: sent.callback
                && !(buffer.is_retained || buffer.is_tag)
                && (returned.answer || (is_echo && returned.is_data)),
            is_data: returned.is_data,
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
                    answer: false,
                    lasts: false,
                    is_data: false,
                    ..ANYWHERE
                },
                Action::Makes { .. } | Action::Borrows | Action::Follows(_)
                    if handle.kinds.len() > 1 =>
                {
                    return Err("a new handle has one kind".into());
                }
                Action::Makes {
                    parents, may_exist, ..
                } => {
                    (parents.iter())
                        .try_for_each(|at| self.argument(*at, "a handle", is_handle))?;
                    Flow {
                        callback: *may_exist && parents.is_empty(),
                        ..REPLY
                    }
                }
                Action::Borrows => REPLY,
                Action::Follows(previous) => self
                    .argument(*previous, "a handle", is_handle)
                    .map(|()| REPLY)?,
                Action::Moves(parent) => self
                    .argument(*parent, "a handle", is_handle)
                    .map(|()| CALL)?,
                _ => CALL,
            },
            Reference::Callback { .. } => Flow {
                echo: true,
                lasts: true,
                answer: true,
                callback: !self.is_call,
                is_data: true,
                ..CALL
            },
            Reference::Loan(loan) => {
                let is_given = loan.life == Life::Given;
                let is_early = loan.length.as_ref().map_or(Ok(true), |n| self.amount(n))?;
                if loan.life == Life::Reserved && !matches!(loan.length, Some(Amount::Member(_))) {
                    return Err("what is `reserved` has a member for its length".into());
                }
                if loan
                    .only_if
                    .is_some_and(|it| !matches!(self.record.members[it].ty, Type::Number(_)))
                {
                    return Err("`if` takes a number beside it".into());
                }
                let is_text = is_given && loan.length.is_none() && !loan.is_wide;
                Flow {
                    call: is_given && is_early && !loan.is_wide && loan.only_if.is_none(),
                    callback: is_text && !self.is_call,
                    answer: is_text,
                    is_data: is_text,
                    ..REPLY
                }
            }
            Reference::Texts { count, .. } => self.amount(count).map(|_| REPLY)?,
            Reference::Object { action, .. } => match action {
                Action::Uses | Action::Frees { .. } => Flow {
                    callback: self.is_call,
                    ..NOWHERE
                },
                Action::Makes { parents, .. } if parents.is_empty() => Flow {
                    answer: true,
                    ..NOWHERE
                },
                _ => return Err("an object takes only `new` or `frees`".into()),
            },
            Reference::Disposer { buffer, .. } => {
                let is_bytes = |ty: &Type| {
                    matches!(ty, Type::Buffer(it) if it.returned.is_none()
                        && !(it.is_retained || it.is_tag)
                        && matches!(&it.sent, Some(Type::Number(_))))
                };
                self.argument(*buffer, "a string or an `in` buffer of numbers", is_bytes)?;
                CALL
            }
            Reference::Output if self.is_call => CALL,
            Reference::Output => return Err("only an argument is an `output`".into()),
            Reference::Scratch(size) if self.is_call && self.amount(size)? => REPLY,
            Reference::Scratch(_) => return Err("`scratch` takes its size from an argument".into()),
            Reference::Table(_) => Flow {
                callback: true,
                ..REPLY
            },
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
            Type::Kept(definition) if definition.flow.reply => Flow {
                depth: definition.flow.depth,
                ..REPLY
            }
            .deeper(),
            Type::Kept(_) => {
                Err("a struct that is `kept` holds only what a call can return".into())
            }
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
                !matches!(loan.life, Life::Given | Life::Reserved) && loan.length.is_none()
            }
            _ => checker.member(member).map(|flow| flow.call && flow.echo)?,
        };
        if !fits {
            return Err(format!("`{}` cannot be a member of a stream", member.name));
        }
    }
    Ok(())
}

/// Whether `other` has a number where `first` has one, and a buffer or a null where that has a buffer.
fn comes_back_alike(first: &Record, other: &Record) -> bool {
    let is_alike = |(a, b): (&Member, &Member)| match (&a.ty, &b.ty) {
        _ if (a.offset, a.ty.size()) != (b.offset, b.ty.size()) => false,
        (Type::Number(_), Type::Number(_)) | (Type::Buffer(_), Type::Buffer(_)) => true,
        (Type::Buffer(_), Type::Number(number)) => number.values == [0..=0],
        _ => false,
    };
    first.members.len() == other.members.len()
        && first.members.iter().zip(&other.members).all(is_alike)
}

/// The stand-in for an object of the caller's has `private` words, other objects, and strings that the caller gives.
pub fn check_object(record: &Record, kind: usize) -> Result<()> {
    let fits = |member: &&Member| match &member.ty {
        Type::Number(number) => number.secrecy == Some(Secrecy::Private),
        Type::Reference(Reference::Object {
            kind: other,
            action,
        }) => *other < kind && *action == Action::Uses,
        Type::Reference(Reference::Loan(loan)) => {
            loan.life == Life::Given && loan.length.is_none() && !loan.is_wide
        }
        _ => false,
    };
    match record.members.iter().find(|it| !fits(it)) {
        Some(member) => Err(format!(
            "`{}` is neither `private`, an earlier object, nor a `given str` with an `allocator`",
            member.name
        )),
        None => Ok(()),
    }
}

/// Each variant comes with whether it is short.
pub fn check_struct(variants: Vec<(Record, bool)>) -> Result<Struct> {
    let longest = variants.iter().map(|it| it.0.size).max().unwrap_or(0);
    let variants = Vec::from_iter(variants.into_iter().map(|(record, is_short)| Record {
        size: if is_short { longest } else { record.size },
        ..record
    }));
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
    };
    if let [only] = &variants[..]
        && let state @ Some(_) = state_of(only)
    {
        check_stream(&checker(only))?;
        return Ok(Struct {
            variants,
            state,
            flow: NOWHERE,
            reserves: false,
        });
    }
    // A struct with several variants may only go to the library. In a reply, the library could choose a variant that
    // puts a number where the caller has a pointer.
    // So the first describes what comes back, where they agree on that.
    let mut flow = match &variants[..] {
        [_] => ANYWHERE,
        [first, others @ ..] => Flow {
            echo: others.iter().all(|it| comes_back_alike(first, it)),
            lasts: true,
            ..CALL
        },
        [] => NOWHERE,
    };
    for record in &variants {
        for member in &record.members {
            flow = flow.and(checker(record).member(member)?);
        }
    }
    let flow = flow.deeper()?;
    Ok(Struct {
        reserves: variants.iter().any(Record::reserves),
        variants,
        state: None,
        flow,
    })
}

pub fn check_signature(signature: &Signature, is_callback: bool) -> Result<()> {
    let checker = Checker {
        record: &signature.arguments,
        is_call: true,
    };
    let is_number = |member: &Member| matches!(member.ty, Type::Number(_));
    match signature.venue {
        Venue::Domain if !is_callback || signature.doubt.is_none() => {}
        _ if is_callback => return Err("a callback has only arguments and a result".into()),
        Venue::Mirrored => {}
        _ if signature.arguments.members.iter().all(is_number) => {}
        _ => return Err("a call that does not reach the library lists only numbers".into()),
    }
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
