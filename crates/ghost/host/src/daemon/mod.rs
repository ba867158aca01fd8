//! `louver ghost daemon`: listens to guests' proxies, and starts the workers that run their ghosts.
//!
//! It runs as root. It is a process of its own, so that nothing that a tenant sends reaches the daemon that keeps VMs
//! protected. This file accepts connections, and tells which VM is calling from the vsock address or the Unix socket,
//! never from what the guest says. A connection then goes through `admission`, gets a worker from `keeper`, and is
//! served by `reports`. `tenant` holds each VM's state, and `permits` applies the owner's limits. `upkeep` uses the same
//! parts for one launch of the operator's, with no daemon.

mod admission;
mod announcement;
mod cgroups;
mod environment;
mod keeper;
mod permits;
mod queue;
mod quota;
mod reports;
mod tenant;
pub mod upkeep;

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use louver_discover::VmProcess;
use louver_protocol::line::{Line, lock};
use louver_protocol::wire::{FromHost, LIMITS, VSOCK_PORT};
use louver_service::journal::{Priority, log};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::cache::{Cache, Settings};
use crate::error::{Doing, refuse};
use crate::store::Store;
use crate::{Error, Result};
use cgroups::Cgroups;
use tenant::Tenant;

/// The most connections at once from one VM. Each takes a thread here, and several in a worker.
const MAX_CONNECTIONS: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Caller {
    /// A socket that the operator has given to this VM.
    Named(String),
    Vsock(u32),
}

/// Counts a VM's connections by its clones.
#[derive(Default)]
struct Ticket {
    /// Each connection whose proxy has spoken holds a clone.
    spoken: Arc<()>,
}

struct Daemon {
    store: Store,
    cache: Arc<Cache>,
    cgroups: Option<Arc<Cgroups>>,
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    /// Each connection holds a clone.
    tickets: Mutex<HashMap<Caller, Arc<Ticket>>>,
    /// Each VM's process id, by vsock address. An entry is checked at each use.
    processes: Mutex<HashMap<u32, i32>>,
    last_stranger: Mutex<Option<Instant>>,
}

impl Daemon {
    fn process_at(&self, cid: u32) -> Result<VmProcess> {
        let known = lock(&self.processes).get(&cid).copied();
        if let Some(process) = known
            .and_then(|pid| louver_discover::examine(pid).ok()?)
            .filter(|it| it.cid == Some(cid))
        {
            return Ok(process);
        }
        let mut all = louver_discover::all().doing("list the host's VMs")?;
        all.retain(|process| process.cid == Some(cid));
        let Ok([process]) = <[_; 1]>::try_from(all) else {
            refuse!(
                "the host cannot tell which VM has the vsock address {cid}; its device must be there from the VM's start"
            );
        };
        lock(&self.processes).insert(cid, process.pid);
        Ok(process)
    }

    /// The VM that is calling, with its process id if that is known.
    fn identify(&self, caller: &Caller) -> Result<(Arc<Tenant>, Option<i32>)> {
        let (names, pid) = match caller {
            Caller::Named(name) => (vec![name.clone()], None),
            Caller::Vsock(cid) => {
                let VmProcess {
                    pid, name, uuid, ..
                } = self.process_at(*cid)?;
                // A VM must not be able to take another's UUID as its name.
                let name = name.filter(|name| !crate::store::is_uuid(name));
                (uuid.into_iter().chain(name).collect(), Some(pid))
            }
        };
        let shelves = names.iter().filter_map(|name| self.store.shelf(name).ok());
        let mut shelves = shelves.filter(|it| !it.groups().is_empty());
        let Some(shelf) = shelves.next() else {
            refuse!(
                "no program is enrolled for this VM, {names:?}; the host's operator can run `louver ghost enroll`"
            );
        };
        if shelves.next().is_some() {
            refuse!(
                "this VM is enrolled both by UUID and by name, {names:?}; the host's operator must withdraw one (docs/ghost/README.md)"
            );
        }
        let mut tenants = lock(&self.tenants);
        Ok((
            tenants
                .entry(shelf.vm.clone())
                .or_insert_with(|| {
                    Arc::new(Tenant::new(shelf, self.cache.clone(), self.cgroups.clone()))
                })
                .clone(),
            pid,
        ))
    }

    /// Any guest can call, and must not flood the journal.
    fn log_stranger(&self, reason: &str) {
        let mut last = lock(&self.last_stranger);
        if last.is_none_or(|it| it.elapsed() >= Duration::from_secs(1)) {
            *last = Some(Instant::now());
            log(Priority::Warning, "unknown_caller", &[("reason", &reason)]);
        }
    }

