//! Puts what a back end's monitor must know of the plan into its terms.

use std::collections::BTreeMap;
use std::ffi::OsString;

use louver_monitor::start::LOADER;
use louver_monitor::{Briefing, Resident};

use crate::plan::Plan;

/// `louver-host` takes its arguments in this order.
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
