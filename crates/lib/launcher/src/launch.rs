//! `louver lib run`, from start to end. It makes the plan, starts a helper for each library and any monitor, hides the
//! libraries and their data from this process, gives up its privileges, and then becomes the program.
//!
//! The order matters: all that needs the launcher's privileges or the real files comes first, and the program starts
//! only once each helper has said that it is ready.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use louver_crossing::say;
use louver_monitor::helper::Line;
use rustix::fs::inotify::{self, CreateFlags};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::domain::Orders;
use crate::error::Doing;
use crate::mounts::Mirrors;
use crate::plan::{Options, Plan};
use crate::{Backend, Error, Result, briefing, capabilities, locate, mounts, rights};

fn start_domain(
    plan: &Plan,
    index: usize,
    listener: OwnedFd,
    watch: &OwnedFd,
    mirrors: Option<&Mirrors>,
) -> std::io::Result<Line> {
    let watch = watch.try_clone()?;
    let has_data = !plan.libraries[index].data.is_empty();
    let barrier = mirrors
        .filter(|_| has_data)
        .map(Mirrors::barrier)
        .transpose()?;
    for inherited in barrier
        .iter()
        .flat_map(|it| &it.0)
        .chain([&listener, &watch])
    {
        fcntl_setfd(inherited, FdFlags::empty())?;
    }
    let orders = Orders {
        plan,
        index,
        listener: listener.as_raw_fd(),
        watch: watch.as_raw_fd(),
        barrier: barrier
            .as_ref()
            .map(|it| it.0.each_ref().map(AsRawFd::as_raw_fd)),
    };
    let library = &plan.libraries[index];
    Line::start(&["domain", &library.name], &orders, |command| {
        _ = command.envs(library.environment())
    })
}

/// Returns only if the program could not be started.
pub fn run(options: &Options, program: &OsString, arguments: &[OsString]) -> Result<Infallible> {
    let kept = capabilities::named(&options.capabilities)?;
    let plan = Plan::new(options)?;
    // This gets an event when the program's last process has gone, which tells the helpers to end.
    let watch = inotify::init(CreateFlags::CLOEXEC).doing("make an inotify instance")?;
    let needs_mirrors = !plan.has_fuse && plan.libraries.iter().any(|it| !it.data.is_empty());
    let mirrors = needs_mirrors
        .then(Mirrors::new)
        .transpose()
        .doing("make an inotify instance")?;
    // All the sockets listen before any helper starts, since one library may call another as it is loaded.
    let listeners = plan
        .libraries
        .iter()
        .map(|library| library.address.listen().doing("open a socket"));
    let mut domains = Vec::new();
    for (index, listener) in listeners
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .enumerate()
    {
        domains.push(
            start_domain(&plan, index, listener, &watch, mirrors.as_ref())
                .doing("start a domain")?,
        );
    }
    let monitor = (plan.backend == Backend::Pku)
        .then(|| louver_pku::start_monitor(&briefing::of(&plan)))
        .transpose()
        .map_err(Error::Refused)?;

    // /dev/kvm is opened while the launcher still has its privileges.
    let kvm = (plan
        .backend
        .is_cell()
        .then(|| louver_cell::support::open_kvm(plan.backend))
        .transpose())
    .map_err(|why| Error::Unsupported(plan.backend, why))?;

    mounts::isolate(&plan, None, Some(&watch), mirrors)?;
    (domains.iter_mut().zip(&plan.libraries))
        .try_for_each(|(line, library)| line.hear(&library.name))
        .map_err(Error::Refused)?;
    match plan.user.as_ref() {
        Some(user) if !kept.is_empty() => capabilities::keep_as(user, kept)?,
        user => rights::drop_privileges(user)?,
    }
    rights::fence_in()?;
    if plan.user.is_some() {
        rights::forbid_typing()?;
    }
    locate::open(&plan.runtime).doing(format_args!("let the program read {:?}", plan.runtime))?;
    monitor
        .map(louver_pku::submit)
        .transpose()
        .map_err(Error::Refused)?;

    let mut environment = plan.environment.clone();
    if let Some(user) = &plan.user {
        let own = [
            ("HOME", user.home.as_os_str()),
            ("USER", user.name.as_ref()),
            ("LOGNAME", user.name.as_ref()),
        ];
        environment.retain(|(name, _)| own.iter().all(|(replaced, _)| name != replaced));
        environment.extend(own.map(|(name, value)| (name.into(), value.into())));
    }
    for (line, library) in domains.iter_mut().zip(&plan.libraries) {
        line.agree();
        if !options.is_quiet || library.promise.is_surprising {
            say(format_args!("{}", library.promise.line));
        }
    }
    let failure = match kvm {
        Some(kvm) => {
            let texts = environment
                .into_iter()
                .map(|(name, value)| [name, value].join("=".as_ref()));
            louver_cell::handover::enter(
                &briefing::of(&plan),
                &kvm,
                program,
                arguments,
                texts.collect(),
            )
        }
        None => Err(Command::new(program)
            .args(arguments)
            .envs(environment)
            .exec()),
    };
    failure.doing(format_args!("run {program:?}"))
}
