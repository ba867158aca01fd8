//! The report of `louver vm self-test`, a *trial* of this host, and the place where it is kept.
//!
//! The crate `louver-self-test` makes a trial. Its verdict holds for one processor, microcode and build of the modules,
//! so each such combination has a file. A host whose trial has failed protects nothing.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::status::Mode;
use crate::{host, kernels};

const FORMAT: u32 = 1;
const VERSION: &str = env!("CARGO_PKG_VERSION");
const ON_DISK: &str = "/var/lib/louver/self-test";
/// Holds a trial until the next boot, if the disk is full or read-only.
const IN_MEMORY: &str = "/run/louver/self-test";

/// What a verdict holds for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub processor: Option<String>,
    /// Its family, model and stepping.
    pub signature: String,
    pub microcode: Option<String>,
    /// Whether this host is itself a VM.
    pub nested: bool,
    /// The GNU build ids of kvm_intel and of kvm.
    pub module_build: Option<String>,
    pub kvm_build: Option<String>,
}

/// How a guest of the self-test is protected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting {
    pub mode: Mode,
    /// With every later mitigation, or else with none.
    pub mitigated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checked {
    pub check: String,
    #[serde(flatten)]
    pub setting: Setting,
    /// None if it has passed.
    pub problem: Option<String>,
}

/// The TSC's ticks for an entry to the kernel and the return.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Costs {
    pub plain: u64,
    pub kpti: u64,
    pub gates: Option<u64>,
    pub trap: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timings {
    pub tsc_khz: u32,
    /// Whether the switches of CR3 have kept the TLB.
    pub pcid: bool,
    pub system_call: Costs,
    pub interrupt: Costs,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub format: u32,
    pub date: String,
    pub louver: String,
    pub host_kernel: String,
    #[serde(flatten)]
    pub platform: Platform,
    pub passed: bool,
    /// The first thing that went wrong.
    pub problem: Option<String>,
    /// Those that have run. In each setting, the first to fail is the last.
    pub checks: Vec<Checked>,
    /// Only for a host that has passed.
    pub timings: Option<Timings>,
}

impl Platform {
    fn now() -> Self {
        let cpuinfo = host::cpuinfo();
        let field = |name| host::field(&cpuinfo, name);
        let numbers = ["cpu family", "model", "stepping"].map(|name| field(name).unwrap_or("?"));
        Self {
            processor: field("model name").map(str::to_owned),
            signature: numbers.join("-"),
            microcode: field("microcode").map(str::to_owned),
            nested: host::is_nested(&cpuinfo),
            module_build: host::build_id("kvm_intel"),
            kvm_build: host::build_id("kvm"),
        }
    }

    fn file(&self, folder: &str, extension: &str) -> PathBuf {
        let key = serde_json::to_vec(&(FORMAT, self)).expect("it is plain data");
        Path::new(folder).join(format!(
            "{}.{extension}",
            &blake3::hash(&key).to_hex()[..16]
        ))
    }
}

/// Whether this host, as it is now, has passed. None if it has not been tried.
pub fn verdict() -> Option<bool> {
    Trial::kept().map(|trial| trial.passed)
}

/// Why the latest run in this boot has given no verdict, if it has not.
pub fn hindrance() -> Option<String> {
    let cause = fs::read_to_string(Platform::now().file(IN_MEMORY, "hindrance"));
    cause.ok().filter(|cause| !cause.is_empty())
}

/// An empty `cause` is none.
pub fn set_hindrance(cause: &str) -> io::Result<()> {
    fs::create_dir_all(IN_MEMORY)?;
    fs::write(Platform::now().file(IN_MEMORY, "hindrance"), cause)
}

/// A file for the runs on this platform that have begun and not ended.
pub fn unfinished_runs() -> PathBuf {
    Platform::now().file(ON_DISK, "begun")
}

impl Timings {
    /// Whether gates make both crossings slower, as they may where another hypervisor emulates VMFUNC.
    pub fn favour_trap_mode(&self) -> bool {
        let each = [self.system_call, self.interrupt];
        each.iter()
            .all(|it| it.gates.is_some_and(|gates| gates > it.trap))
    }
}

