//! Each way to lie in a message beside the same message with the truth, and then seeded damage to whole sessions.

use louver_fuzz_calls::messages::*;
use louver_fuzz_calls::{COMPILED, SEPARATOR, answer_callback, answer_table, check};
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
    assert_eq!(refusal(&rarer_session()), None);
    if let Some(corpus) = std::env::var_os("FUZZ_CORPUS") {
        let (calls, rarer) = (valid_session(), rarer_session());
        let (answers, dump) = (table_answers(), [Call::of("dump")]);
        let singles = calls.chunks(1).chain(rarer.chunks(1));
        let sessions = singles.chain([
            &calls[..],
            &calls[9..21],
            &rarer,
            &rarer[10..],
            &answers,
            &dump,
        ]);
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
    // What follows has callbacks, and fills that a caller may leave out.
    for calls in [&valid_session(), &rarer_session()[..25]] {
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
fn a_formula_gives_a_whole_length() {
    assert_refused(&[], seal(4, 0), seal(5, 0), "`words`");
    let mut lie = seal(4, 1);
    lie.0[Call::of("seal").0.len() + 1] = 2;
    assert_refused(&[], seal(4, 1), lie, "malformed");
}

#[test]
fn a_string_starts_as_the_manifest_says() {
    let truth = || declare(b"create table t(a)", b"other");
    for sql in [
        &b"pragma a"[..],
        b"create view",
        b"create tables",
        b"create\0table",
        b"",
    ] {
        assert_refused(
            &[],
            truth(),
            declare(sql, b"other"),
            "must start with create table",
        );
    }
    for module in [&b"OWN"[..], b"own\0er"] {
        assert_refused(
            &[],
            truth(),
            declare(b"create table t(a)", module),
            "must not start with own",
        );
    }
}

#[test]
fn a_wide_string_ends_even_if_its_length_is_odd() {
    assert_eq!(refusal(&[Call::of("wide").run(&[1; 23])]), None);
}

#[test]
fn a_short_struct_is_of_the_version_that_is_short() {
    let ask = |version| Call::of("ask").int(0).variant(0).word(version);
    assert_refused(&[], ask(1), ask(2), "does not allow 0x2");
}

#[test]
fn a_variable_has_the_values_of_the_manifest() {
    assert_refused(
        &[],
        Call::of("report").word(3),
        Call::of("report").word(4),
        "`level`",
    );
}

#[test]
fn a_hostile_caller_has_no_signature_that_is_doubted_or_not_the_domains() {
    for (variant, reason) in (0..).zip(["could harm", "still a guess", "malformed", "malformed"]) {
        let mut lie = Call::of("never").word(u64::from(variant) + 1);
        lie.0[2] = variant;
        assert_refused(&[], store_open(), lie, reason);
    }
}

#[test]
fn an_output_is_a_new_file_whatever_the_caller_says() {
    let said = refusal(&[Call::of("dump").word(0)]).unwrap();
    assert!(said.contains("it has run"), "{said}");
}

#[test]
fn a_handle_that_sleeps_is_only_renewed_or_reset() {
    let calls = rarer_session();
    assert_refused(
        &calls[..14],
        on("reader_close", 2),
        on("reader_read", 2),
        "renewed or reset first",
    );
    assert_refused(
        &calls[..21],
        on("pin_reset", 4),
        on("pin_is_busy", 4),
        "renewed or reset first",
    );
}

#[test]
fn a_lock_is_left_only_once_and_keeps_its_store() {
    let calls = rarer_session();
    assert_refused(
        &calls[..19],
        on("lock_enter", 3),
        on("lock_leave", 3),
        "does not hold it",
    );
    assert_refused(
        &calls[..18],
        on("lock_leave", 3),
        on("store_close", 1),
        "in use",
    );
}

#[test]
fn what_is_borrowed_lasts_for_its_callback() {
    let calls = rarer_session();
    assert_refused(
        &calls[..29],
        store_open(),
        on("item_read", 5),
        "not an open item",
    );
    assert_refused(
        &[],
        store_open(),
        Call::of("item_peek"),
        "none is under way",
    );
}

/// The oracle aborts if any of these is written.
#[test]
fn a_fill_that_is_late_or_of_another_size_is_dropped() {
    let get = || Call::of("store_get").bytes([0]).token(0);
    let open = [store_open(), store_reserve(0, 3)];
    for last in [
        &[get().filling(0, b"abcd")][..],
        &[store_put(0, 1, b"v"), get().filling(0, b"abc")],
    ] {
        assert_eq!(refusal(&[&open, last].concat()), None);
    }
}

#[test]
fn the_answers_for_an_object_change_only_what_they_may() {
    let (valid, mut random) = (table_answers(), fastrand::Rng::with_seed(2));
    let answer = |all: &[Call; 3]| answer_table(all.each_ref().map(|it| &it.0[..]));
    assert_eq!(answer(&valid), Ok(()));
    let is_taken = |_: &u32| {
        let mut answers = valid.clone();
        for _ in 0..random.usize(1..4) {
            let bytes = &mut answers[random.usize(..3)].0;
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() {
                random.u8(..3)
            } else {
                random.u8(..)
            };
        }
        answer(&answers).is_ok()
    };
    assert!((500..4500).contains(&(0..5000).filter(is_taken).count()));
}

#[test]
fn damaged_sessions_get_nothing_past_the_manifest() {
    let (valid, mut random) = (
        [valid_session(), rarer_session()],
        fastrand::Rng::with_seed(1),
    );
    let (mut served, mut refused) = (0, 0);
    for round in 0..4000 {
        let mut calls = valid[round % 2].clone();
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
