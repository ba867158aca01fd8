//! The process that holds the self-test's guests. It runs every check in each setting, and tells its parent (`lib.rs`)
//! of each on standard output, a line of JSON at a time.
//!
//! A guest that hangs keeps its vCPU busy, so each check has a limit of processor time, at which the kernel ends this
//! process. A limit of real time would fail a host for being busy.

use std::io::{self, Write};

use louver_vm::host;
use louver_vm::status::Mode;
use louver_vm::trial::{Checked, Setting, Timings};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::checks::{CHECKS, Subject, applies};
use crate::machine::Features;
use crate::stop::{Outcome, Stop};
use crate::timing;

pub const SECONDS_FOR_A_CHECK: u64 = 10;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A check has begun. It has passed if another message follows, other than the next two.
    Begun(Checked),
    Failed(String),
    Unable(String),
    /// The checks are over.
    Timing,
    Timed(Timings),
    Done,
}

fn tell(message: &Message) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(message)?)
}

/// Tells of the next piece of work, and gives it its processor time.
fn begin(work: &Message) -> io::Result<()> {
    let used = clock_gettime(ClockId::ProcessCPUTime).tv_sec.unsigned_abs();
    let limit = Rlimit {
        current: Some(used + 1 + SECONDS_FOR_A_CHECK),
        ..getrlimit(Resource::Cpu)
    };
    setrlimit(Resource::Cpu, limit)?;
    tell(work)
}

fn check_in(setting: Setting, features: &Features) -> Outcome<()> {
    let mut subject = None;
    for (name, check) in CHECKS
        .iter()
        .filter(|(name, _)| applies(name, setting, features))
    {
        begin(&Message::Begun(Checked {
            check: (*name).to_owned(),
            setting,
            problem: None,
        }))?;
        match &mut subject {
            Some(subject) => check(subject)?,
            None => check(subject.insert(Subject::boot(setting, features)?))?,
        }
    }
    Ok(())
}

fn check_and_time() -> Outcome<()> {
    let (has_gates, features) = (host::has_all_it_needs()?, Features::offered()?);
    let modes = [
        Some(Mode::Trap),
        has_gates.then_some(Mode::Gates),
        Some(Mode::None),
    ];
    let mut has_passed = true;
    for mode in modes.into_iter().flatten() {
        for mitigated in [false, true] {
            match check_in(Setting { mode, mitigated }, &features) {
                Err(Stop::Failed(problem)) => {
                    has_passed = false;
                    tell(&Message::Failed(problem))?;
                }
                outcome => outcome?,
            }
        }
    }
    if has_passed {
        begin(&Message::Timing)?;
        tell(&Message::Timed(timing::time(&features, has_gates)?))?;
    }
    Ok(())
}

/// The whole of the hidden command that `louver_discover::SELF_TEST` names.
pub fn serve() -> io::Result<()> {
    // It would be called "exe", and leave a core at its limit.
    rustix::thread::set_name(c"louver-test")?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    match check_and_time() {
        Err(Stop::Unable(cause)) => return tell(&Message::Unable(cause)),
        Err(Stop::Failed(problem)) => tell(&Message::Failed(problem))?,
        Ok(()) => {}
    }
    tell(&Message::Done)
}
