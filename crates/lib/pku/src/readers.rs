//! Lets a system call read a page that `patches` has rewritten and hidden. The kernel heeds the page's key, but fails
//! with EFAULT where a load would have faulted to the monitor. So before code is first hidden, the process gets one
//! more seccomp filter, which stops each call that might read it. A page that is read is then put back, as for a load.

use std::io::Result;
use std::ops::Range;

use libc::*;
use louver_crossing::keys::{MONITOR_KEY, with_key};
use louver_monitor::EXECUTE;
use louver_monitor::ranges::Ranges;
use louver_sys::PAGE;
use louver_sys::bpf::*;
use louver_sys::memory::Memory;
use louver_sys::trace::resumer::call_of;

use crate::blocked::Rights;
use crate::code::{Area, areas};
use crate::signals::SCRATCH;
use crate::space::{Turn, Whose};

/// These may do part of their work and stop at such a page. The first have a buffer and its length, and the others a
/// list of buffers, which no filter can look into.
const WRITES: [i64; 3] = [SYS_write, SYS_pwrite64, SYS_sendto];
const GATHERS: [i64; 5] = [
    SYS_writev,
    SYS_pwritev,
    SYS_pwritev2,
    SYS_sendmsg,
    SYS_sendmmsg,
];
/// Of what any other call reads: an extended attribute.
const LONGEST: u64 = 1 << 16;

fn filter(code: &Range<u64>) -> Vec<sock_filter> {
    let (start, last) = (code.start.saturating_sub(LONGEST), code.end - 1);
    let near = |argument| {
        let distance = [
            load(low(argument)),
            one(BPF_ALU | BPF_SUB, start as u32, 0, 0),
        ]
        .concat();
        let within = [
            distance,
            unless(BPF_JGT, (last - start).min(u32::MAX.into()) as u32, trap()),
        ]
        .concat();
        let below_end = unless(BPF_JGT, (last >> 32) as u32, within);
        [
            load(high(argument)),
            when(BPF_JGE, (start >> 32) as u32, below_end),
        ]
        .concat()
    };
    let long = [
        load(low(2)),
        when(BPF_JGE, LONGEST as u32, trap()),
        load(NUMBER),
    ]
    .concat();
    let by_number = [
        load(NUMBER),
        for_each(GATHERS, trap()),
        for_each(WRITES, long),
    ]
    .concat();
    [by_number, (0..6).flat_map(near).collect(), allow()].concat()
}

impl Turn<'_> {
    /// Sees to it that the monitor hears of each call that might read the page. Returns whether it could.
    pub fn watch_readers(&mut self, page: u64) -> Result<bool> {
        // The filter would not reach the parent of a vfork.
        if self.space.code.watched.contains(page) || self.thread.is_vforked {
            return Ok(self.space.code.watched.contains(page));
        }
        let is_code = |it: &Area| {
            it.access & EXECUTE != 0 || self.space.code.vetted.contains(&it.range.start)
        };
        let code = (areas(self.stop.tracee)?)
            .chunk_by(|a, b| a.range.end == b.range.start && is_code(a) && is_code(b))
            .map(|run| run[0].range.start..run[run.len() - 1].range.end)
            .find(|run| run.contains(&page))
            .unwrap_or(page..page + PAGE);
        let steps = filter(&code);
        let word = |it: &sock_filter| {
            u64::from(it.code)
                | u64::from(it.jt) << 16
                | u64::from(it.jf) << 24
                | u64::from(it.k) << 32
        };
        let program = [steps.len() as u64, SCRATCH + 16]
            .into_iter()
            .chain(steps.iter().map(word));
        self.stop
            .tracee
            .write_words(SCRATCH, &Vec::from_iter(program))?;

        let rights = self.stop.tracee.extended()?.rights();
        self.set_rights(with_key(rights, MONITOR_KEY))?;
        let how = [
            SECCOMP_SET_MODE_FILTER.into(),
            SECCOMP_FILTER_FLAG_TSYNC,
            SCRATCH,
        ];
        let is_installed = self.stop.call(SYS_seccomp, &how).is_ok_and(|it| it == 0);
        self.set_rights(rights)?;
        if is_installed {
            self.space.code.watched.insert(&code);
        }
        Ok(is_installed)
    }

    fn hidden_pages(&self, buffers: impl IntoIterator<Item = [u64; 2]>) -> Vec<u64> {
        // A call can name a million buffers, all over the same pages.
        let mut read = Ranges::default();
        for [start, length] in buffers {
            read.insert(&(start / PAGE * PAGE..start.saturating_add(length)));
        }
        let is_hidden =
            |page: &u64| self.owns(*page).unwrap_or(false) && self.patch_in_force(*page).is_some();
        (self.space.code.patches.keys().copied())
            .filter(|page| read.contains(*page) && is_hidden(page))
            .collect()
    }

    /// Puts the pages back, and has the thread make its call anew.
    fn reveal_to_call(&mut self, pages: &[u64]) -> Result<()> {
        pages
            .iter()
            .try_for_each(|page| self.unpatch(&(*page..page + PAGE)))?;
        self.stop.rewind();
        Ok(())
    }

    /// As a call starts. Returns whether it must start anew.
    pub fn before_reader(&mut self, whose: Whose) -> Result<bool> {
        self.thread.suspects.clear();
        if self.space.code.patches.is_empty() {
            return Ok(false);
        }
        let call = call_of(&self.stop.registers);
        let pages = match WRITES.contains(&call.number) || GATHERS.contains(&call.number) {
            true => self.hidden_pages(call.buffers(&Rights(self.stop.tracee, whose))),
            false => Vec::new(),
        };
        if !pages.is_empty() {
            return self.reveal_to_call(&pages).map(|()| true);
        }
        // An argument that the call does not have may point anywhere, so only its failure tells.
        self.thread.suspects = self.hidden_pages(self.stop.arguments().map(|it| [it, LONGEST]));
        Ok(false)
    }

    /// As a call returns that has had `suspects`.
    pub fn after_reader(&mut self) -> Result<()> {
        let pages = std::mem::take(&mut self.thread.suspects);
        match self.stop.registers.rax == -EFAULT as u64 && !pages.is_empty() {
            true => self.reveal_to_call(&pages),
            false => Ok(()),
        }
    }
}
