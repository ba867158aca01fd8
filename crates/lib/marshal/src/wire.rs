//! The bytes of a message between a program and a protected library: `Put` appends them, and `Reader` takes them apart.
//! A message is a tag and then bytes, little-endian 64-bit *words*, and *runs*, which are a length and so many bytes.
//!
//! The sender may be hostile, so a `Reader` fails on a message that is too short. Both ends come from one build, so
//! messages have no version.

use std::fmt::Display;

/// Why a call cannot go on.
pub type Result<T> = std::result::Result<T, String>;

/// The most bytes in all the buffers of one call, and in one message.
pub const MAX_BYTES: usize = 1 << 30;
pub const TOO_LARGE: &str = "a call may carry at most 1 GiB";
pub const MALFORMED: &str = "the other side has sent a malformed message";

/// A message's first byte.
pub mod tag {
    pub const CALL: u8 = 1;
    pub const CALLBACK: u8 = 2;
    pub const RETURN: u8 = 3;
    pub const REFUSAL: u8 = 4;
    pub const FORK: u8 = 5;
    /// This tag and those below are only for a library in its caller's address space. `INTRODUCE` asks the program for
    /// a slot in another library's domain. That one's number follows, and then the `THREAD` request to make of it.
    pub const INTRODUCE: u8 = 6;
    /// For a guest's slot, the number of the guest's domain follows, and that of its slot there, in two bytes.
    pub const THREAD: u8 = 7;
    pub const FORKED: u8 = 8;
    pub const END: u8 = 9;
    pub const CALLS_ANOTHER: u8 = 10;
    /// A call that was made in registers has returned, after a callback. Its result and its errno follow, as words.
    pub const NUMBER: u8 = 11;
    /// A part of what the library has written for a descriptor of its caller's, which is answered as a callback is.
    pub const OUTPUT: u8 = 12;
}

pub fn about<E: Display>(name: &str) -> impl FnOnce(E) -> String {
    move |problem| format!("`{name}`: {problem}")
}

pub trait Put {
    fn word(&mut self, value: u64);
    /// Appends the length of `bytes`, and then the bytes.
    fn run(&mut self, bytes: &[u8]);
    /// As `run`, for the bytes that `fill` appends.
    fn run_of(&mut self, fill: impl FnOnce(&mut Self));
    fn restart(&mut self, tag: u8);
}

impl Put for Vec<u8> {
    fn word(&mut self, value: u64) {
        self.extend_from_slice(&value.to_le_bytes());
    }

    fn run(&mut self, bytes: &[u8]) {
        self.word(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }

    fn run_of(&mut self, fill: impl FnOnce(&mut Self)) {
        self.word(0);
        let start = self.len();
        fill(self);
        let length = (self.len() - start) as u64;
        self[start - 8..start].copy_from_slice(&length.to_le_bytes());
    }

    fn restart(&mut self, tag: u8) {
        self.clear();
        self.push(tag);
    }
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| MALFORMED.into())
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.bytes(1)?[0])
    }

    pub fn flag(&mut self) -> Result<bool> {
        Ok(self.byte()? != 0)
    }

    pub fn word(&mut self) -> Result<u64> {
        let mut word = [0; 8];
        word.copy_from_slice(self.bytes(8)?);
        Ok(u64::from_le_bytes(word))
    }

    pub fn run(&mut self) -> Result<&'a [u8]> {
        let length = self.word()?;
        self.bytes(length as usize)
    }

    /// Reads a byte, and returns the element of `all` that has this index.
    pub fn choice<'t, T>(&mut self, all: &'t [T]) -> Result<&'t T> {
        let index = usize::from(self.byte()?);
        all.get(index).ok_or_else(|| MALFORMED.into())
    }
}
