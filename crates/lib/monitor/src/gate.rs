//! Generates a *gate*: the page of code through which a thread enters and leaves a *domain*, the memory of one
//! protected library. On the way in it changes the thread's rights, claims a *slot* (a stack and TLS in the domain),
//! and moves onto that. On the way out it clears registers and undoes all three. The monitor places a copy in each
//! domain.
//!
//! A gate also leads straight to another, when one library calls the other. The thread then carries the secret of those
//! two domains, and never has the program's rights on the way.
//!
//! The program is hostile: a jump may land on any byte of a gate, with anything in the registers. So each WRPKRU or
//! VMFUNC is followed by a check against a constant, and the ring 0 code of a cell knows each `syscall` that may switch
//! page tables by its address. The code after a switch trusts only the domain's own memory. A check that fails faults,
//! which brings the thread to the monitor.
#![allow(unsafe_code)]

use std::arch::global_asm;
use std::mem::offset_of;

use louver_crossing::keys::{self, Books, Door, Neighbour, Slot, gate, outcome, request, state};

/// A lone return, for a thread that the monitor has taken out of the domain.
pub const RETURN: u64 = 0x3c0;
/// Where such a thread takes its signals, if it is to go back in.
pub const GO_BACK: u64 = 0x3d0;
/// Where a guest comes in from another gate, and where it comes home.
const VISIT: u64 = 0x400;
const HOME: u64 = 0x500;
/// For a guest whose slot has ended or crashed, with that slot's `guest` in R9.
pub const SEND_HOME: u64 = 0x6c0;
/// Past the caller's red zone, for a thread that takes its signals at `GO_BACK`.
pub const STACK_GAP: u64 = 256;
/// System calls from this number on ask a cell's stub for another page table. Each gate has `SITES` of them.
pub const FIRST_SWITCH: u32 = 0x5000;
pub const SITES: usize = 6;
/// Each domain's copy has its own numbers in place of these: for the way in, and for a `syscall` on the way out.
const INWARD: u32 = 0x7e7d_7c7b;
const OUTWARD: u32 = 0x7e7d_7c7a;
/// Its slots' address, and then its domain's number.
const SLOTS_ADDRESS: usize = 0x7e0;
/// The offset and size of each piece of code that needs AVX-512.
const AVX512_CODE: usize = 0x7f0;
const SIZE: usize = 0x800;

/// How a gate changes its thread's rights.
#[derive(Clone, Copy)]
pub enum Switch {
    /// With the domain's PKRU.
    Keys(u32),
    PageTable,
    View,
}

pub struct Gate {
    pub code: Vec<u8>,
    /// For `Switch::PageTable`, in the order of their numbers: where each returns to, and whether it leads in.
    pub sites: Vec<(u64, bool)>,
}

