//! Tests of ghost manifests, mostly the shipped ones: which commands they allow, how those are spelt for the program,
//! and what a refusal and the log say.

use proptest::prelude::*;

use super::*;
use crate::layout::{Layout, Tree};

fn shipped(name: &str) -> Manifest {
    Manifest::parse(load(name.as_ref()).unwrap().as_bytes()).unwrap()
}

/// Whether the use is sealed, and the command.
fn allow(name: &str, command: &str) -> std::result::Result<(bool, String), String> {
    let (manifest, tree) = (shipped(name), Tree::new());
    let layout = Layout {
        tree: &tree,
        sealed: manifest.sealed_under("/h"),
    };
    let (program, words) = command.split_once(' ').unwrap();
    let words = Vec::from_iter(words.split(' ').map(Vec::from));
    let Allowed {
        use_index: index,
        command: words,
        ..
    } = manifest
        .allow(&layout, "/h".as_ref(), program, &words)
        .map_err(|it| it.to_string())?;
    Ok((
        manifest.use_at(index).sealed,
        String::from_utf8(words.join(&b' ')).unwrap(),
    ))
}

#[test]
fn a_command_is_spelt_in_one_way() {
    for (name, command, is_sealed, end) in [
        ("bzip2", "bzip2 a -dc -- -b", false, "bzip2 -d -c -- a -b"),
        (
            "bzip2",
            "bzip2 -k9 sealed-bzip2/a",
            true,
            "-k -9 -- sealed-bzip2/a",
        ),
        (
            "gpg",
            "gpg -sa f -u .gnupg/k --output=o",
            true,
            "-s -a -u .gnupg/k --output=o -- f",
        ),
        (
            "ssh",
            "ssh h -p22 ls -F .ssh/k",
            true,
            "-p 22 -- h ls -F .ssh/k",
        ),
        (
            "cc",
            "cc a.c -lm -Wl,-z,now",
            false,
            "cc a.c -lm -Wl,-z,now",
        ),
        (
            "cc",
            "cc -O2 sealed-cc/a.c -osealed-cc/a",
            true,
            "-O2 sealed-cc/a.c -o sealed-cc/a",
        ),
    ] {
        let allowed = allow(name, command).unwrap();
        assert!(
            allowed.0 == is_sealed && allowed.1.ends_with(end),
            "{allowed:?}"
        );
    }
}

#[test]
fn what_would_bring_a_secret_out_is_refused() {
    for (name, command, reason) in [
        ("bzip2", "bzip2 -c sealed-bzip2/a", "\"-c\" is not allowed"),
        ("bzip2", "bzip2 -kc x/../sealed-bzip2/a", "is sealed"),
        ("gpg", "gpg --export-secret-keys", "is not allowed"),
        ("gpg", "gpg --export --export-secret-k", "is not allowed"),
        ("gpg", "gpg --clearsign .gnupg/k", "is sealed"),
        ("gpg", "gpg -d f -o .gnupg/gpg.conf", "is sealed"),
        ("gpg", "gpg -s /etc/gnupg/gpg.conf", "is a system file"),
        ("gpg", "gpg -s --list-keys .gnupg/k", "is not allowed"),
        (
            "gpg",
            "gpg -s -u --export-secret-keys",
            "looks like an option",
        ),
        ("gpg", "gpg --options f -s", "is not allowed"),
        ("gpg", "gpg --armor .gnupg/k", "is needed"),
        ("ssh", "ssh h -F .ssh/k", "is not allowed"),
        ("ssh", "ssh -oLocalCommand=x h", "is not an allowed value"),
        ("ssh", "ssh-keygen -p -f .ssh/k", "is not allowed"),
        ("ssh", "ssh-keygen -f k", "is not sealed"),
        ("ssh", "ssh-keygen -C a\nb", "control character"),
        (
            "cc",
            "cc -c sealed-cc/a.c -o sealed-cc/@a.o",
            "is not a path",
        ),
        ("cc", "cc -E sealed-cc/a.c", "is not allowed"),
        ("cc", "cc sealed-cc/a.c -o a", "is not sealed"),
        ("cc", "cc sealed-cc/a.c b.c", "is not sealed"),
    ] {
        let refusal = allow(name, command).unwrap_err();
        assert!(refusal.contains(reason), "{command}: {refusal}");
    }
}

