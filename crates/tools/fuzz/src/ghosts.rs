//! Fuzzes the code that reads a hostile guest's bytes for `louver ghost`: the proxy's hello and its command, the
//! messages that follow, and sealed files. It also tries each input as a manifest.
//!
//! Whatever a guest sends, the host must either end the launch, or be left with counts of stream data that add up.

use louver_ghost::agents::{Owner, Peer, Protocol};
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
static MANIFESTS: LazyLock<[Manifest; SHIPPED.len()]> = LazyLock::new(|| {
    SHIPPED.map(|(_, text)| Manifest::parse(text.as_bytes()).expect("it is shipped"))
});

/// Returns how much of it was taken.
pub fn check(data: &[u8]) -> usize {
    assert!(sealed::open(&[0; 32], data).is_err());
    usize::from(Manifest::parse(data).is_ok())
        + check_launch(data)
        + check_conversation(data)
        + check_agents(data)
}

/// It permits no use of a key.
struct Refuser;

impl Owner for Refuser {
    fn permits(&self, _: &str, key: &str) -> bool {
        assert!(key.bytes().all(|it| it.is_ascii_graphic()));
        false
    }

    fn note_refusal(&self, request: &str) {
        assert!(request.len() < 64 && !request.contains(char::is_control));
    }
}

/// Takes the data for a client's, and returns how many agents hear anything of it.
fn check_agents(data: &[u8]) -> usize {
    let heard = |protocol: Protocol, answer: &[u8]| {
        let (answers, mut passed) = (answer.repeat(data.len() + 2), Vec::new());
        let (client, agent) = (
            &mut Peer {
                from: &mut { data },
                to: &mut Vec::new(),
            },
            &mut Peer {
                from: &mut &answers[..],
                to: &mut passed,
            },
        );
        assert!(protocol.relay(client, agent, &Refuser).is_err());
        passed
    };
    let ssh = heard(Protocol::SshAgent, &[0; 4]);
    assert!(ssh.chunks(5).all(|it| it == [0, 0, 0, 1, 11]));
    let gpg = String::from_utf8(heard(Protocol::GpgAgent, b"OK\n")).expect("only plain words");
    let harmless = "NOP BYE RESET GETINFO OPTION HAVEKEY KEYINFO READKEY SIGKEY SETKEY SETHASH";
    assert!(gpg.lines().all(|line| {
        harmless
            .split(' ')
            .any(|it| line.split(' ').next() == Some(it))
    }));
    let pkcs11 = heard(Protocol::P11Kit, &[0; 12]);
    let mut rest = pkcs11.get(1..).unwrap_or_default();
    while let Some((head, body)) = rest.split_first_chunk::<12>() {
        assert!(!matches!(body[3], 9 | 14..=17 | 20..=22 | 25 | 29 | 33 | 40 | 42 | 46 | 58..=63));
        rest = &body[u32::from_be_bytes([head[8], head[9], head[10], head[11]]) as usize..];
    }
    usize::from(!ssh.is_empty()) + usize::from(!gpg.is_empty()) + usize::from(pkcs11.len() > 1)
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
        .inspect(|it| assert!(it.command.iter().all(|word| !word.contains(&0))))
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
    seeds.push(b"\0\0\0\x01\x0b\0\0\0\x0f\x0d\0\0\0\x01k\0\0\0\x01d\0\0\0\0".into());
    seeds.push(format!("RESET\nSIGKEY {}\nSETHASH 8 00\nPKSIGN\n", "A".repeat(40)).into());
    let search = [
        &b"\0\0\0\x1a\0\0\0\x03uaA"[..],
        &[0; 11],
        b"\x01\0\0\0\x02\x01\0\0\0\x01\x01",
    ]
    .concat();
    seeds.push([&[0; 12][..], &[search.len() as u8], &search].concat());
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
