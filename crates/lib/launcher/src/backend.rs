//! Chooses the *back end*, which is the way a library is kept apart from its program: by a protection key, in another
//! process, or in a *cell*, a VM without a kernel. It takes the one asked for, or else the first that this machine has
//! and that can run the manifests. `availability` lists them for `louver check`.

use louver_cell::support;
use louver_crossing::keys::KEYED_DOMAINS;
use louver_manifest::{Manifest, Sees};
use serde::Serialize;

use crate::{Backend, Error, Result, rights};

/// In a cell every system call costs an exit, so one is chosen only for what the others cannot do.
const BEST_FIRST: [Backend; 4] = [
    Backend::Pku,
    Backend::Process,
    Backend::Vmfunc,
    Backend::Pagetable,
];

#[derive(Serialize)]
pub struct Availability {
    pub backend: Backend,
    pub supported: bool,
    pub problem: Option<String>,
}

fn lack(backend: Backend) -> Option<String> {
    let own = match backend {
        Backend::Pku => louver_pku::lack().map(str::to_owned),
        Backend::Process => None,
        Backend::Vmfunc | Backend::Pagetable => support::open_kvm(backend).err(),
    };
    own.or_else(rights::landlock_lack)
}

fn misfit(backend: Backend, manifests: &[Manifest]) -> Option<String> {
    match backend {
        Backend::Pku => manifests.get(KEYED_DOMAINS).map(|Manifest { name, .. }| {
            format!("{name} is one too many: protection keys allow {KEYED_DOMAINS} libraries")
        }),
        Backend::Process => (manifests.iter().find(|it| it.sees == Sees::Caller)).map(
            |Manifest { name, .. }| {
                format!("the manifest {name} has `sees = \"caller\"`, and another process cannot")
            },
        ),
        Backend::Vmfunc | Backend::Pagetable => None,
    }
}

pub(crate) fn choose(wanted: Option<Backend>, manifests: &[Manifest]) -> Result<Backend> {
    let check = |each: Backend| {
        let problem = lack(each).or_else(|| misfit(each, manifests));
        problem.map_or(Ok(each), |why| Err(Error::Unsupported(each, why)))
    };
    let preferred = manifests
        .iter()
        .all(|it| it.prefers_process)
        .then_some(Backend::Process);
    let best = || {
        preferred
            .into_iter()
            .chain(BEST_FIRST)
            .find(|each| check(*each).is_ok())
    };
    check(wanted.or_else(best).unwrap_or(Backend::Process))
}

pub fn availability() -> Vec<Availability> {
    Vec::from_iter(BEST_FIRST.map(|backend| {
        let problem = lack(backend);
        Availability {
            backend,
            supported: problem.is_none(),
            problem,
        }
    }))
}
