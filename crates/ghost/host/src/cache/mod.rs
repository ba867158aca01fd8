//! Shares out the last-level cache, so that no guest can see a ghost's use of it. This runs in the daemon.
//!
//! A resctrl class is a set of cache ways. A *party* is those processes of a launch that share one class, and its
//! *seat* is its hold on that class. A worker asks for a party's seat before it lets the party run (`worker::seats`).
//! The ways are divided anew as parties arrive, and taken in turns when classes run out. A party is stopped, and its
//! lines are flushed, before it leaves a seat.

mod cores;
mod resctrl;
mod self_test;

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use louver_protocol::line::lock;
use louver_service::journal::{Priority, log};

pub use resctrl::lack;
pub use self_test::{SelfTest, self_test};

use crate::error::{Doing, refuse};
use crate::orders::Wish;
use crate::store::Store;
use crate::{Error, Result};
use cores::Core;
use resctrl::Resctrl;

const TURN: Duration = Duration::from_millis(200);
/// A launch that waits for its guest cannot flush, and must not keep other VMs' programs waiting for ever.
const PATIENCE: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Settings {
    pub resctrl: PathBuf,
    pub ways: Option<u32>,
    pub cores: Option<String>,
}

/// A launch, as the cache reaches it.
pub(crate) trait Holder: Send + Sync {
    /// The process that its worker descends from.
    fn ancestor(&self) -> i32;
    fn tell(&self, wish: Wish);
}

/// Those of a launch's processes that share a seat.
#[derive(Clone)]
struct Party(Arc<dyn Holder>, u64);

struct Seat {
    party: Party,
    threads: Vec<i32>,
    since: Instant,
    /// When it was first asked, and last.
    asked_to_leave: Option<(Instant, Instant)>,
}

struct State {
    /// Or else why the cache is not divided.
    resctrl: std::result::Result<Resctrl, String>,
    seats: Vec<Option<Seat>>,
    /// With when each has last asked.
    queue: VecDeque<(Party, Instant)>,
}

pub struct Cache {
    cores: Vec<Core>,
    state: Mutex<State>,
}

impl Party {
    fn is(&self, holder: &Arc<dyn Holder>, party: Option<u64>) -> bool {
        Arc::ptr_eq(&self.0, holder) && party.is_none_or(|it| it == self.1)
    }
}

impl Seat {
    /// For how long others have waited for it, without a break.
    fn delay(&self) -> Duration {
        let unbroken = self
            .asked_to_leave
            .filter(|(_, last)| last.elapsed() < 2 * CHECK_EVERY);
        unbroken.map_or(Duration::ZERO, |(first, _)| first.elapsed())
    }

    fn ask_to_leave(&mut self) {
        let (delay, now) = (self.delay(), Instant::now());
        self.asked_to_leave = Some((now - delay, now));
        let is_overdue = delay > PATIENCE;
        self.party.0.tell(if is_overdue {
            Wish::Evict(self.party.1)
        } else {
            Wish::Leave(self.party.1)
        });
    }
}

/// The last-level cache's size in bytes, and its directory in sysfs.
fn last_level() -> Result<(usize, PathBuf)> {
    let place = PathBuf::from("/sys/devices/system/cpu/cpu0/cache/index3");
    let text = fs::read_to_string(place.join("size")).doing("find the last-level cache's size")?;
    Ok((
        text.trim()
            .trim_end_matches('K')
            .parse::<usize>()
            .doing("read the cache's size")?
            << 10,
        place,
    ))
}

/// Fills the calling thread's ways.
fn sweep(bytes: usize) {
    let mut memory = vec![0u8; bytes];
    memory.iter_mut().step_by(64).for_each(|byte| *byte = 1);
    std::hint::black_box(memory);
}

/// Overwrites the ways that the daemon has claimed, in each last-level cache. Lines that the guests had left there
/// would still show them evictions, and no instruction flushes a way.
fn scour(resctrl: &Resctrl) -> Result<()> {
    let (Ok((size, _)), mut swept) = (last_level(), Vec::new()) else {
        return Ok(());
    };
    for processor in 0..rustix::thread::CpuSet::MAX_CPU {
        let sharers = fs::read_to_string(format!(
            "/sys/devices/system/cpu/cpu{processor}/cache/index3/shared_cpu_list"
        ));
        let is_new = |it: &String| !swept.contains(it) && cores::is_within_reach(&vec![processor]);
        let Some(sharers) = sharers.ok().filter(is_new) else {
            continue;
        };
        swept.push(sharers);
        let fill = || {
            let own = rustix::thread::gettid().as_raw_pid();
            cores::pin(own, &vec![processor])?;
            [None, Some(0)]
                .into_iter()
                .try_for_each(|class| resctrl.join(class, own).map(|()| sweep(2 * size)))
        };
        thread::scope(|scope| scope.spawn(fill).join()).expect("it only writes memory")?;
    }
    Ok(())
}

