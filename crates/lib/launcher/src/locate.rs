//! Finds and reads the files that `louver lib` needs: a manifest, whether built in, in a file or within its library; a
//! library, where the loader would find it; the libraries that this needs; and `liblouver_runtime.so`. Nothing is
//! loaded, and each file must be a regular one, of a limited size.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use louver_elf::{self as elf, Elf, Library, MAX_NEEDS};
use louver_manifest::{Manifest, SHIPPED};

use crate::error::{Doing, refuse};
use crate::{Error, Result};

/// Where Debian's loader looks last.
const LOADERS_DIRECTORIES: [&str; 4] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib",
    "/usr/lib",
];
const RUNTIME: &str = "liblouver_runtime.so";

/// Opens a regular file for reading. It does not block, should the path lead to a FIFO.
pub fn open(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    match file.metadata()? {
        about if !about.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => Ok(file),
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let whole = open(path).and_then(|mut file| {
        if file.metadata()?.len() > elf::MAX_BYTES {
            return Err(io::Error::other("it is larger than 1 GiB"));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).map(|_| bytes)
    });
    whole.doing(format_args!("read {path:?}"))
}

/// The first `limit` bytes of a file, or all of a shorter one.
pub fn read_start(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    let read = open(path).and_then(|file| file.take(limit).read_to_end(&mut start));
    read.map(|_| start).doing(format_args!("read {path:?}"))
}

pub fn read_library(path: &Path) -> Result<Library> {
    (Elf::parse(&read(path)?).and_then(|elf| elf.library()))
        .map_err(|flaw| Error::Elf(path.into(), flaw))
}

pub fn read_imports(path: &Path) -> Result<Vec<String>> {
    let imports = Elf::parse(&read(path)?).and_then(|elf| elf.imports());
    Ok(imports
        .map_err(|flaw| Error::Elf(path.into(), flaw))?
        .into_iter()
        .map(|(name, _)| name)
        .collect())
}

/// A manifest's text, and whether it came from the library at `source` itself.
fn text_of(source: &Path) -> Result<(Vec<u8>, bool)> {
    if let Some((_, text)) = SHIPPED.iter().find(|(name, _)| source.as_os_str() == *name) {
        return Ok((text.as_bytes().into(), false));
    }
    let with_library = source.to_str().and_then(|it| it.split_once('='));
    if let Some((name, library)) =
        with_library.filter(|it| SHIPPED.iter().any(|(name, _)| *name == it.0))
    {
        let library = crate::quoted(library);
        let text =
            format!("version = 1\nname = '{name}'\nextends = '{name}'\nlibrary = {library}\n");
        return Ok((text.into(), false));
    }
    if !source.exists() {
        let names = SHIPPED.map(|(name, _)| name).join(", ");
        refuse!("{source:?} is neither a file nor a manifest of Louver's ({names})");
    }
    let text = read_start(source, louver_manifest::MAX_BYTES as u64 + 1)?;
    if !text.starts_with(&object::elf::ELFMAG) {
        return Ok((text, false));
    }
    match read_library(source)?.manifest {
        Some(text) => Ok((text, true)),
        None => refuse!("{source:?} holds no manifest; `louver lib manifest` drafts one"),
    }
}

pub struct Found {
    pub text: Vec<u8>,
    pub manifest: Manifest,
    /// The folder from which its paths count.
    pub base: PathBuf,
    pub library: PathBuf,
}

/// Reads the manifest that `source` names, as `--protect` takes it, and finds its library.
pub fn manifest(source: &Path) -> Result<Found> {
    let (text, is_embedded) = text_of(source)?;
    let manifest =
        Manifest::parse(&text).map_err(|mistake| Error::Manifest(source.into(), mistake))?;
    let base = source
        .parent()
        .filter(|_| source.exists())
        .unwrap_or(Path::new(""));
    let library = match &manifest.library {
        _ if is_embedded => std::path::absolute(source).doing(format_args!("find {source:?}"))?,
        Some(name) => path_of(name, base)?,
        None => refuse!("{source:?} names no `library`"),
    };
    Ok(Found {
        text,
        manifest,
        base: base.into(),
        library,
    })
}

fn in_loader_cache(soname: &str) -> Option<PathBuf> {
    let listing = Command::new("/sbin/ldconfig")
        .arg("-p")
        .output()
        .ok()?
        .stdout;
    String::from_utf8_lossy(&listing).lines().find_map(|line| {
        let rest = line
            .trim_start()
            .strip_prefix(soname)?
            .strip_prefix(" (libc6,x86-64")?;
        Some(rest.split_once(" => ")?.1.into())
    })
}

/// Where the loader looks first.
fn listed_directories() -> Vec<PathBuf> {
    let list = std::env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    Vec::from_iter(list.iter().flat_map(std::env::split_paths))
}

/// The path at which the loader would find a soname. A relative path counts from `base`.
pub fn path_of(name: &str, base: &Path) -> Result<PathBuf> {
    let path = if name.contains('/') {
        base.join(name)
    } else {
        let mut listed = listed_directories().into_iter().map(|each| each.join(name));
        let defaults = LOADERS_DIRECTORIES.map(|each| Path::new(each).join(name));
        match listed
            .find(|path| path.is_file())
            .or_else(|| in_loader_cache(name))
            .or_else(|| defaults.into_iter().find(|path| path.is_file()))
        {
            Some(path) => path,
            None => refuse!("the library {name:?} is not installed"),
        }
    };
    std::path::absolute(&path).doing(format_args!("find the library {path:?}"))
}

/// The canonical path of the file that `path_of` finds.
pub fn library(name: &str, base: &Path) -> Result<PathBuf> {
    let path = path_of(name, base)?;
    path.canonicalize()
        .doing(format_args!("find the library {path:?}"))
}

/// What decides which libraries are loaded with this one, but for the system's own: their files, and the directories
/// searched.
pub fn needs(library: &Path) -> Result<Vec<PathBuf>> {
    let mut searched = listed_directories();
    let (mut files, mut next) = (vec![library.to_owned()], 0);
    while let Some(file) = files.get(next) {
        let Library {
            needed, run_paths, ..
        } = read_library(file)?;
        let origin = file.parent().unwrap_or(file).to_string_lossy();
        let expanded = |path: &str| {
            path.replace("$ORIGIN", &origin)
                .replace("${ORIGIN}", &origin)
                .into()
        };
        searched.extend(
            run_paths
                .iter()
                .flat_map(|list| list.split(':'))
                .map(expanded),
        );
        let count = needed.len() + searched.len();
        for name in needed.into_iter().take_while(|_| count <= MAX_NEEDS) {
            let mut found = Vec::from_iter(
                searched
                    .iter()
                    .map(|it| it.join(&name))
                    .filter(|it| it.exists()),
            );
            let is_systems = !name.contains('/')
                && LOADERS_DIRECTORIES
                    .iter()
                    .any(|it| Path::new(it).join(&name).exists());
            if found.is_empty() && !is_systems {
                found.push(self::library(&name, Path::new("."))?);
            }
            found.retain(|it| !files.contains(it));
            files.extend(found);
        }
        if files.len() + count > MAX_NEEDS {
            refuse!("{library:?} needs more than {MAX_NEEDS} libraries and directories");
        }
        next += 1;
    }
    Ok([files, searched].concat())
}

/// Finds one of Louver's own files, which is beside the command in a build, and under its prefix once installed.
pub fn own_file(name: &str) -> Result<PathBuf> {
    let command = std::env::current_exe().doing("find louver's own file")?;
    let places = [".", "../lib/louver"].map(|place| command.with_file_name(place).join(name));
    match places.iter().find_map(|path| path.canonicalize().ok()) {
        Some(path) => Ok(path),
        None => refuse!(
            "{name} is missing; `make install` and the louver package have it, and `cargo install` has not"
        ),
    }
}

pub fn runtime() -> Result<PathBuf> {
    own_file(RUNTIME)
}
