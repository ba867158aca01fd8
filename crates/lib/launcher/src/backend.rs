//! The ways to keep a library apart, and which of them this machine has.

use std::fmt;

use louver_calls::keys::KEYED_DOMAINS;
use louver_manifest::{Manifest, Sees};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, machine, pku, rights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Pku,
    Process,
    Vmfunc,
    Pagetable,
}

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

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(match self {
            Self::Pku => "pku",
            Self::Process => "process",
            Self::Vmfunc => "vmfunc",
            Self::Pagetable => "pagetable",
        })
    }
}

impl Backend {
    pub(crate) fn is_cell(self) -> bool {
        matches!(self, Self::Vmfunc | Self::Pagetable)
    }

    fn lack(self) -> Option<String> {
        let own = match self {
            Self::Pku => pku::lack().map(str::to_owned),
            Self::Process => None,
            Self::Vmfunc | Self::Pagetable => machine::open_kvm(self).err(),
        };
        own.or_else(rights::landlock_lack)
    }

    fn misfit(self, manifests: &[Manifest]) -> Option<String> {
        match self {
            Self::Pku => manifests.get(KEYED_DOMAINS).map(|Manifest { name, .. }| {
                format!("{name} is one too many: protection keys allow {KEYED_DOMAINS} libraries")
            }),
            Self::Process => (manifests.iter().find(|it| it.sees == Sees::Caller)).map(
                |Manifest { name, .. }| {
                    format!(
                        "the manifest {name} has `sees = \"caller\"`, and another process cannot"
                    )
                },
            ),
            Self::Vmfunc | Self::Pagetable => None,
        }
    }

    pub(crate) fn choose(wanted: Option<Self>, manifests: &[Manifest]) -> Result<Self> {
        let check = |each: Self| {
            let problem = each.lack().or_else(|| each.misfit(manifests));
            problem.map_or(Ok(each), |why| Err(Error::Unsupported(each, why)))
        };
        let best = || BEST_FIRST.into_iter().find(|each| check(*each).is_ok());
        check(wanted.or_else(best).unwrap_or(Self::Process))
    }
}

pub fn availability() -> Vec<Availability> {
    Vec::from_iter(BEST_FIRST.map(|backend| {
        let problem = backend.lack();
        Availability {
            backend,
            supported: problem.is_none(),
            problem,
        }
    }))
}
