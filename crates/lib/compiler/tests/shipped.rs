//! What becomes of the manifests that are shipped.

use louver_compiler::survey;
use louver_crossing::Permits;
use louver_manifest::{Body, Manifest};

#[test]
fn every_signature_is_compiled() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../manifests/lib");
    let files = Vec::from_iter(
        std::fs::read_dir(directory)
            .unwrap()
            .map(|it| it.unwrap().path()),
    );
    assert!(files.len() >= 4);
    for file in files {
        let manifest = Manifest::parse(&std::fs::read(&file).unwrap()).unwrap();
        let entries = survey::entries(&manifest, Permits::default());
        for (index, function) in manifest.functions.iter().enumerate() {
            let is_compiled = entries.iter().any(|it| it.function == index);
            assert_eq!(
                is_compiled,
                matches!(function.body, Body::Signatures(_)),
                "{}",
                function.name
            );
        }
        let partly = Vec::from_iter(
            entries
                .iter()
                .filter(|it| !it.is_whole)
                .map(|it| &manifest.functions[it.function].name),
        );
        assert!(partly.len() < entries.len() / 6, "{partly:?}");
        println!(
            "{file:?}: the general path ends {} of {} signatures: {partly:?}",
            partly.len(),
            entries.len()
        );
    }
}
