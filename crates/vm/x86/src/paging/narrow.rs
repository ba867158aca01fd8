//! Makes 32-bit paging without PAE look like PAE, so that one walk serves for both.
//!
//! A *narrow* table has 1,024 entries of four bytes. Its root is shown as four page directories, and each of its page
//! tables as two. A link to such a part has the part's number in address bits that no narrow entry can set.

use std::io;
use std::rc::Rc;

use super::{ADDRESS, ENTRIES, HUGE, Memory, PAGE_SIZE, PRESENT, Page, span, table_of};

const PART_SHIFT: u32 = 48;
const LOW_ADDRESS: u64 = 0xffff_f000;

/// From 1, so that no such link passes for one to the root itself.
fn part(number: usize) -> u64 {
    (number as u64 + 1) << PART_SHIFT
}

pub fn pdptes(cr3: u64) -> [u64; 4] {
    [0, 1, 2, 3].map(|quarter| cr3 & LOW_ADDRESS | part(quarter) | PRESENT)
}

/// What stands for one `half` of the 4 MiB under a root's `entry`.
fn directory_entry(entry: u64, half: usize) -> u64 {
    if entry & HUGE == 0 {
        return entry | part(half);
    }
    let address = entry & 0xffc0_0000 | (entry >> 13 & 0xff) << 32;
    (address + half as u64 * span(2)) | (entry % PAGE_SIZE)
}

/// The part of a narrow table that `address` names, as a table of that `level`.
pub fn widened(memory: &dyn Memory, address: u64, level: u32) -> io::Result<Option<Rc<Page>>> {
    let first = ((address & ADDRESS) >> PART_SHIFT).saturating_sub(1) as usize * ENTRIES;
    Ok(memory.page(address & LOW_ADDRESS)?.map(|table| {
        let entry = |slot: usize| u32::from_le_bytes(table.as_chunks().0[slot]).into();
        table_of((first..first + ENTRIES).map(|slot| match level {
            1 => entry(slot),
            _ => directory_entry(entry(slot / 2), slot % 2),
        }))
    }))
}
