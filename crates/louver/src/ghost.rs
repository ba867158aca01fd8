//! Runs the commands of `louver ghost`. `run`, `serve` and `install` are for a guest, and go to `louver_proxy`. The others are for the host,
//! and go to `louver_ghost`: the operator's commands, the daemon, and the worker that the daemon starts.

use std::path::Path;

use louver_ghost::store::{Change, Export, Import, Source, Store};
use louver_ghost::{Result, cache, daemon, learn, worker};

use crate::cli::ghost::{GhostCommand, Owner, Resctrl};
use crate::render::{Draft, Render};
use crate::verdict::{Verdict, good_if, show};

pub fn run(top: &Path, command: GhostCommand, json: bool) -> Result<Verdict> {
    let shelf = |vm: &str| Store::open(top)?.shelf(vm);
    match command {
        GhostCommand::Run {
            quiet,
            socket,
            command,
        } => std::process::exit(louver_proxy::run(socket, quiet, command).into()),
        GhostCommand::Serve {
            quiet,
            socket,
            listen,
            command,
        } => std::process::exit(
            louver_proxy::serve(socket, quiet, listen.as_deref(), command).into(),
        ),
        GhostCommand::Install {
            agent,
            socket,
            system,
            group,
        } => {
            let wanted = louver_proxy::Installation {
                agent,
                socket,
                is_system: system,
                group,
            };
            std::process::exit(louver_proxy::install(&wanted).into())
        }
        GhostCommand::Files {
            owner: Owner { vm, group, uid },
            add,
            replace,
            remove,
        } => {
            let changes = [
                (Change::Add, add),
                (Change::Replace, replace),
                (Change::Remove, remove),
            ];
            return Ok(
                match changes
                    .iter()
                    .find_map(|(change, path)| Some((*change, path.as_deref()?)))
                {
                    Some(change) => show(
                        &shelf(&vm)?.change_file(&group, uid, change, std::io::stdin())?,
                        json,
                        Verdict::Good,
                    ),
                    None => show(&shelf(&vm)?.sealed_files(&group, uid)?, json, Verdict::Good),
                },
            );
        }
        GhostCommand::Upkeep {
            owner: Owner { vm, group, uid },
            command,
        } => {
            let shelf = shelf(&vm)?;
            let outcome = louver_proxy::run_on(command, |proxy| {
                daemon::upkeep::attend(shelf, &group, uid, proxy)
            });
            let (status, imported) =
                outcome.map_err(|error| louver_ghost::Error::Refused(error.to_string()))?;
            // Standard output is the program's.
            let _ = imported
                .flatten()
                .map(|it| it.render(&mut std::io::stderr()));
            std::process::exit(status.into())
        }
        GhostCommand::Limit {
            vm,
            group,
            rate,
            no_rate,
            approver,
            no_approver,
            timeout,
        } => {
            let limits = shelf(&vm)?.change_limits(&group, |limits| {
                limits.rate = rate.or(limits.rate).filter(|_| !no_rate);
                limits.approver = approver.or(limits.approver.take()).filter(|_| !no_approver);
                limits.timeout = timeout.unwrap_or(limits.timeout);
            })?;
            return Ok(show(&limits, json, Verdict::Good));
        }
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
