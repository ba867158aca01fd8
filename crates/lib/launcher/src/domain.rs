//! A protected library's helper process, which the launcher starts before the program. It gives up its privileges,
//! confines itself to the library's files, and then forks for each process that connects with the password.
//!
//! Under the `process` back end the helper loads the library first, and each child is an *instance*: the copy of the
//! library that serves one caller. Under the others the library runs in the caller's process, and each child is its
//! *broker*, which makes its system calls on files so that the program holds none of those descriptors.

use std::os::fd::{AsFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use louver_crossing::say;
use louver_domain::{BeforeReply, Library, serve};
use louver_monitor::broker::{self, Original};
use louver_monitor::helper::Line;
use louver_monitor::opener::Opener;
use louver_sys::process::{fork, leave};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::sockopt::socket_peercred;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{self, DumpableBehavior};
use serde::{Deserialize, Serialize};

use crate::error::{Doing, refuse};
use crate::mounts::Barrier;
use crate::plan::Plan;
use crate::{Backend, Error, Result, mounts, rights};

/// What the launcher tells a helper. The descriptors are inherited, and given here by their numbers.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders<P> {
    pub plan: P,
    pub index: usize,
    pub listener: RawFd,
    /// It becomes readable when no caller can come any more.
    pub watch: RawFd,
    /// The descriptors of a `Barrier`, if the program's view of the library's data is a mirror.
    pub barrier: Option<[RawFd; 3]>,
}

enum Role {
    Host(Box<Library>),
    Broker(Opener, Original),
}

fn load(plan: &Plan, index: usize) -> Result<Role> {
    let own = &plan.libraries[index];
    if plan.libraries.len() > 1 {
        mounts::isolate(plan, Some(index), None, None)?;
    }
    let manifest = own.parsed()?;
    let mut reads = [own.reads.clone(), plan.zones_and_locales()].concat();
    // A driver finds its device there.
    reads.extend(
        own.data
            .iter()
            .any(|it| it == Path::new("/dev/vfio"))
            .then(|| "/sys".into()),
    );
    let role = if plan.backend == Backend::Process {
        Role::Host((Library::load(manifest, &own.file, c"process").map_err(Error::Refused)?).into())
    } else {
        reads.extend(plan.libraries.iter().map(|each| each.file.clone()));
        let opener = Opener::start().doing("start a helper")?;
        Role::Broker(
            opener,
            Original::hold(&own.file).doing(format_args!("read {:?}", own.file))?,
        )
    };
    if std::fs::read_dir("/proc/self/task")
        .doing("count its threads")?
        .count()
        > 1
    {
        refuse!("it has started a thread as it was loaded, which no guard would cover");
    }
    rights::drop_privileges(plan.library_user.as_ref())?;
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).doing("forbid core dumps")?;
    for path in &own.data {
        std::fs::read_dir(path).doing(format_args!("let the library read {path:?}"))?;
    }
    if own.data.is_empty() && plan.shared.is_empty() {
        rights::fence_in()?;
    } else {
        rights::confine(own.data.iter().chain(&plan.shared), &reads)?;
    }
    Ok(role)
}

/// Whether the peer's user may connect. The password decides who is served: this only keeps other users from making the
/// helper fork.
fn may_call(plan: &Plan, caller: &OwnedFd) -> bool {
    socket_peercred(caller).is_ok_and(|peer| {
        peer.uid == process::geteuid()
            || peer.uid.is_root()
            || plan.user.iter().any(|it| it.uid == peer.uid.as_raw())
    })
}

/// Forks for each caller, and returns its socket in the child. In the parent, it returns None when `until` is readable.
fn await_caller(
    plan: &Plan,
    listener: &OwnedFd,
    until: &impl AsFd,
    callers: &mut u64,
) -> Option<OwnedFd> {
    loop {
        let mut watched = [
            PollFd::new(listener, PollFlags::IN),
            PollFd::new(until, PollFlags::IN),
        ];
        retry_on_intr(|| poll(&mut watched, None)).ok()?;
        if watched[0].revents().is_empty() {
            return None;
        }
        let caller = accept_with(listener, SocketFlags::CLOEXEC).ok();
        if let Some(caller) = caller.filter(|caller| may_call(plan, caller)) {
            *callers += 1;
            if fork().unwrap_or(false) {
                return Some(caller);
            }
        }
    }
}

#[allow(unsafe_code)]
pub fn attend() -> Result<()> {
    let inherited = |orders: &Orders<Plan>| {
        Vec::from_iter(
            orders
                .barrier
                .into_iter()
                .flatten()
                .chain([orders.listener, orders.watch]),
        )
    };
    let (mut launcher, orders) = Line::accept(inherited).doing("hear from the launcher")?;
    let adopt = |number| {
        // SAFETY: the descriptor must be open, and have no other owner. The launcher has passed it down for this,
        // `Line::accept` has kept it open without owning it, and each number is adopted once.
        let file = unsafe { OwnedFd::from_raw_fd(number) };
        let _ = fcntl_setfd(&file, FdFlags::CLOEXEC);
        file
    };
    let (listener, watch) = (adopt(orders.listener), adopt(orders.watch));
    let barrier = orders
        .barrier
        .map(|numbers| Barrier(numbers.map(adopt).map(broker::moved_away)));
    let (plan, own) = (&orders.plan, &orders.plan.libraries[orders.index]);
    let loaded = load(plan, orders.index);
    launcher.say(&loaded);
    let Ok(role) = loaded else { leave() };
    // SAFETY: SIG_IGN installs no handler, so no code runs at the signal. The children then leave no zombies.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };

    let mut callers = 0;
    let caller = await_caller(plan, &listener, &launcher, &mut callers).or_else(|| {
        launcher.hear("the launcher").unwrap_or_else(|_| leave());
        await_caller(plan, &listener, &watch, &mut callers)
    });
    drop((listener, watch, launcher));
    match (caller.filter(|caller| own.address.admits(caller)), role) {
        (Some(caller), Role::Host(library)) => {
            let before_reply =
                barrier.map(|it| Box::new(move || it.pass_if_behind()) as BeforeReply);
            serve(Box::leak(library), caller, own.permits, before_reply)
        }
        (Some(caller), Role::Broker(opener, original)) => {
            let before_answer = Arc::new(move || barrier.iter().for_each(Barrier::pass_if_behind));
            _ = broker::serve(caller, Some(opener), &original, before_answer)
        }
        (None, _) if callers == 0 => {
            let (name, file) = (&own.name, &own.file);
            say(format_args!(
                "{name}: the program has made no call to {file:?}; any other copy is not protected"
            ));
        }
        (None, _) => {}
    }
    leave()
}
