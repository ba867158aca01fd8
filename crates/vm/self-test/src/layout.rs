//! The memory of the self-test's guest: where each thing lies, and the page tables and descriptor tables that it starts
//! with. It has the shape of 64-bit Linux, so that `protect` treats it as it would a real guest.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use louver_x86::paging::{
    ADDRESS, ENTRIES, HUGE, NO_EXECUTE, PAGE_SIZE, PRESENT, USER, WRITABLE, index,
};
use zerocopy::{FromBytes, FromZeros};

use crate::guest::{CODE, DEVICE_VECTOR, Label, SOFTWARE_VECTOR, TIMED_VECTOR};
use crate::mailbox::Mailbox;

pub const VCPUS: usize = 2;

const fn page(number: u64) -> u64 {
    number * PAGE_SIZE
}

// Physical addresses. The mailboxes come first.
const CODE_FRAMES: u64 = page(4);
pub const CODE_SIZE: usize = page(4) as usize;
const IDT: u64 = page(8);
/// The process may write this, also once the kernel has taken it for a page table.
pub const SPARE_FRAME: u64 = page(9);
/// For the kernel's copy of its own code.
pub const BUFFER: u64 = page(10);
/// Each vCPU has a page for each `Own` from here on.
const OWN_FRAMES: u64 = page(12);
/// The roots of two processes, and last Linux's *reference*, from which it copies their kernel half. The module looks
/// for that just before the tables of the kernel's image.
pub const ROOTS: [u64; 3] = [page(24), page(25), page(26)];
const FIRST_TABLE: u64 = page(27);
const PAGES: usize = 48;

// Each of these maps physical memory from 0 on, in part.
const IMAGE: u64 = 0xffff_ffff_8100_0000;
pub const DIRECT_MAP: u64 = 0xffff_8880_0000_0000;
pub const PROCESS: u64 = 0x40_0000;
/// The kernel's address for the page of code that the process has too.
pub const MODULE: u64 = 0xffff_ffff_a000_0000;

pub const KERNEL_CODE: u64 = IMAGE + CODE_FRAMES;
pub const USER_CODE: u64 = PROCESS + CODE_FRAMES;
pub const IDT_BASE: u64 = IMAGE + IDT;

pub const KERNEL_CS: u16 = 0x10;
pub const USER32_CS: u16 = 0x23;
pub const TSS_SELECTOR: u16 = 0x40;
pub const TSS_LIMIT: u32 = 103;
/// Linux's segments, all accessed: its code and data, and then a process's 32-bit code, data and 64-bit code.
const SEGMENTS: [u64; 7] = [
    0,
    0,
    0x00af_9b00_0000_ffff,
    0x00cf_9300_0000_ffff,
    0x00cf_fb00_0000_ffff,
    0x00cf_f300_0000_ffff,
    0x00af_fb00_0000_ffff,
];

const ACCESSED_AND_DIRTY: u64 = 0x60;
pub const LINK: u64 = PRESENT | WRITABLE | USER | ACCESSED_AND_DIRTY;
const DATA: u64 = WRITABLE | NO_EXECUTE;

/// The pages that each vCPU has to itself.
#[derive(Clone, Copy)]
pub enum Own {
    Gdt,
    Tss,
    Data,
    Stack,
    NmiStack,
}

impl Own {
    const COUNT: u64 = 5;

    fn frame(self, vcpu: usize) -> u64 {
        OWN_FRAMES + page(vcpu as u64 * Self::COUNT + self as u64)
    }

    pub fn address(self, vcpu: usize) -> u64 {
        IMAGE + self.frame(vcpu)
    }

    pub fn end(self, vcpu: usize) -> u64 {
        self.address(vcpu) + PAGE_SIZE
    }
}

pub fn mailbox_address(vcpu: usize) -> u64 {
    PROCESS + page(vcpu as u64)
}

/// All of the guest's memory. The guest writes it as it runs, so it is all atomics.
#[derive(FromBytes)]
#[repr(C)]
pub struct Ram {
    pub mailboxes: [Mailbox; VCPUS],
    rest: [AtomicU64; (PAGES - VCPUS) * ENTRIES],
}

impl Ram {
    fn word(&self, address: u64) -> &AtomicU64 {
        &self.rest[address as usize / 8 - VCPUS * ENTRIES]
    }

    pub fn read(&self, address: u64) -> u64 {
        self.word(address).load(SeqCst)
    }

    fn write(&self, address: u64, words: impl IntoIterator<Item = u64>) {
        for (address, word) in (address..).step_by(8).zip(words) {
            self.word(address).store(word, SeqCst);
        }
    }

    /// The table that the reference links for `address`.
    pub fn top_table(&self, address: u64) -> u64 {
        self.read(slot(ROOTS[2], address, 4)) & ADDRESS
    }
}

/// The physical address of the entry for `address`, in a `table` of that `level`.
pub fn slot(table: u64, address: u64, level: u32) -> u64 {
    table + 8 * index(address, level) as u64
}

pub fn code_words() -> impl Iterator<Item = u64> {
    CODE.as_chunks().0.iter().copied().map(u64::from_le_bytes)
}

struct Mapper<'a> {
    ram: &'a Ram,
    next_table: u64,
}

