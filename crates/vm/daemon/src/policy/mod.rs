//! Parses the operator's policy file, and finds the [`Rule`] that it gives each VM.
//!
//! A policy has a `[default]` section, and `[[vm]]` sections that select VMs by UUID, name or pattern. A rule says
//! whether protection is off, preferred or required, and with which mitigations. `store` finds the file, and
//! docs/vm/daemon.md describes it.

mod selector;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::time::Duration;

pub use louver_config::Mistake;
use louver_config::{Fault, Format};
use louver_vm::host::Processor;
use louver_vm::mitigate::{Choice, Mitigation, Needs};
use serde::Deserialize;
use strum::IntoStaticStr;
use toml::Spanned;

pub use selector::{Selector, uuid};

pub const MAX_BYTES: usize = 1 << 20;
const FORMAT: Format = Format {
    name: "a policy",
    version: 1,
    max_bytes: MAX_BYTES,
};
const MAX_BUDGET_SECONDS: u32 = 3600;
const METRICS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9775));

/// From the weakest up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", const_into_str)]
pub enum Level {
    Off,
    Preferred,
    Required,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::Off, Self::Preferred, Self::Required];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.into_str() == name)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub level: Level,
    pub mitigate: Choice,
    pub trust_guest_kpti: bool,
    /// Louver's exits for each vCPU and second. Zero is no limit.
    pub exit_budget: u32,
    pub budget_period: Duration,
}

impl Rule {
    /// What Louver has to do for such a VM on this processor.
    pub fn needs(&self, host: Processor) -> Needs {
        match self.level {
            Level::Off => Needs::default(),
            _ => self.mitigate.needs(host),
        }
    }

    /// The mitigations that such a VM goes without, though the rule names them.
    pub fn unavailable(&self, host: Processor) -> Vec<Mitigation> {
        match self.level {
            Level::Off => Vec::new(),
            _ => self.mitigate.unavailable(host),
        }
    }

    /// What such a VM must have from its first instruction.
    pub fn requires(&self, host: Processor) -> Needs {
        match self.level {
            Level::Required => self.needs(host),
            _ => Needs::default(),
        }
    }
}

/// A `[[vm]]` section.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub line: usize,
    pub selector: Selector,
    pub rule: Rule,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub metrics: Option<SocketAddr>,
    default: Rule,
    /// In the order of the file.
    pub entries: Vec<Entry>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            metrics: Some(METRICS),
            default: Rule {
                level: Level::Preferred,
                mitigate: Choice::Unstated,
                trust_guest_kpti: true,
                exit_budget: 50_000,
                budget_period: Duration::from_secs(30),
            },
            entries: Vec::new(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: u32,
    metrics: Option<Spanned<String>>,
    default: Spanned<Section>,
    #[serde(default)]
    vm: Vec<Spanned<Section>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    name: Option<Spanned<String>>,
    uuid: Option<Spanned<String>>,
    protection: Level,
    mitigate: Option<Spanned<String>>,
    trust_guest_kpti: Option<bool>,
    exit_budget: Option<u32>,
    budget_seconds: Option<Spanned<u32>>,
}

fn mistake(place: Range<usize>, problem: impl Into<String>) -> Fault {
    Fault(place.start, problem.into())
}

fn metrics_address(text: &Spanned<String>) -> Result<Option<SocketAddr>, Fault> {
    match text.get_ref().as_str() {
        "off" => Ok(None),
        address => address.parse().map(Some).map_err(|_| {
            let problem = format!("`metrics` takes \"off\", or an address such as \"{METRICS}\"");
            mistake(text.span(), problem)
        }),
    }
}

impl Section {
    fn selector(&self, span: Range<usize>) -> Result<Selector, Fault> {
        let (text, selector) = match (&self.name, &self.uuid) {
            (Some(name), None) => (name, Selector::by_name(name.get_ref())),
            (None, Some(uuid)) => (uuid, Selector::by_uuid(uuid.get_ref())),
            _ => {
                return Err(mistake(
                    span,
                    "each [[vm]] takes either a `name` or a `uuid`",
                ));
            }
        };
        selector.map_err(|problem| mistake(text.span(), problem))
    }

