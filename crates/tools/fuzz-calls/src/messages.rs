//! Writes valid calls of the oracle byte by byte, without the product's own sender, so that a test can break any one.

use louver_marshal::wire::Put;

use crate::{MANIFEST, TOKEN};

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

/// Calls that are all served, and that use every function.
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