impl Mapper<'_> {
    /// Adds a leaf at `level` to the first root, and the tables above it.
    fn map(&mut self, address: u64, level: u32, leaf: u64) {
        let mut table = ROOTS[0];
        for above in (level + 1..=4).rev() {
            let link = slot(table, address, above);
            if self.ram.read(link) == 0 {
                self.ram.write(link, [self.next_table | LINK]);
                self.next_table += PAGE_SIZE;
            }
            table = self.ram.read(link) & ADDRESS;
        }
        let leaf = leaf | PRESENT | ACCESSED_AND_DIRTY;
        self.ram.write(slot(table, address, level), [leaf]);
    }

    fn map_frames(&mut self, base: u64, first: u64, count: u64, flags: u64) {
        for frame in (0..count).map(|number| first + page(number)) {
            self.map(base + frame, 1, frame | flags);
        }
    }
}

fn write_page_tables(ram: &Ram) {
    let mut mapper = Mapper {
        ram,
        next_table: FIRST_TABLE,
    };
    mapper.map_frames(IMAGE, CODE_FRAMES, 2, 0);
    mapper.map_frames(IMAGE, IDT, 1, NO_EXECUTE);
    mapper.map_frames(IMAGE, OWN_FRAMES, VCPUS as u64 * Own::COUNT, DATA);
    mapper.map(MODULE, 1, CODE_FRAMES + Label::Shared.offset());
    mapper.map(DIRECT_MAP, 2, HUGE | DATA);
    mapper.map_frames(PROCESS, 0, VCPUS as u64, USER | DATA);
    mapper.map_frames(PROCESS, CODE_FRAMES + page(2), 2, USER);
    mapper.map_frames(PROCESS, SPARE_FRAME, 1, USER | DATA);

    let entries = |from: u64| (from..ENTRIES as u64).map(|it| ram.read(ROOTS[0] + 8 * it));
    ram.write(ROOTS[1], entries(0));
    ram.write(ROOTS[2] + PAGE_SIZE / 2, entries(ENTRIES as u64 / 2));
}

fn write_idt(ram: &Ram) {
    const INTERRUPT_GATE: u64 = 0x8e << 40;
    const ON_NMI_STACK: u64 = 1 << 32;
    const FOR_USER: u64 = 3 << 45;
    for (vector, handler, flags) in [
        (0, Label::DivideEntry, 0),
        (1, Label::DebugEntry, 0),
        (2, Label::NmiEntry, ON_NMI_STACK),
        (6, Label::UndefinedEntry, FOR_USER),
        (13, Label::ProtectionEntry, 0),
        (14, Label::PageFaultEntry, 0),
        (DEVICE_VECTOR, Label::DeviceEntry, FOR_USER),
        (SOFTWARE_VECTOR, Label::SoftwareEntry, FOR_USER),
        (TIMED_VECTOR, Label::TimedEntry, FOR_USER),
    ] {
        let address = handler.in_kernel();
        let low = (address & 0xffff) | (address >> 16 << 48) | (u64::from(KERNEL_CS) << 16);
        let gate = [low | INTERRUPT_GATE | flags, address >> 32];
        ram.write(IDT + 16 * u64::from(vector), gate);
    }
}

fn write_own_tables(ram: &Ram, vcpu: usize) {
    ram.write(Own::Gdt.frame(vcpu), SEGMENTS);
    // A TSS has its stacks at odd multiples of four bytes: RSP0 at 4, and the first of the IST at 36.
    for (offset, stack) in [(0, Own::Stack), (32, Own::NmiStack)] {
        let top = stack.end(vcpu);
        ram.write(Own::Tss.frame(vcpu) + offset, [top << 32, top >> 32]);
    }
    let no_io_bitmap = 0xffff << 48;
    ram.write(Own::Tss.frame(vcpu) + 96, [no_io_bitmap]);
}

pub fn new_ram() -> Box<Ram> {
    let ram = Ram::new_box_zeroed().expect("192 KiB of memory");
    ram.write(CODE_FRAMES, code_words());
    write_page_tables(&ram);
    write_idt(&ram);
    (0..VCPUS).for_each(|vcpu| write_own_tables(&ram, vcpu));
    ram
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::rc::Rc;

    use louver_x86::paging::{AddressSpace, Memory, Page};

    use super::*;

    impl Memory for Ram {
        fn page(&self, address: u64) -> io::Result<Option<Rc<Page>>> {
            let words = (address..address + PAGE_SIZE).step_by(8);
            let bytes = Vec::from_iter(words.flat_map(|word| self.read(word).to_le_bytes()));
            Ok(bytes.try_into().ok().map(Rc::new))
        }
    }

    #[test]
    fn each_root_gives_the_process_its_own_code_and_not_the_kernels() {
        let ram = new_ram();
        for root in &ROOTS[..2] {
            let space = AddressSpace::new(&*ram, *root, 4).unwrap();
            let rights = |address| space.translate(address).unwrap().map(|it| it.rights.user);
            assert_eq!(rights(Label::Probe.in_process()), Some(true));
            assert_eq!(rights(Label::Boot.in_process()), None);
            assert_eq!(rights(Label::Boot.in_kernel()), Some(false));
            let endbr64_and_ret = [0xf3, 0x0f, 0x1e, 0xfa, 0xc3];
            assert_eq!(space.read(MODULE, 5).unwrap(), endbr64_and_ret);
        }
    }
}
