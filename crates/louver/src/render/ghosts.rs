//! The text of the host's `louver ghost` commands (`enroll`, `list`, `import` and `self-test`), and the lines on ghosts
//! in `louver check`.

use std::io::{Result, Write};

use louver_ghost::Check;
use louver_ghost::cache::SelfTest;
use louver_ghost::store::{Group, Guest, Imported, Limits, SealedFile};

use super::{Render, printable};

impl Render for Group {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let programs = printable(Some(&self.programs.join(", ")));
        match (&self.problem, &self.enrolled) {
            (None, Some(time)) => writeln!(
                out,
                "  {}: {programs}, in {} MiB, enrolled {time}",
                self.name,
                self.bytes.div_ceil(1 << 20)
            )?,
            (problem, _) => writeln!(out, "  {}: {}", self.name, printable(problem.as_deref()))?,
        }
        (self.sealed.iter()).try_for_each(|it| {
            writeln!(
                out,
                "    sealed for user {}: version {}, {} KiB",
                it.uid,
                it.version,
                it.bytes >> 10
            )
        })
    }
}

impl Render for Vec<Guest> {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        if self.is_empty() {
            return writeln!(out, "nothing is enrolled");
        }
        self.iter().try_for_each(|guest| {
            let running = if guest.running {
                ", with ghosts that a migration would end"
            } else {
                ""
            };
            writeln!(
                out,
                "{}: a quota of {} MiB{running}",
                guest.vm, guest.quota_mib
            )?;
            guest.groups.iter().try_for_each(|group| group.render(out))
        })
    }
}

impl Render for Vec<SealedFile> {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        (self.iter()).try_for_each(|it| writeln!(out, "{:>9} {:?}", it.bytes, it.path))
    }
}

impl Render for Limits {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let rate = self
            .rate
            .map_or("any number of".into(), |it| format!("at most {it}"));
        let approver = self
            .approver
            .as_ref()
            .map_or("with no approval".into(), |it| {
                format!("each approved by {it:?} within {} seconds", self.timeout)
            });
        writeln!(out, "{rate} uses a minute, {approver}")
    }
}

impl Render for Imported {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for path in &self.replaced_files {
            writeln!(out, "replaced {path:?}")?;
        }
        if let Some(path) = &self.replaced {
            writeln!(
                out,
                "the files that this has replaced are in the backup {path:?}; delete it when nothing of them is needed"
            )?;
        }
        self.claim.iter().try_for_each(|code| {
            writeln!(
                out,
                "give this code to that user alone, for their next launch: {}={code}",
                louver_protocol::wire::CLAIM_VARIABLE
            )
        })
    }
}

impl Render for SelfTest {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        let Self {
            shared,
            divided,
            verdict,
        } = self;
        writeln!(
            out,
            "{verdict}: another core slows an observer {shared:.2} times in a shared cache, and {divided:.2} times in a divided one"
        )
    }
}

impl Render for Check {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for (what, problem) in [
            ("serve guests over vsock", &self.vsock_problem),
            ("divide the cache", &self.cache_problem),
        ] {
            match problem {
                None => writeln!(out, "louver ghost can {what}"),
                Some(problem) => writeln!(out, "louver ghost cannot {what}: {problem}"),
            }?;
        }
        Ok(())
    }
}
