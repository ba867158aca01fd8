//! Writes a *stub*: the shared object that is mounted over a protected library's file, so that the program loads it
//! instead. It has the same soname, functions and symbol versions, and the variables that the manifest declares.
//! Each function is a
//! *gate*: three instructions that jump into `liblouver_runtime.so` with its number and the stub's header.
//!
//! The ELF file is written here directly, so a launch needs no linker. `louver_crossing::stub` has what the runtime
//! expects to find in it.

use std::collections::BTreeSet;
use std::mem::offset_of;

use louver_crossing::stub::{GATE_SIZE, JUMP_SIZE, LOAD_GATE, StubHeader};
use louver_elf::{Export, PAGE};
use object::write::StringId;
use object::write::elf::{
    FileHeader, ProgramHeader, Rel, SectionHeader, SectionIndex, Sym, Verdef, Writer,
};
use object::{Endianness, elf};

const ENTRY: &[u8] = b"louver_cross";
/// The index of the first export's symbol, which follows the null symbol and `ENTRY`.
const FIRST_EXPORT: u32 = 2;
const DYNAMIC_ENTRIES: usize = 15;
const VARIABLE_ALIGN: usize = 64;
const RELOCATION_SIZE: usize = size_of::<elf::Rela64<Endianness>>();

/// An export's name as the runtime looks it up in the manifest. A superseded form gets its version added, so that it
/// does not match, since a manifest describes only the current one.
pub fn export_name(export: &Export) -> String {
    match &export.version {
        Some(version) if export.is_superseded => format!("{}@{version}", export.name),
        _ => export.name.clone(),
    }
}

pub struct Contents<'a> {
    pub soname: Option<&'a str>,
    pub functions: &'a [Export],
    /// So many of them, which come first, are in the manifest.
    pub declared: usize,
    /// Each with its first value.
    pub variables: &'a [(Export, Vec<u8>)],
    /// The runtime's path.
    pub runtime: &'a [u8],
    /// What the runtime finds through the header: these, and the library's file or nothing.
    pub settings: &'a [u8],
    pub image: &'a [u8],
}

/// Offsets in the file, which are also addresses.
struct Layout {
    hash: usize,
    symbols: usize,
    strings: usize,
    versions: usize,
    definitions: usize,
    relocation: usize,
    settings: usize,
    image: usize,
    gates: usize,
    jumps: usize,
    dynamic: usize,
    header: usize,
    targets: usize,
    addresses: usize,
    variables: Vec<usize>,
    end: usize,
}

struct Stub<'a> {
    out: Writer<'a>,
    functions: &'a [Export],
    declared: usize,
    variables: &'a [(Export, Vec<u8>)],
    image: &'a [u8],
    data: (SectionIndex, StringId),
    /// The first is the library's own name.
    versions: Vec<&'a str>,
    settings: &'a [u8],
    needed: StringId,
    soname: Option<StringId>,
    text: (SectionIndex, StringId),
}

impl<'a> Stub<'a> {
    fn new(bytes: &'a mut Vec<u8>, contents: &Contents<'a>) -> Self {
        let &Contents {
            soname,
            functions,
            declared,
            variables,
            runtime,
            settings,
            image,
        } = contents;
        let mut out = Writer::new(Endianness::Little, true, bytes);
        out.reserve_null_section_index();
        out.reserve_dynsym_section_index();
        out.reserve_dynstr_section_index();
        out.reserve_gnu_versym_section_index();
        out.reserve_gnu_verdef_section_index();
        let text = (out.reserve_section_index(), out.add_section_name(b".text"));
        out.reserve_dynamic_section_index();
        let data = (out.reserve_section_index(), out.add_section_name(b".data"));
        out.reserve_shstrtab_section_index();

        let exports = || functions.iter().chain(variables.iter().map(|it| &it.0));
        let named = BTreeSet::from_iter(exports().flat_map(|each| each.version.as_deref()));
        let versions = Vec::from_iter([soname.unwrap_or("stub")].into_iter().chain(named));
        for name in versions
            .iter()
            .copied()
            .chain(exports().map(|each| &each.name[..]))
        {
            out.add_dynamic_string(name.as_bytes());
        }
        out.add_dynamic_string(ENTRY);
        out.reserve_null_dynamic_symbol_index();
        (0..=exports().count()).for_each(|_| _ = out.reserve_dynamic_symbol_index());
        Self {
            needed: out.add_dynamic_string(runtime),
            soname: soname.map(|name| out.add_dynamic_string(name.as_bytes())),
            out,
            functions,
            declared,
            variables,
            image,
            data,
            versions,
            settings,
            text,
        }
    }

