//! The types that a manifest gives to arguments, struct members and results. `syntax` builds them, and `louver_marshal`
//! walks them to copy a call between the program and the library.
//!
//! A `Type` says how a value crosses, as well as what C calls it. A number is copied, and may be limited to certain
//! values. A `Buffer` points to memory of which the callee gets a copy. A `Reference` is a pointer that has another
//! value on each side, such as a *handle* (an object of the library's) or a *loan* (bytes that the library returns).

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::abi::Place;
use crate::flow::Flow;

#[derive(Clone, Debug)]
pub enum Type {
    Number(Number),
    /// Held in place, in a struct.
    Array(Number, usize),
    Struct(Arc<Struct>),
    Buffer(Box<Buffer>),
    /// A pointer into the buffer of this argument.
    Within(usize),
    /// A pointer to one struct of the library's, of which the caller keeps a copy for good.
    Kept(Arc<Struct>),
    Reference(Reference),
}

#[derive(Clone, Debug, Default)]
pub struct Number {
    pub size: usize,
    pub is_signed: bool,
    pub is_float: bool,
    pub is_status: bool,
    /// The address of a block that the call allocates for its caller.
    pub is_exposed: bool,
    /// The ranges of values that are allowed. If there are none, any value is.
    pub values: Vec<RangeInclusive<i64>>,
    pub mask: Option<i64>,
    /// What the library gets, whatever the caller passed.
    pub forced: Option<Amount>,
    /// The bits that the library does not get, whatever the caller passed.
    pub cleared: i64,
    /// In a struct that comes back, the callee cannot change it.
    pub is_const: bool,
    /// A loan beside it takes its length from this number, which the callee may write.
    pub measures_loan: bool,
    /// Set for a member of a stream that the library's side keeps to itself.
    pub secrecy: Option<Secrecy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    /// Each side has a value of its own.
    Private,
    /// The library has its pointer there, and the caller has the stream's token.
    State,
}

/// A struct that the caller allocates, and that the library takes for the same one from call to call.
#[derive(Clone, Debug)]
pub struct Stream {
    pub handle: Handle,
    /// The call starts the stream, so what the caller has in its `state` means nothing.
    pub is_new: bool,
}

#[derive(Clone, Debug)]
pub enum Amount {
    Fixed(i64),
    /// Another member of the same record, or the number that it points to.
    Member(usize),
    /// What a function of the library's returns for these members.
    Call(usize, Vec<usize>),
    Formula(Box<Formula>),
}

/// `(member + plus) * times / over`. It has no value if a step is negative, overflows or leaves a remainder.
#[derive(Clone, Debug)]
pub struct Formula {
    pub member: usize,
    pub plus: i32,
    /// A number or a member.
    pub times: Option<Amount>,
    pub over: u16,
}

/// Memory of whoever makes the call, which the other side gets a copy of.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub sent: Option<Type>,
    pub returned: Option<Type>,
    pub count: Count,
    pub is_nullable: bool,
    pub is_path: bool,
    /// The library goes on using its copy after the call.
    pub is_retained: bool,
    /// A string that the library keeps, with a prefix that none of its own names has.
    pub is_tag: bool,
    pub start: Option<Start>,
    /// It holds a loan's length, so the library gets one even if the caller has passed null.
    pub is_needed: bool,
    pub stream: Option<Stream>,
    /// In a callback: the handle for which the caller can pass the address of its copy.
    pub alias: Option<Reference>,
}

/// The words with which a string must start, or must not.
#[derive(Clone, Debug)]
pub struct Start {
    pub words: Vec<String>,
    pub is_excluded: bool,
}

#[derive(Clone, Debug)]
pub enum Count {
    One,
    /// Up to an element that is zero.
    Terminated,
    Of(Amount),
}

