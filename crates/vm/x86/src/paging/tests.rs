//! Tests of the page-table walk, on tables that are built in `TestMemory`.

use super::*;
use crate::testing::{ROOT, TestMemory};

const TEXT: u64 = 0xffff_ffff_8100_0000;

#[test]
fn reads_across_pages_and_stops_at_a_hole() {
    let mut memory = TestMemory::default();
    memory.map(TEXT, 1, 0x9000, 0);
    memory.map(TEXT + PAGE_SIZE, 1, 0x5000, 0);
    memory.write(0x9ffe, b"ab");
    memory.write(0x5000, b"cd");
    let space = memory.space();
    assert_eq!(space.read(TEXT + 0xffe, 4).unwrap(), b"abcd");
    assert_eq!(space.read(TEXT + 0x1ffe, 4).unwrap().len(), 2);
}

#[test]
fn ignores_the_pat_bit_of_a_huge_page() {
    let mut memory = TestMemory::default();
    memory.map(TEXT, 2, 0x20_1000, NO_EXECUTE);
    let mapping = memory.space().translate(TEXT + 5).unwrap().unwrap();
    assert_eq!((mapping.start, mapping.physical), (TEXT, 0x20_0000));
    assert!(!mapping.rights.executable);
}

#[test]
fn refuses_an_address_that_is_not_canonical() {
    let mut memory = TestMemory::default();
    memory.map(TEXT, 1, 0x9000, 0);
    let space = memory.space();
    assert_eq!(space.translate(TEXT & !(1 << 60)).unwrap(), None);
}

#[test]
fn lists_supervisor_pages_of_both_halves_and_no_user_page() {
    let mut memory = TestMemory::default();
    memory.map(0x1000, 1, 0x1000, USER);
    memory.map(0x2000, 1, 0x2000, 0);
    memory.map(TEXT, 2, 0x20_0000, 0);
    let space = memory.space();
    assert_eq!(starts(&space), [0x2000, TEXT]);
    assert_eq!(starts(&space.below(1 << 47, |_| true)), [0x2000]);
    assert_eq!(starts(&space.below(1 << 47, |_| false)), []);
}

#[test]
fn a_walk_that_gives_up_keeps_what_it_found() {
    let mut memory = TestMemory::default();
    for directory in 0..10 {
        memory.map(directory * span(3), 2, 0, 0);
    }
    let result = memory.space().supervisor_pages(5);
    assert!(matches!(result, Err(WalkError::TooManyTables(found)) if found.len() == 3));
}

#[test]
fn a_root_that_links_only_itself_ends_quickly() {
    let mut memory = TestMemory::default();
    memory.write(ROOT, &(ROOT | PRESENT).to_le_bytes().repeat(ENTRIES));
    let space = memory.space();
    assert_eq!(space.supervisor_pages(100).unwrap().len(), ENTRIES);
    assert!(matches!(
        space.supervisor_pages(2),
        Err(WalkError::TooManyTables(_))
    ));
}

fn starts(space: &AddressSpace) -> Vec<u64> {
    let pages = space.supervisor_pages(100).unwrap();
    pages.iter().map(|page| page.start).collect()
}

#[test]
fn a_fifth_level_widens_addresses() {
    let mut memory = TestMemory::default();
    memory.map(0x5000, 1, 0x9000, 0);
    memory.write(0x1000 + 256 * 8, &(ROOT | PRESENT).to_le_bytes());
    let space = AddressSpace::new(&memory, 0x1000, 5).unwrap();
    let address = 0xff00_0000_0000_5000;
    assert_eq!(starts(&space), [address]);
    assert_eq!(space.translate(address).unwrap().unwrap().physical, 0x9000);
}

#[test]
fn pae_has_32_bit_addresses_and_no_rights_at_its_top() {
    let mut memory = TestMemory::default();
    let directory = [
        0x20_0000 | HUGE | PRESENT,
        0x40_0000 | HUGE | PRESENT | USER,
    ];
    memory.write(0x1000, directory.map(u64::to_le_bytes).as_flattened());
    let space = AddressSpace::pae(&memory, [0, 0, 0, 0x1000 | PRESENT]);
    assert_eq!(starts(&space), [0xc000_0000]);
    assert!(space.translate(0xc020_0000).unwrap().unwrap().rights.user);
    assert_eq!(space.translate(0x1_c000_0000).unwrap(), None);
}

#[test]
fn walks_tables_without_pae() {
    let mut memory = TestMemory::default();
    let mut put = |table: u64, slot: u64, entry: u32| {
        memory.write(table + 4 * slot, &entry.to_le_bytes());
    };
    put(0x10_0000, 1, 0x10_1007);
    put(0x10_1000, 1023, 0x7005);
    // 4 MiB at 0x1_0040_0000.
    put(0x10_0000, 768, 0x40_2083);
    let space = AddressSpace::without_pae(&memory, 0x10_0000);
    let physical = |address| space.translate(address).unwrap().map(|it| it.physical);
    assert_eq!(physical(0x7f_f000), Some(0x7000));
    assert_eq!(physical(0x5f_f000), None);
    assert_eq!(physical(0xc020_0000), Some(0x1_0060_0000));
    let pages = space.supervisor_pages(64).unwrap();
    assert_eq!(
        Vec::from_iter(pages.iter().map(|it| it.start)),
        [0xc000_0000, 0xc020_0000]
    );
}