#[test]
fn a_mistake_has_its_line_in_any_form_of_file() {
    let good = "version = 1\nname = 'a'\n[programs]\na = '/usr/bin/a'\n[[use]]\nprograms = ['a']\n";
    for (from, to, expected) in [
        ("1", "2", "line 1: this louver reads version 1"),
        ("name = 'a'", "name = '../a'", "line 2: a name"),
        (
            "name = 'a'",
            "name = 'a'\nroom_mib = 0",
            "line 3: expected 1 to 65536",
        ),
        (
            "name = 'a'",
            "name = 'a'\nsealed = '../x'",
            "line 3: `sealed` is",
        ),
        ("['a']", "['b']", "line 5: a use needs"),
        (
            "['a']",
            "['a']\nsealed = true",
            "line 5: this use is sealed",
        ),
        (
            "['a']",
            "['a']\nchannels = ['radio']",
            "line 7: unknown variant",
        ),
        ("['a']", "['a']\nflag = []", "line 7: unknown field"),
    ] {
        for (start, end) in [("", "\n"), ("\u{feff}", "\r\n")] {
            let parse = |text: &str| {
                Manifest::parse(format!("{start}{}", text.replace('\n', end)).as_bytes())
            };
            parse(good).unwrap();
            let error = parse(&good.replacen(from, to, 1)).unwrap_err().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}

proptest! {
    #[test]
    fn gpg_is_never_given_a_sealed_file(
        words in prop::collection::vec("-s|-d|-e|-o|-u|-r|-so|--|--output|--verify|--import|f|(x/\\.\\./|/h/|)\\.gnupg/k", 1..7)
    ) {
        if let Ok((_, command)) = allow("gpg", &format!("gpg {}", words.join(" "))) {
            let words = Vec::from_iter(command.split(' '));
            for pair in words.windows(2).filter(|pair| pair[1].ends_with(".gnupg/k")) {
                prop_assert!(["-u", "-r"].contains(&pair[0]), "{command}");
            }
        }
    }
}

#[test]
fn a_refusal_names_the_word_that_is_wrong() {
    for (name, command, reason) in [
        (
            "gpg",
            "gpg --list-keys --keyring x",
            "\"--keyring\" is not allowed",
        ),
        ("gpg", "gpg -k --with-colons -i", "\"-i\" is not allowed"),
        (
            "gpg",
            "gpg -s -u me --multifile f",
            "\"--multifile\" is not allowed",
        ),
        (
            "gpg",
            "gpg --multifile --digest-algo MD5 -s",
            "\"--multifile\" is not allowed",
        ),
        (
            "cc",
            "cc sealed-cc/a.c -o sealed-cc/a -DX",
            "\"-DX\" is not allowed",
        ),
    ] {
        assert_eq!(
            allow(name, command)
                .unwrap_err()
                .split_once("arguments: ")
                .unwrap()
                .1,
            reason
        );
    }
}

#[test]
fn a_tilde_means_the_home() {
    assert!(
        allow("ssh", "ssh -i~/.ssh/k h")
            .unwrap()
            .1
            .ends_with("-i /h/.ssh/k -- h")
    );
    assert!(
        allow("gpg", "gpg -s --output=~/signed f")
            .unwrap()
            .1
            .ends_with("--output=~/signed -- f")
    );
    for home in ["~", "~me"] {
        assert!(
            allow("gpg", &format!("gpg -s --passphrase-file {home}/.gnupg/k"))
                .unwrap_err()
                .contains("is sealed")
        );
    }
}

#[test]
fn a_log_shows_no_value_that_may_be_a_secret() {
    for (name, command, expected) in [
        (
            "gpg",
            "gpg --passphrase S -su me --passphrase=S f",
            "--passphrase … -su me --passphrase=… f",
        ),
        (
            "gpg",
            "gpg --pas S --other=S -XS --export-secret-keys -a",
            "--pas … --other=… -X… --export-secret-keys -a",
        ),
        (
            "gpg",
            "gpg --passphrase -S -o --passphrase -K f",
            "--passphrase … -o --passphrase -K f",
        ),
        (
            "ssh",
            "ssh-keygen -qNS -P S -p -N S -f .ssh/k",
            "-qN… -P … -p -N … -f .ssh/k",
        ),
        ("ssh", "ssh-keygen -y -Pwinter -Pinside", "-y -P… -P…"),
        ("ssh", "ssh -p 22 db mysql -pS -u S", "-p 22 db mysql … … …"),
        (
            "cc",
            "cc -pass S --password=S -O2 a.c",
            "-pass … --password=… -O2 a.c",
        ),
    ] {
        let words = Vec::from_iter(command.split(' ').map(Vec::from));
        assert_eq!(
            shipped(name)
                .redact(command.split(' ').next().unwrap(), &words[1..])
                .join(" "),
            expected
        );
    }
}

#[test]
fn gpgs_options_are_taken_in_its_own_spellings() {
    let ending = |command| {
        allow("gpg", command).map(|(_, it)| it.split_once("utf-8 ").unwrap().1.to_owned())
    };
    assert_eq!(
        ending("gpg --detach --armour --local=me").unwrap(),
        "--detach-sign --armor --local-user=me"
    );
    assert_eq!(ending("gpg --clear a").unwrap(), "--clearsign -- a");
    // Each is one of gpg's own, or ambiguous there.
    for command in [
        "gpg --export-secret-k",
        "gpg -s --status-f 1",
        "gpg --sign-k a",
        "gpg -s --passphrase-r 1",
    ] {
        assert!(ending(command).is_err(), "{command}");
    }
}

#[test]
fn a_descriptor_is_the_guests_or_is_refused() {
    assert!(
        allow("gpg", "gpg --enable-special --status-fd 5 -d -- -&6")
            .unwrap()
            .1
            .contains("--batch")
    );
    for words in [
        "--status-fd 0",
        "--status-fd 256",
        "--status-fd 05",
        "--passphrase-fd 1",
        "-- -&",
        "-- -&4.asc",
        "--output=-&+4",
    ] {
        assert!(
            allow("gpg", &format!("gpg -d {words}"))
                .unwrap_err()
                .contains("not a descriptor"),
            "{words}"
        );
    }
}
