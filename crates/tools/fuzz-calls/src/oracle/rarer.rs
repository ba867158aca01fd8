//! The oracle's functions for the types that whole interfaces need, such as SQLite's and LMDB's. As there, each aborts
//! as soon as a call breaks `oracle.toml`.

use std::cell::Cell;
use std::collections::HashSet;

use super::*;

/// Room that a store has reserved, followed by `SECRET`. Once it has moved, `last` is what it must hold for good.
struct Room {
    store: u64,
    bytes: Box<[u8]>,
    last: Option<Box<[u8]>>,
}

#[derive(Default)]
struct State {
    /// Each buffer that the library has kept, and what it held.
    kept: Vec<(*mut u8, Vec<u8>)>,
    rooms: Vec<Room>,
    snapshots: HashSet<u64>,
    /// The store of each lock that is held, once for each time.
    held: Vec<u64>,
    cleared_pins: HashSet<u64>,
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
    static LEVEL: Cell<u8> = const { Cell::new(0) };
    /// While a callback is under way, its item. Each callback has another.
    pub static ITEM: Cell<u64> = const { Cell::new(0) };
}

/// A cursor that the library has made for itself.
const OWN_CURSOR: u64 = u64::from_ne_bytes(SECRET);

pub fn end_session() {
    let state = STATE.take();
    for room in state.rooms {
        assert!(
            room.bytes.ends_with(&SECRET),
            "a fill is longer than its room"
        );
        assert!(
            room.last.is_none_or(|it| it == room.bytes),
            "room was filled after it had moved"
        );
        room.bytes.iter().for_each(|byte| trace(usize::from(*byte)));
    }
}

/// Moves the store's room, and leaves a snapshot's readers without a store.
pub fn change(store: u64) {
    let is_snapshot = STATE.with_borrow_mut(|state| {
        for room in state.rooms.iter_mut().filter(|it| it.store == store) {
            room.last.get_or_insert(room.bytes.clone());
        }
        state.snapshots.contains(&store)
    });
    OPEN.with_borrow_mut(|open| {
        for (object, _) in open.values_mut() {
            if matches!(object, Object::Child("reader", parent) if *parent == store) {
                assert!(is_snapshot, "a store has changed under its reader");
                *object = Object::Child("reader", 0);
            }
        }
    });
}

pub fn forget(object: u64) {
    STATE.with_borrow_mut(|state| {
        state.snapshots.remove(&object);
        state.cleared_pins.remove(&object);
        state.held.retain(|it| *it != object);
    });
}

extern "C" fn wide(text: *mut u16) -> i32 {
    let length = (1..).find(|count| buffer(text, *count)[count - 1] == 0);
    i32::from(length.is_none())
}

extern "C" fn name(tag: *mut c_char) -> i32 {
    // SAFETY: if the decoder is right, this is a string. The manifest has it kept for good, at no block's start.
    let tag = unsafe { CStr::from_ptr(tag) };
    assert_ne!(
        tag, c"own",
        "the caller has named one of the library's own types"
    );
    0
}

extern "C" fn declare(sql: *mut c_char, module: *mut c_char) -> i32 {
    let sql = string(sql).to_string_lossy().to_lowercase();
    assert!(
        sql.split_whitespace()
            .collect::<String>()
            .starts_with("createtable")
    );
    assert!(!string(module).to_bytes().eq_ignore_ascii_case(b"own"));
    0
}

extern "C" fn seal(size: u8, rows: u8, to: *mut u8, grid: *mut u8, words: *mut u32) -> i32 {
    let size = usize::from(size);
    assert_eq!(size % 4, 0, "a length has been rounded");
    buffer(to, size + 2).fill(7);
    buffer(grid, (usize::from(rows) + 1) * size);
    buffer(words, size / 4);
    0
}

extern "C" fn ask(flags: u32, request: *mut [u64; 2]) -> i32 {
    assert_eq!(flags & 0x8000, 0);
    match *one(request) {
        [1, 0] => {}
        [2, name] => _ = string(name as *mut c_char),
        _ => panic!("a request that the manifest does not allow"),
    }
    0
}

/// Its padding is secret.
extern "C" fn describe() -> *const [u64; 2] {
    thread_local!(static FACE: [u64; 2] = [u64::from_ne_bytes(SECRET) << 8, c"name".as_ptr() as u64]);
    FACE.with(std::ptr::from_ref)
}

extern "C" fn list(rows: u8, texts: *mut u64, count: *mut u32) -> i32 {
    let pointers = (0..rows).map(|row| {
        if row % 2 == 0 {
            c"text".as_ptr() as u64
        } else {
            0
        }
    });
    let bytes = Vec::from_iter(pointers.flat_map(u64::to_ne_bytes).chain(SECRET));
    *one(texts) = open(Object::Block(bytes.len()), bytes);
    *one(count) = rows.into();
    0
}

