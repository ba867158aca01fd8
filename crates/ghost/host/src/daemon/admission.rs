//! Decides whether a proxy's command may run as a ghost, and hands it to a worker.
//!
//! This runs in the daemon, as root, on a thread for each connection, and all of its input is the guest's. It checks
//! the proxy's hello, and matches the command against the program's manifest. For a command on sealed files, the guest
//! must also show its copy of the user's sealed file, which proves who the user is (`store::safe`). The proxy's socket
//! then passes to the worker. Launches and refusals alike go to the audit log.

use std::ffi::OsStr;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use louver_protocol::line::{Line, lock, read_frame};
use louver_protocol::wire::*;
use louver_sys::passing;
use rustix::net::sockopt::socket_peercred;

use super::announcement::{Partition, announcement};
use super::environment::{self, Variables};
use super::keeper::{Keeper, Visit};
use super::quota::Account;
use super::reports;
use super::tenant::{Group, Tenant};
use crate::conversation::{check_hello, check_reply, entries};
use crate::error::{Doing, refuse};
use crate::layout::Layout;
use crate::manifest::{Allowed, quoted};
use crate::orders::{Start, TO_DAEMON, Usage, bytes_of};
use crate::store::safe::{Credentials, Proof, Safe, header_of};
use crate::{Error, PAGES_IN_MIB, Result};

/// The timeout for each read and write of a proxy that has not been admitted.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_LOGGED: usize = 8 << 10;
/// How long a VM may start no ghost in a divided cache after one was evicted from its class. So a guest that stalls on
/// purpose holds the others up only now and then.
const BAN: Duration = Duration::from_secs(120);

fn set_patience(proxy: &Line, patience: Option<Duration>) -> Result<()> {
    proxy.set_patience(patience).doing("set a deadline")
}

pub fn be_impatient(proxy: &Line) -> Result<()> {
    set_patience(proxy, Some(PATIENCE))
}

/// All that a proxy says before it is asked anything.
pub struct Caller {
    pub hello: Hello,
    pub variables: Variables,
    credentials: Credentials,
}

pub fn hear_hello(proxy: &Line) -> Result<Caller> {
    let mut first = [0];
    let (count, descriptors) = passing::receive(proxy, &mut first).doing("understand the proxy")?;
    match read_frame(first[..count].chain(proxy), LIMITS)
        .doing("understand the proxy")?
        .0
    {
        GREETING => {}
        (magic, version) if magic == GREETING.0 => refuse!(
            "the proxy speaks version {version}, and the host {}; copy the host's louver-proxy into this guest",
            GREETING.1
        ),
        _ => refuse!("this is not a proxy of Louver's"),
    }
    let (hello, environment): (Hello, _) = proxy.receive().doing("understand the proxy")?;
    check_hello(&hello).map_err(|lie| Error::Refused(lie.into()))?;
    let mut variables = environment::parse(&environment);
    let credentials = Credentials {
        codes: variables
            .remove(CLAIM_VARIABLE.as_bytes())
            .unwrap_or_default(),
        is_local_user: !descriptors.is_empty()
            && socket_peercred(proxy).is_ok_and(|peer| peer.uid.as_raw() == hello.user.uid),
    };
    Ok(Caller {
        hello,
        variables,
        credentials,
    })
}

fn ask(proxy: &Line, request: &Request) -> Result<(Reply, Vec<u8>)> {
    proxy
        .send(&FromHost::Request(request.clone()))
        .doing("reach the proxy")?;
    let (FromGuest::Reply(reply), payload) = proxy.receive().doing("understand the proxy")? else {
        refuse!("the guest has lied: an answer of the wrong kind");
    };
    match check_reply(request, reply, &payload) {
        Ok(reply) => Ok((reply, payload)),
        Err(lie) => refuse!("the guest has lied: {lie}"),
    }
}

fn ask_proof(proxy: &Line, path: &Path) -> Result<Proof> {
    match ask(proxy, &Request::Digest(bytes_of(path)))? {
        (Reply::Digest(digest), head) => Ok(Some((digest.into(), head))),
        (Reply::Failed(errno), _) if errno != libc::ENOENT => refuse!(
            "cannot read {path:?}: {}",
            std::io::Error::from_raw_os_error(errno)
        ),
        _ => Ok(None),
    }
}

/// Whether the guest has anything in its own directory of that name, or may have.
fn has_own_files(proxy: &Line, directory: &Path) -> Result<bool> {
    let (reply, listing) = ask(proxy, &Request::List(bytes_of(directory)))?;
    let is_file =
        |(kind, name): &(u8, &[u8])| !matches!(*name, b"." | b"..") && *kind != libc::DT_SOCK;
    Ok(match reply {
        Reply::Failed(errno) => errno != libc::ENOENT,
        _ => entries(&listing).unwrap_or_default().iter().any(is_file),
    })
}

