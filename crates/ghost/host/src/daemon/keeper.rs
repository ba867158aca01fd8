//! A *keeper* is the daemon's handle on one worker process, with a thread that follows the worker's whole life.
//!
//! The thread waits for room in the VM's quota, starts the worker, and sends it the key to the sealed files only once
//! the worker has verified its programs. Each launch holds a [`Visit`]. After the last visit the worker is ended: at
//! once, or after the manifest's `linger_seconds` if it has sealed files open. Orders reach it through its *door*, a
//! socket that is its standard input.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use louver_protocol::line::{Line, lock};
use louver_protocol::wire::{LIMITS, User};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::tenant::{Group, Tenant};
use crate::error::Doing;
use crate::manifest::Need;
use crate::orders::{self, Order, Readiness, Setup, Start, TO_DAEMON, Unseal, Wish};
use crate::store::safe::Safe;
use crate::{Error, Result};

/// How long a worker may take to start, or to save its files and end.
const PATIENCE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(250);

struct State {
    /// Launches whose first process has not ended.
    active: usize,
    /// Those of them that listen. They never end by themselves, so they give way, and their proxies start them anew.
    serving: usize,
    /// Launches that can still report, and so store.
    lines: usize,
    idle_until: Instant,
    is_retired: bool,
}

pub struct Keeper {
    pub group: Arc<Group>,
    pub user: User,
    /// None if the worker has no key.
    pub safe: Option<Mutex<Safe>>,
    pub process: OnceLock<i32>,
    door: Line,
    ordering: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

/// One launch's hold on a worker.
pub struct Visit {
    pub keeper: Arc<Keeper>,
    is_active: bool,
    is_serving: bool,
}

fn reap(mut child: Child) {
    let process = rustix::process::Pid::from_child(&child);
    if let Ok(end) = rustix::process::pidfd_open(process, rustix::process::PidfdFlags::empty()) {
        let patience = Timespec {
            tv_sec: PATIENCE.as_secs() as i64,
            tv_nsec: 0,
        };
        let _ = poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&patience));
    }
    let _ = child.kill();
    let _ = child.wait();
}

impl Keeper {
    fn await_readiness(&self) -> Result<()> {
        self.door
            .receive::<Readiness>()
            .doing("hear from the worker")?
            .0
            .map_err(Error::Refused)
    }

    /// Puts a new worker into its cache class and its cgroup, before it has been told anything.
    fn place(&self, tenant: &Tenant, process: i32) -> Result<()> {
        let _ = self.process.set(process);
        if self.group.manifest.cache != Need::Off {
            tenant.cache.admit_worker(process);
        }
        tenant
            .cgroups
            .iter()
            .try_for_each(|it| it.confine(&tenant.shelf.vm, tenant.shelf.quota_mib()?, process))
    }

    /// The key is sent only to a worker that has verified its files.
    fn brief(&self, tenant: &Tenant) -> Result<()> {
        let (enrolment, user) = (&self.group.enrolment, self.user.clone());
        let objects = File::options()
            .read(true)
            .custom_flags(libc::O_PATH)
            .open(tenant.shelf.store.objects())
            .doing("open the store")?;
        (self.door.send(&Setup {
            manifest: enrolment.manifest.clone(),
            tree: enrolment.tree.clone(),
            user,
        }))
        .and_then(|()| orders::send_files(&self.door, &[objects.as_fd()]))
        .doing("reach the worker")?;
        self.await_readiness()?;
        let key = self
            .safe
            .as_ref()
            .map(|_| tenant.shelf.key(self.group.manifest.name()));
        let sealed = self
            .safe
            .as_ref()
            .map(|safe| lock(safe).load())
            .transpose()?
            .flatten();
        self.door
            .send_with(&Unseal(key), &sealed.unwrap_or_default())
            .doing("reach the worker")?;
        self.await_readiness()
    }

    fn watch(&self, tenant: &Tenant, vm: Option<i32>) {
        let is_unwanted = || {
            let has_vm_gone =
                vm.is_some_and(|pid| !Path::new("/proc").join(pid.to_string()).exists());
            has_vm_gone
                || !tenant.is_current(&self.group)
                || self
                    .safe
                    .as_ref()
                    .is_some_and(|safe| lock(safe).is_awaited())
        };
        loop {
            let is_unwanted = is_unwanted();
            let mut state = lock(&self.state);
            state.is_retired |= (state.active == state.serving && is_unwanted)
                || (state.active == 0 && Instant::now() >= state.idle_until);
            if state.is_retired {
                return;
            }
            drop(self.changed.wait_timeout(state, TICK));
        }
    }

