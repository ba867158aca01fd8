//! Spoils a good plan of gates, for `ioctls` to offer to the kernel module. `malform` makes a change that the module
//! must refuse, and `disturb` one that it may take or refuse.

use fastrand::Rng;
use louver_ioctl::abi;

const GATES_SIZE: u64 = 2 << 20;

pub fn odd_number(random: &mut Rng, near: u64) -> u64 {
    match random.u8(..6) {
        0 => random.u64(..20),
        1 => near.wrapping_add_signed(random.i64(-8..=8)),
        2 => near ^ 1 << random.u32(..64),
        3 => 1 << random.u32(..64),
        4 => random.u64(..4096).wrapping_neg(),
        _ => random.u64(..),
    }
}

/// A change that the module must refuse. Returns what it was.
pub fn malform(random: &mut Rng, plan: &mut abi::Plan) -> &'static str {
    let count = plan.exit_count as usize;
    let exit = &mut plan.exits[random.usize(..count)];
    let last = exit.count as usize - 1;
    let (name, ()) = match random.u8(..12) {
        0 => ("an unaligned base", plan.base += random.u64(1..GATES_SIZE)),
        1 => ("a base in the lower half", plan.base &= (1 << 47) - 1),
        2 => (
            "a base that is mapped",
            plan.base = plan.syscall & !(GATES_SIZE - 1),
        ),
        3 => (
            "too many exits",
            plan.exit_count = random.u32(abi::MAX_EXITS as u32 + 1..),
        ),
        4 => ("too few steps", exit.count = random.u32(..2)),
        5 => (
            "too many steps",
            exit.count = random.u32(abi::MAX_STEPS as u32 + 1..),
        ),
        6 => ("a reserved field", exit.reserved = random.u32(1..)),
        7 => (
            "steps out of order",
            exit.steps.swap(random.usize(..last), last),
        ),
        8 => ("a path without a return", exit.count -= 1),
        9 => (
            "a handler in the lower half",
            plan.handlers[random.usize(32..256)] = random.u64(1..1 << 47),
        ),
        10 => (
            "an entry out of reach",
            plan.syscall -= 1 << random.u32(33..40),
        ),
        _ => {
            plan.exits[count] = *exit;
            ("one site twice", plan.exit_count += 1)
        }
    };
    name
}

/// A change that the module may take or refuse. Returns whether it left the guest's code whole:
/// only the planner knows where an instruction starts.
pub fn disturb(random: &mut Rng, plan: &mut abi::Plan) -> bool {
    let exit = random.usize(..plan.exit_count.max(1) as usize % abi::MAX_EXITS);
    let step = random.usize(..plan.exits[exit].count.clamp(1, abi::MAX_STEPS as u32) as usize);
    let vector = random.usize(..abi::VECTORS);
    let kind = random.u8(..8);
    match kind {
        0 => plan.exits[exit].steps[step] = odd_number(random, plan.exits[exit].steps[step]),
        1 => plan.exits[exit].steps[0] = plan.exits[exit].steps[0].wrapping_add(1),
        2 => {
            plan.base = plan
                .base
                .wrapping_add_signed(random.i64(-8..600) * GATES_SIZE as i64)
        }
        3 => plan.syscall = odd_number(random, plan.syscall),
        4 => plan.sysenter = odd_number(random, plan.syscall),
        5 => plan.handlers[vector] = odd_number(random, plan.handlers[vector]),
        6 => plan.handlers.swap(vector, random.usize(..abi::VECTORS)),
        _ => plan.exit_count = random.u32(1..=plan.exit_count + 1),
    }
    kind > 1
}
