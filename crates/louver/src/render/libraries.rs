//! The text of `louver lib scan`: a line for each place in executable code whose bytes could change protection keys or
//! EPT views, and a total.

use std::io::{Result, Write};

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