/// A pointer that has another value on each side.
#[derive(Clone, Debug)]
pub enum Reference {
    Handle(Handle),
    Callback {
        index: usize,
        is_nullable: bool,
    },
    Loan(Loan),
    /// Zeroed memory that the library sets aside for its caller.
    Scratch(Amount),
    /// The first of these tables that starts with the same version as the library's.
    Table(Vec<usize>),
    /// An array of strings, which the caller gets in one block from `malloc`, and the library's `free` takes back.
    Texts {
        count: Amount,
        free: usize,
    },
    /// An object of the caller's, for which the library has a stand-in.
    Object {
        kind: usize,
        action: Action,
    },
    /// The callback with which the library lets go of a buffer. It keeps its copy of that until then.
    Disposer {
        callback: usize,
        buffer: usize,
    },
    /// A descriptor of the caller's, which gets what the library writes to a file of its own.
    Output,
}

#[derive(Clone, Debug)]
pub struct Handle {
    pub kinds: Vec<usize>,
    pub action: Action,
    pub is_nullable: bool,
    /// The call takes one that is stunned, and ends that.
    pub wakes: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Uses,
    /// Without waiting for other threads.
    Shares,
    Changes,
    /// Uses the handle, and rules out `ChangesUnmarked` on it for good.
    Marks,
    ChangesUnmarked,
    Frees {
        only_if_ok: bool,
    },
    /// Its parent is the first of these arguments that is not null.
    Makes {
        parents: Vec<usize>,
        is_marked: bool,
        /// If the caller has a handle for that object already, it gets the same.
        may_exist: bool,
    },
    /// A result that lasts until the callback in which the call is made returns.
    Borrows,
    /// A result of an iterator. The call is made again, with the result for that argument, until the caller has it.
    Follows(usize),
    /// The thread keeps the handle's turn after the call, until one that `Releases` it.
    Holds,
    Releases,
    /// If the call returns 0, that argument becomes the handle's parent.
    Moves(usize),
    /// Changes it. If that function then gives other than 0 for it, it can only be freed or woken.
    Stuns(usize),
}

/// Bytes that a pointer leads to, of which the other side gets a copy that outlives the call.
#[derive(Clone, Debug)]
pub struct Loan {
    pub life: Life,
    /// Without it, they end at a NUL.
    pub length: Option<Amount>,
    /// Its characters, and so its NUL, have two bytes. A length still counts bytes.
    pub is_wide: bool,
    /// The function that gives its length is called only after the call, and not before it too.
    pub is_measured_after: bool,
    /// A callback gives the string up only if it sets this member. The library gets a copy to free either way.
    pub only_if: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// Until the call's handle changes.
    Lent,
    /// Until that handle is freed.
    Kept,
    /// Until the same function is next called on it.
    Latest,
    /// The receiver frees it.
    Given,
    /// Room that the caller fills after the call. If that fails, it is `Lent`.
    Reserved,
}

#[derive(Debug)]
pub struct Member {
    pub name: String,
    pub offset: usize,
    pub ty: Type,
}

/// A struct's fields, or a call's arguments.
#[derive(Debug)]
pub struct Record {
    pub members: Vec<Member>,
    /// The indices of the members in the order in which they cross: each length goes before what it measures.
    pub order: Vec<usize>,
    pub size: usize,
    pub align: usize,
}

#[derive(Debug)]
pub struct Struct {
    /// The struct's layouts, which all have one size. A value takes the first that allows its numbers.
    pub variants: Vec<Record>,
    /// The offset of its `state` member, if it describes a stream.
    pub state: Option<usize>,
    pub(crate) flow: Flow,
    pub(crate) reserves: bool,
}

/// Where a call runs.
#[derive(Debug, PartialEq, Eq)]
pub enum Venue {
    Domain,
    /// In the *local copy*: the library's code, loaded once more in the caller, with none of the domain's data.
    Local,
    /// In the domain, and then in the local copy.
    Mirrored,
    /// Nowhere. It returns this.
    Constant(i64),
    /// Nowhere. It returns `value`, or else the manifest's refusal.
    Refused {
        reason: String,
        value: Option<i64>,
    },
}

