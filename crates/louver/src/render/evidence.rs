//! The text of `louver vm audit`, in its forms for the operator and for an auditor, and of `louver vm report`.

use std::cmp::Reverse;
use std::io::{Result, Write};

use louver_vm::audit::{Content, Region};
use louver_vm::evidence::{Evidence, Origin};
use louver_vm::mitigate::Mitigation;
use louver_vm::report::Bundle;
use louver_vm::status::Mode;
use louver_vm::status::State;

use super::{Render, printable, title};

const MAX_REGIONS_SHOWN: usize = 16;

fn size(bytes: u64) -> String {
    match bytes >> 10 {
        kib @ ..10_240 => format!("{kib} KiB"),
        kib @ ..10_485_760 => format!("{} MiB", kib >> 10),
        kib => format!("{} GiB", kib >> 20),
    }
}

fn describe(content: Content) -> &'static str {
    match content {
        Content::Kernel => "kernel memory",
        Content::SharedCode => "a process's page that is also kernel code",
        Content::Gdt => "the guest's GDT",
        Content::Ldt => "the process's LDT",
        Content::Louver => "Louver's own pages",
        Content::Kpti => "kept by the guest's KPTI",
    }
}

fn headline(evidence: &Evidence) -> String {
    let audit = &evidence.audit;
    match (evidence.state, audit.isolated) {
        (State::Armed, true) => "armed; it is isolated from its first process on".to_owned(),
        (State::GuestKpti, true) => "isolated by its own KPTI; user mode can reach only".to_owned(),
        (_, true) => "isolated; user mode can reach only".to_owned(),
        _ if evidence.is_safe() => {
            "not affected; this processor is not open to Meltdown, so it needs no isolation"
                .to_owned()
        }
        _ if audit.reachable_bytes.contains_key(&Content::SharedCode) => {
            "exposed; a process has a page of kernel code, and can run it with the kernel mapped"
                .to_owned()
        }
        _ => format!(
            "exposed; user mode can reach {} of kernel mappings",
            size(audit.exposed_bytes)
        ),
    }
}

fn render_regions(out: &mut impl Write, regions: &[Region]) -> Result<()> {
    let mut shown: Vec<&Region> = regions.iter().collect();
    shown.sort_by_key(|region| {
        let content = region.content;
        (
            content != Content::SharedCode,
            content != Content::Kernel,
            Reverse(region.size),
        )
    });
    shown.truncate(MAX_REGIONS_SHOWN);
    shown.sort_by_key(|region| region.start);
    for region in &shown {
        writeln!(
            out,
            "  {:#018x}  {:>9}  {}",
            region.start,
            size(region.size),
            describe(region.content)
        )?;
    }
    match regions.len() - shown.len() {
        0 => Ok(()),
        more => writeln!(out, "  and {more} smaller regions; --json lists all"),
    }
}

fn render_guest(out: &mut impl Write, evidence: &Evidence) -> Result<()> {
    let mode = evidence
        .mode
        .filter(|mode| *mode != Mode::None)
        .map_or(String::new(), |mode| format!(", {}", mode.into_str()));
    let since = evidence.since.as_deref().unwrap_or("an unknown time");
    let kernel = evidence
        .guest_kernel
        .as_deref()
        .unwrap_or("an unknown kernel");
    let host = printable(Some(&evidence.origin.host_name));
    writeln!(out, "  host      {host}")?;
    writeln!(out, "  guest     {kernel}")?;
    writeln!(
        out,
        "  state     {}{mode}, since {since}",
        evidence.state.into_str()
    )?;
    if !evidence.applied.is_empty() {
        writeln!(out, "  applied   {}", Mitigation::list(&evidence.applied))?;
    }
    writeln!(
        out,
        "  policy    {}",
        evidence.policy.unwrap_or("none, since no daemon runs")
    )
}

/// All that the JSON has, since an auditor cannot ask for that.
fn render_for_auditor(out: &mut impl Write, evidence: &Evidence) -> Result<()> {
    for (content, bytes) in evidence
        .audit
        .reachable_bytes
        .iter()
        .filter(|_| lists_memory(evidence))
    {
        writeln!(out, "  {:>9}  {}", size(*bytes), describe(*content))?;
    }
    render_guest(out, evidence)?;
    writeln!(
        out,
        "  uuid      {}",
        printable(evidence.audit.process.uuid.as_deref())
    )?;
    writeln!(out, "Host")?;
    evidence.origin.render(out)?;
    writeln!(
        out,
        "Verdicts, by what is in force, and by no trial of a leak"
    )?;
    evidence.cves.iter().try_for_each(|cve| {
        let line = format!(
            "  {:15} {:16} {:13} {}",
            cve.id,
            cve.flaw,
            cve.verdict.into_str(),
            cve.note.unwrap_or_default()
        );
        writeln!(out, "{}", line.trim_end())
    })
}

/// On a processor that is not open to Meltdown, a list of kernel memory would only alarm.
fn lists_memory(evidence: &Evidence) -> bool {
    evidence.audit.isolated || !evidence.is_safe()
}

impl Render for Evidence {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        writeln!(out, "{}: {}", title(&self.audit.process), headline(self))?;
        let Some(regions) = &self.audit.reachable else {
            return render_for_auditor(out, self);
        };
        if lists_memory(self) {
            render_regions(out, regions)?;
        }
        render_guest(out, self)?;

        let left = (self.cves.iter()).filter(|cve| self.remaining.contains(&cve.id));
        let mut flaws: Vec<_> = left.map(|cve| cve.flaw.as_str()).collect();
        flaws.dedup();
        if !flaws.is_empty() {
            writeln!(out, "  not wholly covered: {}", flaws.join(", "))?;
        }
        writeln!(
            out,
            "  --for-auditor has each verdict, and none of the guest's addresses"
        )
    }
}

impl Render for Origin {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        for (name, value) in [
            ("date", Some(self.date.as_str())),
            ("louver", Some(self.louver)),
            ("name", Some(&printable(Some(&self.host_name)))),
            ("module", self.module_build.as_deref()),
            ("kernel", Some(&self.host_kernel)),
            ("processor", self.processor.as_deref()),
            ("microcode", self.microcode.as_deref()),
            ("smt", self.smt.as_deref()),
        ] {
            writeln!(out, "  {name:9} {}", value.unwrap_or("unknown"))?;
        }
        Ok(())
    }
}

impl Render for Bundle {
    fn render(&self, out: &mut impl Write) -> Result<()> {
        self.status.render(out)?;
        writeln!(out, "Host")?;
        self.origin.render(out)?;
        writeln!(out, "Events")?;
        for event in &self.events {
            writeln!(out, "  {}  {}", event.time, event.what)?;
        }
        writeln!(out, "Hottest of the last {} exits", self.sampled_exits)?;
        for hot in &self.hottest {
            writeln!(
                out,
                "  {:#018x}  {:>5}  {}",
                hot.address, hot.exits, hot.cause
            )?;
        }
        writeln!(out, "Gates")?;
        for gate in &self.gates {
            writeln!(out, "  {:#018x}  {}", gate.address, gate.crossing)?;
        }
        Ok(())
    }
}