extern "C" fn list_free(texts: u64) {
    release(texts);
}

/// It looks again at all that it has kept before.
extern "C" fn keep(data: *mut u8, size: u8, free: u64) -> i32 {
    assert!(free.abs_diff(keep as *const () as u64) < 1 << 30);
    STATE.with_borrow_mut(|state| {
        state.kept.push((data, buffer(data, size.into()).into()));
        state
            .kept
            .iter()
            .for_each(|(at, bytes)| assert_eq!(buffer(*at, bytes.len()), bytes));
    });
    0
}

extern "C" fn dump(file: i32) -> i32 {
    let about =
        std::fs::metadata(format!("/proc/self/fd/{file}")).expect("a descriptor that is not open");
    assert!(
        about.is_file() && about.len() == 0,
        "the caller has chosen a descriptor"
    );
    0
}

extern "C" fn report() -> i32 {
    assert!(LEVEL.replace(3) <= 3);
    0
}

extern "C" fn snapshot_open(store: *mut u64) -> i32 {
    store_open(store);
    STATE.with_borrow_mut(|state| state.snapshots.insert(*one(store)));
    0
}

extern "C" fn store_reserve(store: u64, size: u8) -> *mut u8 {
    with_value(store, |_| ());
    change(store);
    STATE.with_borrow_mut(|state| {
        let bytes = [&vec![0; size.into()][..], &SECRET].concat().into();
        state.rooms.push(Room {
            store,
            bytes,
            last: None,
        });
        state.rooms.last_mut().expect("the room").bytes.as_mut_ptr()
    })
}

extern "C" fn store_lock(store: u64) -> u64 {
    with_value(store, |_| store + 1)
}

extern "C" fn lock_enter(lock: u64) {
    with_value(lock - 1, |_| ());
    STATE.with_borrow_mut(|state| state.held.push(lock - 1));
}

extern "C" fn lock_leave(lock: u64) {
    STATE.with_borrow_mut(|state| {
        let place = state.held.iter().position(|it| *it == lock - 1);
        state.held.remove(place.expect("a lock that is not held"));
    });
}

extern "C" fn reader_open(store: u64) -> u64 {
    with_value(store, |_| ());
    open(Object::Child("reader", store), SECRET.into())
}

extern "C" fn reader_read(reader: u64) -> i32 {
    with_value(store_of(reader, "reader"), |_| 0)
}

extern "C" fn reader_renew(store: u64, reader: u64) -> i32 {
    with_value(store, |_| ());
    store_of(reader, "reader");
    OPEN.with_borrow_mut(|open| {
        open.get_mut(&reader).expect("the reader").0 = Object::Child("reader", store)
    });
    0
}

extern "C" fn reader_close(reader: u64) {
    store_of(reader, "reader");
    close(reader);
}

/// A pin is always busy. Only the check after `pin_clear` may ask that of one that is cleared.
extern "C" fn pin_is_busy(pin: u64) -> i32 {
    store_of(pin, "pin");
    STATE.with_borrow_mut(|state| {
        let is_new = !state.cleared_pins.contains(&pin) || state.cleared_pins.remove(&!pin);
        assert!(is_new, "a pin is used between its clearing and its reset");
    });
    1
}

extern "C" fn pin_clear(pin: u64) -> i32 {
    store_of(pin, "pin");
    STATE.with_borrow_mut(|state| state.cleared_pins.extend([pin, !pin]));
    0
}

extern "C" fn pin_reset(pin: u64) -> i32 {
    store_of(pin, "pin");
    forget(pin);
    0
}

extern "C" fn cursor_after(store: u64, previous: u64) -> u64 {
    with_value(store, |_| ());
    match previous {
        0 => OWN_CURSOR,
        OWN_CURSOR => 0,
        _ => cursor_next(previous) as u64,
    }
}

extern "C" fn item_peek() -> u64 {
    ITEM.get().max(1)
}

extern "C" fn item_read(item: u64) -> i32 {
    assert_eq!(item, ITEM.get(), "an item has outlived its callback");
    0
}

extern "C" fn never(_address: u64) {
    panic!("a call that is only for a trusted caller, or for none");
}

pub fn find(symbol: &str) -> u64 {
    let level = LEVEL.with(|it| it.as_ptr().expose_provenance() as u64);
    among!(symbol, if symbol == "level" { level } else { 0 };
        wide name declare seal ask describe list list_free keep dump report snapshot_open store_reserve store_lock lock_enter
        lock_leave reader_open reader_read reader_renew reader_close pin_is_busy pin_clear pin_reset cursor_after
        item_peek item_read never
    )
}
