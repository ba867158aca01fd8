//! Checks that the Rust definitions in `abi` agree with `kernel/louver/uapi.h`. Each fact becomes a `_Static_assert`,
//! which the C compiler checks against the header.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use louver_ioctl::abi::*;

fn compiles(facts: &[(String, u64)]) -> bool {
    let header = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../kernel/louver/uapi.h");
    let mut compiler = Command::new("cc")
        .args([
            "-fsyntax-only",
            "-include",
            "stddef.h",
            "-include",
            header,
            "-xc",
            "-",
        ])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    for (expression, value) in facts {
        writeln!(
            source,
            "_Static_assert(({expression}) == {value}u, \"{expression}\");"
        )
        .unwrap();
    }
    drop(source);
    compiler.wait().unwrap().success()
}

macro_rules! constants {
    ($($name:ident)*) => { [$((format!("LOUVER_{}", stringify!($name)), $name as u64)),*] };
}

macro_rules! layouts {
    ($($rust:ident $c:literal $($request:ident)? { $($field:ident)* })*) => {{
        let mut facts = Vec::new();
        $(
            facts.push((format!("sizeof(struct louver_{})", $c), size_of::<$rust>() as u64));
            $(facts.push((format!("LOUVER_{}", stringify!($request)), $rust::NUMBER.into()));)?
            $(facts.push((
                format!("offsetof(struct louver_{}, {})", $c, stringify!($field)),
                offset_of!($rust, $field) as u64,
            ));)*
        )*
        facts
    }};
}

#[test]
fn constants_agree() {
    assert!(compiles(&constants!(
        API_VERSION HOST_EPT HOST_TDP_MMU HOST_UNRESTRICTED_GUEST HOST_DESCRIPTOR_EXITS
        HOST_PLAIN_VMX HOST_VMFUNC HOST_EXECUTE_ONLY HOST_MBEC VCPU_SUPPORTED VCPU_OFFLINE
        VCPU_NESTED VCPU_LOW_KERNEL VCPU_UNTRACKED VCPU_CELL TRACK_TARGETS TRACK_ROOTS TRACK_L3 PAE_BASE
        VECTORS MAX_EXITS MAX_STEPS EXIT_ENTRY EXIT_RETURN EXIT_EXECUTE EXIT_WRITE EXIT_READ
        EXIT_ROOT EXIT_DESCRIPTOR EXIT_VMFUNC EXIT_CAUSES TRACK_REFERENCE TRACK_CR3 PAGE_ABSENT
        PAGE_GUEST PAGE_OURS PAGE_ZERO MAX_PAGES READ_RAM READ_USER_VIEW MAX_HOLD_MS UNPROTECT
        HOST_MDS HOST_TAA HOST_RFDS HOST_BHI HOST_STOPS_MDS HOST_STOPS_TAA HOST_STOPS_RFDS
        HOST_STOPS_BHI HOST_SMT MITIGATE_VERW MITIGATE_BHB MITIGATE_FENCE
        EVENT_CREATED EVENT_PROTECTED EVENT_UNPROTECTED EVENT_STANDING_BY EVENT_GATES_PLACED
        EVENT_GATES_LIFTED EVENT_KERNEL_ENDED EVENT_REFERENCE_LOST MAX_EVENTS MAX_TRAPS
        HOST_L3_TRACKER VCPU_NO_ROOM VCPU_IN_SMM ATTEND_NOTHING ATTEND_ENFORCE ATTEND_HOLD
        ATTEND_UNTESTED HELD_UNTESTED MAX_ROOTS
        EVENT_HELD EVENT_RELEASED EVENT_RETURN_UNFIT WINDOW CODE_PAGES
        HOST_SPECTRE_V2 HOST_RRSBA HOST_SSB HOST_HAS_IBRS HOST_HAS_STIBP HOST_HAS_SSBD
        HOST_HAS_RRSBA_DIS HOST_HAS_BHI_DIS EXIT_MSR EVENT_FORCED_CHANGED
        FORCE_IBRS FORCE_STIBP FORCE_SSBD FORCE_RRSBA_DIS FORCE_BHI_DIS
    )));
}

#[test]
fn layouts_agree() {
    assert!(compiles(&layouts! {
        Info "info" GET_INFO { version host }
        Bind "bind" BIND { vm_fd }
        Protect "protect" PROTECT { tracker mitigations vcpu condition }
        Force "force" FORCE { bits drops_views }
        ExitPath "exit_path" { count steps }
        Plan "plan" SET_PLAN { base syscall sysenter handlers exit_count vcpu exits }
        Trial "trial" TRY_PLAN { plan has_reference syscall_gate sysenter_gate event_gates }
        Status "status" GET_STATUS {
            vcpus protected tracker hidden_tables executable_frames exit_gates mitigations
            standing_by kernel_changes required held ran_process calls forced sets_forced since exits
        }
        Range "range" { base size }
        RootRegisters "root_registers" { cr3 pdptes }
        VcpuState "vcpu_state" GET_VCPU {
            vcpu condition levels has_views copies_root syscall_gates sysenter_gates event_gates
            uses_pebs has_cet has_smep forced_seen own_entry kernel_base root user_root lstar sysenter
            spec_ctrl idt gdt ldt tss
        }
        Pages "pages" GET_PAGES { vcpu count gpa kinds }
        Read "read" READ { vcpu source gpa data }
        Hold "hold" HOLD { milliseconds }
        Standby "standby" STAND_BY { kernel_changes }
        Event "event" { time kind number }
        Events "events" GET_EVENTS { count events }
        Trap "trap" { rip cause }
        Traps "traps" GET_TRAPS { vcpu count traps }
        Placed "placed" GET_PLAN { plan exit_gates }
        Attend "attend" ATTEND { required answered action kernel_changes }
        Code "code" GET_CODE { gpa frames }
        Roots "roots" FIND_ROOTS { gpa entry count levels slot roots }
    }));
}

#[test]
fn a_disagreement_is_noticed() {
    assert!(!compiles(&[("LOUVER_VECTORS".into(), 255)]));
}
