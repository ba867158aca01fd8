//! What `louver lib manifest --watch` and `liblouver_watcher.so` tell each other. The launcher puts `Orders` in a stub,
//! and the watcher appends a line of JSON to the log for each call that it reports.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub library: PathBuf,
    pub log: PathBuf,
    /// By its gate's number, each function's name and its arguments. One that has None is not watched.
    pub functions: Vec<(String, Option<Shape>)>,
}

/// A function whose arguments and result all go in integer registers or on the stack.
#[derive(Serialize, Deserialize)]
pub struct Shape {
    pub arguments: Vec<Argument>,
    pub returns_handle: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Argument {
    /// Of so many bytes.
    Number(u8),
    /// A pointer to one such number, or perhaps to more.
    Numbers(u8),
    Bytes,
    Text,
    Handle,
    /// A place for a handle.
    NewHandle,
    Other,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Call {
    pub function: usize,
    pub arguments: Vec<Seen>,
    /// Whether it has returned a handle that was open already, if it has returned any.
    pub is_result_known: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Seen {
    pub is_null: bool,
    /// A number, or the first that a pointer leads to before the call.
    pub number: Option<u64>,
    /// How many bytes the library needs there, if that could be found out.
    pub extent: Option<u64>,
    /// The library has tried to open a file of that name.
    pub is_path: bool,
    pub is_freed: bool,
    /// As `is_result_known`, for a place.
    pub is_known: Option<bool>,
}
