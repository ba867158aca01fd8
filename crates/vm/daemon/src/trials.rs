//! The daemon's part in the self-test (`louver-self-test`), which a host must pass before the daemon protects anything.
//!
//! A thread runs the test whenever the host has no verdict, as after new microcode or new modules. Until it has passed,
//! the module and each VM's `keeper` hold the guests that require protection.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use louver_service::journal::{Field, Priority, log};
use louver_vm::host;
use louver_vm::trial::Trial;

use crate::stand_down::is_stood_down;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Between attempts that give no verdict. It doubles each time.
const FIRST_DELAY: Duration = Duration::from_secs(5);
const LONGEST_DELAY: Duration = Duration::from_secs(3600);

fn tell(trial: &Trial) {
    let date: Field = ("date", &trial.date);
    match &trial.problem {
        None => log(Priority::Info, "self_test_passed", &[date]),
        Some(problem) => log(
            Priority::Error,
            "self_test_failed",
            &[date, ("reason", problem)],
        ),
    }
}

fn current_trial() -> Result<Option<Trial>, louver_self_test::Error> {
    // First, since the test's own look at the modules keeps them from being unloaded for a moment.
    let kept = Trial::kept();
    if kept.is_some() || !host::has_module() || is_stood_down() {
        return Ok(kept);
    }
    match louver_self_test::run_once() {
        // Each VM's keeper says what the host lacks.
        Err(louver_self_test::Error::Vm(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// Starts the thread. What it returns is disconnected once the first attempt is over.
pub fn start() -> io::Result<Receiver<()>> {
    let (first_attempt, is_over) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let (mut first_attempt, mut told, mut delay) = (Some(first_attempt), None, FIRST_DELAY);
        loop {
            let pause = match current_trial() {
                Ok(trial) => {
                    trial.iter().filter(|_| trial != told).for_each(tell);
                    (told, delay) = (trial, FIRST_DELAY);
                    LOOK_INTERVAL
                }
                Err(error) => {
                    log(
                        Priority::Error,
                        "self_test_not_run",
                        &[("reason", &error.to_string())],
                    );
                    let next = LONGEST_DELAY.min(2 * delay);
                    std::mem::replace(&mut delay, next)
                }
            };
            drop(first_attempt.take());
            thread::sleep(pause);
        }
    })?;
    Ok(is_over)
}
