//! What must hold of `louver lib` whatever a hostile caller sends: the library gets only calls that its manifest
//! allows, and no reply shows its memory. Compiled code lets it see just what the general path does.
//!
//! The real check of calls, `louver_domain::Detached`, serves `oracle`, a library that aborts at any breach. An input
//! of `check` is a *session*: a caller's messages, one after another. `messages` writes valid ones. The program in
//! `bin/` feeds `check` from libFuzzer, and this crate's tests from fixed seeds.
#![allow(unsafe_code)]

pub mod messages;
mod oracle;

use louver_compiler::survey::{self, Entry};
use louver_crossing::Permits;
use louver_crossing::channel::ROOM;
use louver_domain::{Detached, Library};
use louver_manifest::{Level, Manifest};
use louver_marshal::board::mark_of;
use louver_marshal::copy::{Copier, Side};
use louver_marshal::frame::{Frame, Values};
use louver_marshal::memory::Scope;
use louver_marshal::wire::{Reader, Result, tag};
use std::cell::Cell;
use std::sync::LazyLock;

/// Tokens are hard to guess, so a session names the Nth that its calls have made by these bytes and then N.
pub const TOKEN: [u8; 7] = *b"<token>";
/// Separates the messages of a session.
pub const SEPARATOR: &[u8] = b"\n--\n";
/// In place of a message: those that follow, up to the next such, are sent while a callback is under way.
pub const CALLBACK: &[u8] = b"<callback>";

fn parse_manifest() -> Manifest {
    let parsed = Manifest::parse(include_bytes!("oracle.toml")).expect("the oracle's manifest");
    Manifest {
        level: Level::HostileCaller,
        ..parsed
    }
}

pub static MANIFEST: LazyLock<Manifest> = LazyLock::new(parse_manifest);

thread_local! {
 /// How many calls compiled code has taken.
 pub static COMPILED: Cell<usize> = const { Cell::new(0) };
    static INSTANCE: Detached = {
        // SAFETY: the oracle's functions are part of this program, and `oracle.toml` describes them.
        let library = unsafe { Library::of_functions(parse_manifest(), |name| Ok(oracle::find(name))) };
        Detached::new(Box::leak(Box::new(library.expect("the oracle"))))
    };
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes
        .windows(8)
        .flat_map(<[u8; 8]>::try_from)
        .map(u64::from_le_bytes)
}

fn with_tokens(message: &[u8], tokens: &[u64]) -> Vec<u8> {
    let mut filled = message.to_vec();
    for (at, window) in message.windows(8).enumerate() {
        if let Some(token) = tokens
            .get(usize::from(window[7]))
            .filter(|_| window[..7] == TOKEN)
        {
            filled[at..at + 8].copy_from_slice(&token.to_le_bytes());
        }
    }
    filled
}

/// How a message is served. Compiled code takes no length, and finds zeros after a message that is cut.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    General,
    Padded,
    Compiled,
}

/// Serves a message as a caller's compiled code would have it served, which includes trying again by the general path.
fn serve_compiled(instance: &Detached, message: &[u8]) -> Option<Vec<u8>> {
    static ENTRIES: LazyLock<Vec<Entry>> =
        LazyLock::new(|| survey::entries(&MANIFEST, Permits::default()));
    let header_of = |entry: &Entry| messages::Call::of(&MANIFEST.functions[entry.function].name).0;
    let (entry, arguments) = ENTRIES
        .iter()
        .find_map(|it| Some((it.number, message.strip_prefix(&header_of(it)[..])?)))?;
    let mut reply = instance.serve_compiled(entry, arguments)?;
    reply.truncate(reply.iter().rposition(|it| *it != 0).unwrap_or(0) + 8);
    COMPILED.set(COMPILED.get() + 1);
    Some(reply)
}

