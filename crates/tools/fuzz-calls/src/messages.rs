//! Writes valid calls of the oracle byte by byte, without the product's own sender, so that a test can break any one.

use louver_marshal::wire::{Put, tag};

use crate::{CALLBACK, MANIFEST, TOKEN};

/// A call's message so far. Arguments and members cross in the order of `Record::order`: numbers, then pointers to
/// one thing, then the rest.
#[derive(Clone)]
pub struct Call(pub Vec<u8>);

impl Call {
    pub fn of(function: &str) -> Self {
        let index = MANIFEST
            .function(function)
            .expect("a function of the oracle's") as u16;
        let mut message = Vec::from(index.to_le_bytes());
        message.push(0);
        // The caller has no variables, the process's locale "C", and the default rounding.
        message.run(&[]);
        message.run(&b"C\0".repeat(12));
        message.push(1);
        message.word(3 << 24);
        Self(message)
    }

    pub fn bytes(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend_from_slice(bytes.as_ref());
        self
    }

    pub fn short(self, number: u16) -> Self {
        self.bytes(number.to_le_bytes())
    }

    pub fn int(self, number: i32) -> Self {
        self.bytes(number.to_le_bytes())
    }

    pub fn word(self, number: u64) -> Self {
        self.bytes(number.to_le_bytes())
    }

    /// A pointer that may be null and is not, and what it points to. Any other is only what it points to.
    pub fn buffer(self, bytes: impl AsRef<[u8]>) -> Self {
        self.bytes([1]).bytes(bytes)
    }

    /// A string or a gift, which carries its own length.
    pub fn run(self, bytes: &[u8]) -> Self {
        self.word(bytes.len() as u64).bytes(bytes)
    }

    /// Begins a struct that has several variants.
    pub fn variant(self, index: u8) -> Self {
        self.bytes([index])
    }

    /// The session's Nth token.
    pub fn token(self, index: u8) -> Self {
        self.bytes(TOKEN).bytes([index])
    }
}

pub fn on(function: &str, token: u8) -> Call {
    Call::of(function).token(token)
}

pub fn store_open() -> Call {
    Call::of("store_open").bytes([0])
}

pub fn store_put(store: u8, size: u16, value: &[u8]) -> Call {
    Call::of("store_put")
        .short(size)
        .token(store)
        .bytes([1])
        .run(value)
}

pub fn configure(kind: i32, flags: i32) -> Call {
    Call::of("configure")
        .int(flags)
        .word(5)
        .variant(0)
        .int(kind)
        .int(0)
}

pub fn coder(function: &str, token: u8) -> Call {
    Call::of(function)
        .short(4)
        .token(token)
        .word(9)
        .buffer([0; 4])
}

/// Calls that are all served, and that use every function of `oracle`.
pub fn valid_session() -> Vec<Call> {
    vec![
        Call::of("sum").int(3).buffer([1, 2, 3]),
        Call::of("fill").short(2).buffer([0; 8]),
        Call::of("first_word").bytes([0]).run(b"two words"),
        Call::of("gather")
            .bytes([2])
            .buffer([])
            .short(1)
            .buffer([5])
            .short(0)
            .bytes([0]),
        Call::of("scatter")
            .bytes([1])
            .buffer([])
            .short(3)
            .buffer([0; 3]),
        configure(1, 0x30),
        Call::of("configure")
            .int(0)
            .word(0)
            .variant(1)
            .int(2)
            .run(b"name"),
        Call::of("by_value").word(0).short(2).buffer([1, 2]),
        Call::of("hook").int(1).word(1).word(0),
        store_open(),
        store_open(),
        store_put(0, 5, b"value"),
        on("store_swap", 0).token(1),
        Call::of("store_get").bytes([0]).token(1),
        on("cursor_open", 0),
        on("pin_open", 0),
        on("cursor_next", 2),
        on("pin_close", 3),
        on("cursor_open", 1),
        on("cursor_close", 4),
        on("store_close", 0),
        coder("coder_start", 0),
        coder("coder_run", 5),
        coder("coder_end", 5),
    ]
}

pub fn seal(size: u8, rows: u8) -> Call {
    let bytes = |count: usize| vec![1; count];
    let (length, rows_and_one) = (usize::from(size), usize::from(rows) + 1);
    Call::of("seal")
        .bytes([size, rows])
        .buffer(bytes(length + 2))
        .buffer(bytes(rows_and_one * length))
        .buffer(bytes(length))
}

pub fn declare(sql: &[u8], module: &[u8]) -> Call {
    Call::of("declare").run(sql).run(module)
}

pub fn store_reserve(store: u8, size: u8) -> Call {
    Call::of("store_reserve").bytes([size]).token(store)
}

impl Call {
    /// Brings along what the caller has put in the session's Nth reserved room.
    pub fn filling(self, room: u64, bytes: &[u8]) -> Self {
        self.bytes([1]).word(0x4d << 56 | (room + 1)).run(bytes)
    }
}

pub fn callback() -> Call {
    Call(CALLBACK.into())
}

/// The same for `oracle::rarer`, but for `dump`, whose output no caller takes here.
pub fn rarer_session() -> Vec<Call> {
    vec![
        Call::of("wide").run(b"a\0b\0"),
        Call::of("name").run(b"own"),
        seal(4, 2),
        Call::of("ask").int(0x8001).variant(0).word(1),
        Call::of("ask").int(0).variant(1).word(2).run(b"name"),
        Call::of("describe"),
        Call::of("list").bytes([3, 0, 0]),
        Call::of("keep")
            .bytes([2])
            .buffer([1, 2])
            .word(1)
            .word(0x1000),
        Call::of("keep").bytes([1]).buffer([3]).word(1).word(0x1000),
        Call::of("report").word(2),
        Call::of("snapshot_open").bytes([0]),
        store_open(),
        on("reader_open", 0),
        on("store_close", 0),
        on("reader_renew", 1).token(2),
        on("reader_read", 2),
        on("store_lock", 1),
        on("lock_enter", 3),
        on("lock_leave", 3),
        on("pin_open", 1),
        on("pin_clear", 4),
        on("pin_reset", 4),
        on("pin_is_busy", 4),
        on("cursor_after", 1).word(0),
        store_reserve(1, 3),
        callback(),
        Call::of("item_peek"),
        on("item_read", 5),
        callback(),
        store_put(1, 1, b"v").filling(0, b"abc"),
        declare(b" CREATE\ttable t(a)", b"owner"),
    ]
}

/// Valid answers to the callbacks `connect`, `choose` and `disconnect`.
pub fn table_answers() -> [Call; 3] {
    let answer = || Call(vec![tag::RETURN]);
    let changed = |answer: Call| answer.word(0).word(1);
    // One byte of `usage`, and then the struct: `frees_text`, a pointer that has not moved, and `text`.
    let usage = changed(answer()).bytes([5]);
    let info = changed(usage)
        .bytes([1])
        .int(0)
        .bytes([0, 1, 1])
        .run(b"plan");
    [
        changed(answer()).bytes([1]).word(0x1000).int(0),
        info.int(0).bytes([1]).run(b"error"),
        answer().int(0),
    ]
}