/// Why a signature is only for a caller that is not hostile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    Trusting,
    Guessed,
}

#[derive(Debug)]
pub struct Signature {
    pub venue: Venue,
    pub doubt: Option<Doubt>,
    /// The arguments, laid out so that each starts on a word.
    pub arguments: Record,
    pub result: Option<Type>,
    /// Where each word of the arguments is passed.
    pub argument_places: Vec<Place>,
    /// Where each word of the result is returned. None if the caller passes an address for it.
    pub result_places: Option<Vec<Place>>,
    pub has_path: bool,
    /// Whether a struct that comes back holds a pointer, which the callee may have moved.
    pub returns_pointers: bool,
}

impl Number {
    /// Its value, from a register whose upper bits may be anything.
    pub fn of(&self, word: u64) -> i64 {
        let spare = 64 - 8 * self.size;
        if self.is_signed {
            word.cast_signed() << spare >> spare
        } else {
            (word << spare >> spare).cast_signed()
        }
    }

    pub fn allows(&self, value: i64) -> bool {
        (self.values.is_empty() || self.values.iter().any(|range| range.contains(&value)))
            && self.mask.is_none_or(|mask| value & !mask == 0)
    }

    pub fn is_free(&self) -> bool {
        self.values.is_empty()
            && self.mask.is_none()
            && self.forced.is_none()
            && self.cleared == 0
            && !self.is_exposed
    }
}

impl Amount {
    /// The members that it is worked out from, without a call.
    pub fn members(&self) -> Vec<usize> {
        match self {
            Self::Member(index) => vec![*index],
            Self::Formula(formula) => {
                let factor = formula.times.iter().flat_map(Self::members);
                [formula.member].into_iter().chain(factor).collect()
            }
            Self::Fixed(_) | Self::Call(..) => Vec::new(),
        }
    }
}

impl Action {
    /// Whether the call needs the handle to itself.
    pub fn is_exclusive(&self) -> bool {
        matches!(
            self,
            Self::Changes
                | Self::ChangesUnmarked
                | Self::Frees { .. }
                | Self::Moves(_)
                | Self::Stuns(_)
        )
    }
}

impl Handle {
    pub fn of(kind: usize) -> Self {
        Self {
            kinds: vec![kind],
            action: Action::Uses,
            is_nullable: false,
            wakes: false,
        }
    }
}

impl Start {
    /// Case does not count. Only spaces may come before a word, and no more of a name after it.
    pub fn allows(&self, mut text: &[u8]) -> bool {
        let is_like = self.words.iter().all(|word| {
            text = text.trim_ascii_start();
            let length = text
                .iter()
                .take_while(|it| it.is_ascii_alphanumeric() || **it == b'_')
                .count();
            text.split_off(..length)
                .is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
        });
        is_like != self.is_excluded
    }
}

impl Doubt {
    pub fn refusal(self) -> &'static str {
        match self {
            Self::Trusting => "it could harm the library, which is to resist a hostile caller",
            Self::Guessed => {
                "its signature is still a guess, and the library is to resist a hostile caller"
            }
        }
    }
}

impl Buffer {
    /// One that has a length may be null when that is 0.
    pub fn may_be_null(&self) -> bool {
        self.is_nullable || matches!(self.count, Count::Of(_))
    }

    pub fn element_size(&self) -> usize {
        (self.sent.as_ref().or(self.returned.as_ref())).map_or(1, Type::size)
    }
}

impl Type {
    pub fn size(&self) -> usize {
        match self {
            Self::Number(number) => number.size,
            Self::Array(number, count) => number.size * count,
            Self::Struct(definition) => definition.variants[0].size,
            _ => 8,
        }
    }

    pub fn align(&self) -> usize {
        match self {
            Self::Number(number) | Self::Array(number, _) => number.size,
            Self::Struct(definition) => definition.variants[0].align,
            _ => 8,
        }
    }

