//! Makes a guest for the planner's fuzzer out of arbitrary bytes: a vCPU, page tables, an IDT and kernel text.
//!
//! It has RAM at every address, so its text has no end, and only the planner's own bounds can stop a search. It counts
//! the reads, so that `planner` can check those bounds.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use arbitrary::{Result, Unstructured};
use louver_ioctl::abi;
use louver_x86::paging::{ADDRESS, HUGE, Memory, PAGE_SIZE, PRESENT, Page, index, span};
use zerocopy::FromZeros;

const TEXT: u64 = 0xffff_ffff_8100_0000;
const ROOT: u64 = 1 << 40;
const TOP: u64 = ROOT + PAGE_SIZE;
const DIRECTORY: u64 = TOP + PAGE_SIZE;
const IDT_FRAME: u64 = 0x1f_f000;

/// Each with the count of arbitrary bytes that follow. Random bytes alone seldom reach a return.
const PIECES: &[(&[u8], usize)] = &[
    (&[0x0f, 0x01, 0xf8], 0),             // swapgs
    (&[0x48, 0x0f, 0x07], 0),             // sysretq
    (&[0x48, 0xcf], 0),                   // iretq
    (&[0xfb, 0x0f, 0x35], 0),             // sti; sysexit
    (&[0x65, 0x48, 0x8b, 0x24, 0x25], 4), // mov to rsp
    (&[0x0f, 0x00, 0x2d], 4),             // verw
    (&[0x0f, 0x22, 0xdc], 0),             // mov to cr3
    (&[0x58], 0),                         // pop
    (&[0x74], 1),                         // jz
    (&[0x0f, 0x85], 4),                   // jnz
    (&[0x0f, 0x84, 0xfa, 0x0f, 0, 0], 0), // jz to the next page
    (&[0xeb], 1),                         // jmp
    (&[0xe8], 4),                         // call
    (&[], 1),
];

pub struct Guest {
    pub vcpu: abi::VcpuState,
    special: HashMap<u64, Page>,
    text: Rc<Page>,
    pub reads: Cell<usize>,
    pub pages_read: RefCell<HashMap<u64, Rc<Page>>>,
}

fn page_of(entries: impl Fn(usize) -> u64) -> Page {
    let mut page = [0; PAGE_SIZE as usize];
    for (slot, bytes) in page.as_chunks_mut().0.iter_mut().enumerate() {
        *bytes = entries(slot).to_le_bytes();
    }
    page
}

fn address(input: &mut Unstructured) -> Result<u64> {
    Ok(match input.int_in_range(0..=15)? {
        13 => input.arbitrary()?,
        14 => u64::from(input.arbitrary::<u16>()?).wrapping_neg(),
        15 => TEXT + u64::from(input.arbitrary::<u32>()? >> 2),
        _ => TEXT + u64::from(input.arbitrary::<u8>()?),
    })
}

/// Maps the last 4 GiB but for a hole below the text, and then spoils a few entries.
fn tables(input: &mut Unstructured) -> Result<HashMap<u64, Page>> {
    let huge = |slot: usize, level| (slot as u64 * span(level)) | PRESENT | HUGE;
    let root = page_of(|_| TOP | PRESENT);
    let top = page_of(|slot| {
        if slot == index(TEXT, 3) {
            DIRECTORY | PRESENT
        } else {
            huge(slot, 3)
        }
    });
    let directory = page_of(|slot| {
        slot.checked_sub(index(TEXT, 2))
            .map_or(0, |slot| huge(slot, 2))
    });

    let mut tables = [root, top, directory];
    for _ in 0..input.int_in_range(0..=15)? / 14 * 3 {
        let slot = *input.choose(&[511, 510, 8, 7])?;
        let frame = *input.choose(&[ROOT, TOP, DIRECTORY, 0, ADDRESS])?;
        let entry = frame | (input.arbitrary::<u64>()? & !ADDRESS);
        tables[input.choose_index(3)?].as_chunks_mut().0[slot] = entry.to_le_bytes();
    }
    Ok([ROOT, TOP, DIRECTORY].into_iter().zip(tables).collect())
}

fn idt(input: &mut Unstructured) -> Result<Page> {
    let mut handlers = Vec::new();
    for _ in 0..input.int_in_range(1..=8)? {
        handlers.push(address(input)?);
    }
    Ok(page_of(|word| {
        let handler = handlers[word / 2 % handlers.len()];
        match word % 2 {
            0 => (handler & 0xffff) | 0x8e00_0010 << 16 | (handler >> 16) << 48,
            _ => handler >> 32,
        }
    }))
}

/// Repeats pieces of a few kinds, so that one kind can fill the page.
fn text(input: &mut Unstructured) -> Result<Page> {
    let mut kinds = Vec::new();
    for _ in 0..input.int_in_range(1..=12)? {
        kinds.push(*input.choose(PIECES)?);
    }
    let mut code = Vec::new();
    while code.len() < PAGE_SIZE as usize {
        let (opcode, operand) = *input.choose(&kinds)?;
        code.extend(opcode);
        for _ in 0..operand {
            code.push(input.arbitrary()?);
        }
    }
    Ok(std::array::from_fn(|offset| code[offset]))
}

impl Guest {
    pub fn new(input: &mut Unstructured) -> Result<Self> {
        let mut vcpu = abi::VcpuState::new_zeroed();
        vcpu.levels = 4;
        vcpu.root.cr3 = ROOT;
        vcpu.lstar = address(input)?;
        vcpu.own_entry = vcpu.lstar;
        vcpu.sysenter = address(input)?;
        vcpu.idt.base = if input.ratio(7, 8)? {
            TEXT + IDT_FRAME
        } else {
            address(input)?
        };
        vcpu.idt.size = input.int_in_range(0..=0x1_0000)?;
        let mut special = tables(input)?;
        special.insert(IDT_FRAME, idt(input)?);
        Ok(Self {
            vcpu,
            special,
            text: Rc::new(text(input)?),
            reads: Cell::new(0),
            pages_read: RefCell::default(),
        })
    }
}

impl Memory for Guest {
    fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>> {
        self.reads.set(self.reads.get() + 1);
        let mut pages = self.pages_read.borrow_mut();
        let page = pages.entry(address).or_insert_with(|| {
            self.special
                .get(&address)
                .map_or_else(|| self.text.clone(), |page| Rc::new(*page))
        });
        Ok(Some(page.clone()))
    }
}