/// From each thread's id in its worker's namespace to its id here, for all that descend from a process.
fn host_ids(process: i32, ids: &mut HashMap<i32, i32>) {
    for thread in cores::threads_of(process) {
        let read = |name| {
            fs::read_to_string(format!("/proc/{process}/task/{thread}/{name}")).unwrap_or_default()
        };
        let own = read("status").lines().find_map(|line| {
            line.strip_prefix("NSpid:")?
                .split_whitespace()
                .skip(1)
                .last()?
                .parse::<i32>()
                .ok()
        });
        ids.extend(own.map(|own| (own, thread)));
        read("children")
            .split_whitespace()
            .filter_map(|it| it.parse().ok())
            .for_each(|child| host_ids(child, ids));
    }
}

impl State {
    fn resctrl(&mut self) -> Result<&mut Resctrl> {
        self.resctrl
            .as_mut()
            .map_err(|problem| Error::Refused(problem.clone()))
    }

    /// After an error nothing is known of the masks. Each program then hears why, when it asks for its seat again.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        if let (Err(error), Ok(_)) = (&outcome, &self.resctrl) {
            log(
                Priority::Error,
                "cache_lost",
                &[("reason", &error.to_string())],
            );
            self.resctrl = Err(error.to_string());
        }
        if outcome.is_err() {
            self.seats.iter_mut().flatten().for_each(Seat::ask_to_leave);
        }
        outcome
    }

    fn verify(&mut self) -> Result<()> {
        self.resctrl()?.verify()?;
        let namespace = |thread: &i32| fs::read_link(format!("/proc/{thread}/ns/pid")).ok();
        for class in 0..self.seats.len() {
            let seated = self.seats[class].iter().flat_map(|seat| &seat.threads);
            let expected = HashSet::<_>::from_iter(seated.flat_map(|it| cores::threads_of(*it)));
            let members = self.resctrl()?.members(Some(class))?;
            let Some(seat) = &self.seats[class] else {
                continue;
            };
            let own = fs::read_link(format!(
                "/proc/{}/ns/pid_for_children",
                seat.party.0.ancestor()
            ))
            .ok();
            let has_left = expected
                .iter()
                .any(|it| !members.contains(it) && own.is_some() && namespace(it) == own);
            if has_left
                || members
                    .iter()
                    .filter_map(namespace)
                    .any(|it| own.as_ref().is_some_and(|own| it != *own))
            {
                refuse!("someone else has moved a thread into or out of a ghost's class");
            }
        }
        Ok(())
    }

    /// The class that is free for the party at this place in the queue.
    fn make_room(&mut self, place: usize, most: usize) -> Result<Option<usize>> {
        let seated = self.seats.iter().flatten().count();
        let wanted = most.min(seated + self.queue.len());
        if seated == 0 && wanted != self.seats.len() {
            self.verify()?;
            self.resctrl()?.divide(wanted)?;
            self.seats.resize_with(wanted, || None);
        }
        // One that is slow to leave must not hold up the other classes.
        let is_slow = |seat: &Seat| seat.delay() > CHECK_EVERY;
        if wanted > self.seats.len() && !self.seats.iter().flatten().any(is_slow) {
            self.seats.iter_mut().flatten().for_each(Seat::ask_to_leave);
            return Ok(None);
        }
        let free = (0..self.seats.len())
            .filter(|it| self.seats[*it].is_none())
            .nth(place);
        let (slow, others): (Vec<_>, Vec<_>) =
            self.seats.iter_mut().flatten().partition(|it| is_slow(it));
        let oldest = others
            .into_iter()
            .min_by_key(|seat| seat.since)
            .filter(|seat| seat.since.elapsed() > TURN);
        slow.into_iter()
            .chain(oldest)
            .filter(|_| free.is_none())
            .for_each(Seat::ask_to_leave);
        Ok(free)
    }
}

impl Cache {
    /// One that divides nothing, and leaves a running daemon's classes alone.
    pub fn absent() -> Arc<Self> {
        let state = State {
            resctrl: Err("it is not the daemon's".into()),
            seats: vec![None],
            queue: VecDeque::new(),
        };
        Arc::new(Self {
            cores: Vec::new(),
            state: Mutex::new(state),
        })
    }

