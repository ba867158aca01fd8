//! Fuzzes the code that reads a hostile guest's bytes for `louver ghost`: the proxy's hello and its command, the
//! messages that follow, and sealed files. It also tries each input as a manifest.
//!
//! Whatever a guest sends, the host must either end the launch, or be left with counts of stream data that add up.

use louver_ghost::conversation::{Conversation, Heard, check_hello};
use louver_ghost::layout::{Layout, Tree};
use louver_ghost::manifest::{Manifest, SHIPPED};
use louver_ghost::sealed;
use louver_protocol::line::{Limits, read_frame};
use louver_protocol::wire::{FromGuest, Hello, Reply, Request, SIGNALS, WINDOW};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

const LIMITS: Limits = Limits {
    message: 4096,
    payload: 4096,
};
static MANIFESTS: LazyLock<[Manifest; 4]> = LazyLock::new(|| {
    SHIPPED.map(|(_, text)| Manifest::parse(text.as_bytes()).expect("it is shipped"))
});

/// Returns how much of it was taken.
pub fn check(data: &[u8]) -> usize {
    assert!(sealed::open(&[0; 32], data).is_err());
    usize::from(Manifest::parse(data).is_ok()) + check_launch(data) + check_conversation(data)
}

fn check_launch(data: &[u8]) -> usize {
    let Some((hello, _)) = read_frame::<Hello>(data, LIMITS)
        .ok()
        .filter(|(hello, _)| check_hello(hello).is_ok())
    else {
        return 0;
    };
    assert!(!format!("{}{}", hello.user.name, hello.user.home).contains([':', '\n', '\0']));
    let (tree, directory) = (
        Tree::new(),
        std::ffi::OsStr::from_bytes(&hello.directory).as_ref(),
    );
    let allowed = MANIFESTS.iter().filter_map(|manifest| {
        let layout = Layout {
            tree: &tree,
            sealed: manifest.sealed_under(&hello.user.home),
        };
        manifest
            .allow(
                &layout,
                directory,
                &String::from_utf8_lossy(&hello.command[0]),
                &hello.command[1..],
            )
            .ok()
    });
    allowed
        .inspect(|(_, command)| assert!(command.iter().all(|word| !word.contains(&0))))
        .count()
}

/// Each frame has the request that the host is waiting on, if any, and then what the guest says.
fn check_conversation(mut data: &[u8]) -> usize {
    let (mut conversation, mut taken) = (Conversation::default(), 0);
    for _ in 0..4 {
        conversation.open();
    }
    conversation.flows.remove(&3);
    conversation
        .flows
        .values_mut()
        .for_each(|flow| (flow.credit, flow.sent) = (WINDOW / 1024, 1000));
    while let Ok(((request, message), payload)) =
        read_frame::<(Option<Request>, FromGuest)>(&mut data, LIMITS)
    {
        conversation.awaited = request.clone();
        match (conversation.hear(message, &payload), request) {
            (Err(_), _) => break,
            (Ok(Heard::Signal(signal)), _) => assert!(SIGNALS.contains(&signal)),
            (Ok(Heard::Reply(_)), None) => panic!("an answer to no request"),
            (Ok(Heard::Reply(Reply::Failed(errno))), _) => {
                assert!((1..134).contains(&errno) && errno != libc::ESRCH)
            }
            (Ok(Heard::Reply(_)), Some(Request::Read { count, .. })) => {
                assert!(payload.len() <= count as usize)
            }
            (Ok(Heard::Reply(_)), Some(Request::Terminal { .. })) => assert!(payload.len() <= 44),
            _ => {}
        }
        assert!(conversation.flows.values().all(|it| it.taken <= it.sent
            && it.received + u64::from(it.credit) == u64::from(WINDOW / 1024)));
        taken += 1;
    }
    taken
}

/// Valid inputs, to start from.
pub fn seeds() -> Vec<Vec<u8>> {
    use louver_protocol::line::write_frame;
    use louver_protocol::wire::{Status, User};

    let status = Status {
        mode: libc::S_IFREG,
        ..Status::default()
    };
    let user = User {
        name: "a".into(),
        home: "/h".into(),
        ..User::default()
    };
    let mut seeds = Vec::from_iter(SHIPPED.map(|(_, text)| text.into()));
    for command in [
        "gpg -so a --armor b",
        "ssh -p22 -i .ssh/k h ls",
        "cc sealed-cc/a.c -o sealed-cc/a",
    ] {
        let command = command.split(' ').map(Vec::from).collect();
        let (hello, mut bytes) = (
            Hello {
                command,
                directory: b"/h".into(),
                user: user.clone(),
                standard: [status; 3],
                ..Hello::default()
            },
            Vec::new(),
        );
        write_frame(&mut bytes, &hello, &[]).expect("a vector takes it");
        seeds.push(bytes);
    }
    let mut bytes = Vec::new();
    for (request, message, payload) in [
        (
            Some(Request::Read {
                handle: 3,
                offset: 0,
                count: 9,
            }),
            FromGuest::Reply(Reply::Done),
            &b"bytes"[..],
        ),
        (
            Some(Request::List(b"/".into())),
            FromGuest::Reply(Reply::Done),
            b"\x08a\0\x04b\0",
        ),
        (None, FromGuest::Data(0), b"input"),
        (None, FromGuest::Taken(1, 9, None), b""),
        (None, FromGuest::Signal(libc::SIGINT), b""),
        (None, FromGuest::End(0, None), b""),
    ] {
        write_frame(&mut bytes, &(request, message), payload).expect("a vector takes it");
    }
    [seeds, vec![bytes]].concat()
}
