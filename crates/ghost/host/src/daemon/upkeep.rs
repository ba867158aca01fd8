//! `louver ghost upkeep`: runs an enrolled program on a user's sealed files for the host's operator, with any arguments.
//!
//! It is a launch like a guest's, in a worker's jail, so the files are plain only in that worker's memory, and a file that
//! the guest has planted among them reaches nothing of the host's. The operator's command plays both the daemon, here,
//! and the proxy, which gives the ghost only its standard streams and its terminal.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use louver_protocol::line::Line;
use louver_protocol::wire::{FromHost, LIMITS, User};
use louver_sys::locale;

use super::admission::{Caller, hand_over, hear_hello};
use super::keeper::Keeper;
use super::tenant::Tenant;
use super::{environment, reports};
use crate::cache::Cache;
use crate::error::{Doing, refuse};
use crate::layout::Layout;
use crate::orders::{Start, bytes_of};
use crate::store::{Imported, Shelf};
use crate::{PAGES_IN_MIB, Result};

fn launch(shelf: Shelf, name: &str, uid: u32, proxy: &Line) -> Result<Imported> {
    let Caller {
        mut hello,
        mut variables,
        ..
    } = hear_hello(proxy)?;
    let tenant = &Arc::new(Tenant::new(shelf, Cache::absent(), None));
    let (group, program) = (
        tenant.group(name)?,
        String::from_utf8_lossy(&hello.command[0]).into_owned(),
    );
    let manifest = &group.manifest;
    if manifest.file_of(&program).is_none() {
        let names = Vec::from_iter(manifest.programs.keys().chain(manifest.upkeep.keys()));
        refuse!("{program:?} is none of the programs of {name}: {names:?}");
    }
    hello.user = User {
        uid,
        gid: uid,
        name: "owner".into(),
        home: "/home/owner".into(),
        ..hello.user
    };
    let layout = Layout {
        tree: &group.enrolment.tree,
        sealed: manifest.sealed_under(&hello.user.home),
    };
    let Some(top) = &layout.sealed else {
        refuse!("the manifest of {name} has no sealed directory");
    };
    hello.directory = bytes_of(top);
    variables.retain(|name, _| locale::is_variable(name));
    let use_index = manifest.upkeep_index();
    let rules = manifest.use_at(use_index);
    let launch = environment::Launch {
        hello: &hello,
        manifest,
        rules,
        layout: &layout,
        names_in_code: None,
    };
    let surroundings = launch.surroundings(&variables)?;

    tenant
        .quota
        .set_limit(tenant.shelf.quota_mib()? * PAGES_IN_MIB);
    let safe = tenant.shelf.safe(name, uid);
    let visit = Keeper::start(
        tenant,
        None,
        group.clone(),
        hello.user.clone(),
        Some(safe.clone()),
        proxy,
    )?;
    let (account, before) = (
        tenant.quota.open(Arc::downgrade(&visit.keeper), true),
        safe.prepare_for_upkeep()?,
    );
    tenant.shelf.audit(
        "upkeep",
        &[("group", &name), ("uid", &uid), ("program", &program)],
    )?;
    proxy
        .send(&FromHost::Started(String::new()))
        .doing("reach the proxy")?;
    let start = Start {
        id: account.id,
        hello,
        use_index,
        descriptors: Vec::new(),
        is_guest_behind: false,
        needs_seat: false,
        surroundings,
    };
    let line = hand_over(tenant, &visit, proxy, start)?;
    reports::serve(tenant, visit, &account, &line, false);
    safe.conclude_upkeep(before)
}

/// Serves the proxy at that socket, which is told of any failure. Returns once the worker has ended.
pub fn attend(shelf: Shelf, group: &str, uid: u32, proxy: OwnedFd) -> Option<Imported> {
    let proxy = Line::new(proxy, LIMITS);
    launch(shelf, group, uid, &proxy)
        .map_err(|error| proxy.send(&FromHost::Refused(error.to_string())))
        .ok()
}
