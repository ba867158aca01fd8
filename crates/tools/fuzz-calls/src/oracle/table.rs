//! The oracle's side of a table that its caller implements, as SQLite's virtual tables are: three callbacks, whose
//! answers are hostile, and what the library takes for granted after each.

use louver_domain::Detached;
use louver_marshal::frame::Frame;
use louver_marshal::wire::Result;

use super::*;

#[repr(C)]
struct Info {
    count: u16,
    usage: *mut u8,
    text: u64,
    frees_text: i32,
}

pub fn call_back(
    instance: &Detached,
    name: &str,
    arguments: &[u64],
    answer: impl FnOnce() -> Vec<u8>,
) -> Result<()> {
    let kind = crate::MANIFEST
        .callbacks
        .iter()
        .position(|it| it.name == name);
    let mut frame = Frame::default();
    frame.integers[..arguments.len()].copy_from_slice(arguments);
    instance.call_back(
        kind.expect("a callback of the oracle's"),
        &mut frame,
        |message| {
            assert!(
                !crate::shows_secret(message),
                "a callback sees the library's memory"
            );
            answer()
        },
    )
}

/// A refused answer ends a real instance, so nothing is looked at after one.
pub fn use_table(instance: &Detached, answers: [&[u8]; 3]) -> Result<()> {
    let (mut table, mut memory) = (0u64, [SECRET, [0; 8], SECRET]);
    call_back(
        instance,
        "connect",
        &[(&raw mut table).expose_provenance() as u64],
        || answers[0].into(),
    )?;
    if table == 0 {
        return Ok(());
    }
    let members = table as *mut [u64; 2];
    // SAFETY: if the decoder is right, this is a stand-in, which has these two words.
    let first = unsafe { members.replace([OWN, 0]) };
    assert_eq!(first, [0, 0], "the caller has filled a stand-in");

    let usage = memory[1].as_mut_ptr();
    let mut info = Info {
        count: 8,
        usage,
        text: 0,
        frees_text: 0,
    };
    call_back(
        instance,
        "choose",
        &[table, (&raw mut info).expose_provenance() as u64],
        || answers[1].into(),
    )?;
    assert_eq!((info.count, info.usage), (8, usage));
    assert!(info.frees_text == 1 || (info.frees_text, info.text) == (0, 0));
    assert_eq!([memory[0], memory[2]], [SECRET; 2]);
    // SAFETY: no callback has freed the stand-in.
    let [users, error] = unsafe { members.read() };
    assert_eq!(users, OWN);
    [info.text, error]
        .into_iter()
        .filter(|it| *it != 0)
        .for_each(|it| release(it));
    call_back(instance, "disconnect", &[table], || answers[2].into())
}

const OWN: u64 = u64::from_ne_bytes(SECRET);

/// Frees what a refused answer has left.
pub fn forget_all() {
    OPEN.take();
    TRACE.take();
}
