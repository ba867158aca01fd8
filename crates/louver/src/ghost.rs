//! Runs the commands of `louver ghost`. `run` is for a guest, and goes to `louver_proxy`. The others are for the host,
//! and go to `louver_ghost`: the operator's commands, the daemon, and the worker that the daemon starts.

use std::path::Path;

use louver_ghost::store::{Export, Import, Source, Store};
use louver_ghost::{Result, cache, daemon, learn, worker};

use crate::cli::ghost::{GhostCommand, Owner, Resctrl};
use crate::render::Draft;
use crate::verdict::{Verdict, good_if, show};

pub fn run(top: &Path, command: GhostCommand, json: bool) -> Result<Verdict> {
    let shelf = |vm: &str| Store::open(top)?.shelf(vm);
    match command {
        GhostCommand::Run {
            quiet,
            socket,
            command,
        } => std::process::exit(louver_proxy::run(socket, quiet, command).into()),
        GhostCommand::Enroll {
            vm,
            manifest,
            from,
            deb,
            quota,
        } => {
            let shelf = shelf(&vm)?;
            let source = if deb.is_empty() {
                Source::Directory(from)
            } else {
                Source::Packages(deb)
            };
            let group = shelf.enrol(&manifest, &source, quota)?;
            return Ok(show(&shelf.describe(&group), json, Verdict::Good));
        }
        GhostCommand::Withdraw { vm, group } => shelf(&vm)?.withdraw(&group)?,
        GhostCommand::Learn { sealed, command } => {
            let manifest = learn::learn(sealed.as_deref(), &command)?;
            return Ok(show(&Draft { manifest }, json, Verdict::Good));
        }
        GhostCommand::List => {
            let guests = if matches!(top.try_exists(), Ok(false)) {
                Vec::new()
            } else {
                Store::open(top)?.list()?
            };
            return Ok(show(&guests, json, Verdict::Good));
        }
        GhostCommand::Import {
            owner: Owner { vm, group, uid },
            from,
            backup,
            sealed,
            resend,
        } => {
            let restore = if resend {
                Import::Resend
            } else {
                Import::Restore { backup, sealed }
            };
            let imported =
                shelf(&vm)?.import(&group, uid, &from.map_or(restore, Import::Directory))?;
            return Ok(show(&imported, json, Verdict::Good));
        }
        GhostCommand::Export {
            owner: Owner { vm, group, uid },
            to,
            backup,
        } => {
            let export = to.map_or(
                Export::Backup(backup.unwrap_or_default()),
                Export::Directory,
            );
            shelf(&vm)?.export(&group, uid, &export)?;
        }
        GhostCommand::Daemon { clean_up: true, .. } => {
            let store = Store::open(top)?;
            let _only = store.be_the_only_daemon()?;
            cache::clean_up(&store)?;
        }
        GhostCommand::Daemon {
            socket,
            cache_ways: ways,
            cores,
            cgroups,
            resctrl: Resctrl { resctrl },
            ..
        } => {
            match daemon::run(
                Store::open(top)?,
                &socket,
                &cache::Settings {
                    resctrl,
                    ways,
                    cores,
                },
                cgroups,
            )? {}
        }
        GhostCommand::SelfTest(Resctrl { resctrl }) => {
            let result = cache::self_test(&Store::open(top)?, &resctrl)?;
            return Ok(show(&result, json, good_if(result.verdict == "isolated")));
        }
        GhostCommand::Worker => worker::attend()?,
    }
    Ok(Verdict::Good)
}
