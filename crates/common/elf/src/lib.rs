//! Reads what Louver needs of an x86-64 ELF file: its segments, exports, imports and needed libraries.
//!
//! `louver lib` uses it to scan code, to make stubs and to load programs, and `louver ghost` to find what an enrolled
//! program needs. A file may be damaged or made to mislead, so parsing goes through the `object` crate's checked
//! readers, and counts and names are bounded.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Sym};

pub const MAX_BYTES: u64 = 1 << 30;
const MAX_EXPORTS: usize = 1 << 16;
const MAX_NAME: usize = 4096;
pub const MAX_NEEDS: usize = 256;
pub const PAGE: usize = 4096;
/// What a library that is written for Louver exports.
const MANIFEST_SYMBOL: &str = "louver_manifest";

#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error("it is not an ELF file")]
    NotElf,
    #[error("it is not for x86-64")]
    Foreign,
    #[error("it is truncated")]
    Truncated,
    #[error("it is not a shared library that exports a function")]
    NotLibrary,
    #[error("it is not a program")]
    NotProgram,
    #[error(
        "it has more than {MAX_EXPORTS} exports, or a name that is not {MAX_NAME} bytes of text at most"
    )]
    Exports,
    #[error("it is damaged or truncated: {0}")]
    Damaged(#[from] object::Error),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub name: String,
    pub version: Option<String>,
    /// An older form, which only programs that were linked against it get.
    pub is_superseded: bool,
}

#[derive(Clone, Debug)]
pub struct Variable {
    pub export: Export,
    pub size: u64,
    /// Where the file has its first value. Otherwise that is zeros.
    pub offset: Option<u64>,
    /// The loader neither relocates it, nor lets it be written.
    pub is_constant: bool,
}

#[derive(Debug, Default)]
pub struct Library {
    pub soname: Option<String>,
    pub needed: Vec<String>,
    /// Lists of directories, as the loader takes them.
    pub run_paths: Vec<String>,
    pub functions: Vec<Export>,
    pub variables: Vec<Variable>,
    pub manifest: Option<Vec<u8>>,
}

/// What a kernel needs to map a program. It is read from the file's start alone.
pub struct Executable {
    pub is_fixed: bool,
    pub entry: u64,
    /// The program headers' address and number.
    pub headers: (u64, u64),
    /// The offset and size of its loader's path.
    pub interpreter: Option<(u64, u64)>,
    pub loads: Vec<Load>,
}

pub struct Load {
    pub range: Range<u64>,
    pub offset: u64,
    /// It fits the range.
    pub file_size: u64,
    /// As mmap takes it.
    pub access: u64,
}

pub struct Elf<'a> {
    bytes: &'a [u8],
    header: &'a FileHeader64<LE>,
    loads: Vec<&'a ProgramHeader64<LE>>,
}

fn text(name: &[u8]) -> Result<String, Flaw> {
    let name = str::from_utf8(name)
        .ok()
        .filter(|name| name.len() <= MAX_NAME);
    name.map(str::to_owned).ok_or(Flaw::Exports)
}

fn header(bytes: &[u8]) -> Result<&FileHeader64<LE>, Flaw> {
    match bytes.strip_prefix(&elf::ELFMAG) {
        None => return Err(Flaw::NotElf),
        Some(_) if bytes.len() < size_of::<FileHeader64<LE>>() => return Err(Flaw::Truncated),
        Some([elf::ELFCLASS64, elf::ELFDATA2LSB, ..]) => {}
        Some(_) => return Err(Flaw::Foreign),
    }
    let header = FileHeader64::<LE>::parse(bytes)?;
    if header.e_machine(LE) != elf::EM_X86_64 {
        return Err(Flaw::Foreign);
    }
    Ok(header)
}