    /// The worker's whole life, on a thread of its own. The safe stays locked until nothing can store any more.
    fn keep(
        self: &Arc<Self>,
        tenant: &Tenant,
        vm: Option<i32>,
        [door, proxy]: [OwnedFd; 2],
        ready: &mpsc::Sender<Result<()>>,
    ) -> Result<()> {
        let _running = tenant.shelf.mark_running()?;
        let _safe = self
            .safe
            .as_ref()
            .map(|safe| lock(safe).clone())
            .map(|safe| safe.lock())
            .transpose()?;
        let account = tenant.quota.open(Arc::downgrade(self), false);
        super::queue::await_room(&account, &self.group, &Line::new(proxy, LIMITS))?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("louver")
            .args(["ghost", "worker"])
            .env_clear()
            .process_group(0)
            .stdin(door)
            .stdout(Stdio::null());
        let child = command.spawn().doing("start a worker")?;
        drop(command);
        let briefed = self
            .place(tenant, child.id() as i32)
            .and_then(|()| self.brief(tenant));
        if briefed.is_ok() {
            let _ = ready.send(Ok(()));
            self.watch(tenant, vm);
        }
        self.door.hang_up();
        reap(child);
        drop(
            self.changed
                .wait_while(lock(&self.state), |state| {
                    briefed.is_ok() && state.lines > 0
                })
                .unwrap_or_else(PoisonError::into_inner),
        );
        briefed
    }

    pub fn start(
        tenant: &Arc<Tenant>,
        vm: Option<i32>,
        group: Arc<Group>,
        user: User,
        safe: Option<Safe>,
        proxy: &Line,
    ) -> Result<Visit> {
        let proxy = proxy
            .as_fd()
            .try_clone_to_owned()
            .doing("keep the proxy's socket")?;
        let (ours, theirs) = UnixStream::pair().doing("make a socket")?;
        let door = Line::new(ours, TO_DAEMON);
        door.set_patience(Some(PATIENCE)).doing("set a deadline")?;
        let keeper = Arc::new(Self {
            group,
            user,
            safe: safe.map(Mutex::new),
            process: OnceLock::new(),
            door,
            ordering: Mutex::default(),
            state: Mutex::new(State {
                active: 1,
                serving: 0,
                lines: 1,
                idle_until: Instant::now(),
                is_retired: false,
            }),
            changed: Condvar::new(),
        });
        let (visit, tenant, (ready, outcome)) = (
            Visit {
                keeper: keeper.clone(),
                is_active: true,
                is_serving: false,
            },
            tenant.clone(),
            mpsc::channel(),
        );
        let live = move || {
            let outcome = keeper.keep(&tenant, vm, [theirs.into(), proxy], &ready);
            lock(&keeper.state).is_retired = true;
            ready.send(outcome)
        };
        thread::Builder::new().spawn(live).doing("start a thread")?;
        outcome.recv().doing("start a worker")?.map(|()| visit)
    }

    /// Adds a launch to this worker. None if the worker is ending, or has ended by itself.
    pub fn visit(self: Arc<Self>) -> Option<Visit> {
        let mut state = lock(&self.state);
        // A worker says nothing once it is ready.
        state.is_retired |= poll(
            &mut [PollFd::new(&self.door, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1);
        if state.is_retired {
            return None;
        }
        (state.active, state.lines) = (state.active + 1, state.lines + 1);
        drop(state);
        Some(Visit {
            keeper: self,
            is_active: true,
            is_serving: false,
        })
    }

    /// Has the worker end if it runs no launch. Returns whether it is ending.
    pub fn retire_if_idle(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_retired |= state.active == 0;
        self.changed.notify_all();
        state.is_retired
    }

    pub fn launch(&self, start: Start, files: [BorrowedFd; 3]) -> Result<()> {
        let _turn = lock(&self.ordering);
        (self
            .door
            .send(&Order::Start(start.into()))
            .and_then(|()| orders::send_files(&self.door, &files)))
        .doing("reach the worker")
    }

    pub fn tell(&self, id: u64, wish: Wish) {
        let _turn = lock(&self.ordering);
        let _ = self.door.send(&Order::Wish(id, wish));
    }
}

impl Visit {
    pub fn begin_serving(&mut self) {
        self.is_serving = true;
        lock(&self.keeper.state).serving += 1;
    }

    /// A worker lingers only with sealed files open, and never after a proxy has died.
    pub fn end(&mut self, is_clean: bool) {
        if std::mem::take(&mut self.is_active) {
            let keeper = &self.keeper;
            let linger = if is_clean && keeper.safe.is_some() && !self.is_serving {
                keeper.group.manifest.linger_seconds.0
            } else {
                0
            };
            let mut state = lock(&keeper.state);
            (state.active, state.idle_until) = (
                state.active - 1,
                Instant::now() + Duration::from_secs(linger),
            );
            state.serving -= usize::from(self.is_serving);
            state.is_retired |= state.active == 0 && linger == 0;
            keeper.changed.notify_all();
        }
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.end(false);
        lock(&self.keeper.state).lines -= 1;
        self.keeper.changed.notify_all();
    }
}
