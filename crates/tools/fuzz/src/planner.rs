//! Fuzzes the planner of `louver vm`'s gates, which parses a hostile guest's page tables and code.
//!
//! Whatever they hold, the planner must end within its bounds on reads and memory, and any plan that it makes must have
//! the shape that the kernel module asks for.

use std::collections::HashSet;

use arbitrary::Unstructured;
use louver_ioctl::abi;
use louver_vm::internals::{address_space, plan, switches_root};
use louver_x86::paging::{AddressSpace, span};

use crate::guest::Guest;

/// The bounds of docs/vm/threat-model.md. The planner keeps each page that it reads.
pub const MAX_PAGES: usize = 2048;
pub const MAX_READS: usize = 1_000_000;

#[derive(Debug, Default)]
pub struct Outcome {
    pub planned: bool,
    pub pages: usize,
    pub reads: usize,
}

fn check_shape(space: &AddressSpace, plan: &abi::Plan) {
    let is_mapped = |address| space.translate(address).is_ok_and(|page| page.is_some());
    let is_near = |address: u64| address.abs_diff(plan.base) < 1 << 31;
    assert_eq!(plan.base % span(2), 0);
    assert!(!is_mapped(plan.base));
    for entry in plan.handlers.iter().chain([&plan.syscall, &plan.sysenter]) {
        assert!(*entry == 0 || is_near(*entry));
    }

    assert!((1..=abi::MAX_EXITS).contains(&(plan.exit_count as usize)));
    let mut sites = HashSet::new();
    for exit in &plan.exits[..plan.exit_count as usize] {
        assert!((2..=abi::MAX_STEPS).contains(&(exit.count as usize)));
        assert!(sites.insert(exit.steps[0]));
        let steps = &exit.steps[..exit.count as usize];
        assert!(steps.iter().all(|step| is_near(*step) && is_mapped(*step)));
    }
}

pub fn check(data: &[u8]) -> Outcome {
    let Ok(guest) = Guest::new(&mut Unstructured::new(data)) else {
        return Outcome::default();
    };
    let space =
        address_space(&guest, &guest.vcpu.root, guest.vcpu.levels).expect("RAM never fails");
    switches_root(&space, &guest.vcpu).expect("RAM never fails");
    let planned = plan(&space, &guest.vcpu);
    let outcome = Outcome {
        planned: planned.is_ok(),
        pages: guest.pages_read.borrow().len(),
        reads: guest.reads.get(),
    };
    assert!(
        outcome.pages <= MAX_PAGES && outcome.reads <= MAX_READS,
        "{outcome:?}"
    );
    if let Ok(planned) = planned {
        check_shape(&space, &planned.plan);
        planned.uncovered_returns();
    }
    outcome
}