/// Has the guest show its copy of the sealed file, and refuses one that the host does not accept. It asks again if
/// another launch has replaced the guest's copy meanwhile.
fn demand_proof(
    proxy: &Line,
    safe: &Safe,
    path: &Path,
    credentials: &Credentials,
) -> Result<Proof> {
    loop {
        let (before, proof, after) = (safe.record()?, ask_proof(proxy, path)?, safe.record()?);
        if after.accepts(&proof, credentials) {
            return Ok(proof);
        }
        if before == after {
            refuse!("the sealed file {path:?} {}", safe.complaint(&proof));
        }
    }
}

/// Launches share a worker only if each has shown the same user's sealed file. One that listens gets a new worker, so
/// that it takes the place of any earlier one, whose proxy may have gone unnoticed.
fn shared_worker(
    tenant: &Arc<Tenant>,
    vm: Option<i32>,
    group: &Arc<Group>,
    Hello { user, listens, .. }: &Hello,
    safe: Safe,
    proxy: &Line,
) -> Result<Visit> {
    let slot = tenant.slot(&safe.group, user.uid);
    let mut slot = lock(&slot);
    // Any other gives way when it is idle, since the new one waits for its safe.
    let fitting = slot
        .upgrade()
        .filter(|keeper| Arc::ptr_eq(&keeper.group, group) && keeper.user == *user && !listens);
    let mut visit = match fitting.and_then(Keeper::visit) {
        Some(visit) => visit,
        None => Keeper::start(tenant, vm, group.clone(), user.clone(), Some(safe), proxy)?,
    };
    *slot = Arc::downgrade(&visit.keeper);
    listens.then(|| visit.begin_serving());
    Ok(visit)
}

fn program_of(hello: &Hello) -> String {
    String::from_utf8_lossy(
        hello.command[0]
            .rsplit(|byte| *byte == b'/')
            .next()
            .unwrap_or_default(),
    )
    .into()
}

fn admit<'a>(
    tenant: &'a Arc<Tenant>,
    vm: Option<i32>,
    proxy: &Line,
    Caller {
        mut hello,
        variables,
        credentials,
    }: Caller,
    shown: &[String],
) -> Result<(Visit, Account<'a>, Line)> {
    let program = &program_of(&hello);
    let (group, user) = (tenant.group_of(program)?, &hello.user.clone());
    let manifest = &group.manifest;
    let layout = Layout {
        tree: &group.enrolment.tree,
        sealed: manifest.sealed_under(&user.home),
    };
    let Allowed {
        use_index,
        command,
        descriptors,
    } = manifest.allow(
        &layout,
        OsStr::from_bytes(&hello.directory).as_ref(),
        program,
        &hello.command[1..],
    )?;
    let (rules, mut is_guest_behind) = (manifest.use_at(use_index), false);
    match (&rules.serves, hello.listens) {
        (Some(_), false) => {
            refuse!("{program} listens; start it by `louver ghost install` or `louver ghost serve`")
        }
        (None, true) => refuse!(
            "the manifest of {} does not let {program} listen",
            manifest.name()
        ),
        (Some(_), true) => {
            hello.directory = layout.sealed.as_deref().map(bytes_of).unwrap_or_default()
        }
        (None, false) => {}
    }
    let launch = environment::Launch {
        hello: &hello,
        manifest,
        rules,
        layout: &layout,
        names_in_code: group.names_in_code.as_ref(),
    };
    let surroundings = launch.surroundings(&variables)?;
    let sealed = layout.sealed.as_ref().filter(|_| rules.sealed);
    let has_own_files = sealed.map_or(Ok(false), |top| has_own_files(proxy, top))?;
    tenant
        .quota
        .set_limit(tenant.shelf.quota_mib()? * PAGES_IN_MIB);

    let cache = Partition::of(&tenant.cache, &manifest.cache, vm)?;

    if cache.is_divided() && lock(&tenant.evicted).is_some_and(|when| when.elapsed() < BAN) {
        refuse!("a ghost of this VM has kept others out of the cache; try again in two minutes");
    }
    if rules.sealed && hello.command.join(&0).len() > MAX_LOGGED {
        refuse!("a command on sealed files has at most 8 KiB, so that the audit log has all of it");
    }

    let visit = if rules.sealed {
        let safe = tenant.shelf.safe(manifest.name(), user.uid);
        let was = safe.record()?;
        let proof = demand_proof(
            proxy,
            &safe,
            &manifest.sealed_file_under(&user.home),
            &credentials,
        )?;
        if !hello.listens {
            let usage = Usage {
                action: "run".into(),
                key: program.clone(),
            };
            let question = tenant.count_use(manifest.name(), user.uid, &usage)?;
            question.map_or(Ok(()), |it| tenant.ask_approver(it))?;
        }
        let visit = shared_worker(tenant, vm, &group, &hello, safe, proxy)?;
        for safe in visit.keeper.safe.iter().map(lock) {
            // An import may have come while this launch waited for its worker, and have made a claim necessary.
            let now = safe.record()?;
            if now.claim.is_some() && now.claim != was.claim && !now.accepts(&proof, &credentials) {
                refuse!("the sealed files have been imported anew as this launch began");
            }
            proof
                .iter()
                .try_for_each(|(digest, _)| safe.confirm(*digest))?;
            let theirs = header_of(&proof);
            is_guest_behind =
                theirs.is_none() || theirs != safe.header() || safe.record()?.accepts_any;
        }
        visit
    } else {
        Keeper::start(tenant, vm, group.clone(), user.clone(), None, proxy)?
    };
    let account = tenant.quota.open(Arc::downgrade(&visit.keeper), true);
    let directory = String::from_utf8_lossy(&hello.directory).into_owned();
    let fields = [
        ("launch", &account.id as _),
        ("uid", &user.uid as _),
        ("sealed", &rules.sealed as _),
        ("directory", &directory as _),
        ("command", &shown as _),
    ];
    tenant.shelf.audit("launch", &fields)?;

    proxy
        .send(&FromHost::Started(announcement(
            program,
            rules,
            &layout,
            has_own_files,
            &cache,
        )))
        .doing("reach the proxy")?;
    hello.command = command;
    let start = Start {
        id: account.id,
        hello,
        use_index,
        descriptors,
        is_guest_behind,
        needs_seat: cache.is_divided(),
        surroundings,
    };
    hand_over(tenant, &visit, proxy, start).map(|line| (visit, account, line))
}

