//! The text of `louver lib scan`: a line for each place in executable code whose bytes could change protection keys or
//! EPT views, and a total.

use std::io::{Result, Write};

use louver_lib::draft::Comparison;
use louver_lib::scan::Scan;

use super::{Render, printable};

impl Render for Scan {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for file in &self.files {
            let path = printable(Some(&file.path));
            for site in &file.sites {
                let how = if site.intended {
                    "intended"
                } else {
                    "accidental"
                };
                writeln!(out, "{:6} {how:10} {:#10x} {path}", site.kind, site.offset)?;
            }
            if file.cut {
                writeln!(out, "and more in {path}")?;
            }
        }
        (self.errors.iter()).try_for_each(|error| writeln!(out, "not scanned: {error}"))?;
        let sites: usize = self.files.iter().map(|file| file.sites.len()).sum();
        writeln!(
            out,
            "{sites} sites in {} of {} files",
            self.files.len(),
            self.scanned
        )
    }
}

impl Render for Comparison {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for difference in &self.differences {
            let (name, problem) = (Some(&difference.name[..]), Some(&difference.problem[..]));
            writeln!(out, "{}: {}", printable(name), printable(problem))?;
        }
        let (count, library) = (self.differences.len(), printable(Some(&self.library)));
        writeln!(
            out,
            "{count} difference{} from {library}; {} of {} functions were compared with a header, and {} are still guessed",
            if count == 1 { "" } else { "s" },
            self.compared,
            self.functions,
            self.guessed
        )
    }
}
