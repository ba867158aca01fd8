//! Applies the limits that a group's owner has set: how many uses of its secrets a minute may have, and a command of the
//! host's, the *approver*, that must agree to each. A use is a launch on sealed files, or a request to an agent.
//!
//! The rate comes first, and counts refused approvals too, so that it also bounds how often the owner is asked.

use std::collections::{HashMap, VecDeque};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use louver_protocol::line::lock;
use rustix::process::{Pid, Signal, kill_process_group};

use super::tenant::Tenant;
use crate::Result;
use crate::error::{Doing, refuse};
use crate::orders::Usage;

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(10);
const MAX_MINUTES: u32 = 24 * 60;

#[derive(Default)]
struct History {
    /// The uses of the last minute, while there is a rate.
    recent: VecDeque<Instant>,
    /// Until when each approval lasts, by its approver.
    approved: HashMap<(Box<Path>, u32, Usage), Instant>,
    /// Held while the approver runs, so that the owner has one question at a time.
    asking: Arc<Mutex<()>>,
}

/// By group.
#[derive(Default)]
pub struct Permits(Mutex<HashMap<String, History>>);

/// A use that is within its rate, and waits for the approver.
pub struct Question {
    group: String,
    /// The approver, the user and the use.
    about: (Box<Path>, u32, Usage),
    deadline: Instant,
}

impl Permits {
    fn with<T>(&self, group: &str, work: impl FnOnce(&mut History) -> T) -> T {
        work(lock(&self.0).entry(group.into()).or_default())
    }

    fn is_approved(&self, question: &Question) -> bool {
        self.with(&question.group, |history| {
            history.approved.retain(|_, until| *until > Instant::now());
            history.approved.contains_key(&question.about)
        })
    }
}

impl Tenant {
    /// Counts a use, and never waits. It may be made at once unless there is a question.
    pub fn count_use(&self, group: &str, uid: u32, usage: &Usage) -> Result<Option<Question>> {
        let (limits, now) = (self.shelf.limits(group)?, Instant::now());
        if let Some(rate) = limits.rate {
            self.permits.with(group, |History { recent, .. }| {
                recent.drain(..recent.partition_point(|it| now - *it >= MINUTE));
                if recent.len() >= rate as usize {
                    refuse!("the host allows {group} {rate} uses a minute");
                }
                recent.push_back(now);
                Ok(())
            })?;
        }
        let question = limits.approver.map(|approver| Question {
            group: group.into(),
            about: (approver.into(), uid, usage.clone()),
            deadline: now + Duration::from_secs(limits.timeout.into()),
        });
        Ok(question.filter(|it| !self.permits.is_approved(it)))
    }

    /// Runs the approver, and returns for how many minutes it has agreed to more of the same.
    fn run_approver(
        &self,
        Question {
            group,
            about: (approver, uid, usage),
            deadline,
        }: &Question,
    ) -> Result<u32> {
        let variables = [
            ("PATH", "/usr/local/bin:/usr/bin:/bin"),
            ("LOUVER_VM", &self.shelf.vm),
            ("LOUVER_GROUP", group),
            ("LOUVER_UID", &uid.to_string()),
            ("LOUVER_ACTION", &usage.action),
            ("LOUVER_KEY", &usage.key),
        ];
        let mut command = Command::new(&**approver);
        command
            .env_clear()
            .envs(variables)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::piped());
        let mut child = command.spawn().doing("run the host's approver")?;
        let status = loop {
            match child.try_wait().doing("wait for the host's approver")? {
                Some(status) => break status,
                None if Instant::now() < *deadline => thread::sleep(MOMENT),
                None => {
                    let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
                    let _ = (child.kill(), child.wait());
                    refuse!("the host's approver has not answered in time");
                }
            }
        };
        if !status.success() {
            refuse!("the host's approver has refused");
        }
        // A child of its own may still have the pipe.
        let mut said = String::new();
        if let Some(output) = child
            .stdout
            .filter(|it| rustix::io::ioctl_fionbio(it, true).is_ok())
        {
            let _ = output.take(64).read_to_string(&mut said);
        }
        Ok(said.trim().parse().unwrap_or(0).min(MAX_MINUTES))
    }

    /// Returns by the question's deadline.
    pub fn ask_approver(&self, question: Question) -> Result<()> {
        let asking = self.permits.with(&question.group, |it| it.asking.clone());
        let _turn = loop {
            match asking.try_lock() {
                Ok(turn) => break turn,
                Err(_) if Instant::now() < question.deadline => thread::sleep(MOMENT),
                Err(_) => refuse!("the host's approver has not answered in time"),
            }
        };
        if !self.permits.is_approved(&question) {
            let until = self
                .run_approver(&question)
                .map(|minutes| Instant::now() + minutes * MINUTE)?;
            self.permits.with(&question.group, |it| {
                it.approved.insert(question.about, until)
            });
        }
        Ok(())
    }
}