impl Executable {
    pub fn parse(start: &[u8]) -> Result<Self, Flaw> {
        let header = header(start)?;
        let all = header.program_headers(LE, start)?;
        let of_type = |kind| all.iter().filter(move |each| each.p_type(LE) == kind);
        let loads = Vec::from_iter(of_type(elf::PT_LOAD).map(|each| {
            let range = each.p_vaddr(LE)..each.p_vaddr(LE).saturating_add(each.p_memsz(LE));
            Load {
                offset: each.p_offset(LE),
                file_size: each.p_filesz(LE).min(range.end - range.start),
                // ELF has the three bits the other way round.
                access: (each.p_flags(LE).reverse_bits() >> 29).into(),
                range,
            }
        }));
        let kinds = [elf::ET_EXEC, elf::ET_DYN];
        let first = loads.first().filter(|_| kinds.contains(&header.e_type(LE)));
        let first = first.ok_or(Flaw::NotProgram)?;
        let headers =
            (first.range.start.wrapping_sub(first.offset)).wrapping_add(header.e_phoff(LE));
        Ok(Self {
            is_fixed: header.e_type(LE) == elf::ET_EXEC,
            entry: header.e_entry(LE),
            headers: (headers, all.len() as u64),
            interpreter: of_type(elf::PT_INTERP)
                .next()
                .map(|each| each.file_range(LE)),
            loads,
        })
    }
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Flaw> {
        let header = header(bytes)?;
        let all = header.program_headers(LE, bytes)?.iter();
        let loads = Vec::from_iter(
            all.filter(|each| each.p_type(LE) == elf::PT_LOAD && each.p_filesz(LE) > 0),
        );
        if loads.iter().any(|each| each.data(LE, bytes).is_err()) {
            return Err(Flaw::Truncated);
        }
        Ok(Self {
            bytes,
            header,
            loads,
        })
    }

    /// The parts of the file that become executable, which is by whole pages. They do not overlap.
    pub fn code(&self) -> Vec<Range<usize>> {
        let is_code = |each: &&&ProgramHeader64<LE>| each.p_flags(LE) & elf::PF_X != 0;
        let mut ranges = Vec::from_iter(self.loads.iter().filter(is_code).map(|each| {
            let (start, size) = (each.p_offset(LE) as usize, each.p_filesz(LE) as usize);
            start / PAGE * PAGE..(start + size).next_multiple_of(PAGE).min(self.bytes.len())
        }));
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
        ranges
    }