    pub fn new(store: &Store, settings: &Settings) -> Result<Arc<Self>> {
        let cores = settings
            .cores
            .as_deref()
            .map_or(Ok(Vec::new()), cores::whole)?;
        clean_up(store)?;
        let resctrl = match settings.ways {
            Some(ways) => Ok(Resctrl::claim(&settings.resctrl, ways, &store.loan())?),
            None => Err(lack(&settings.resctrl)
                .unwrap_or("the daemon has been given no --cache-ways".into())),
        };
        resctrl
            .iter()
            .try_for_each(scour)
            .inspect_err(|_| _ = clean_up(store))?;
        let cache = Arc::new(Self {
            cores,
            state: Mutex::new(State {
                resctrl,
                seats: vec![None],
                queue: VecDeque::new(),
            }),
        });
        let watched = cache.clone();
        if settings.ways.is_some() {
            thread::spawn(move || {
                loop {
                    thread::sleep(CHECK_EVERY);
                    let _ = lock(&watched.state).attempt(State::verify);
                }
            });
        }
        Ok(cache)
    }

    /// Why the cache is not divided.
    pub fn problem(&self) -> Option<String> {
        lock(&self.state)
            .attempt(State::verify)
            .err()
            .map(|error| error.to_string())
    }

    /// Why a program of this VM's would share its core's own caches.
    pub fn problem_with_cores(&self, vm: Option<i32>) -> Option<&'static str> {
        match vm {
            _ if self.cores.is_empty() => Some("the daemon has been given no --cores"),
            Some(process) if cores::may_run_on(process, &self.cores) => {
                Some("this VM may run on the ghosts' cores")
            }
            Some(_) => None,
            None => Some("the daemon cannot see where this VM runs"),
        }
    }

    /// Moves a new worker into the workers' class, before it has read anything.
    pub fn admit_worker(&self, process: i32) {
        let _ = lock(&self.state).attempt(|state| state.resctrl()?.join(None, process));
    }

    /// Returns whether the party has its seat. Its threads must all be stopped, and it asks until it has.
    pub(crate) fn seat(
        &self,
        holder: &Arc<dyn Holder>,
        party: u64,
        threads: &[i32],
    ) -> Result<bool> {
        lock(&self.state).attempt(|state| {
            let most = state.resctrl()?.most_classes.min(if self.cores.is_empty() {
                usize::MAX
            } else {
                self.cores.len()
            });
            state
                .queue
                .retain(|(_, asked)| asked.elapsed() < CHECK_EVERY);
            let place = state
                .queue
                .iter()
                .position(|(it, _)| it.is(holder, Some(party)))
                .unwrap_or_else(|| {
                    state
                        .queue
                        .push_back((Party(holder.clone(), party), Instant::now()));
                    state.queue.len() - 1
                });
            state.queue[place].1 = Instant::now();
            let Some(class) = state.make_room(place, most)? else {
                return Ok(false);
            };
            let mut ids = HashMap::new();
            host_ids(holder.ancestor(), &mut ids);
            // A thread can be missed while its parent ends.
            let Some(threads) = threads
                .iter()
                .map(|it| ids.get(it).copied())
                .collect::<Option<Vec<_>>>()
            else {
                return Ok(false);
            };
            state.verify()?;
            for thread in &threads {
                state.resctrl()?.join(Some(class), *thread)?;
                self.cores
                    .get(class)
                    .into_iter()
                    .try_for_each(|core| cores::pin(*thread, core))?;
            }
            state.queue.remove(place);
            state.seats[class] = Some(Seat {
                party: Party(holder.clone(), party),
                threads,
                since: Instant::now(),
                asked_to_leave: None,
            });
            Ok(true)
        })
    }

    /// Frees the seat of one party, or with None the seats of all of a launch's parties.
    pub(crate) fn vacate(&self, holder: &Arc<dyn Holder>, party: Option<u64>, will_return: bool) {
        let state = &mut *lock(&self.state);
        state.queue.retain(|(it, _)| !it.is(holder, party));
        for class in 0..state.seats.len() {
            let Some(seat) = state.seats[class].take_if(|seat| seat.party.is(holder, party)) else {
                continue;
            };
            state
                .queue
                .extend(will_return.then(|| (seat.party, Instant::now())));
            let _ = state.attempt(|state| {
                let resctrl = state.resctrl()?;
                resctrl
                    .members(Some(class))?
                    .into_iter()
                    .try_for_each(|thread| resctrl.join(None, thread))
            });
        }
    }
}

pub fn clean_up(store: &Store) -> Result<()> {
    resctrl::clean_up(&store.loan())
}
