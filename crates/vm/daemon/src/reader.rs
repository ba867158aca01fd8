//! A *reader* is the process that examines one guest's memory for the daemon. This file has both it (`louver reader`)
//! and the daemon's handle on it.
//!
//! Planning gates means parsing a hostile guest's page tables and code, which the daemon must not do as root. So the
//! reader enters a `sandbox` first. Its standard input is `/dev/louver`, already bound to that one VM. Its standard
//! output is a socket, on which it answers the daemon's questions, a line of JSON each.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::time::Duration;

use louver_discover::VmProcess;
use louver_service::helper::Helper;
use louver_vm::flaws::{Judged, Verdict};
use louver_vm::mitigate::Choice;
use louver_vm::protect::{Leave, Options, protect};
use louver_vm::status::{Mode, State, status};
use louver_vm::{Obstacle, Vm};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, sandbox};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_MESSAGE: u64 = 4096;

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Protect {
        mitigate: Choice,
        trust_guest_kpti: bool,
        is_known_unpatched: bool,
    },
    Check,
}

/// How to keep a guest's processes from running unprotected, should its policy require that.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Restraint {
    /// With protection on, the module tells for itself whether a process would. A loader may go on.
    Enforce,
    /// Only user space sees what is wrong.
    Hold,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Finding {
    pub state: State,
    pub mode: Option<Mode>,
    pub reason: Option<String>,
    pub was_refused: bool,
    pub restraint: Option<Restraint>,
    pub verdicts: Verdicts,
}

/// By the flaw's name, for each that the processor has.
pub type Verdicts = BTreeMap<String, Verdict>;

pub(crate) fn verdicts(flaws: Vec<Judged>) -> Verdicts {
    let present = flaws
        .into_iter()
        .filter(|it| it.verdict != Verdict::NotAffected);
    present.map(|it| (it.flaw, it.verdict)).collect()
}

type Answer = std::result::Result<Finding, String>;

fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    to.write_all(&line)
}

/// The two ends take turns, so nothing follows the line.
fn receive<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(from.take(MAX_MESSAGE)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn restraint(obstacle: Option<&Obstacle>) -> Option<Restraint> {
    match obstacle {
        Some(Obstacle::Cell) => None,
        Some(Obstacle::Nested(_) | Obstacle::LowSupervisorPage(_)) => Some(Restraint::Hold),
        _ => Some(Restraint::Enforce),
    }
}

fn answer(vm: &Vm, question: Question) -> louver_vm::Result<Finding> {
    let mut refusal = None;
    let status = match question {
        Question::Check => status(vm),
        Question::Protect {
            mitigate,
            trust_guest_kpti,
            is_known_unpatched,
        } => {
            let options = Options {
                mitigate,
                leave: Leave::Needless {
                    trust_guest_kpti,
                    is_known_unpatched,
                },
                ..Options::default()
            };
            protect(vm, &options).or_else(|error| {
                refusal = Some(error);
                status(vm)
            })
        }
    }?;
    let obstacle = match &refusal {
        Some(louver_vm::Error::Guest(obstacle)) => Some(obstacle),
        _ => status.obstacle.as_ref(),
    };
    let is_open = status.state != State::Held && (obstacle.is_some() || !status.state.is_safe());
    Ok(Finding {
        state: status.state,
        mode: status.mode,
        was_refused: refusal.is_some(),
        restraint: restraint(obstacle).filter(|_| is_open),
        reason: refusal.map(|error| error.to_string()).or(status.reason),
        verdicts: verdicts(status.flaws),
    })
}

/// The whole of `louver reader`. It ends with the daemon.
pub fn serve() -> Result<()> {
    let own = |fd: &dyn AsFd| {
        let copy = fd.as_fd().try_clone_to_owned();
        copy.map_err(Error::trying("reach the daemon"))
    };
    let socket = File::from(own(&io::stdout())?);
    let vm = Vm::adopt(VmProcess::default(), own(&io::stdin())?.into())?;
    // It would be called "exe".
    let _ = rustix::thread::set_name(c"louver-reader");
    sandbox::enter().map_err(Error::trying("give up privilege"))?;

    while let Ok(question) = receive(&socket) {
        let answer: Answer = answer(&vm, question).map_err(|error| error.to_string());
        if send(&socket, &answer).is_err() {
            break;
        }
    }
    Ok(())
}

pub(crate) struct Reader(Helper);

impl Reader {
    /// The binding must be the reader's alone, so that any hold of its ends with it.
    pub fn start(vm: Vm) -> io::Result<Self> {
        let binding = OwnedFd::from(vm.into_control());
        Helper::start("reader", binding.into(), Stdio::null(), PATIENCE).map(Self)
    }

    /// After an outer error, the reader is of no more use.
    pub fn ask(&self, question: &Question) -> io::Result<Answer> {
        send(&self.0.socket, question)?;
        receive(&self.0.socket)
    }
}