/// Serves a caller's messages. Returns the replies, and all that the library has seen.
fn serve_all(messages: &[&[u8]], path: Path) -> (Vec<Vec<u8>>, Vec<u64>) {
    let mut tokens = Vec::new();
    let mut serve = |message: &&[u8]| {
        let message = with_tokens(message, &tokens);
        let reply = INSTANCE.with(|instance| {
            let compiled = (path == Path::Compiled)
                .then(|| serve_compiled(instance, &message))
                .flatten();
            let padding = if path == Path::General {
                &[][..]
            } else {
                &[0; ROOM]
            };
            compiled.unwrap_or_else(|| instance.serve(&[&message, padding].concat()))
        });
        // A caller may get back what it has sent itself.
        let is_new = |word: &u64| !words(&message).any(|sent| sent == *word);
        assert!(
            !words(&reply)
                .filter(|it| oracle::is_address(*it))
                .any(|it| is_new(&it)),
            "a reply holds an address"
        );
        let item = MANIFEST
            .kinds
            .iter()
            .position(|it| it.name == "item")
            .map(mark_of);
        // A token's bytes can look like that mark too, in a word that starts before the token does.
        let is_peek = message.first() == messages::Call::of("item_peek").0.first();
        let borrowed = words(&reply)
            .filter(|it| is_peek && Some((it >> 48) as u16) == item && is_new(it))
            .last();
        let newest = borrowed.or_else(|| INSTANCE.with(Detached::newest_token));
        tokens.extend(newest.filter(|it| !tokens.contains(it)));
        reply
    };
    let mut replies = Vec::new();
    for (part, number) in messages.split(|it| *it == CALLBACK).zip(2..) {
        let mut serve_part = || replies.extend(part.iter().map(&mut serve));
        if number % 2 == 0 {
            serve_part();
            continue;
        }
        oracle::rarer::ITEM.set(number);
        let answer = || {
            serve_part();
            vec![tag::RETURN]
        };
        INSTANCE
            .with(|it| oracle::table::call_back(it, "visit", &[], answer))
            .expect("an answer");
        oracle::rarer::ITEM.set(0);
    }
    INSTANCE.with(Detached::end_caller);
    assert_eq!(
        oracle::open_objects(),
        0,
        "an object has outlived its caller"
    );
    (replies, oracle::take_trace())
}

struct NoReferences;

impl<'m> Side<'m> for NoReferences {
    fn send(
        &mut self,
        _: &'m louver_manifest::Reference,
        _: u64,
        _: Scope<'m>,
        _: &mut Vec<u8>,
    ) -> Result<()> {
        unreachable!("the callback `fill` has only buffers and numbers")
    }

    fn receive(
        &mut self,
        _: &'m louver_manifest::Reference,
        _: Scope<'m>,
        _: &mut Reader,
    ) -> Result<u64> {
        unreachable!("the callback `fill` has only buffers and numbers")
    }
}

/// Takes `answer` as the caller's to the callback `fill`, which gets 16 bytes and a number in the middle of secrets.
/// Returns those 16 bytes, unless the answer is refused.
pub fn answer_callback(answer: &[u8]) -> Result<[u8; 16]> {
    let callback = MANIFEST
        .callbacks
        .iter()
        .find(|it| it.name == "fill")
        .expect("the callback");
    let mut memory = [oracle::SECRET; 6];
    let start = memory.as_mut_ptr().expose_provenance() as u64;
    let mut frame = Frame::default();
    frame.integers[..3].copy_from_slice(&[start + 8, 16, start + 32]);
    let values = Values::new(&callback.signatures[0]);
    values.take_arguments(&frame);

    let mut copier = Copier::for_callback(NoReferences, &values, Level::HostileCaller);
    let mut message = Vec::new();
    copier.send_call(&mut message)?;
    assert!(
        !shows_secret(&message),
        "a callback sees what its buffer held"
    );
    let taken = copier.receive_reply(
        callback.signatures[0].result.as_ref(),
        values.result(),
        &mut Reader(answer),
    );
    assert_eq!([memory[0], memory[3], memory[5]], [oracle::SECRET; 3]);
    assert_eq!(memory[4][2..], oracle::SECRET[2..]);
    taken.map(|()| memory[1..3].concat().try_into().expect("two words"))
}

/// Takes these as the caller's answers to the callbacks `connect`, `choose` and `disconnect`.
pub fn answer_table(answers: [&[u8]; 3]) -> Result<()> {
    let outcome = INSTANCE.with(|it| oracle::table::use_table(it, answers));
    assert!(
        outcome.is_err() || oracle::open_objects() == 0,
        "a gift has been lost"
    );
    oracle::table::forget_all();
    outcome
}

fn shows_secret(bytes: &[u8]) -> bool {
    bytes.windows(3).any(|it| it == &oracle::SECRET[..3])
}

/// Panics if the session, or its bytes as the answers to callbacks, gets past the manifest. Returns the replies.
pub fn check(session: &[u8]) -> Vec<Vec<u8>> {
    let _ = answer_callback(session);
    let mut rest = Some(session);
    let messages = Vec::from_iter(std::iter::from_fn(|| {
        let all = rest?;
        let end = all.windows(SEPARATOR.len()).position(|it| it == SEPARATOR);
        rest = end.map(|end| &all[end + SEPARATOR.len()..]);
        Some(&all[..end.unwrap_or(all.len())])
    }));
    if let [connect, choose, disconnect, ..] = messages[..] {
        let _ = answer_table([connect, choose, disconnect]);
    }
    let [(replies, _), (_, expected), (compiled, trace)] =
        [Path::General, Path::Padded, Path::Compiled].map(|it| serve_all(&messages, it));
    assert_eq!(
        trace, expected,
        "compiled code has let the library see something else"
    );
    assert!(
        shows_secret(session) || !replies.iter().chain(&compiled).any(|it| shows_secret(it)),
        "a reply shows the library's memory"
    );
    replies
}
