//! Tests of the manifest's parser, through `Manifest::parse`.

use crate::*;

const HEAD: &str = "version = 1\nname = 'a'\nlevel = 'hostile-caller'\n[handles.box]\n";

fn parse(rest: &str) -> Result<Manifest, Mistake> {
    Manifest::parse(format!("{HEAD}{rest}").as_bytes())
}

fn places(structs: &str, signature: &str) -> (Vec<Place>, Option<Vec<Place>>) {
    let mut manifest = parse(&format!(
        "[structs]\n{structs}\n[functions]\nf = '{signature}'"
    ))
    .unwrap();
    let Body::Signatures(mut all) = manifest.functions.remove(0).body else {
        panic!()
    };
    let signature = all.remove(0);
    (signature.argument_places, signature.result_places)
}

#[test]
fn a_struct_goes_into_registers_whole_or_not_at_all() {
    use Place::*;
    let pair = "pair = '{ a: u64, b: u64 }'";
    let (arguments, _) = places(pair, "(a: u8, b: u8, c: u8, d: u8, e: u8, f: pair, g: u8)");
    assert_eq!(arguments[5..], [Stack(0), Stack(1), Integer(5)]);
    let (arguments, result) = places("s = '{ a: f32, b: f32, c: f32, d: u8 }'", "(a: s) -> s");
    assert_eq!(
        (&arguments, &result),
        (&vec![Float(0), Integer(0)], &Some(arguments.clone()))
    );
    assert_eq!(
        places("s = '{ a: u8[17] }'", "(a: u8) -> s"),
        (vec![Integer(1)], None)
    );
}

#[test]
fn each_mistake_has_its_line_and_its_name() {
    for (signature, problem) in [
        ("(a: in u8[b])", "nothing beside it is named `b`"),
        ("(a: in u8[b], b: f64)", "`b` cannot be a length"),
        ("(a: out u8[b], b: out u64)", "known before the call"),
        ("(a: new box)", "cannot be passed to the library"),
        ("(a: u8, a: u8)", "`a` is there twice"),
        ("() -> str", "`lent`, `kept`"),
        ("() -> status", "needs a `refusal`"),
        (
            "(a: in (in (in (in (in (in (in (in (in u8)))))))))",
            "nest at most",
        ),
        ("(a: u8 b: u8)", "expected `,` or `)`"),
    ] {
        let said = parse(&format!("[functions]\n\nf = '{signature}'"))
            .unwrap_err()
            .to_string();
        assert!(
            said.starts_with("line 7: `f`: ") && said.contains(problem),
            "{said}"
        );
    }
}

#[test]
fn a_callback_may_call_only_what_is_declared() {
    let text = |name| {
        format!(
            "[callbacks]\nc = {{ signature = '()', may_call = ['{name}'] }}\n[functions]\nf = '()'"
        )
    };
    assert_eq!(
        parse(&text("f")).unwrap().callbacks[0].may_call(true),
        Some(&[0][..])
    );
    let said = parse(&text("g")).unwrap_err().to_string();
    assert_eq!(said, "line 6: `c`: \"g\" is not in [functions]");
}

#[test]
fn takes_a_byte_order_mark_and_crlf() {
    let text = format!("\u{feff}{HEAD}[functions]\nf = '()'\n").replace('\n', "\r\n");
    assert_eq!(Manifest::parse(text.as_bytes()).unwrap().functions.len(), 1);
}

#[test]
fn refuses_another_version_an_unknown_key_and_too_much() {
    let said = |text: &[u8]| Manifest::parse(text).unwrap_err().to_string();
    assert!(said(b"\nversion = 2\nnew = 1").starts_with("line 2: this louver reads version 1"));
    assert!(said(b"version = 1\nlevle = 1").starts_with("line 2: unknown field `levle`"));
    assert!(said(&vec![b' '; MAX_BYTES + 1]).contains("at most 1 MiB"));
    assert!(said(b"\n\xff").starts_with("line 2: this is not UTF-8"));
}

#[test]
fn a_stream_stands_only_where_its_home_can_be_found() {
    let said = |members: &str, signature: &str| {
        let text = format!("[structs]\ns = '{{ {members} }}'\n[functions]\nf = '{signature}'");
        parse(&text)
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default()
    };
    let stream = "next: out u8[room], room: u32, message: kept str, inner: state, hook: private";
    assert_eq!(said(stream, "(s: inout s as new box)"), "");
    for (members, signature, problem) in [
        (
            stream,
            "(s: inout s)",
            "is passed as `inout STRUCT as HANDLE`",
        ),
        (
            stream,
            "(s: in s as box)",
            "`as` is for an `inout` argument",
        ),
        (
            stream,
            "(s: in (inout s as box))",
            "only an argument takes `as`",
        ),
        (
            stream,
            "(s: inout s as other)",
            "there is no [handles.other]",
        ),
        (
            "a: u8",
            "(s: inout s as box)",
            "one struct that has a `state`",
        ),
        ("a: state, b: state", "()", "a struct that has one `state`"),
        (
            "a: state, b: new box",
            "()",
            "`b` cannot be a member of a stream",
        ),
        ("a: u8", "(a: private)", "a struct that has one `state`"),
    ] {
        assert!(
            said(members, signature).contains(problem),
            "{signature}: {}",
            said(members, signature)
        );
    }
}

#[test]
fn a_type_may_be_named_as_a_streams_words_are() {
    assert!(parse("[handles.state]\n[structs]\nprivate = '{ a: u8 }'\n[functions]\nf = '(as: state, b: private)'").is_ok());
}
