//! Sends random requests to the kernel module for a running VM, and checks the properties in `louver_fuzz::ioctls`.
//!
//! It runs on the lab's emulated host, as `fuzz-ioctls VM FIRST-SEED STEPS`. Each step has a seed of its own, which a
//! failure names, so that the step can be repeated.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};

use louver_fuzz::ioctls::{Subject, Tally};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [vm, first, steps] = &arguments[..] else {
        return Err("usage: fuzz-ioctls VM FIRST-SEED STEPS".into());
    };
    let subject = Subject::new(vm)?;
    let mut tally = Tally::default();
    for seed in (first.parse()?..).take(steps.parse()?) {
        let step = || subject.step(&mut fastrand::Rng::with_seed(seed), &mut tally);
        catch_unwind(AssertUnwindSafe(step))
            .map_err(|_| format!("seed {seed} broke a property"))?
            .map_err(|error| format!("seed {seed}: {error}"))?;
    }
    println!(
        "plans-taken={} plans-refused={} requests-served={} requests-refused={}",
        tally.plans_taken, tally.plans_refused, tally.requests_served, tally.requests_refused
    );
    Ok(())
}
