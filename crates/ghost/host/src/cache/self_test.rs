//! `louver ghost self-test`: measures whether this processor's cache classes keep programs apart.
//!
//! One core times its reads of a buffer after another core has swept the cache. It does so with both in one class, and
//! then with the sweeper in a class of its own, where the slowdown should all but vanish.

use std::hint::black_box;
use std::path::Path;
use std::time::Instant;
use std::{fs, thread};

use rand::seq::SliceRandom;
use serde::Serialize;

use super::resctrl::{self, Resctrl};
use super::{cores, last_level, sweep};
use crate::error::{Doing, refuse};
use crate::store::Store;
use crate::{Error, Result};

const ROUNDS: usize = 21;
const WAYS: u32 = 4;
const WORDS_IN_LINE: usize = 16;

/// Each is an observer's time after another core has swept the cache, over its time after none has.
#[derive(Serialize)]
pub struct SelfTest {
    pub shared: f64,
    pub divided: f64,
    /// "isolated", "leaks", or "inconclusive" if even the shared cache shows nothing.
    pub verdict: &'static str,
}

/// Each line holds the place of the next, in an order that no prefetcher follows.
fn chain(bytes: usize) -> Vec<u32> {
    let mut words = vec![0; bytes / 4];
    let mut order = Vec::from_iter((0..words.len()).step_by(WORDS_IN_LINE));
    order.shuffle(&mut rand::rng());
    order
        .iter()
        .zip(order.iter().cycle().skip(1))
        .for_each(|(from, to)| words[*from] = *to as u32);
    words
}

fn walk(chain: &[u32]) -> f64 {
    let start = Instant::now();
    black_box((0..chain.len() / WORDS_IN_LINE).fold(0, |place, _| chain[place as usize]));
    start.elapsed().as_secs_f64()
}

fn slowdown(chain: &[u32], size: usize, enter: &(impl Fn() -> Result<()> + Sync)) -> Result<f64> {
    let median = |bytes| {
        let round = |_| {
            (0..3).for_each(|_| _ = walk(chain));
            thread::scope(|scope| scope.spawn(|| enter().map(|()| sweep(bytes))).join())
                .expect("it only writes memory")?;
            Ok(walk(chain))
        };
        let mut times = (0..ROUNDS).map(round).collect::<Result<Vec<f64>>>()?;
        times.sort_by(f64::total_cmp);
        Ok::<_, Error>(times[ROUNDS / 2])
    };
    Ok(median(2 * size)? / median(0)?)
}

fn measure(resctrl: &Resctrl) -> Result<SelfTest> {
    let (size, place) = last_level()?;
    let cores = cores::whole(
        &fs::read_to_string(place.join("shared_cpu_list")).doing("find the cache's processors")?,
    )?;
    let [observer, .., victim] = &cores[..] else {
        refuse!("the self-test needs two cores that share a cache")
    };
    let own_id = || rustix::thread::gettid().as_raw_pid();
    cores::pin(own_id(), observer)?;
    let chain = chain(size / 4);
    let shared = slowdown(&chain, size, &|| cores::pin(own_id(), victim))?;
    let divided = slowdown(&chain, size, &|| {
        cores::pin(own_id(), victim).and_then(|()| resctrl.join(Some(0), own_id()))
    })?;
    let verdict = match divided - 1.0 < (shared - 1.0) / 5.0 {
        _ if shared < 1.2 => "inconclusive",
        true => "isolated",
        false => "leaks",
    };
    Ok(SelfTest {
        shared,
        divided,
        verdict,
    })
}

pub fn self_test(store: &Store, top: &Path) -> Result<SelfTest> {
    let _only = store.be_the_only_daemon()?;
    let outcome = measure(&Resctrl::claim(top, WAYS, &store.loan())?);
    resctrl::clean_up(&store.loan()).and(outcome)
}
