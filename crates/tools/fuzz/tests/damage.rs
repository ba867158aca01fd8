//! Runs the checks of `libraries` and `ghosts` on valid inputs with a few bytes damaged. The seeds are fixed, so this
//! is an ordinary test, and needs no libFuzzer.

use louver_fuzz::{ghosts, libraries};

/// Returns how many were taken, of so many damaged copies.
fn damage(check: fn(&[u8]) -> bool, whole: &[u8], reach: usize, rounds: u64) -> usize {
    assert!(check(whole));
    let is_taken = |seed: &u64| {
        let (mut random, mut data) = (fastrand::Rng::with_seed(*seed), whole.to_vec());
        for _ in 0..random.usize(1..4) {
            // An ELF file has its tables at both ends.
            let near = random.usize(..reach.min(data.len()));
            let at = if random.bool() {
                near
            } else {
                data.len() - 1 - near
            };
            data[at] = if random.bool() {
                random.u8(..)
            } else {
                whole[random.usize(..whole.len())]
            };
        }
        if random.u8(..8) == 0 {
            data.truncate(random.usize(..data.len()));
        }
        std::panic::catch_unwind(|| check(&data)).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    (0..rounds).filter(is_taken).count()
}

#[test]
fn damaged_manifests() {
    for name in ["lmdb", "pkcs11", "sqlite"] {
        let whole = std::fs::read(format!(
            "{}/../../../manifests/lib/{name}.toml",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        assert!((1..200).contains(&damage(libraries::check, &whole, usize::MAX, 200)));
    }
}

#[test]
fn damaged_libraries() {
    // It has symbol versions, some of them superseded.
    let whole = std::fs::read("/lib/x86_64-linux-gnu/libpthread.so.0").unwrap();
    assert!((1..3000).contains(&damage(libraries::check, &whole, 3000, 3000)));
}

#[test]
fn damaged_words_of_a_guest() {
    for (index, whole) in ghosts::seeds().iter().enumerate() {
        assert!((1..300).contains(&damage(
            |data| ghosts::check(data) > 0,
            whole,
            usize::MAX,
            300
        )));
        // `tests/fuzz` starts from them.
        if let Some(directory) = std::env::var_os("FUZZ_CORPUS") {
            std::fs::write(
                std::path::Path::new(&directory).join(index.to_string()),
                whole,
            )
            .unwrap();
        }
    }
}
