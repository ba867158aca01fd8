//! Fuzzes the parsers of `louver lib`. Each input is tried as a library's manifest and as an ELF file, and must either
//! be refused with a reason, or else be fit for the code that would use it.

use louver_elf::Elf;
use louver_lib::{scan, stub};
use louver_manifest::{Body, MAX_WORDS, Manifest};

/// Returns whether it was taken as either.
pub fn check(data: &[u8]) -> bool {
    check_manifest(data) | check_elf(data)
}

fn check_manifest(data: &[u8]) -> bool {
    let manifest = match Manifest::parse(data) {
        Ok(manifest) => manifest,
        Err(mistake) => {
            assert!((1..=data.len() + 1).contains(&mistake.line));
            assert!(!mistake.problem.contains(char::is_control));
            return false;
        }
    };
    let signatures = manifest
        .functions
        .iter()
        .flat_map(|function| match &function.body {
            Body::Signatures(all) => &all[..],
            _ => &[],
        });
    // The code that copies calls has only so much room.
    for signature in signatures.chain(manifest.callbacks.iter().flat_map(|each| &each.signatures)) {
        assert_eq!(
            signature.argument_places.len() * 8,
            signature.arguments.size
        );
        assert!(signature.argument_places.len() <= MAX_WORDS);
        assert!(signature.result.iter().all(|ty| ty.size() <= MAX_WORDS * 8));
    }
    true
}

fn check_elf(data: &[u8]) -> bool {
    for site in scan::sites(data).into_iter().flatten() {
        assert_eq!(data[site.offset], 0x0f);
    }
    let Ok(library) = Elf::parse(data).and_then(|elf| elf.library()) else {
        return false;
    };
    let stub = stub::generate(&stub::Contents {
        soname: library.soname.as_deref(),
        functions: &library.functions,
        declared: 1,
        variables: &[],
        runtime: b"/runtime",
        settings: b"{}",
        image: &[],
    });
    let read = Elf::parse(&stub)
        .and_then(|elf| elf.library())
        .expect("a stub is a library");
    assert_eq!(
        (read.soname, read.functions),
        (library.soname, library.functions)
    );
    true
}