    fn rule(&self, base: &Rule) -> Result<Rule, Fault> {
        let mitigate = match &self.mitigate {
            Some(list) => (list.get_ref().parse()).map_err(|why| mistake(list.span(), why))?,
            None => base.mitigate.clone(),
        };
        let budget_period = match &self.budget_seconds {
            Some(seconds) if !(1..=MAX_BUDGET_SECONDS).contains(seconds.get_ref()) => {
                let problem = format!("`budget_seconds` takes 1 to {MAX_BUDGET_SECONDS}");
                return Err(mistake(seconds.span(), problem));
            }
            Some(seconds) => Duration::from_secs((*seconds.get_ref()).into()),
            None => base.budget_period,
        };
        Ok(Rule {
            level: self.protection,
            mitigate,
            trust_guest_kpti: self.trust_guest_kpti.unwrap_or(base.trust_guest_kpti),
            exit_budget: self.exit_budget.unwrap_or(base.exit_budget),
            budget_period,
        })
    }
}

impl Policy {
    pub fn parse(bytes: &[u8]) -> Result<Self, Mistake> {
        FORMAT.read(bytes, |document| Self::resolve(document, bytes))
    }

    fn resolve(document: Document, bytes: &[u8]) -> Result<Self, Fault> {
        let mut policy = Self::default();
        if let Some(text) = &document.metrics {
            policy.metrics = metrics_address(text)?;
        }
        let default = document.default.get_ref();
        if default.name.is_some() || default.uuid.is_some() {
            let problem = "[default] is for every VM, and takes no `name` or `uuid`";
            return Err(mistake(document.default.span(), problem));
        }
        policy.default = default.rule(&policy.default)?;

        let (mut seen, mut line, mut counted) = (HashSet::new(), 1, 0);
        for section in &document.vm {
            let rule = section.get_ref().rule(&policy.default)?;
            let selector = section.get_ref().selector(section.span())?;
            if !seen.insert(selector.to_string()) {
                return Err(mistake(section.span(), "an earlier [[vm]] names this VM"));
            }
            let passed = bytes.get(counted..section.span().start).unwrap_or_default();
            line += passed.iter().filter(|byte| **byte == b'\n').count();
            counted = section.span().start;
            policy.entries.push(Entry {
                line,
                selector,
                rule,
            });
        }
        Ok(policy)
    }

    /// The one that fits best, and of several patterns the first. None for `[default]`.
    pub fn entry_for(&self, name: Option<&str>, uuid: Option<&str>) -> Option<&Entry> {
        let fitting = (self.entries.iter())
            .filter_map(|entry| Some((entry.selector.fit(name, uuid)?, entry)));
        fitting.min_by_key(|(fit, _)| *fit).map(|(_, entry)| entry)
    }

    /// `wish` is the VM's own, from libvirt's metadata. It can only strengthen.
    pub fn rule_for(&self, name: Option<&str>, uuid: Option<&str>, wish: Option<Level>) -> Rule {
        let own = self.entry_for(name, uuid).map(|entry| &entry.rule);
        let mut rule = own.unwrap_or(&self.default).clone();
        rule.level = rule.level.max(wish.unwrap_or(Level::Off));
        rule
    }

    /// All that a VM which has yet to start may require. `any_wish` may raise any rule.
    pub fn requires(&self, host: Processor, any_wish: bool) -> Needs {
        let rules = self
            .entries
            .iter()
            .map(|entry| &entry.rule)
            .chain([&self.default]);
        let required = rules.filter(|rule| any_wish || rule.level == Level::Required);
        required.fold(Needs::default(), |all, rule| {
            all | rule.mitigate.needs(host)
        })
    }
}