    fn object(&self, address: u64, size: u64) -> Option<&'a [u8]> {
        (self.loads.iter()).find_map(|each| each.data_range(LE, self.bytes, address, size).ok()?)
    }

    fn variable(&self, export: Export, address: u64, size: u64) -> Variable {
        let holds = |each: &&&ProgramHeader64<LE>| {
            matches!(each.data_range(LE, self.bytes, address, size), Ok(Some(_)))
        };
        let load = self.loads.iter().find(holds);
        Variable {
            export,
            size,
            offset: load.map(|it| it.p_offset(LE) + (address - it.p_vaddr(LE))),
            is_constant: load.is_some_and(|it| it.p_flags(LE) & elf::PF_W == 0),
        }
    }

    /// The strings of the dynamic section's entries with these tags.
    fn texts(&self, tags: &[u32]) -> Result<Vec<String>, Flaw> {
        let sections = self.header.sections(LE, self.bytes)?;
        let strings = sections.symbols(LE, self.bytes, elf::SHT_DYNSYM)?.strings();
        let dynamic = sections.dynamic(LE, self.bytes)?.map_or(&[][..], |it| it.0);
        (dynamic.iter())
            .filter(|each| each.tag32(LE).is_some_and(|it| tags.contains(&it)))
            .take(MAX_NEEDS + 1)
            .map(|each| text(each.string(LE, strings)?))
            .collect()
    }

    /// The libraries that it needs, and its lists of directories to search.
    pub fn needs(&self) -> Result<(Vec<String>, Vec<String>), Flaw> {
        Ok((
            self.texts(&[elf::DT_NEEDED])?,
            self.texts(&[elf::DT_RUNPATH, elf::DT_RPATH])?,
        ))
    }

    /// The symbols that it takes from other files, each with the version that it asks for.
    pub fn imports(&self) -> Result<Vec<(String, Option<String>)>, Flaw> {
        let sections = self.header.sections(LE, self.bytes)?;
        let symbols = sections.symbols(LE, self.bytes, elf::SHT_DYNSYM)?;
        let versions = sections.versions(LE, self.bytes)?.unwrap_or_default();
        let undefined = symbols
            .enumerate()
            .filter(|(index, each)| index.0 != 0 && each.is_undefined(LE));
        (undefined.take(MAX_EXPORTS))
            .map(|(index, symbol)| {
                let version = versions.version(versions.version_index(LE, index))?;
                Ok((
                    text(symbols.symbol_name(LE, symbol)?)?,
                    version.map(|it| text(it.name())).transpose()?,
                ))
            })
            .collect()
    }

    pub fn library(&self) -> Result<Library, Flaw> {
        let sections = self.header.sections(LE, self.bytes)?;
        let symbols = sections.symbols(LE, self.bytes, elf::SHT_DYNSYM)?;
        let versions = sections.versions(LE, self.bytes)?.unwrap_or_default();
        let (needed, run_paths) = self.needs()?;
        let mut library = Library {
            soname: self.texts(&[elf::DT_SONAME])?.into_iter().next(),
            needed,
            run_paths,
            ..Library::default()
        };
        let exported = symbols
            .enumerate()
            .filter(|(_, each)| !each.is_undefined(LE) && !each.is_local());
        for (count, (index, symbol)) in exported.enumerate() {
            if count == MAX_EXPORTS {
                return Err(Flaw::Exports);
            }
            let name = text(symbols.symbol_name(LE, symbol)?)?;
            let version = versions.version_index(LE, index);
            let export = || -> Result<Export, Flaw> {
                Ok(Export {
                    name: name.clone(),
                    version: (versions.version(version)?.map(|it| text(it.name()))).transpose()?,
                    is_superseded: version.is_hidden(),
                })
            };
            if matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC) {
                library.functions.push(export()?);
            } else if name != MANIFEST_SYMBOL
                && symbol.st_type() == elf::STT_OBJECT
                && symbol.st_size(LE) > 0
            {
                library.variables.push(self.variable(
                    export()?,
                    symbol.st_value(LE),
                    symbol.st_size(LE),
                ));
            } else if name == MANIFEST_SYMBOL && library.manifest.is_none() {
                let bytes = self.object(symbol.st_value(LE), symbol.st_size(LE));
                library.manifest =
                    bytes.map(|bytes| bytes.strip_suffix(&[0]).unwrap_or(bytes).into());
            }
        }
        if self.header.e_type(LE) != elf::ET_DYN || library.functions.is_empty() {
            return Err(Flaw::NotLibrary);
        }
        Ok(library)
    }
}

/// The strings in a file that could be names of environment variables. A linker keeps one string for two if the one
/// ends in the other, so a tail of several words counts too.
pub fn variable_names(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_name = |text: &&[u8]| {
        text.len() > 2
            && text[0].is_ascii_alphabetic()
            && text
                .iter()
                .all(|it| it.is_ascii_alphanumeric() || *it == b'_')
            && (!text.iter().any(u8::is_ascii_lowercase) || text.ends_with(b"_proxy"))
    };
    let tails = file
        .split(|byte| *byte == 0)
        .filter(is_name)
        .flat_map(|name| {
            let starts = (0..name.len()).filter(|at| *at == 0 || name[at - 1] == b'_');
            starts
                .map(|at| &name[at..])
                .filter(move |tail| *tail == name || tail.contains(&b'_'))
        });
    tails.filter(is_name)
}
