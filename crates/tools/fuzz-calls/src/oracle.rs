//! The *oracle*: a library that trusts its manifest, `oracle.toml`, and aborts as soon as a call breaks that.
//!
//! Each function checks what a real library would take for granted: that a buffer is as long as its length says, that
//! an object is open and of the right kind, that a number is one of those allowed. None follows a pointer that it has
//! not checked, so a fault of the decoder's shows even without a sanitizer.

pub mod rarer;
pub mod table;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char};

/// In each object and just past each lent value. No reply may hold it.
pub const SECRET: [u8; 8] = *b"\xd3secret\xd3";

enum Object {
    /// A block from `allocate`, and its size.
    Block(usize),
    /// Its value is followed by `SECRET`.
    Store(Vec<u8>),
    /// A cursor, a pin or a reader, and its store. That is 0 for a reader that has outlived it.
    Child(&'static str, u64),
    Coder,
}

thread_local! {
    /// All that is open, by its address.
    static OPEN: RefCell<HashMap<u64, (Object, Vec<u8>)>> = RefCell::default();
    /// The lengths and the sums that the library has seen, and each object's start and end.
    static TRACE: RefCell<Vec<u64>> = RefCell::default();
}

fn trace(event: usize) {
    TRACE.with_borrow_mut(|all| all.push(event as u64));
}

pub fn take_trace() -> Vec<u64> {
    rarer::end_session();
    TRACE.take()
}

/// How many bytes there can be at an address. The general path gives each buffer a block of the heap to itself, and
/// compiled code puts it in a frame above this one.
fn room_at(start: *mut u8) -> usize {
    const MOST_STACK: usize = 2 << 20;
    let top: usize;
    // SAFETY: it only reads RSP. A local's address will not do, since AddressSanitizer moves locals off the stack.
    unsafe { std::arch::asm!("mov {}, rsp", out(reg) top, options(nomem, nostack)) };
    match start.addr().wrapping_sub(top) {
        distance if distance < MOST_STACK => MOST_STACK - distance,
        // SAFETY: if the decoder is right, `start` is a live block from `malloc`. If it is wrong, a crash here is the
        // finding that we look for.
        _ => unsafe { libc::malloc_usable_size(start.cast()) },
    }
}

pub fn open_objects() -> usize {
    OPEN.with_borrow(HashMap::len)
}

pub fn is_address(word: u64) -> bool {
    OPEN.with_borrow(|open| open.contains_key(&word))
}

fn open(object: Object, mut memory: Vec<u8>) -> u64 {
    trace(memory.len());
    let address = memory.as_mut_ptr().expose_provenance() as u64;
    OPEN.with_borrow_mut(|open| open.insert(address, (object, memory)));
    address
}

fn close(address: u64) -> (Object, Vec<u8>) {
    trace(usize::MAX);
    (OPEN.with_borrow_mut(|open| open.remove(&address))).expect("an object that is not open")
}

fn with_value<T>(store: u64, work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    OPEN.with_borrow_mut(|open| match open.get_mut(&store) {
        Some((Object::Store(value), _)) => work(value),
        _ => panic!("not an open store"),
    })
}

fn store_of(child: u64, kind: &str) -> u64 {
    OPEN.with_borrow(|open| match open.get(&child) {
        Some((Object::Child(its_kind, store), _)) if *its_kind == kind => *store,
        _ => panic!("not an open {kind}"),
    })
}

/// The buffer that a call has passed.
fn buffer<'call, T>(start: *mut T, count: usize) -> &'call mut [T] {
    trace(count);
    if count == 0 {
        return &mut [];
    }
    assert!(!start.is_null() && start.is_aligned());
    assert!(
        room_at(start.cast()) >= count * size_of::<T>(),
        "a buffer is shorter than its length"
    );
    // SAFETY: if the decoder is right, only this call uses these bytes, for which there is room.
    unsafe { std::slice::from_raw_parts_mut(start, count) }
}

fn one<'call, T>(at: *mut T) -> &'call mut T {
    &mut buffer(at, 1)[0]
}

fn string<'call>(start: *mut c_char) -> &'call CStr {
    // SAFETY: `strnlen` stays within the room.
    let length = unsafe { libc::strnlen(start, room_at(start.cast())) };
    CStr::from_bytes_with_nul(buffer(start.cast(), length + 1)).expect("a string has no end")
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Slice {
    size: u16,
    data: *mut u8,
}

#[repr(C)]
struct Setting {
    kind: u32,
    value: *mut u32,
}

#[repr(C)]
struct Hooks {
    version: u32,
    done: u64,
}

#[repr(C)]
struct Work {
    next: *mut u8,
    room: u16,
    internal: u64,
    allocator: u64,
}

extern "C" fn allocate(size: usize) -> u64 {
    open(Object::Block(size), vec![0; size])
}

extern "C" fn release(block: u64) {
    assert!(matches!(close(block).0, Object::Block(_)));
}

extern "C" fn sum(data: *mut u8, size: i32) -> i32 {
    let bytes = buffer(data, size.try_into().expect("a negative length"));
    let total = bytes
        .iter()
        .fold(0, |sum: i32, byte| sum.wrapping_add(i32::from(*byte)));
    trace(total as usize);
    total
}

/// It reports a longer length than it was given, as a library does that asks for more room.
extern "C" fn fill(to: *mut u32, count: *mut u16) -> i32 {
    buffer(to, usize::from(*one(count))).fill(7);
    *one(count) = one(count).saturating_add(100);
    0
}

extern "C" fn first_word(text: *mut c_char, rest: *mut *mut c_char) -> i32 {
    let word = string(text)
        .to_bytes()
        .iter()
        .take_while(|byte| **byte != b' ');
    *one(rest) = text.wrapping_add(word.count());
    0
}

extern "C" fn gather(parts: *mut Slice, count: u8) -> i32 {
    buffer(parts, count.into())
        .iter()
        .for_each(|part| _ = by_value(*part, 1.0));
    0
}

extern "C" fn scatter(parts: *mut Slice, count: u8) -> i32 {
    for part in buffer(parts, count.into())
        .iter()
        .filter(|it| !it.data.is_null())
    {
        buffer(part.data, part.size.into()).fill(7);
    }
    0
}

extern "C" fn configure(setting: *mut Setting, flags: u32, size: i64) -> i32 {
    assert_eq!((flags & !0x70, size), (0, -1));
    match *one(setting) {
        Setting { kind: 1, value } => _ = one(value),
        Setting { kind: 2, value } => _ = string(value.cast()),
        _ => panic!("a kind that the manifest does not allow"),
    }
    0
}

extern "C" fn by_value(part: Slice, _scale: f64) -> i32 {
    sum(part.data, part.size.into()).min(0)
}

extern "C" fn hook(hooks: *mut Hooks, fill: u64) -> i32 {
    let is_code = |address: u64| address.abs_diff(hook as *const () as u64) < 1 << 30;
    assert!(one(hooks).version == 1 && is_code(one(hooks).done) && (fill == 0 || is_code(fill)));
    0
}

extern "C" fn store_open(store: *mut u64) -> i32 {
    *one(store) = open(Object::Store(SECRET.into()), SECRET.into());
    0
}

extern "C" fn store_put(store: u64, value: u64, size: u16) -> i32 {
    let bytes = match (value != 0).then(|| close(value)) {
        None if size == 0 => Vec::new(),
        Some((Object::Block(room), bytes)) if room >= size.into() => bytes,
        _ => panic!("a gift that is not a block of its size"),
    };
    rarer::change(store);
    with_value(store, |value| {
        *value = [&bytes[..size.into()], &SECRET].concat()
    });
    0
}

extern "C" fn store_get(store: u64, size: *mut u16) -> *const u8 {
    with_value(store, |value| {
        *one(size) = (value.len() - SECRET.len()) as u16;
        value.as_ptr()
    })
}

extern "C" fn store_swap(one: u64, other: u64) -> i32 {
    assert_ne!(one, other, "a call has a store to itself twice");
    [one, other].into_iter().for_each(rarer::change);
    let first = with_value(one, std::mem::take);
    let second = with_value(other, |value| std::mem::replace(value, first));
    with_value(one, |value| *value = second);
    0
}

extern "C" fn store_close(store: u64) {
    rarer::change(store);
    rarer::forget(store);
    assert!(matches!(close(store).0, Object::Store(_)));
    let is_child = |it: &(Object, _)| matches!(it.0, Object::Child(_, parent) if parent == store);
    assert!(
        !OPEN.with_borrow(|open| open.values().any(is_child)),
        "a store has ended before its child"
    );
}

extern "C" fn cursor_open(store: u64) -> u64 {
    with_value(store, |_| ());
    open(Object::Child("cursor", store), SECRET.into())
}

extern "C" fn cursor_next(cursor: u64) -> i32 {
    with_value(store_of(cursor, "cursor"), |_| 0)
}

extern "C" fn cursor_close(cursor: u64) {
    cursor_next(cursor);
    close(cursor);
}

extern "C" fn pin_open(store: u64) -> u64 {
    with_value(store, |_| ());
    open(Object::Child("pin", store), SECRET.into())
}

extern "C" fn pin_close(pin: u64) {
    with_value(store_of(pin, "pin"), |_| ());
    rarer::forget(pin);
    close(pin);
}

extern "C" fn coder_start(stream: *mut Work) -> i32 {
    let stream = one(stream);
    assert_eq!(
        (stream.internal, stream.allocator),
        (0, 0),
        "the caller has chosen a stream's state"
    );
    stream.internal = open(Object::Coder, SECRET.into());
    stream.allocator = u64::from_ne_bytes(SECRET);
    0
}

/// As zlib does, it refuses a stream that is not open.
extern "C" fn coder_run(stream: *mut Work) -> i32 {
    let stream = one(stream);
    if stream.internal == 0 {
        return 1;
    }
    assert!(
        OPEN.with_borrow(|open| matches!(open.get(&stream.internal), Some((Object::Coder, _))))
    );
    assert_eq!(stream.allocator.to_ne_bytes(), SECRET);
    if !stream.next.is_null() {
        let written = stream.room / 2;
        buffer(stream.next, stream.room.into())[..written.into()].fill(7);
        (stream.next, stream.room) = (
            stream.next.wrapping_add(written.into()),
            stream.room - written,
        );
    }
    0
}

extern "C" fn coder_end(stream: *mut Work) {
    if coder_run(stream) == 0 {
        close(std::mem::take(&mut one(stream).internal));
    }
}

macro_rules! among {
    ($name:expr, $otherwise:expr; $($function:ident)*) => {
        match $name {
            $(stringify!($function) => $function as *const () as u64,)*
            _ => $otherwise,
        }
    };
}
use among;

/// The address of the function or variable of that name.
pub fn find(name: &str) -> u64 {
    among!(name, rarer::find(name);
        allocate release sum fill first_word gather scatter configure by_value hook store_open store_put store_get
        store_swap store_close cursor_open cursor_next cursor_close pin_open pin_close coder_start coder_run coder_end
    )
}
