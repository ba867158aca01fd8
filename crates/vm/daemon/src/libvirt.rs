//! `louver libvirt-hook`, which libvirt runs with a domain's XML before it starts QEMU, and after QEMU has ended.
//!
//! The hook leaves what the domain's metadata asks for where the daemon finds it (`wishes`). If the domain's protection
//! is required, the hook has the kernel module *arm* new VMs, so that they are created with protection on and with
//! their forced bits, or else it fails the start. It must never call libvirt, which is waiting for it.

use std::io::Read;

use louver_vm::host::{self, Processor};
use louver_vm::mitigate::Needs;
use roxmltree::Document;

use crate::policy::{self, Level, Policy};
use crate::stand_down::is_stood_down;
use crate::store::{self, Source};
use crate::{Error, Result, locks, wishes};

const NAMESPACE: &str = "urn:louver:1";
const MAX_XML: u64 = 16 << 20;

#[derive(Debug, PartialEq, Eq)]
struct Domain {
    name: String,
    uuid: String,
    uses_kvm: bool,
    wish: Option<Level>,
}

fn parse(xml: &str) -> std::result::Result<Domain, String> {
    let document = Document::parse(xml).map_err(|error| format!("is malformed: {error}"))?;
    let domain = document.root_element();
    let child = |name: &str| domain.children().find(|node| node.has_tag_name(name));
    let text = |name| child(name).and_then(|node| node.text());

    let mut entries = child("metadata").into_iter().flat_map(|all| all.children());
    let ours = entries.find(|node| node.tag_name().namespace() == Some(NAMESPACE));
    let wish = ours.map(|node| {
        let level = Level::named(node.text().unwrap_or_default().trim());
        (level.filter(|_| node.has_tag_name("protection"))).ok_or(
            "has metadata of Louver's that is not a `protection` of required, preferred or off",
        )
    });
    Ok(Domain {
        name: text("name").ok_or("has no name")?.to_owned(),
        uuid: text("uuid").and_then(policy::uuid).ok_or("has no UUID")?,
        uses_kvm: domain.attribute("type") == Some("kvm"),
        wish: wish.transpose()?,
    })
}

fn read_domain(input: impl Read) -> Result<Domain> {
    let mut xml = String::new();
    let read = input.take(MAX_XML + 1).read_to_string(&mut xml);
    if read.map_err(Error::trying("read the domain's XML"))? as u64 > MAX_XML {
        return Err(Error::Domain("has more than 16 MiB".into()));
    }
    parse(&xml).map_err(Error::Domain)
}

/// The operator's file may be ahead of the daemon, and the daemon may have been given another.
/// So each of these counts.
fn policies() -> Result<Vec<Policy>> {
    let source = Source::new(None);
    let known = match (source.load(), source.last_accepted()) {
        (Err(error), None) => return Err(error),
        (loaded, accepted) => [loaded.ok(), accepted],
    };
    let known = known.into_iter().flatten().map(|loaded| loaded.policy);
    Ok(known.chain(store::in_force()).collect())
}

impl Domain {
    fn rule(&self, policy: &Policy, wish: Option<Level>) -> policy::Rule {
        policy.rule_for(Some(&self.name), Some(&self.uuid), wish)
    }

    fn requires(&self, policies: &[Policy]) -> Needs {
        let host = Processor::now();
        let each = policies.iter().map(|policy| self.rule(policy, self.wish));
        each.fold(Needs::default(), |all, rule| all | rule.requires(host))
    }

    fn may_need_louver(&self) -> bool {
        self.uses_kvm && !is_stood_down()
    }
}

/// Before QEMU starts, whether to boot, to arrive or to restore.
fn prepare(domain: &Domain) -> Result<()> {
    let required = || -> Result<_> {
        Ok(match domain.may_need_louver() {
            true => domain.requires(&policies()?),
            false => Needs::default(),
        })
    };
    // Before the lock, which the daemon needs each second. `ready` tells of a host that lacks something, or has failed.
    if required()?.any() && host::ready().is_ok() {
        louver_self_test::run_once()?;
    }
    let _arming = locks::lock_arming()?;
    wishes::set_wish(&domain.uuid, domain.wish)?;
    let required = required()?;
    if required.any() {
        host::ready().map_err(Error::Required)?;
        host::start_with_at_least(required)
            .map_err(Error::trying("have the module arm new VMs"))?;
    }
    Ok(())
}

/// The same for a domain of `qemu:///session`. The hook then runs as that user, and can change nothing.
fn prepare_session(domain: &Domain) -> Result<()> {
    if !domain.may_need_louver() {
        return Ok(());
    }
    // A user may be unable to read the policy. The daemon still goes by it.
    let policies = policies().unwrap_or_else(|_| vec![Policy::default()]);
    let asks_for_more = |policy| {
        let wished = domain.rule(policy, domain.wish);
        wished != domain.rule(policy, None) && wished.needs(Processor::now()).any()
    };
    if policies.iter().all(asks_for_more) {
        Err(Error::SessionWish)
    } else if host::starts_with() | domain.requires(&policies) != host::starts_with() {
        Err(Error::NotArming)
    } else {
        Ok(())
    }
}

/// An error makes libvirt refuse a start. The hook's script hides all others from it.
pub fn hook(operation: &str, xml: impl Read) -> Result<()> {
    let domain = read_domain(xml)?;
    match (operation, rustix::process::geteuid().is_root()) {
        ("prepare", true) => prepare(&domain),
        ("prepare", false) => prepare_session(&domain),
        ("reconnect", true) => wishes::set_wish(&domain.uuid, domain.wish),
        ("release", true) => wishes::set_wish(&domain.uuid, None),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_metadata(metadata: &str) -> std::result::Result<Domain, String> {
        parse(&format!(
            "<domain type='kvm'><name>a &amp; $(b)</name>\
             <uuid>0123ABCD-0000-4000-8000-00000000beef</uuid>\
             <metadata>{metadata}</metadata></domain>"
        ))
    }

    #[test]
    fn reads_a_wish_under_any_prefix() {
        let found = with_metadata(
            "<x:protection xmlns:x='urn:other'>off</x:protection>\
             <y:protection xmlns:y='urn:louver:1'> required </y:protection>",
        );
        let expected = Domain {
            name: "a & $(b)".into(),
            uuid: "0123abcd-0000-4000-8000-00000000beef".into(),
            uses_kvm: true,
            wish: Some(Level::Required),
        };
        assert_eq!(found, Ok(expected));
        assert_eq!(with_metadata("").unwrap().wish, None);
    }

    #[test]
    fn a_misspelt_wish_is_not_taken_for_none() {
        for wrong in [
            "<protection xmlns='urn:louver:1'>requried</protection>",
            "<policy xmlns='urn:louver:1'>required</policy>",
            "<unclosed>",
        ] {
            assert!(with_metadata(wrong).is_err(), "{wrong}");
        }
        assert!(parse("<domain><name>a</name><uuid>../../x</uuid></domain>").is_err());
    }
}
