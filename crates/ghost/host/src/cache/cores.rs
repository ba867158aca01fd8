//! Parses the daemon's `--cores`, and pins threads to whole physical cores.
//!
//! Cache allocation divides only the last level. A core's own caches stay shared with whatever else runs on it or on
//! its sibling threads, so each class of ghosts needs a whole core to itself.

use std::fs;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Result;
use crate::error::{Doing, refuse};

/// The logical processors of one physical core.
pub type Core = Vec<usize>;

/// Parses a list of processors as Linux writes it: `0,4-7`.
fn parse(list: &str) -> Option<Vec<usize>> {
    let mut processors = Vec::new();
    for item in list.trim().split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = first.parse::<usize>().ok()?
            ..=last
                .parse::<usize>()
                .ok()
                .filter(|it| *it < CpuSet::MAX_CPU)?;
        processors.extend(Some(range).filter(|it| !it.is_empty())?);
    }
    Some(processors)
}

fn group(processors: &[usize], siblings_of: impl Fn(usize) -> Option<Core>) -> Result<Vec<Core>> {
    let mut cores = Vec::new();
    for processor in processors {
        let Some(core) = siblings_of(*processor) else {
            refuse!("--cores: the host has no processor {processor}")
        };
        if let Some(sibling) = core.iter().find(|it| !processors.contains(it)) {
            refuse!(
                "--cores: processor {processor} shares its core with {sibling}, which must be listed too"
            );
        }
        if !cores.contains(&core) {
            cores.push(core);
        }
    }
    Ok(cores)
}

pub fn whole(list: &str) -> Result<Vec<Core>> {
    let Some(processors) = parse(list) else {
        refuse!("--cores takes a list of processors, such as 2-3,6-7")
    };
    let cores = group(&processors, |it| {
        parse(
            &fs::read_to_string(format!(
                "/sys/devices/system/cpu/cpu{it}/topology/thread_siblings_list"
            ))
            .ok()?,
        )
    })?;
    if let Some(core) = cores.iter().find(|it| !is_within_reach(it)) {
        refuse!(
            "--cores: processor {} is outside the daemon's cpuset",
            core[0]
        );
    }
    Ok(cores)
}

pub fn threads_of(process: i32) -> Vec<i32> {
    crate::files::names(format!("/proc/{process}/task").as_ref())
        .iter()
        .filter_map(|it| it.parse().ok())
        .collect()
}

/// Confines a thread to a core. A thread that has ended meanwhile is no error.
pub fn pin(thread: i32, core: &Core) -> Result<()> {
    let mut set = CpuSet::new();
    core.iter().for_each(|it| set.set(*it));
    match sched_setaffinity(Pid::from_raw(thread), &set) {
        Err(rustix::io::Errno::SRCH) => Ok(()),
        pinned => pinned.doing("give a program its core"),
    }
}

/// Whether the daemon's cpuset, which its ghosts inherit, has any of the core.
pub fn is_within_reach(core: &Core) -> bool {
    std::thread::scope(|scope| scope.spawn(|| pin(0, core).is_ok()).join()).unwrap_or(false)
}

pub fn may_run_on(process: i32, cores: &[Core]) -> bool {
    let mut sets = threads_of(process)
        .into_iter()
        .filter_map(|it| sched_getaffinity(Pid::from_raw(it)).ok());
    sets.any(|set| cores.iter().flatten().any(|it| set.is_set(*it)))
}

#[test]
fn half_a_core_is_refused() {
    let cores = |list| {
        group(&parse(list).unwrap(), |it| {
            (it < 8).then(|| vec![it % 4, it % 4 + 4])
        })
        .map_err(|it| it.to_string())
    };
    assert_eq!(cores("2-3,6-7").unwrap(), [[2, 6], [3, 7]]);
    assert!(
        cores("2-3,6")
            .unwrap_err()
            .contains("shares its core with 7")
    );
    assert!(cores("9").unwrap_err().contains("no processor 9"));
    assert_eq!(
        ["", "3-2", "1-99999999", "a"].map(parse),
        [None, None, None, None]
    );
}