/// Gives the proxy to the worker, and returns the launch's line.
pub fn hand_over(tenant: &Tenant, visit: &Visit, proxy: &Line, start: Start) -> Result<Line> {
    set_patience(proxy, None)?;
    let ((ours, theirs), swap) = (
        UnixStream::pair().doing("make a socket")?,
        tenant.shelf.store.swap_file()?,
    );
    visit
        .keeper
        .launch(start, [proxy.as_fd(), theirs.as_fd(), swap.as_fd()])?;
    Ok(Line::new(ours, TO_DAEMON))
}

/// What is logged of a command: its first 8,192 characters, without what may be a secret. Of a program that no manifest
/// describes, that is only its name.
fn shown(tenant: &Tenant, hello: &Hello) -> Vec<String> {
    let (program, mut room) = (program_of(hello), MAX_LOGGED + 1);
    let arguments = tenant
        .group_of(&program)
        .map(|group| group.manifest.redact(&program, &hello.command[1..]));
    let words = [String::from_utf8_lossy(&hello.command[0]).into()]
        .into_iter()
        .chain(arguments.unwrap_or_default());
    Vec::from_iter(words.map_while(|word: String| {
        let kept = String::from_iter(word.chars().take(room.checked_sub(1)?));
        room -= kept.chars().count() + 1;
        Some(kept)
    }))
}

/// A refusal quotes the word that it is about, which the log may not show.
fn redact_reason(reason: &str, command: &[Bytes], shown: &[String]) -> String {
    let differs =
        |(index, word): &(usize, &Bytes)| shown.get(*index).is_none_or(|it| it.as_bytes() != *word);
    let is_quoted = |word: &Bytes| {
        (0..word.len().clamp(1, 64)).any(|start| {
            word.get(start..)
                .is_some_and(|end| reason.contains(&quoted(end)))
        })
    };
    match command
        .iter()
        .enumerate()
        .skip(1)
        .filter(differs)
        .any(|(_, word)| is_quoted(word))
    {
        true => "the manifest refuses an argument that may hold a secret".into(),
        false => reason.into(),
    }
}

pub fn attend(tenant: &Arc<Tenant>, vm: Option<i32>, proxy: Line, caller: Result<Caller>) {
    let hello = caller.as_ref().map(|it| it.hello.clone()).ok();
    let command = hello
        .as_ref()
        .map(|it| shown(tenant, it))
        .unwrap_or_default();
    match caller.and_then(|caller| admit(tenant, vm, &proxy, caller, &command)) {
        Ok((visit, account, line)) => {
            drop(proxy);
            reports::serve(tenant, visit, &account, &line, true);
        }
        Err(error) => {
            let (reason, uid) = (
                error.to_string(),
                hello.as_ref().map_or(-1, |it| i64::from(it.user.uid)),
            );
            let logged = redact_reason(&reason, &hello.unwrap_or_default().command, &command);
            let _ = tenant.shelf.audit(
                "refused",
                &[("uid", &uid), ("command", &command), ("reason", &logged)],
            );
            let _ = proxy.send(&FromHost::Refused(reason));
        }
    }
}
