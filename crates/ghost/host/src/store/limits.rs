//! `louver ghost limit`: the owner's say over a group's secrets, as it is stored. `daemon::permits` applies it, and reads
//! it at each use, so a change holds at once. It outlasts a new enrolment.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Shelf;
use crate::Result;
use crate::error::refuse;
use crate::files::{FORMAT, from_json, read_if_there, replace, to_json};

#[derive(Serialize, Deserialize)]
pub struct Limits {
    format: u32,
    /// The most uses in any minute, by all the VM's users together.
    pub rate: Option<u32>,
    pub approver: Option<PathBuf>,
    /// For how many seconds a use waits for the approver.
    pub timeout: u32,
}

impl Shelf {
    fn limits_path(&self, group: &str) -> PathBuf {
        self.group_path(group).join("limits.json")
    }

    pub fn limits(&self, group: &str) -> Result<Limits> {
        let (path, none) = (
            self.limits_path(group),
            Limits {
                format: FORMAT,
                rate: None,
                approver: None,
                timeout: 30,
            },
        );
        read_if_there(&path)?.map_or(Ok(none), |bytes| from_json(&path, &bytes))
    }

    pub fn change_limits(&self, group: &str, change: impl FnOnce(&mut Limits)) -> Result<Limits> {
        let (_enrolment, _lock) = (self.enrolment(group)?, self.store.lock()?);
        let mut limits = self.limits(group)?;
        let before = to_json(&limits)?;
        change(&mut limits);
        if to_json(&limits)? == before {
            return Ok(limits);
        }
        let is_program = |it: &&PathBuf| {
            it.is_file() && rustix::fs::access(*it, rustix::fs::Access::EXEC_OK).is_ok()
        };
        if let Some(path) = limits
            .approver
            .as_ref()
            .filter(|it| !(it.is_absolute() && is_program(it)))
        {
            refuse!(
                "an approver is the whole path of a program, and {path:?} is relative, missing or not executable"
            );
        }
        replace(&self.limits_path(group), &to_json(&limits)?)?;
        self.audit(
            "limited",
            &[
                ("group", &group),
                (
                    "rate",
                    &limits.rate.map_or(String::new(), |it| it.to_string()),
                ),
                ("approver", &limits.approver.clone().unwrap_or_default()),
                ("timeout", &limits.timeout),
            ],
        )?;
        Ok(limits)
    }
}