    fn exports(&self) -> Vec<&'a Export> {
        (self
            .functions
            .iter()
            .chain(self.variables.iter().map(|it| &it.0)))
        .collect()
    }

    fn symbol_count(&self) -> u32 {
        FIRST_EXPORT + self.exports().len() as u32
    }

    fn relocation_count(&self) -> usize {
        1 + self.declared + self.variables.len()
    }

    /// The loader's gate follows those of the exports, and then come the jumps.
    fn code_size(&self) -> usize {
        (self.functions.len() + 1) * GATE_SIZE + self.declared * JUMP_SIZE
    }

    fn reserve(&mut self) -> Layout {
        let (count, relocations, jumps_size, out) = (
            self.symbol_count(),
            self.relocation_count(),
            self.declared * JUMP_SIZE,
            &mut self.out,
        );
        out.reserve_file_header();
        out.reserve_program_headers(5);
        let layout = Layout {
            hash: out.reserve_hash(count, count),
            symbols: out.reserve_dynsym(),
            strings: out.reserve_dynstr(),
            versions: out.reserve_gnu_versym(),
            definitions: out.reserve_gnu_verdef(self.versions.len(), self.versions.len()),
            relocation: out.reserve_relocations(relocations, true),
            settings: out.reserve(self.settings.len(), 1),
            image: out.reserve(self.image.len(), 1),
            gates: out.reserve((self.functions.len() + 1) * GATE_SIZE, PAGE),
            jumps: out.reserve(jumps_size, JUMP_SIZE),
            dynamic: {
                out.reserve_until(out.reserved_len().next_multiple_of(PAGE));
                out.reserve_dynamic(DYNAMIC_ENTRIES)
            },
            header: out.reserve(size_of::<StubHeader>(), 8),
            targets: out.reserve(8 * self.declared, 8),
            addresses: out.reserve(8 * self.variables.len(), 8),
            variables: (self
                .variables
                .iter()
                .map(|it| out.reserve(it.1.len(), VARIABLE_ALIGN)))
            .collect(),
            end: out.reserved_len(),
        };
        out.reserve_shstrtab();
        out.reserve_section_headers();
        layout
    }

    fn write_headers(&mut self, at: &Layout) {
        let header = FileHeader {
            os_abi: 0,
            abi_version: 0,
            e_type: elf::ET_DYN,
            e_machine: elf::EM_X86_64,
            e_entry: 0,
            e_flags: 0,
        };
        self.out
            .write_file_header(&header)
            .expect("a vector has room");
        self.out.write_align_program_headers();
        for (p_type, access, start, end) in [
            (elf::PT_LOAD, 0, 0, at.image + self.image.len()),
            (
                elf::PT_LOAD,
                elf::PF_X,
                at.gates,
                at.gates + self.code_size(),
            ),
            (elf::PT_LOAD, elf::PF_W, at.dynamic, at.end),
            (elf::PT_DYNAMIC, elf::PF_W, at.dynamic, at.header),
            (elf::PT_GNU_STACK, elf::PF_W, 0, 0),
        ] {
            let (start, size) = (start as u64, (end - start) as u64);
            self.out.write_program_header(&ProgramHeader {
                p_type,
                p_flags: elf::PF_R | access,
                p_offset: start,
                p_vaddr: start,
                p_paddr: start,
                p_filesz: size,
                p_memsz: size,
                p_align: if p_type == elf::PT_LOAD {
                    PAGE as u64
                } else {
                    8
                },
            });
        }
    }

    fn write_symbol(&mut self, name: &'a [u8], gate: Option<usize>) {
        self.out.write_dynamic_symbol(&Sym {
            name: Some(self.out.get_dynamic_string(name)),
            section: gate.map(|_| self.text.0),
            st_info: elf::STB_GLOBAL << 4 | elf::STT_FUNC,
            st_other: 0,
            st_shndx: 0,
            st_value: gate.unwrap_or(0) as u64,
            st_size: gate.map_or(0, |_| JUMP_SIZE as u64),
        });
    }

    fn write_symbols(&mut self, at: &Layout) {
        let (count, functions, exports) = (self.symbol_count(), self.functions, self.exports());
        self.out.write_hash(count, count, |index| {
            let export = exports[index.checked_sub(FIRST_EXPORT)? as usize];
            Some(elf::hash(export.name.as_bytes()))
        });
        self.out.write_null_dynamic_symbol();
        self.write_symbol(ENTRY, None);
        for (index, export) in functions.iter().enumerate() {
            let start = if index < self.declared {
                at.jumps + index * JUMP_SIZE
            } else {
                at.gates + index * GATE_SIZE
            };
            self.write_symbol(export.name.as_bytes(), Some(start));
        }
        for ((export, value), start) in self.variables.iter().zip(&at.variables) {
            self.out.write_dynamic_symbol(&Sym {
                name: Some(self.out.get_dynamic_string(export.name.as_bytes())),
                section: Some(self.data.0),
                st_info: elf::STB_GLOBAL << 4 | elf::STT_OBJECT,
                st_other: 0,
                st_shndx: 0,
                st_value: *start as u64,
                st_size: value.len() as u64,
            });
        }
        self.out.write_dynstr();
    }

    fn write_versions(&mut self) {
        self.out.write_null_gnu_versym();
        self.out.write_gnu_versym(elf::VER_NDX_GLOBAL);
        for export in self.exports() {
            let place = export
                .version
                .as_deref()
                .and_then(|name| self.versions[1..].binary_search(&name).ok());
            let hidden = if export.is_superseded {
                elf::VERSYM_HIDDEN
            } else {
                0
            };
            self.out.write_gnu_versym(
                place.map_or(elf::VER_NDX_GLOBAL, |place| place as u16 + 2) | hidden,
            );
        }
        self.out.write_align_gnu_verdef();
        for (name, index) in self.versions.iter().zip(1..) {
            self.out.write_gnu_verdef(&Verdef {
                version: elf::VER_DEF_CURRENT,
                flags: if index == 1 { elf::VER_FLG_BASE } else { 0 },
                index,
                aux_count: 1,
                name: self.out.get_dynamic_string(name.as_bytes()),
            });
        }
    }

    fn write_gates(&mut self, at: &Layout) {
        const MOV_R11D: &[u8] = &[0x41, 0xbb];
        const LEA_RAX: &[u8] = &[0x48, 0x8d, 0x05];
        const JMP_BY_RAX: &[u8] = &[0xff, 0x60, offset_of!(StubHeader, entry) as u8];
        const JMP_BY_WORD: &[u8] = &[0xff, 0x25];
        const UD2: &[u8] = &[0x0f, 0x0b];
        let out = &mut self.out;
        out.pad_until(at.gates);
        for number in (0..self.functions.len() as u32).chain([LOAD_GATE]) {
            out.write(&[MOV_R11D, &number.to_le_bytes(), LEA_RAX].concat());
            out.write(&(at.header.wrapping_sub(out.len() + 4) as u32).to_le_bytes());
            out.write(JMP_BY_RAX);
        }
        for target in (0..self.declared).map(|index| at.targets + 8 * index) {
            out.write(JMP_BY_WORD);
            out.write(&(target.wrapping_sub(out.len() + 4) as u32).to_le_bytes());
            out.write(UD2);
        }
    }

    /// Has the loader fill in the header's entry, and point each target to its gate, and find each variable.
    fn write_relocations(&mut self, at: &Layout) {
        let entry = (
            at.header + offset_of!(StubHeader, entry),
            1,
            elf::R_X86_64_GLOB_DAT,
            0,
        );
        let targets = (0..self.declared).map(|index| {
            (
                at.targets + 8 * index,
                0,
                elf::R_X86_64_RELATIVE,
                at.gates + index * GATE_SIZE,
            )
        });
        let first_variable = FIRST_EXPORT + self.functions.len() as u32;
        let variables = (0..self.variables.len()).map(|index| {
            (
                at.addresses + 8 * index,
                first_variable + index as u32,
                elf::R_X86_64_GLOB_DAT,
                0,
            )
        });
        self.out.write_align_relocation();
        for (offset, r_sym, r_type, addend) in [entry].into_iter().chain(targets).chain(variables) {
            self.out.write_relocation(
                true,
                &Rel {
                    r_offset: offset as u64,
                    r_sym,
                    r_type,
                    r_addend: addend as i64,
                },
            );
        }
    }

    fn write_data(&mut self, at: &Layout) {
        let (relocations, out) = (self.relocation_count(), &mut self.out);
        out.pad_until(at.dynamic);
        out.write_dynamic_string(elf::DT_NEEDED, self.needed);
        self.soname
            .inspect(|name| out.write_dynamic_string(elf::DT_SONAME, *name));
        for (tag, value) in [
            (elf::DT_INIT, at.gates + self.functions.len() * GATE_SIZE),
            (elf::DT_HASH, at.hash),
            (elf::DT_SYMTAB, at.symbols),
            (elf::DT_SYMENT, size_of::<elf::Sym64<Endianness>>()),
            (elf::DT_STRTAB, at.strings),
            (elf::DT_STRSZ, out.dynstr_len()),
            (elf::DT_VERSYM, at.versions),
            (elf::DT_VERDEF, at.definitions),
            (elf::DT_VERDEFNUM, self.versions.len()),
            (elf::DT_RELA, at.relocation),
            (elf::DT_RELASZ, relocations * RELOCATION_SIZE),
            (elf::DT_RELAENT, RELOCATION_SIZE),
        ] {
            out.write_dynamic(tag, value as u64);
        }
        // The padding is DT_NULL.
        out.pad_until(at.header + offset_of!(StubHeader, gates));
        let from_header = |offset: usize| offset.wrapping_sub(at.header);
        for word in [
            from_header(at.gates),
            from_header(at.jumps),
            from_header(at.targets),
            from_header(at.settings),
            self.settings.len(),
            from_header(at.image),
            self.image.len(),
            from_header(at.addresses),
        ] {
            out.write(&word.to_le_bytes());
        }
        for ((_, value), start) in self.variables.iter().zip(&at.variables) {
            out.pad_until(*start);
            out.write(value);
        }
        out.pad_until(at.end);
    }

    /// Writes the section headers, which are for a linker or a debugger. The loader needs none.
    fn write_sections(&mut self, at: &Layout) {
        let (sh_size, out) = (self.code_size() as u64, &mut self.out);
        out.write_shstrtab();
        out.write_null_section_header();
        out.write_dynsym_section_header(at.symbols as u64, 1);
        out.write_dynstr_section_header(at.strings as u64);
        out.write_gnu_versym_section_header(at.versions as u64);
        out.write_gnu_verdef_section_header(at.definitions as u64);
        out.write_section_header(&SectionHeader {
            name: Some(self.text.1),
            sh_type: elf::SHT_PROGBITS,
            sh_flags: (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into(),
            sh_addr: at.gates as u64,
            sh_offset: at.gates as u64,
            sh_size,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: GATE_SIZE as u64,
            sh_entsize: 0,
        });
        out.write_dynamic_section_header(at.dynamic as u64);
        let start = at.variables.first().map_or(at.end, |it| *it) as u64;
        out.write_section_header(&SectionHeader {
            name: Some(self.data.1),
            sh_type: elf::SHT_PROGBITS,
            sh_flags: (elf::SHF_ALLOC | elf::SHF_WRITE).into(),
            sh_addr: start,
            sh_offset: start,
            sh_size: at.end as u64 - start,
            sh_link: 0,
            sh_info: 0,
            sh_addralign: if self.variables.is_empty() {
                1
            } else {
                VARIABLE_ALIGN as u64
            },
            sh_entsize: 0,
        });
        out.write_shstrtab_section_header();
    }
}

/// Returns the bytes of a stub.
pub fn generate(contents: &Contents) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut stub = Stub::new(&mut bytes, contents);
    let at = stub.reserve();
    stub.write_headers(&at);
    stub.write_symbols(&at);
    stub.write_versions();
    stub.write_relocations(&at);
    stub.out.write(contents.settings);
    stub.out.write(contents.image);
    stub.write_gates(&at);
    stub.write_data(&at);
    stub.write_sections(&at);
    drop(stub);
    bytes
}
