//! The only way for bytes to become executable under pku. Code with a WRPKRU or XRSTOR in it could open any protection
//! key. So the monitor copies the bytes, inspects the copy, and puts it in pages that nothing else has ever referred
//! to, which take the place of the old ones. No file, alias or other thread can change code after its inspection.
//!
//! Only the pages of an `installed` file, which the program cannot change, are inspected and kept as they are.
//!
//! The known sequences of glibc are rewritten. A page with any other, a *stray* one, stays without PROT_EXEC, and
//! `faults` sees to it when it is run.

use std::io::Result;
use std::ops::Range;

use libc::*;
use louver_crossing::keys::{MONITOR_KEY, REGION};
use louver_monitor::sites::{Kind, is_intended, sequences};
use louver_monitor::{ANONYMOUS, EXECUTE, READ, WRITE, pages};
use louver_sys::maps::{self, Mapping};
use louver_sys::memory::Memory;
use louver_sys::trace::tracee::Tracee;
use louver_sys::{PAGE, errno};

use crate::installed::{self, RootsFile};
use crate::space::{Turn, domain_at, is_near_region, key_at};

const STAGING: u64 = REGION.start + (1 << 21);
const MAX_CODE: u64 = 1 << 30;
/// How many bytes of a sequence can lie beyond the edge of a page.
const EDGE: usize = 2;

/// How glibc's loader restores vector registers after a lazy binding, and after it has allocated a thread's variables.
const XRSTOR_FROM_STACK: [u8; 5] = [0x0f, 0xae, 0x6c, 0x24, 0x40];
const RDPKRU: [u8; 3] = [0x0f, 0x01, 0xee];
const NOP: [u8; 3] = [0x0f, 0x1f, 0x00];
const UD2: [u8; 2] = [0x0f, 0x0b];
const JMP: u8 = 0xe9;

/// Where bytes come from that are to become code.
#[derive(Clone, Copy)]
pub enum Source {
    /// Any thread may have written them.
    Memory,
    /// A mapping of a file, made while the other threads were halted, as they still are.
    NewMapping(Option<RootsFile>),
    /// The same in a new image, or a domain's loader. No thread has run them yet.
    Loader(Option<RootsFile>),
}

pub struct Area {
    pub range: Range<u64>,
    pub access: u64,
    pub is_shared: bool,
    pub is_kernels: bool,
}

pub fn areas(tracee: Tracee) -> Result<Vec<Area>> {
    let text = std::fs::read(format!("/proc/{}/maps", tracee.0))?;
    let area = |Mapping {
                    range, flags, name, ..
                }| {
        let has = |letter, access| if flags.contains(letter) { access } else { 0 };
        Area {
            range,
            access: has('r', READ) | has('w', WRITE) | has('x', EXECUTE),
            is_shared: flags.contains('s'),
            is_kernels: matches!(name, "[vdso]" | "[vsyscall]"),
        }
    };
    let text = String::from_utf8_lossy(&text);
    Ok(maps::parse(&text)?.into_iter().map(area).collect())
}

/// `mov eax, MASK; xor edx, edx`, and then the instruction.
fn is_loaders_xrstor(code: &[u8], at: usize) -> bool {
    matches!(code[..at], [.., 0xb8, _, _, _, _, 0x31, 0xd2])
        && code[at..].starts_with(&XRSTOR_FROM_STACK)
}

/// glibc's `pkey_set`, and its like.
fn is_pkey_set(code: &[u8], at: usize) -> bool {
    is_intended(code, at)
        && code[at.saturating_sub(48)..at]
            .windows(3)
            .any(|bytes| bytes == RDPKRU)
}

fn jump(from: u64, to: u64) -> Result<Vec<u8>> {
    let distance =
        i32::try_from(to.wrapping_sub(from + 5).cast_signed()).map_err(|_| errno(ENOMEM))?;
    Ok([&[JMP], &distance.to_le_bytes()[..]].concat())
}

