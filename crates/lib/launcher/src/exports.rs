//! Decides what a library's *stub*, the shared object that the program loads instead, exports and holds. It checks the
//! manifest against the library's file for that. `stub` then writes it.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;

use louver_crossing::stub::{Place, StubSettings};
use louver_elf::{Elf, Export, Library};
use louver_manifest::{Function, Manifest, Variable};

use crate::error::{Doing, refuse};
use crate::plan::Plan;
use crate::stub::{self, Contents, export_name};
use crate::{Backend, Error, Result, locate};

/// A stub cannot work without these.
const RUNTIME_NEEDS: [&str; 3] = ["libc.so.6", "libgcc_s.so.1", "ld-linux-x86-64.so.2"];
const MAX_VARIABLE: u64 = 1 << 20;
/// A function that the library has only in a table needs a gate, under a name that no program asks for.
const UNEXPORTED: &str = "louver.";

/// The export of a variable and its first value, or why the manifest is not true of it.
pub fn variable(
    declared: &Variable,
    library: &Library,
    file: &[u8],
) -> Result<(Export, Vec<u8>), String> {
    let name = &declared.name;
    let found =
        (library.variables.iter()).find(|it| it.export.name == *name && !it.export.is_superseded);
    let found = found.ok_or_else(|| format!("has no variable {name:?}"))?;
    let size = declared.number.as_ref().map_or(8, |it| it.size as u64);
    if declared.is_constant && !(found.is_constant && found.size <= MAX_VARIABLE) {
        return Err(format!(
            "has {name:?}, but not as a constant of at most 1 MiB that holds no pointer"
        ));
    }
    if !declared.is_constant && found.size != size {
        return Err(format!(
            "has {} bytes in {name:?}, and the manifest {size}",
            found.size
        ));
    }
    // A string's first value is a pointer, which the program must not have.
    let offset = found
        .offset
        .filter(|_| declared.is_constant || declared.number.is_some());
    let value = offset.and_then(|start| file.get(start as usize..)?.get(..found.size as usize));
    Ok((
        found.export.clone(),
        value.map_or(vec![0; found.size as usize], Vec::from),
    ))
}

/// The stub's functions, with those of the manifest first, and how many those are.
fn functions(manifest: &Manifest, library: &Library) -> (Vec<Export>, usize) {
    let exported = HashSet::<String>::from_iter(library.functions.iter().map(export_name));
    let mut in_tables = Vec::from_iter(manifest.findable().filter(|it| !exported.contains(*it)));
    in_tables.sort();
    in_tables.dedup();
    let names = HashSet::<&str>::from_iter(manifest.functions.iter().map(|it| &it.name[..]));
    let (mut all, undeclared): (Vec<_>, Vec<_>) =
        (library.functions.iter().cloned()).partition(|it| names.contains(&export_name(it)[..]));
    all.extend(in_tables.into_iter().map(|name| Export {
        name: format!("{UNEXPORTED}{name}"),
        version: None,
        is_superseded: false,
    }));
    let declared = all.len();
    all.extend(undeclared);
    (all, declared)
}

/// The functions that the manifest needs and the library lacks.
pub fn missing<'m>(manifest: &'m Manifest, library: &Library) -> Vec<&'m str> {
    let exported = HashSet::<String>::from_iter(library.functions.iter().map(export_name));
    let mut needed = manifest.symbols();
    let finders = Vec::from_iter(
        manifest
            .finds
            .iter()
            .filter_map(|it| it.call.first()?.text()),
    );
    if !finders.iter().any(|it| exported.contains(*it)) {
        needed.extend(finders.first().map(|it| &it[..]));
    }
    needed.retain(|name| !exported.contains(*name));
    needed
}

impl Plan {
    pub fn stub(&self, index: usize) -> Result<Vec<u8>> {
        let protected = &self.libraries[index];
        let (name, path, manifest) = (&protected.name, &protected.file, protected.parsed()?);
        let file = locate::read(path)?;
        let library = (Elf::parse(&file).and_then(|elf| elf.library()))
            .map_err(|flaw| Error::Elf(path.into(), flaw))?;
        let soname = library.soname.as_deref();
        if let Some(soname) = soname.filter(|it| RUNTIME_NEEDS.contains(it)) {
            refuse!("{soname} cannot be protected, since Louver's own gates need it");
        }
        if let Some(missing) = missing(&manifest, &library).first() {
            refuse!("{name}: {path:?} has no function {missing:?}");
        }
        let variables = (manifest.variables.iter()).map(|it| variable(it, &library, &file));
        let variables = (variables.collect::<Result<Vec<_>, _>>())
            .or_else(|problem| refuse!("{name}: {path:?} {problem}"))?;
        let (functions, declared) = functions(&manifest, &library);
        let exports = Vec::from_iter(
            functions
                .iter()
                .map(|it| export_name(it).trim_start_matches(UNEXPORTED).to_owned()),
        );
        let settings = StubSettings {
            name: name.clone(),
            undeclared: exports[declared..].into(),
            index,
            library_count: self.libraries.len(),
            permits: protected.permits,
            manifest: protected.manifest.clone(),
            exports,
            place: match self.backend {
                Backend::Process => Place::Process(protected.address.clone()),
                _ => Place::Keyed(index),
            },
        };
        Ok(stub::generate(&Contents {
            soname,
            functions: &functions,
            declared,
            variables: &variables,
            runtime: self.runtime.as_os_str().as_bytes(),
            settings: &serde_json::to_vec(&settings).doing("write a stub")?,
            image: if manifest.functions.iter().any(Function::runs_locally) {
                &file
            } else {
                &[]
            },
        }))
    }
}