    /// The length that the manifest gives, if this is a loan that does not end at a NUL.
    #[inline]
    pub fn loan_length(&self) -> Option<&Amount> {
        match self {
            Self::Reference(Reference::Loan(loan)) => loan.length.as_ref(),
            Self::Reference(Reference::Texts { count, .. }) => Some(count),
            _ => None,
        }
    }

    /// The function that gives a loan's length, and its arguments, if it is to be called before the call too.
    pub fn early_measure(&self) -> Option<&Amount> {
        let is_late =
            matches!(self, Self::Reference(Reference::Loan(loan)) if loan.is_measured_after);
        self.loan_length()
            .filter(|it| !is_late && matches!(it, Amount::Call(..)))
    }

    /// For a pointer to a loan: the length of that, which is a member beside the pointer.
    pub fn outer_length(&self) -> Option<&Amount> {
        match self {
            Self::Buffer(buffer) => buffer.returned.as_ref()?.loan_length(),
            _ => None,
        }
    }

    /// Whether it has a pointer in place, as a member at any depth.
    pub(crate) fn holds_pointer(&self) -> bool {
        match self {
            Self::Struct(definition) => (definition.variants.iter().flat_map(|it| &it.members))
                .any(|member| member.ty.holds_pointer()),
            ty => matches!(ty, Self::Buffer(_)),
        }
    }

    fn reserves(&self) -> bool {
        match self {
            Self::Struct(definition) | Self::Kept(definition) => definition.reserves,
            Self::Buffer(buffer) => buffer.returned.iter().any(Self::reserves),
            Self::Reference(Reference::Loan(loan)) => loan.life == Life::Reserved,
            _ => false,
        }
    }

    /// Whether a buffer that comes back, at any depth, has a pointer in it.
    pub(crate) fn returns_pointer(&self) -> bool {
        match self {
            Self::Struct(definition) => (definition.variants.iter().flat_map(|it| &it.members))
                .any(|member| member.ty.returns_pointer()),
            Self::Buffer(buffer) => {
                buffer.returned.iter().any(Self::holds_pointer)
                    || buffer.sent.iter().any(Self::returns_pointer)
            }
            _ => false,
        }
    }

    fn turn(&self) -> u8 {
        match self {
            Self::Number(Number { forced: None, .. }) => 0,
            Self::Number(_) => 1,
            Self::Buffer(buffer)
                if matches!(buffer.count, Count::One) && self.outer_length().is_none() =>
            {
                2
            }
            Self::Reference(Reference::Disposer { .. }) => 4,
            _ => 3,
        }
    }
}

impl Record {
    pub(crate) fn reserves(&self) -> bool {
        self.members.iter().any(|member| member.ty.reserves())
    }

    /// Lays the members out as C does, each on a multiple of `least_align`.
    pub(crate) fn new(named: Vec<(String, Type)>, least_align: usize) -> Self {
        let (mut end, mut align) = (0usize, least_align);
        let members = Vec::from_iter(named.into_iter().map(|(name, ty)| {
            let offset = end.next_multiple_of(ty.align().max(least_align));
            (end, align) = (offset + ty.size(), align.max(ty.align()));
            Member { name, offset, ty }
        }));
        let mut order = Vec::from_iter(0..members.len());
        order.sort_by_key(|index| members[*index].ty.turn());
        Self {
            members,
            order,
            size: end.next_multiple_of(align),
            align,
        }
    }
}

impl Signature {
    pub fn crosses(&self) -> bool {
        matches!(self.venue, Venue::Domain | Venue::Mirrored)
    }

    /// Whether it has bytes that are `reserved`.
    pub fn reserves(&self) -> bool {
        self.arguments.reserves() || self.result.iter().any(Type::reserves)
    }

    pub fn exposes_result(&self) -> bool {
        matches!(&self.result, Some(Type::Number(number)) if number.is_exposed)
    }

    pub fn returns_status(&self) -> bool {
        matches!(&self.result, Some(Type::Number(number)) if number.is_status)
    }
}
