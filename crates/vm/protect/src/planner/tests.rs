//! Tests of the planner of gates, on small kernels that are put together from the bytes of single instructions.

use louver_x86::testing::TestMemory;

use super::*;

const TEXT: u64 = 0xffff_ffff_8100_0000;

const SWAPGS: &[u8] = &[0x0f, 0x01, 0xf8];
const SYSRETQ: &[u8] = &[0x48, 0x0f, 0x07];
const IRETQ: &[u8] = &[0x48, 0xcf];
const CALL: &[u8] = &[0xe8, 0, 0x10, 0, 0];
const VERW: &[u8] = &[0x0f, 0x00, 0x2d, 0x40, 0, 0, 0];
const LOAD_USER_RSP: &[u8] = &[0x65, 0x48, 0x8b, 0x24, 0x25, 0, 0x60, 0, 0];
const TEST_SS: &[u8] = &[0xf6, 0x44, 0x24, 0x20, 0x04];

fn kernel(code: &[&[u8]]) -> TestMemory {
    let mut memory = TestMemory::default();
    memory.map(TEXT, 2, 0x20_0000, 0);
    memory.write(0x20_0000, &[&code.concat()[..], &[0xcc]].concat());
    memory
}

fn vcpu() -> abi::VcpuState {
    abi::VcpuState {
        lstar: TEXT,
        own_entry: TEXT,
        levels: 4,
        ..FromZeros::new_zeroed()
    }
}

/// Each exit's path, as offsets into the text.
fn paths(code: &[&[u8]]) -> Result<Vec<Vec<u64>>, PlanError> {
    let plan = plan(&kernel(code).space(), &vcpu())?.plan;
    let exits = plan.exits[..plan.exit_count as usize].iter();
    Ok(exits
        .map(|exit| {
            exit.steps[..exit.count as usize]
                .iter()
                .map(|a| a - TEXT)
                .collect()
        })
        .collect())
}

#[test]
fn diverts_an_old_sysret_where_it_loads_the_user_stack() {
    assert_eq!(
        paths(&[CALL, LOAD_USER_RSP, SWAPGS, SYSRETQ]).unwrap(),
        [[5, 14, 17]]
    );
}

#[test]
fn takes_verw_into_the_gate_even_if_a_later_site_fits() {
    let skip_ud2: &[u8] = &[0x75, 0x02, 0x0f, 0x0b];
    let found = paths(&[SWAPGS, VERW, skip_ud2, TEST_SS, IRETQ]).unwrap();
    assert_eq!(found, [vec![14, 19], vec![3, 10, 14, 19]]);
}

#[test]
fn does_not_reach_past_what_it_cannot_move() {
    let wrmsr: &[u8] = &[0x0f, 0x30];
    assert!(matches!(
        paths(&[LOAD_USER_RSP, wrmsr, SYSRETQ]),
        Err(PlanError::NoReturns)
    ));
}

#[test]
fn ignores_return_opcodes_inside_other_instructions() {
    let load_constant: &[u8] = &[0xb8, 0x48, 0x0f, 0x07, 0x00];
    assert!(matches!(
        paths(&[LOAD_USER_RSP, load_constant]),
        Err(PlanError::NoReturns)
    ));
}

#[test]
fn ends_on_a_loop_and_on_endless_code() {
    assert!(matches!(paths(&[&[0xeb, 0xfe]]), Err(PlanError::NoReturns)));
    assert!(matches!(
        paths(&[&[0x90; 100_000], VERW, SYSRETQ]),
        Err(PlanError::NoReturns)
    ));
}

#[test]
fn puts_the_gates_below_the_text_and_leaves_out_a_far_handler() {
    let mut memory = kernel(&[VERW, SYSRETQ]);
    let entry = |high: u8| {
        [
            0, 0, 0x10, 0, 0, 0x8e, 0, 0x81, high, 0xff, 0xff, 0xff, 0, 0, 0, 0,
        ]
    };
    memory.write(0x20_1000, &[entry(0xff), entry(0x00)].concat());
    let idt = abi::Range {
        base: TEXT + 0x1000,
        size: 32,
    };
    let plan = plan(&memory.space(), &abi::VcpuState { idt, ..vcpu() })
        .unwrap()
        .plan;
    assert_eq!(plan.base, TEXT - 0x20_0000);
    assert_eq!(plan.handlers[..3], [TEXT, 0, 0]);
}

#[test]
fn tells_kpti_from_a_kernel_that_jumps_over_it() {
    let write_cr3: &[u8] = &[0x0f, 0x22, 0xdc];
    for (jump, expected) in [([0x66, 0x90], true), ([0xeb, 0x03], false)] {
        let memory = kernel(&[SWAPGS, &jump, write_cr3]);
        let space = memory.space();
        assert_eq!(
            crate::kpti::switches_root(&space, &vcpu()).unwrap(),
            expected
        );
    }
}

#[test]
fn takes_sti_only_before_sysexit() {
    let (sti, sysexit): (&[u8], &[u8]) = (&[0xfb], &[0x0f, 0x35]);
    assert_eq!(
        paths(&[LOAD_USER_RSP, SWAPGS, sti, sysexit]).unwrap(),
        [[0, 9, 12, 13]]
    );
    assert!(paths(&[LOAD_USER_RSP, sti, SWAPGS, sysexit]).is_err());
}

#[test]
fn names_a_return_that_one_way_reaches_without_a_gate() {
    let uncovered = |code: &[&[u8]]| -> Vec<u64> {
        let planned = plan(&kernel(code).space(), &vcpu()).unwrap();
        planned
            .uncovered_returns()
            .iter()
            .map(|end| end.ip() - TEXT)
            .collect()
    };
    let (wrmsr, skip_load): (&[u8], &[u8]) = (&[0x0f, 0x30], &[0x74, 9]);
    assert_eq!(uncovered(&[wrmsr, LOAD_USER_RSP, SWAPGS, SYSRETQ]), [0; 0]);
    assert_eq!(
        uncovered(&[wrmsr, skip_load, LOAD_USER_RSP, SWAPGS, SYSRETQ]),
        [16]
    );
}

#[test]
fn diverts_the_returns_of_windows_and_freebsd() {
    let load_flags: &[u8] = &[0x4c, 0x8b, 0x9d, 0xf8, 0, 0, 0];
    let (load_rbp, load_rsp): (&[u8], &[u8]) = (&[0x49, 0x8b, 0xe9], &[0x49, 0x8b, 0xe0]);
    assert_eq!(
        paths(&[load_flags, load_rbp, load_rsp, SWAPGS, SYSRETQ]).unwrap(),
        [[0, 7, 10, 13, 16]]
    );
    let load_stack: &[u8] = &[0x48, 0x8b, 0xa4, 0x24, 0xb0, 0, 0, 0];
    let clear_r8: &[u8] = &[0x45, 0x31, 0xc0];
    assert_eq!(
        paths(&[load_stack, clear_r8, SWAPGS, SYSRETQ]).unwrap(),
        [[0, 8, 11, 14]]
    );
    let drop_frame: &[u8] = &[0x48, 0x81, 0xc4, 0xe8, 0, 0, 0];
    assert_eq!(paths(&[drop_frame, SWAPGS, IRETQ]).unwrap(), [[0, 7, 10]]);
}