impl Trial {
    /// A trial of this host that has not passed yet.
    pub fn begin() -> Self {
        Self {
            format: FORMAT,
            date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            louver: VERSION.to_owned(),
            host_kernel: kernels::running(),
            platform: Platform::now(),
            passed: false,
            problem: None,
            checks: Vec::new(),
            timings: None,
        }
    }

    pub fn of_crashed_host() -> Self {
        Self {
            problem: Some("the host has gone down each time that it ran".to_owned()),
            ..Self::begin()
        }
    }

    /// Records that the latest check has failed, or else the timing.
    pub fn fail(&mut self, problem: String, is_timing: bool) {
        let whole = match self.checks.last_mut().filter(|_| !is_timing) {
            Some(Checked {
                check,
                setting,
                problem: own,
            }) => {
                let mode = setting.mode.into_str();
                format!("{} ({check}, {mode})", own.insert(problem))
            }
            None => problem,
        };
        self.problem.get_or_insert(whole);
    }

    pub fn finish(self) -> Self {
        Self {
            passed: self.problem.is_none() && self.timings.is_some(),
            ..self
        }
    }

    /// The latest trial of this host as it is now. A file that cannot be read counts as none, and so does a
    /// failure under another version of Louver, whose test may have been at fault.
    pub fn kept() -> Option<Self> {
        let platform = Platform::now();
        let read =
            |folder| serde_json::from_slice(&fs::read(platform.file(folder, "json")).ok()?).ok();
        let latest: Self = read(IN_MEMORY).or_else(|| read(ON_DISK))?;
        (latest.passed || latest.louver == VERSION).then_some(latest)
    }

    /// Makes this the host's verdict, for the module too.
    pub fn keep(&self) -> io::Result<()> {
        self.save()?;
        host::pass_on_verdict()
    }

    fn save(&self) -> io::Result<()> {
        let text = serde_json::to_vec_pretty(self)?;
        let write = |folder| {
            fs::create_dir_all(folder)?;
            louver_service::replace(&self.platform.file(folder, "json"), &text, 0o644)
        };
        if write(ON_DISK).is_err() {
            return write(IN_MEMORY);
        }
        match fs::remove_file(self.platform.file(IN_MEMORY, "json")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timings(gates: [Option<u64>; 2]) -> Timings {
        let [system_call, interrupt] = gates.map(|gates| Costs {
            plain: 100,
            kpti: 500,
            gates,
            trap: 3000,
        });
        Timings {
            tsc_khz: 1,
            pcid: true,
            system_call,
            interrupt,
        }
    }

    #[test]
    fn trap_mode_must_be_faster_for_both_crossings() {
        assert!(timings([Some(3001); 2]).favour_trap_mode());
        assert!(!timings([Some(3001), Some(2999)]).favour_trap_mode());
        assert!(!timings([None; 2]).favour_trap_mode());
    }

    #[test]
    fn passes_only_with_every_check_and_the_timings() {
        let mut trial = Trial::begin();
        assert!(!trial.clone().finish().passed);
        trial.timings = Some(timings([None; 2]));
        assert!(trial.clone().finish().passed);

        for problem in ["first", "second"] {
            trial.checks.push(Checked {
                check: "hidden".into(),
                setting: Setting {
                    mode: Mode::Trap,
                    mitigated: false,
                },
                problem: None,
            });
            trial.fail(problem.into(), false);
        }
        let trial = trial.finish();
        assert!(!trial.passed);
        assert_eq!(trial.problem.as_deref(), Some("first (hidden, trap)"));
        assert_eq!(trial.checks[1].problem.as_deref(), Some("second"));
    }

    #[test]
    fn each_part_of_a_platform_has_a_verdict_of_its_own() {
        let changes: [fn(&mut Platform); 5] = [
            |it| it.signature.push('1'),
            |it| it.microcode = Some("other".into()),
            |it| it.nested = !it.nested,
            |it| it.module_build = Some("other".into()),
            |it| it.kvm_build = Some("other".into()),
        ];
        for change in changes {
            let mut changed = Platform::now();
            change(&mut changed);
            assert_ne!(changed.file("/", "json"), Platform::now().file("/", "json"));
        }
    }
}