global_asm!(
    // Each may change RAX, RCX and RDX, and leaves ECX zero.
    ".macro switch_keys inward",
    "xor ecx, ecx", "xor edx, edx",
    ".if \\inward",
    "mov eax, {inward}", "wrpkru", "cmp eax, {inward}",
    ".else",
    "mov eax, {program_rights}", "wrpkru", "cmp eax, {program_rights}",
    ".endif",
    "jne 9f",
    ".endm",

    ".macro switch_table inward",
    "mov rdx, r11",
    ".if \\inward", "mov eax, {inward}", ".else", "mov eax, {outward}", ".endif",
    "syscall",
    "mov r11, rdx", "xor ecx, ecx",
    ".endm",

    ".macro switch_view inward",
    "xor eax, eax",
    ".if \\inward",
    "mov ecx, {inward}", "vmfunc", "sub ecx, {inward}", "jnz 9f",
    ".else",
    "xor ecx, ecx", "vmfunc", "test ecx, ecx", "jnz 9f", "xor edx, edx",
    ".endif",
    ".endm",

    // R10 comes from the caller. The mask keeps it among the slots, and only winning `is_free` claims one.
    ".macro claim_slot how",
    "and r10d, {slot_mask}",
    "add r10, [rip + .Lslots\\how]",
    "lock btr dword ptr [r10 + {is_free}], 0", "jnc .Lbusy\\how",
    "mov [r10 + {caller_stack}], rsp",
    ".endm",

    ".macro take_stack_and_tls",
    "mov rsp, [r10 + {stack}]",
    "mov rax, [r10 + {tls}]", "wrfsbase rax",
    "cld",
    ".endm",

    ".macro scrub_all_but_ymm name",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "pxor mm\\n, mm\\n", ".endr", "emms",
    ".Lavx512\\name:",
    ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31", "vpxord xmm\\n, xmm\\n, xmm\\n", ".endr",
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "kxorw k\\n, k\\n, k\\n", ".endr",
    ".Lscrubbed\\name:",
    ".endm",

    // EDI must be the number of a domain that is open, and R8 the secret that this one has with it.
    ".macro know_neighbour how",
    "and edi, {domains} - 1", "imul eax, edi, {neighbour_size}",
    "lea rcx, [rip + .Lgate\\how + {neighbours}]",
    "cmp qword ptr [rcx + rax + {neighbours_gate}], 0", "je 9f",
    "cmp r8, [rcx + rax + {secret}]", "jne 9f",
    ".endm",

    ".macro gate how",
    ".Lgate\\how:",
    ".org .Lgate\\how + {call}, 0xcc",

    "switch_\\how 1",
    "claim_slot \\how",
    "cmp word ptr [rip + .Lgate\\how + {door}], {open}", "jne .Ldecline\\how",
    "and r11, [r10 + {direct_mask}]", "jz .Ldecline\\how",
    "add r11, [rip + .Lgate\\how + {direct}]",
    "take_stack_and_tls",
    "call [r11]",
    // The slot has left its address there as it was suspended.
    "mov r9, [rsp + 8]",
    "xor r11d, r11d",

    // R9 has the slot's address, which is no secret. RSI, R10 and R11 go to the program.
    ".Lleave\\how:",
    "vzeroall",
    "scrub_all_but_ymm out\\how",
    "mov rsp, [r9 + {caller_stack}]",
    "mov rax, [r9 + {caller_tls}]", "wrfsbase rax",
    "mov dword ptr [r9 + {is_free}], 1",
    "xor edi, edi", "xor r8d, r8d",
    "switch_\\how 0",
    "or r10, [rip + .Lgate\\how + {notice}]",
    "ret",

    ".org .Lgate\\how + {resume}, 0xcc",
    "switch_\\how 1",
    "claim_slot \\how",
    "rdfsbase rax", "mov [r10 + {caller_tls}], rax",
    "cmp byte ptr [rip + .Lgate\\how + {bar}], 0", "jne .Ldecline\\how",
    "take_stack_and_tls",
    // A new thread takes this for the result of its clone.
    "xor eax, eax",
    "ret",

    // The arguments in other registers are as they came, for the caller to try another way.
    ".Ldecline\\how:",
    "mov dword ptr [r10 + {is_free}], 1",
    "mov r11d, {declined}",
    "jmp .Lrefuse\\how",
    ".Lbusy\\how:",
    "mov r11d, {busy}",
    ".Lrefuse\\how:",
    "cmp byte ptr [rip + .Lgate\\how + {bar}], {crashed}", "jne .Lrefused\\how",
    "mov r11d, {crashed}",
    ".Lrefused\\how:",
    "switch_\\how 0",
    "mov r10d, r10d",
    "or r10, [rip + .Lgate\\how + {notice}]",
    "ret",
    "9:",
    "ud2",

    // Without the domain's rights, its first store faults.
    ".org .Lgate\\how + {suspend}, 0xcc",
    "and r10d, {slot_mask}",
    "add r10, [rip + .Lslots\\how]",
    "mov [r10 + {stack}], rsp",
    "mov r9, r10", "mov r10d, 1", "mov r11d, {suspended}",
    ".irp r, ebx, ebp, esi, r12d, r13d, r14d, r15d", "xor \\r, \\r", ".endr",
    "jmp .Lleave\\how",

    ".org .Lgate\\how + {reset}, 0xcc",
    ".ifc \\how, keys", "switch_keys 0", ".endif",
    "ret",
    "9:", "ud2",

    ".org .Lgate\\how + {notify}, 0xcc",
    "push rax",
    "mov rax, r10", "shr rax, 32", "jz 2f",
    "push rcx", "push r11",
    "mov eax, {has_left}", "syscall",
    "pop r11", "pop rcx",
    "2:", "pop rax",
    "ret",

    ".org .Lgate\\how + {lone_return}, 0xcc",
    "ret",

    ".org .Lgate\\how + {go_back}, 0xcc",
    "mov eax, {go_back_request}", "syscall",

    // R9 is the guest's slot at home, and R12 and R13 the program's stack and TLS, for a signal that cannot wait.
    ".org .Lgate\\how + {visit}, 0xcc",
    "switch_\\how 1",
    "know_neighbour \\how",
    "and r9d, {slot_mask}", "lea r9d, [r9 + rdi + 1]",
    "and r10d, {slot_mask}",
    "add r10, [rip + .Lslots\\how]",
    "cmp r9, [r10 + {guest}]", "jne .Lsend_home\\how",
    "lock btr dword ptr [r10 + {is_free}], 1", "jnc .Lsend_home\\how",
    "cmp r9, [r10 + {guest}]", "jne 2f",
    "cmp byte ptr [rip + .Lgate\\how + {bar}], {crashed}", "je 2f",
    "mov [r10 + {caller_stack}], r12", "mov [r10 + {caller_tls}], r13",
    "take_stack_and_tls",
    "xor eax, eax",
    "ret",
    "2:", "mov dword ptr [r10 + {is_free}], 2", "jmp .Lsend_home\\how",

    // Only the domain that a slot waits for can take it up again, and only once.
    ".org .Lgate\\how + {home}, 0xcc",
    "switch_\\how 1",
    "know_neighbour \\how",
    "and r9d, {slot_mask}",
    "add r9, [rip + .Lslots\\how]",
    "lea eax, [rdi + 1]", "xor ecx, ecx", "lock cmpxchg [r9 + {host}], rcx", "jne 9f",
    "mov rsp, [r9 + {away_stack}]",
    "mov rax, [r9 + {tls}]", "wrfsbase rax",
    "cld",
    // If its own domain has crashed meanwhile, it faults outside the gate, where the monitor can take it out.
    "cmp byte ptr [rip + .Lgate\\how + {bar}], {crashed}", "jne 2f",
    "lea rcx, [rip + .Lgate\\how + {door}]", "mov [rsp], rcx",
    "2:", "ret",
    "9:", "ud2",

    ".org .Lgate\\how + {call_on}, 0xcc",
    "and r10d, {slot_mask}", "mov r9d, r10d",
    "add r10, [rip + .Lslots\\how]",
    "mov [r10 + {away_stack}], rsp",
    "and edi, {domains} - 1", "lea eax, [rdi + 1]", "mov [r10 + {host}], rax",
    "mov r12, [r10 + {caller_stack}]", "mov r13, [r10 + {caller_tls}]",
    "mov r10d, r14d", "xor r11d, r11d", "mov edx, {visit}",
    "jmp .Lto_neighbour\\how",

    ".org .Lgate\\how + {see_off}, 0xcc",
    "and r10d, {slot_mask}",
    "add r10, [rip + .Lslots\\how]",
    "mov [r10 + {stack}], rsp",
    "mov r9, [r10 + {guest}]",
    "mov dword ptr [r10 + {is_free}], 2",
    "mov r11d, {suspended}",
    "jmp 2f",

    ".org .Lgate\\how + {send_home}, 0xcc",
    ".Lsend_home\\how:",
    "vzeroall", "xor esi, esi",
    "mov r11d, {crashed}",
    "2:",
    "lea edi, [r9 - 1]", "and edi, {domains} - 1", "mov edx, {home}",
    ".irp r, r10d, r12d, r13d", "xor \\r, \\r", ".endr",
    // Without the domain's rights, its first load faults.
    ".Lto_neighbour\\how:",
    "scrub_all_but_ymm over\\how",
    ".irp r, ebx, ebp, esp, r14d, r15d", "xor \\r, \\r", ".endr",
    "imul eax, edi, {neighbour_size}",
    "lea rcx, [rip + .Lgate\\how + {neighbours}]",
    "mov r8, [rcx + rax + {secret}]",
    "mov rax, [rcx + rax + {neighbours_gate}]", "test rax, rax", "jz 9f",
    "add rdx, rax",
    "mov edi, [rip + .Lslots\\how + 8]",
    "jmp rdx",
    "9:", "ud2",

    ".org .Lgate\\how + {slots_address}, 0xcc",
    ".Lslots\\how: .quad 0, 0",
    ".org .Lgate\\how + {avx512_code}, 0xcc",
    ".irp name, out\\how, over\\how",
    ".long .Lavx512\\name - .Lgate\\how, .Lscrubbed\\name - .Lavx512\\name",
    ".endr",
    ".org .Lgate\\how + {size}, 0xcc",
    ".endm",

    ".pushsection .rodata",
    ".balign 64",
    ".globl louver_gates",
    ".hidden louver_gates",
    "louver_gates:",
    "gate keys", "gate table", "gate view",
    ".popsection",
    inward = const INWARD,
    outward = const OUTWARD,
    program_rights = const keys::PROGRAM_RIGHTS,
    call = const gate::CALL,
    resume = const gate::RESUME,
    suspend = const gate::SUSPEND,
    reset = const gate::RESET,
    lone_return = const RETURN,
    go_back = const GO_BACK,
    slots_address = const SLOTS_ADDRESS,
    avx512_code = const AVX512_CODE,
    size = const SIZE,
    notice = const keys::NOTICE,
    door = const keys::DOOR,
    bar = const keys::DOOR as usize + offset_of!(Door, bar),
    direct = const keys::BOOKS as usize + offset_of!(Books, direct),
    slot_mask = const keys::slot_offset(keys::MAX_SLOTS - 1),
    is_free = const offset_of!(Slot, is_free),
    stack = const offset_of!(Slot, stack),
    tls = const offset_of!(Slot, tls),
    caller_stack = const offset_of!(Slot, caller_stack),
    caller_tls = const offset_of!(Slot, caller_tls),
    direct_mask = const offset_of!(Slot, direct_mask),
    notify = const gate::NOTIFY,
    visit = const VISIT,
    home = const HOME,
    call_on = const gate::CALL_ON,
    see_off = const gate::SEE_OFF,
    send_home = const SEND_HOME,
    domains = const keys::MAX_DOMAINS,
    neighbours = const keys::BOOKS as usize + offset_of!(Books, neighbours),
    neighbour_size = const size_of::<Neighbour>(),
    neighbours_gate = const offset_of!(Neighbour, gate),
    secret = const offset_of!(Neighbour, secret),
    guest = const offset_of!(Slot, guest),
    host = const offset_of!(Slot, host),
    away_stack = const offset_of!(Slot, away_stack),
    suspended = const outcome::SUSPENDED,
    open = const state::OPEN,
    declined = const outcome::DECLINED,
    crashed = const outcome::CRASHED,
    busy = const outcome::BUSY,
    has_left = const request::HAS_LEFT,
    go_back_request = const request::GO_BACK,
);