    fn welcome(self: &Arc<Self>, socket: OwnedFd, caller: Caller) {
        let mut tickets = lock(&self.tickets);
        tickets.retain(|_, ticket| Arc::strong_count(ticket) > 1);
        let (ticket, daemon, proxy) = (
            tickets.entry(caller.clone()).or_default().clone(),
            self.clone(),
            Line::new(socket, LIMITS),
        );
        drop(tickets);
        if Arc::strong_count(&ticket) > MAX_CONNECTIONS + 1 {
            // A guest that gives no credit would hold up the thread that accepts every VM.
            let _ = rustix::io::ioctl_fionbio(&proxy, true);
            // A proxy waits for its turn, unless no ghost is running whose end could bring that.
            let answer = if Arc::strong_count(&ticket.spoken) > 1 {
                FromHost::Busy
            } else {
                FromHost::Refused(format!(
                    "a VM runs at most {MAX_CONNECTIONS} ghosts at once, and has that many silent connections"
                ))
            };
            let _ = proxy.send(&answer);
            return;
        }
        let _ = thread::Builder::new().spawn(move || {
            let ticket = ticket;

            match admission::be_impatient(&proxy).and_then(|()| daemon.identify(&caller)) {
                Ok((tenant, pid)) => {
                    let caller = admission::hear_hello(&proxy);
                    let _has_spoken = ticket.spoken.clone();
                    admission::attend(&tenant, pid, proxy, caller);
                }
                Err(error) => {
                    let reason = error.to_string();
                    daemon.log_stranger(&reason);
                    let _ = proxy.send(&FromHost::Refused(reason));
                }
            }
        });
    }

    fn accept(self: &Arc<Self>, listener: &Socket, name: Option<&str>) -> ! {
        loop {
            match listener.accept() {
                Ok((socket, peer)) => {
                    let cid = peer.as_vsock_address().map_or(0, |(cid, _)| cid);
                    self.welcome(
                        socket.into(),
                        name.map_or(Caller::Vsock(cid), |name| Caller::Named(name.into())),
                    );
                }
                // Such as a lack of descriptors, which passes.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}

/// Listens at a Unix socket that stands for one VM. Whoever can connect to it counts as that VM.
fn listen_at(path: &Path) -> Result<Socket> {
    let is_stale = path
        .symlink_metadata()
        .is_ok_and(|it| it.file_type().is_socket())
        && UnixStream::connect(path).is_err();
    let listen = || {
        if is_stale {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener.into())
    };
    listen().doing(format_args!("listen at {path:?}"))
}

fn listen_to_vsock() -> Result<Socket> {
    let listen = || {
        let listener = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
        listener.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, VSOCK_PORT))?;
        listener.listen(1024).map(|()| listener)
    };
    listen().map_err(|error| {
        Error::Unsupported(format!(
            "cannot listen to vsock port {VSOCK_PORT}: {error}; load vhost_vsock and be root, or give --socket"
        ))
    })
}

/// Runs the daemon. `sockets` pairs a VM's name with the path of its Unix socket. With none, the daemon listens to
/// vsock.
pub fn run(
    store: Store,
    sockets: &[(String, PathBuf)],
    cache: &Settings,
    has_cgroup: bool,
) -> Result<Infallible> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    louver_service::allow_many_files();
    let _only = store.be_the_only_daemon()?;
    store.mend_audit_logs();
    let named = sockets
        .iter()
        .map(|(vm, path)| Ok((store.shelf(vm).map(|_| Some(&**vm))?, listen_at(path)?)));
    let mut listeners = named.collect::<Result<Vec<_>>>()?;
    if listeners.is_empty() {
        listeners.push((None, listen_to_vsock()?));
    }
    let daemon = &Arc::new(Daemon {
        cgroups: has_cgroup
            .then(Cgroups::take_over)
            .transpose()?
            .map(Arc::new),
        cache: Cache::new(&store, cache)?,
        store,
        tenants: Mutex::default(),
        tickets: Mutex::default(),
        last_stranger: Mutex::default(),
        processes: Mutex::default(),
    });
    log(
        Priority::Info,
        "started",
        &[("version", &env!("CARGO_PKG_VERSION"))],
    );
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
    thread::scope(|scope| {
        for (name, listener) in &listeners[1..] {
            scope.spawn(|| daemon.accept(listener, *name));
        }
        daemon.accept(&listeners[0].1, listeners[0].0)
    })
}
