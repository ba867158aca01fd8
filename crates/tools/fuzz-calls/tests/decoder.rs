//! Each way to lie in a message beside the same message with the truth, and then seeded damage to whole sessions.

use louver_fuzz_calls::messages::{
    Call, coder, configure, on, store_open, store_put, valid_session,
};
use louver_fuzz_calls::{COMPILED, SEPARATOR, answer_callback, check};
use louver_marshal::wire::tag;

fn session(calls: &[Call]) -> Vec<u8> {
    Vec::from_iter(calls.iter().map(|it| &it.0[..])).join(SEPARATOR)
}

/// Why the last call is refused. All before it must be served.
fn refusal(calls: &[Call]) -> Option<String> {
    let mut replies = check(&session(calls));
    let last = replies.pop().unwrap();
    for (number, reply) in replies.iter().enumerate() {
        assert_eq!(
            reply[0],
            tag::RETURN,
            "call {number}: {}",
            reply.escape_ascii()
        );
    }
    (last[0] == tag::REFUSAL).then(|| String::from_utf8_lossy(&last[1..]).into())
}

#[track_caller]
fn assert_refused(before: &[Call], truth: Call, lie: Call, reason: &str) {
    assert_eq!(refusal(&[before, &[truth]].concat()), None);
    let said = refusal(&[before, &[lie]].concat()).expect("the lie is served");
    assert!(said.contains(reason), "{said}");
}

#[test]
fn a_valid_session_is_served() {
    assert_eq!(refusal(&valid_session()), None);
    // Closing a store that has a cursor is the general path's.
    assert_eq!(COMPILED.get(), valid_session().len() - 1);
    if let Some(corpus) = std::env::var_os("FUZZ_CORPUS") {
        let calls = valid_session();
        let sessions = calls.chunks(1).chain([&calls[..], &calls[9..21]]);
        for (number, calls) in sessions.enumerate() {
            std::fs::write(
                std::path::Path::new(&corpus).join(number.to_string()),
                session(calls),
            )
            .unwrap();
        }
    }
}

#[test]
fn a_message_that_is_cut_anywhere_is_refused() {
    let calls = valid_session();
    for (index, call) in calls.iter().enumerate() {
        for length in 0..call.0.len() {
            let cut = Call(call.0[..length].into());
            assert!(
                refusal(&[&calls[..index], &[cut]].concat()).is_some(),
                "call {index}, cut to {length}"
            );
        }
    }
}

#[test]
fn a_length_cannot_differ_from_its_buffer() {
    let sum = |size| Call::of("sum").int(size).buffer([1, 2, 3]);
    assert_refused(&[], sum(3), sum(4), "malformed");
    assert_refused(&[], sum(0), sum(-1), "its length is -1");
    assert_refused(&[], sum(1), sum(i32::MAX), "at most 1 GiB");
    assert_refused(
        &[store_open()],
        store_put(0, 2, b"ab"),
        store_put(0, 3, b"ab"),
        "malformed",
    );
}

#[test]
fn a_pointer_is_null_only_where_it_may_be() {
    let sum = |size| Call::of("sum").int(size).bytes([0]);
    assert_refused(&[], sum(0), sum(1), "`data`: it is null");
    assert_refused(
        &[store_open()],
        on("cursor_open", 0),
        Call::of("cursor_open").word(0),
        "`store`: it is null",
    );
}

#[test]
fn numbers_are_those_of_the_manifest() {
    assert_refused(
        &[],
        configure(1, 0x70),
        configure(1, 0x71),
        "does not allow 0x71",
    );
    // The second kind has a string where this variant has a number.
    assert_refused(&[], configure(1, 0), configure(2, 0), "does not allow 0x2");
}

#[test]
fn only_declared_functions_and_variants_are_called() {
    for (at, value) in [(0, 200), (1, 1), (2, 1)] {
        let mut lie = store_open();
        lie.0[at] = value;
        assert_refused(&[], store_open(), lie, "malformed");
    }
}

#[test]
fn a_token_is_open_and_of_its_kind() {
    let open = [store_open(), store_open(), on("cursor_open", 0)];
    let forged = Call::of("cursor_next").word(0x4c00_0000_0000_0020);
    assert_refused(&open, on("cursor_next", 2), forged, "not an open cursor");
    assert_refused(
        &open,
        on("cursor_next", 2),
        on("cursor_next", 0),
        "not an open cursor",
    );
    assert_refused(
        &open,
        on("store_swap", 0).token(1),
        on("store_swap", 1).token(1),
        "in use",
    );
    let closed = [&open[..], &[on("store_close", 0)]].concat();
    assert_refused(
        &closed,
        on("store_close", 1),
        on("store_close", 0),
        "not an open store",
    );
    assert_refused(
        &closed,
        on("cursor_close", 2),
        on("cursor_next", 2),
        "not an open cursor",
    );
}

#[test]
fn a_parent_outlives_the_child_that_needs_it() {
    let open = [store_open(), store_open(), on("pin_open", 0)];
    assert_refused(
        &open,
        on("store_close", 1),
        on("store_close", 0),
        "a pin of this store is still in use",
    );
}

#[test]
fn a_stream_has_only_the_state_that_the_library_gave_it() {
    let open = [store_open(), coder("coder_start", 0)];
    assert_refused(
        &open,
        coder("coder_run", 1),
        coder("coder_run", 0),
        "not an open coder",
    );
}

#[test]
fn the_answer_to_a_callback_stays_within_its_buffers() {
    let answer = |first: u64, count: u64| {
        let used = Call(Vec::new()).word(0).word(1).short(5);
        let filled = used
            .word(first)
            .word(count)
            .bytes(vec![1; count.min(99) as usize]);
        answer_callback(&filled.int(0).0)
    };
    assert_eq!(answer(0, 16), Ok([1; 16]));
    for (first, count) in [(0, 17), (16, 1), (u64::MAX, 2), (1, u64::MAX)] {
        assert!(answer(first, count).is_err());
    }
}

#[test]
fn damaged_sessions_get_nothing_past_the_manifest() {
    let (valid, mut random) = (valid_session(), fastrand::Rng::with_seed(1));
    let (mut served, mut refused) = (0, 0);
    for _ in 0..2000 {
        let mut calls = valid.clone();
        for _ in 0..random.usize(1..12) {
            let (one, other) = (random.usize(..calls.len()), random.usize(..calls.len()));
            let size = calls[one].0.len();
            // Most damage goes to the arguments, which end a message.
            let at = size - 1 - random.usize(..size).min(random.usize(..24));
            match random.u8(..5) {
                0 => calls.swap(one, other),
                1 => calls.insert(other, calls[one].clone()),
                2 => calls[one].0.insert(at, random.u8(..3)),
                3 => calls[one].0[at] = random.u8(..7),
                _ => calls[one].0[at] ^= 1 << random.u8(..8),
            }
        }
        for reply in check(&session(&calls)) {
            *(if reply[0] == tag::RETURN {
                &mut served
            } else {
                &mut refused
            }) += 1;
        }
    }
    assert!(
        served > 10_000 && refused > 2000,
        "{served} served, {refused} refused"
    );
    assert!(COMPILED.get() > 10_000);
}