unsafe extern "C" {
    safe static louver_gates: [[u8; SIZE]; 3];
}

fn skip_avx512(code: &mut [u8]) {
    const JMP: u8 = 0xe9;
    for piece in 0..2 {
        let [start, size] =
            [0, 1].map(|it| u32::from_le_bytes(code[AVX512_CODE..].as_chunks().0[2 * piece + it]));
        let jump = [&[JMP], &(size - 5).to_le_bytes()[..]].concat();
        code[start as usize..][..jump.len()].copy_from_slice(&jump);
    }
}

pub fn generate(domain: usize, switch: Switch, has_avx512: bool) -> Gate {
    const TO_END_OF_SYSCALL: u64 = 6;
    let template = match switch {
        Switch::Keys(_) => &louver_gates[0],
        Switch::PageTable => &louver_gates[1],
        Switch::View => &louver_gates[2],
    };
    let (mut code, mut sites) = (template.to_vec(), Vec::new());
    for (at, bytes) in template.windows(4).enumerate() {
        let is_inward = bytes == INWARD.to_le_bytes();
        let number = match switch {
            _ if !is_inward && bytes != OUTWARD.to_le_bytes() => continue,
            Switch::Keys(rights) => rights,
            Switch::View => domain as u32 + 1,
            Switch::PageTable => {
                let address = keys::slice(domain) + keys::GATE + at as u64 + TO_END_OF_SYSCALL;
                sites.push((address, is_inward));
                FIRST_SWITCH + (domain * SITES + sites.len() - 1) as u32
            }
        };
        code[at..][..4].copy_from_slice(&number.to_le_bytes());
    }
    let words = [keys::slice(domain) + keys::SLOTS, domain as u64].map(u64::to_le_bytes);
    code[SLOTS_ADDRESS..][..16].copy_from_slice(words.as_flattened());
    if !has_avx512 {
        skip_avx512(&mut code);
    }
    Gate { code, sites }
}

