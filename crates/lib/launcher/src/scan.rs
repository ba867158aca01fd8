//! `louver lib scan`: lists the places in ELF files at which code could change its own rights, and so reach a protected
//! library. Those are the bytes of WRPKRU, XRSTOR and VMFUNC in executable pages, whether they are meant as
//! instructions or not. The search itself is `louver_monitor::sites`.

use std::path::{Path, PathBuf};

use louver_elf::{Elf, Flaw};
use louver_monitor::sites::{Kind, is_intended, sequences};
use serde::Serialize;
use walkdir::WalkDir;

use crate::error::Doing;
use crate::{Error, Result, locate};

const MAX_SITES_IN_A_FILE: usize = 10_000;

#[derive(Debug, Serialize)]
pub struct Site {
    pub kind: Kind,
    /// Its offset in the file.
    pub offset: usize,
    /// Whether it seems to be an instruction, and not a part of others or of data.
    pub intended: bool,
}

#[derive(Serialize)]
pub struct Finding {
    pub path: String,
    pub sites: Vec<Site>,
    /// There were more than are listed.
    pub cut: bool,
}

#[derive(Default, Serialize)]
pub struct Scan {
    pub scanned: usize,
    pub files: Vec<Finding>,
    /// What could not be scanned in a tree, and why.
    pub errors: Vec<String>,
}

/// The sites in one ELF file. If there are too many, it returns one more than the limit.
pub fn sites(bytes: &[u8]) -> std::result::Result<Vec<Site>, Flaw> {
    let all = Elf::parse(bytes)?.code().into_iter().flat_map(|range| {
        let code = &bytes[range.clone()];
        sequences(code).map(move |(at, kind)| Site {
            kind,
            offset: range.start + at,
            intended: is_intended(code, at),
        })
    });
    Ok(all.take(MAX_SITES_IN_A_FILE + 1).collect())
}

impl Scan {
    fn add_file(&mut self, path: &Path) -> Result<()> {
        let mut sites =
            sites(&locate::read(path)?).map_err(|flaw| Error::Elf(path.into(), flaw))?;
        self.scanned += 1;
        let cut = sites.len() > MAX_SITES_IN_A_FILE;
        sites.truncate(MAX_SITES_IN_A_FILE);
        if !sites.is_empty() {
            let path = path.to_string_lossy().into();
            self.files.push(Finding { path, sites, cut });
        }
        Ok(())
    }

    fn add_tree(&mut self, root: &Path) {
        for entry in WalkDir::new(root)
            .same_file_system(true)
            .sort_by_file_name()
        {
            let added = match entry {
                Ok(entry) if !entry.file_type().is_file() => continue,
                Ok(entry) => match locate::read_start(entry.path(), 4) {
                    Ok(start) if start == object::elf::ELFMAG => self.add_file(entry.path()),
                    other => other.map(drop),
                },
                Err(error) => {
                    let what = format!("list {:?}", error.path().unwrap_or(root));
                    Err(error
                        .into_io_error()
                        .unwrap_or(std::io::ErrorKind::Other.into()))
                    .doing(what)
                }
            };
            match added {
                Ok(()) | Err(Error::Elf(_, Flaw::Foreign)) => {}
                Err(error) => self.errors.push(error.to_string()),
            }
        }
    }
}

pub fn scan(paths: &[PathBuf]) -> Result<Scan> {
    let mut scan = Scan::default();
    for path in paths {
        if path.is_dir() {
            scan.add_tree(path);
        } else {
            scan.add_file(path)?;
        }
    }
    Ok(scan)
}
