//! Builds what Linux gives a new program: a stack with arguments, environment and auxiliary vector. A monitor needs one
//! for the loader of each *domain* (a protected library with a libc of its own), and for the program itself in a *cell*
//! (a VM without a kernel), since no exec starts either.

use std::ffi::OsString;
use std::io::Result;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use libc::*;
use louver_sys::memory::Memory;
use louver_sys::{PAGE, random};

use crate::Briefing;
use crate::memory::Reach;

pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
pub const STACK_SIZE: u64 = 8 << 20;

/// Without some of its first quarter, so that no address in it is known.
pub fn randomised(range: Range<u64>) -> Result<Range<u64>> {
    let number = u128::from_le_bytes(random()?) as u64;
    Ok(range.start + number % ((range.end - range.start) / 4) / PAGE * PAGE..range.end)
}

/// What a kernel would leave for a new program, below `top`. `facts` are those of its image.
pub fn first_stack(top: u64, lists: [Vec<OsString>; 2], facts: &[(u64, u64)]) -> Result<Vec<u8>> {
    let seed = random()?;
    let size: usize = lists.iter().flatten().map(|text| text.len() + 1).sum();
    let start = (top - (size + seed.len()) as u64) / 16 * 16;
    let (mut words, mut texts) = (vec![lists[0].len() as u64], seed.to_vec());
    for list in lists {
        for text in list {
            words.push(start + texts.len() as u64);
            texts.extend(text.into_vec().into_iter().chain([0]));
        }
        words.push(0);
    }
    let (hwcap, hwcap2) = rustix::param::linux_hwcap();
    let common = [
        (AT_PAGESZ, PAGE),
        (AT_CLKTCK, rustix::param::clock_ticks_per_second()),
        (AT_HWCAP, hwcap as u64),
        (AT_HWCAP2, hwcap2 as u64),
        (AT_SECURE, 0),
        (AT_RANDOM, start),
        (AT_NULL, 0),
    ];
    words.extend((facts.iter().chain(&common)).flat_map(|(kind, value)| [*kind, *value]));
    words.resize(words.len().next_multiple_of(2), 0);
    texts.resize((top - start) as usize, 0);
    let words = words.into_iter().flat_map(u64::to_le_bytes);
    Ok(words.chain(texts).collect())
}

impl Reach {
    /// Writes the first stack of a domain whose loader is mapped. The loader starts when the program first resumes slot
    /// 0.
    pub fn prepare_first_slot(
        self,
        briefing: &Briefing,
        top: u64,
        entry: u64,
        (headers, count): (u64, u64),
    ) -> Result<()> {
        let facts = [(AT_PHDR, headers), (AT_PHNUM, count), (AT_ENTRY, entry)];
        let stack = first_stack(
            top,
            briefing.libraries[self.domain].command_line.clone(),
            &facts,
        )?;
        // The gate returns to the first word.
        let stack = [&entry.to_le_bytes()[..], &stack].concat();
        let bottom = top - stack.len() as u64;
        self.write(bottom, &stack)?;
        self.seed_thread_ids()?;
        // Any TLS will do that is its own, until its loader sets one up.
        self.fill_slot(0, [bottom, top, 0])
    }
}
