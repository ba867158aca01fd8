//! What becomes of the manifests that are shipped.

use louver_compiler::survey;
use louver_crossing::Permits;
use louver_manifest::{Manifest, SHIPPED, Venue};

/// Parts of the names of the functions that have a type which only the general path knows: UTF-16, a `tag`, a loan whose
/// length may be null or is beside its pointer, an `output`, and a string whose start is checked.
const GENERAL: [&str; 11] = [
    "C_GetInterface",
    "_declare_vtab",
    "_create_module",
    "16",
    "_pointer",
    "_clientdata",
    "_get_table",
    "3_serialize",
    "changeset",
    "patchset",
    "_copyfd",
];

#[test]
fn each_function_that_only_crosses_is_compiled() {
    for (name, text) in SHIPPED {
        let manifest = Manifest::parse(text.as_bytes()).unwrap();
        let permits = Permits {
            trusts_caller: true,
            ..Permits::default()
        };
        let entries = survey::entries(&manifest, permits);
        for (index, function) in manifest.functions.iter().enumerate() {
            let crosses = function
                .signatures()
                .first()
                .is_some_and(|it| it.venue == Venue::Domain);
            let is_excused = function.runs_locally()
                || manifest.has_variables(index)
                || GENERAL.iter().any(|it| function.name.contains(it));
            let is_compiled = entries.iter().any(|it| it.function == index);
            assert!(is_compiled || is_excused || !crosses, "{}", function.name);
        }
        // A stream's reply is always the general path's.
        let partly = entries.iter().filter(|it| !it.is_whole).count();
        assert!(
            partly == 0 || partly < entries.len() / 6 || name == "zlib",
            "{name}: {partly}"
        );
    }
}