impl Turn<'_> {
    pub fn set_access(&mut self, range: &Range<u64>, access: u64, key: u32) -> Result<()> {
        (self.stop.call(
            SYS_pkey_mprotect,
            &[range.start, range.end - range.start, access, key.into()],
        ))
        .map(drop)
    }

    /// Replaces the range with new pages that have no access. Only for the region, which has no holes for others to
    /// fill.
    pub fn renew(&mut self, range: &Range<u64>) -> Result<()> {
        let arguments = [
            range.start,
            range.end - range.start,
            0,
            ANONYMOUS | MAP_FIXED as u64,
            u64::MAX,
        ];
        self.stop.call(SYS_mmap, &arguments).map(drop)
    }

    /// Fills pages where the program cannot touch them, and then moves them in one step.
    pub fn place(&mut self, start: u64, bytes: &[u8], access: u64, key: u32) -> Result<()> {
        let staging = pages(STAGING, bytes.len() as u64)?;
        let size = staging.end - staging.start;
        // A failed move or a fork may have left code there, which the new would lie against.
        self.renew(&(STAGING..STAGING + MAX_CODE))?;
        self.set_access(&staging, READ | WRITE, MONITOR_KEY)?;
        self.stop.tracee.write(STAGING, bytes)?;
        self.set_access(&staging, access, key)?;
        let how = (MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP) as u64;
        self.stop
            .call(SYS_mremap, &[STAGING, size, size, how, start])
            .map(drop)
    }

    /// Moves an XRSTOR to a sealed page, where a check that it has left PKRU alone follows it. A domain's page lies in
    /// its own heap. The program's comes from the kernel, and so only while the process has one thread, since another
    /// could map something there in between.
    fn divert(&mut self, site: u64) -> Result<Vec<u8>> {
        const BT_EAX_PKRU: [u8; 4] = [0x0f, 0xba, 0xe0, 0x09];
        // The XOR puts the flags back.
        const JC_TO_END_XOR_EDX: [u8; 4] = [0x72, 0x07, 0x31, 0xd2];
        let page = match domain_at(site) {
            Some(domain) => self.space.free[domain].take(PAGE)?.start,
            None => self
                .stop
                .call(SYS_mmap, &[0, PAGE, 0, ANONYMOUS, u64::MAX])?,
        };
        let mut code = [&XRSTOR_FROM_STACK[..], &BT_EAX_PKRU, &JC_TO_END_XOR_EDX].concat();
        code.extend(jump(
            page + code.len() as u64,
            site + XRSTOR_FROM_STACK.len() as u64,
        )?);
        code.extend(UD2);
        if sequences(&code).count() > 1 {
            return Err(errno(EINVAL));
        }
        self.place(page, &code, READ | EXECUTE, key_at(page))?;
        self.stop.call(SYS_mseal, &[page, PAGE])?;
        jump(site, page)
    }

    /// Rewrites only sites whose meaning is certain. `is_loader` is for code that no thread has run yet, in a new image
    /// or domain.
    fn rewrite(&mut self, start: u64, code: &mut [u8], is_loader: bool) {
        for (at, kind) in Vec::from_iter(sequences(code)) {
            let replacement = match kind {
                Kind::Wrpkru if is_pkey_set(code, at) => NOP.into(),
                Kind::Xrstor if is_loaders_xrstor(code, at) && is_loader => {
                    self.divert(start + at as u64).unwrap_or_default()
                }
                _ => continue,
            };
            code[at..][..replacement.len()].copy_from_slice(&replacement);
        }
    }

    /// Whether a sequence would run into that code at `start`, and whether one would run out of it. Whatever lies
    /// beside it counts, whether that is executable now or not.
    pub fn sequences_at_edges(&self, start: u64, code: &[u8]) -> [bool; 2] {
        let beside = |address| self.stop.tracee.read_padded(address, EDGE);
        let before = [beside(start.wrapping_sub(EDGE as u64)), code[..EDGE].into()];
        let after = [
            code[code.len() - EDGE..].into(),
            beside(start + code.len() as u64),
        ];
        [before, after].map(|parts| sequences(&parts.concat()).next().is_some())
    }

    /// The range must be readable, and its caller's to read.
    pub fn make_executable(&mut self, range: &Range<u64>, source: Source) -> Result<()> {
        let (tracee, size) = (self.stop.tracee, range.end - range.start);
        if size > MAX_CODE {
            return Err(errno(ENOMEM));
        }

        let installed = match source {
            Source::NewMapping(Some(file)) | Source::Loader(Some(file)) => {
                installed::code_of(tracee, range, file, &self.setup.briefing)
            }
            _ => None,
        };
        let mut is_kept = vec![installed.is_some(); (size / PAGE) as usize];
        let mut code = installed.unwrap_or_else(|| tracee.read_padded(range.start, size as usize));
        for (at, _) in sequences(&code) {
            // Its replacement may reach into the next page.
            is_kept[at / PAGE as usize] = false;
            is_kept[(at + XRSTOR_FROM_STACK.len()).min(code.len() - 1) / PAGE as usize] = false;
        }
        self.rewrite(range.start, &mut code, matches!(source, Source::Loader(_)));
        self.space
            .code
            .patches
            .retain(|page, _| !range.contains(page));

        let mut is_stray = vec![false; (size / PAGE) as usize];
        sequences(&code).for_each(|(at, _)| is_stray[at / PAGE as usize] = true);
        let [before, after] = self.sequences_at_edges(range.start, &code);
        is_stray[0] |= before;
        is_stray[(size / PAGE) as usize - 1] |= after;

        let mut start = range.start;
        for run in Vec::from_iter(is_stray.into_iter().zip(is_kept)).chunk_by(|a, b| a == b) {
            let (end, (is_stray, is_kept)) = (start + run.len() as u64 * PAGE, run[0]);
            let bytes = &code[(start - range.start) as usize..(end - range.start) as usize];
            match (is_stray, is_kept) {
                (true, _) => self.place(start, bytes, READ, key_at(start))?,
                (false, true) => self.set_access(&(start..end), READ | EXECUTE, key_at(start))?,
                (false, false) => self.place(start, bytes, READ | EXECUTE, key_at(start))?,
            }
            self.space
                .code
                .vetted
                .retain(|page| !(start..end).contains(page));
            (self.space.code.vetted)
                .extend((start..end).step_by(PAGE as usize).filter(|_| is_stray));
            start = end;
        }
        Ok(())
    }

    /// For private memory that has all of `access` but PROT_EXEC, and can be read.
    pub fn grant_execution(
        &mut self,
        range: &Range<u64>,
        access: u64,
        source: Source,
    ) -> Result<()> {
        if access & WRITE != 0 {
            self.space.code.changing.insert(range);
            return Ok(());
        }
        self.space.code.changing.remove(range);
        self.make_executable(range, source)
    }

    /// An mprotect with PROT_EXEC, of a range that is its caller's.
    pub fn protect_as_code(&mut self, range: &Range<u64>, access: u64) -> Result<()> {
        let mut parts = areas(self.stop.tracee)?;
        parts.iter_mut().for_each(|part| {
            part.range = part.range.start.max(range.start)..part.range.end.min(range.end)
        });
        parts.retain(|part| !part.range.is_empty());
        if parts
            .iter()
            .map(|part| part.range.end - part.range.start)
            .sum::<u64>()
            != range.end - range.start
        {
            return Err(errno(ENOMEM));
        }
        // A copy would not follow its other mappings, nor grow as a stack does.
        if parts.iter().any(|part| part.is_shared) || access & !(READ | WRITE | EXECUTE) != 0 {
            return Err(errno(EACCES));
        }
        self.space.code.changing.remove(range);
        for part in parts
            .iter()
            .filter(|part| access & WRITE != 0 || part.access & EXECUTE == 0)
        {
            // A patch is known by its bytes, which cannot be read without this.
            if part.access & READ == 0 {
                self.set_access(&part.range, READ, key_at(range.start))?;
            }
            self.unpatch(&part.range)?;
            self.set_access(&part.range, access & WRITE | READ, key_at(range.start))?;
            self.grant_execution(&part.range, access, Source::Memory)?;
        }
        Ok(())
    }

    /// What the kernel has mapped in an exec.
    pub fn inspect_image(&mut self) -> Result<()> {
        let mut all = areas(self.stop.tracee)?;
        all.retain(|area| !REGION.contains(&area.range.start));
        if all
            .iter()
            .any(|area| is_near_region(area.range.start, area.range.end - area.range.start))
        {
            return Err(errno(EEXIST));
        }
        for Area {
            range,
            access,
            is_kernels,
            ..
        } in all.into_iter().filter(|area| area.access & EXECUTE != 0)
        {
            let is_clean = || {
                sequences(
                    &self
                        .stop
                        .tracee
                        .read_some(range.start, (range.end - range.start) as usize),
                )
                .count()
                    == 0
            };
            if is_kernels && is_clean() {
                continue;
            }
            self.set_access(&range, access & WRITE | READ, 0)?;
            match access & WRITE {
                0 => {
                    let file = installed::program_at(self.stop.tracee, range.start);
                    self.make_executable(&range, Source::Loader(file))?
                }
                _ => self.space.code.changing.insert(&range),
            }
        }
        Ok(())
    }
}
