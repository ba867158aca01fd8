//! Turns the plan into a `Briefing`: what a *monitor*, which supervises the program under every back end but `process`,
//! needs to set each library up in the program's address space. That includes the command line of `louver-host`, which
//! loads the library there.

use std::collections::BTreeMap;
use std::ffi::OsString;

use louver_monitor::start::LOADER;
use louver_monitor::{Briefing, Resident};

use crate::plan::Plan;

/// The arguments and the environment of a library's `louver-host`, which takes its arguments in this order.
fn command_line(plan: &Plan, domain: usize) -> [Vec<OsString>; 2] {
    let library = &plan.libraries[domain];
    let mut environment = BTreeMap::from_iter(plan.environment.iter().cloned());
    environment.extend((library.environment()).map(|(name, value)| (name.into(), value.into())));
    environment.insert("LD_BIND_NOW".into(), "1".into());
    let environment =
        (environment.into_iter()).map(|(name, value)| [name, value].join("=".as_ref()));
    let arguments = vec![
        LOADER.into(),
        plan.host().into(),
        domain.to_string().into(),
        plan.backend.to_string().into(),
        (&library.manifest).into(),
        (&library.file).into(),
        (&plan.runtime).into(),
        serde_json::to_string(&library.permits)
            .unwrap_or_default()
            .into(),
    ];
    [arguments, environment.collect()]
}

pub fn of(plan: &Plan) -> Briefing {
    let residents = plan
        .libraries
        .iter()
        .enumerate()
        .map(|(domain, library)| Resident {
            name: library.name.clone(),
            address: library.address.clone(),
            sees_caller: library.sees_caller,
            command_line: command_line(plan, domain),
        });
    Briefing {
        backend: plan.backend,
        libraries: residents.collect(),
        counts_calls: plan.counts_calls,
        cell: plan.cell(),
    }
}