#[test]
fn every_way_to_change_rights_is_checked() {
    use crate::sites::{Kind, sequences};

    let (cmp_eax, sub_ecx, test_ecx) = (&[0x3d][..], &[0x81, 0xe9][..], &[0x85, 0xc9][..]);
    for (domain, has_avx512) in (0..keys::MAX_DOMAINS).flat_map(|it| [(it, false), (it, true)]) {
        let assert_has = |switch, count, wanted: Kind, checks: &[&[u8]]| {
            let Gate { code, sites } = generate(domain, switch, has_avx512);
            let is_checked = |at: usize| checks.iter().any(|it| code[at + 3..].starts_with(it));
            let found = sequences(&code).filter(|(_, kind)| *kind == wanted);
            assert_eq!(
                Vec::from_iter(found.map(|(at, _)| is_checked(at))),
                vec![true; count]
            );
            assert_eq!(sequences(&code).count(), count);
            Vec::from_iter(sites.into_iter().map(|(_, is_inward)| is_inward))
        };
        for sees_caller in [false, true]
            .into_iter()
            .filter(|_| domain < keys::KEYED_DOMAINS)
        {
            let rights = keys::domain_rights(domain, sees_caller);
            assert_has(Switch::Keys(rights), 7, Kind::Wrpkru, &[cmp_eax]);
        }
        assert_has(Switch::View, 6, Kind::Vmfunc, &[sub_ecx, test_ecx]);
        let directions: [bool; SITES] = [true, false, true, false, true, true];
        assert_eq!(
            assert_has(Switch::PageTable, 0, Kind::Vmfunc, &[]),
            directions
        );
    }
}
