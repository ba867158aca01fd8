//! Serves the guest's clients of a ghost that listens, with a thread for each. The ghost's own socket is in the worker's
//! root, where the guest cannot reach it. `crate::agents` decides what passes, and the daemon permits each use of a key.

use std::collections::HashSet;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use louver_protocol::line::lock;
use louver_protocol::wire::FromHost;

use super::daemon::Daemon;
use super::guest::{Guest, Replies, Requests};
use crate::agents::{Owner, Peer, Protocol};
use crate::manifest::Service;
use crate::orders::{Note, Permission, Report, Usage};

/// Any more wait in the guest. The three standard streams count too.
const MAX_CLIENTS: usize = 128 + 3;
const MAX_NOTED: usize = 64;
const TIME_TO_START: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(10);

pub struct Server<'a> {
    service: &'a Service,
    socket: String,
    guest: &'a Guest,
    daemon: &'a Daemon,
    /// What the guest has been told already, since it could otherwise fill its own journal and the host's.
    noted: Mutex<HashSet<String>>,
}

impl Owner for Server<'_> {
    fn permits(&self, action: &str, key: &str) -> bool {
        let mut report = Report::Use(Usage {
            action: action.into(),
            key: key.into(),
        });
        loop {
            match self.daemon.ask(report, &[]).map(|(answer, _)| answer) {
                Ok(Permission::Pending(ticket)) => report = Report::Await(ticket),
                Ok(Permission::Decided(outcome)) => {
                    return outcome
                        .map_err(|reason| self.guest.tell(FromHost::Warning(reason)))
                        .is_ok();
                }
                Err(_) => return false,
            }
            thread::sleep(MOMENT);
        }
    }

    fn note_refusal(&self, request: &str) {
        let (mut noted, text) = (
            lock(&self.noted),
            format!("refused: the guest may not ask this agent for {request}"),
        );
        if noted.len() < MAX_NOTED && noted.insert(text.clone()) {
            self.daemon.note(Note::Denied, &text);
            self.guest.tell(FromHost::Warning(text));
        }
    }
}

impl<'a> Server<'a> {
    pub fn new(service: &'a Service, uid: u32, guest: &'a Guest, daemon: &'a Daemon) -> Self {
        let socket = service.socket.replace("{uid}", &uid.to_string());
        Self {
            service,
            socket,
            guest,
            daemon,
            noted: Mutex::default(),
        }
    }

    fn await_start(&self) -> io::Result<()> {
        let deadline = Instant::now() + TIME_TO_START;
        while !(self.service.ready.iter().all(|it| it.exists())
            && UnixStream::connect(&self.socket).is_ok())
        {
            if Instant::now() > deadline || self.guest.failure().is_some() {
                return Err(io::Error::other("it has not begun to listen"));
            }
            thread::sleep(MOMENT);
        }
        Ok(())
    }

    fn serve(&self, mut requests: Requests, mut replies: Replies, agent: &UnixStream) {
        let mut answers = BufReader::new(agent);
        let client = &mut Peer {
            from: &mut requests,
            to: &mut replies,
        };
        let outcome = self.service.protocol.relay(
            client,
            &mut Peer {
                from: &mut answers,
                to: &mut &*agent,
            },
            self,
        );
        if outcome.is_ok() && self.service.protocol == Protocol::Any {
            thread::scope(|scope| {
                let _ = thread::Builder::new().spawn_scoped(scope, move || {
                    let _ = io::copy(&mut answers, &mut replies);
                });
                let _ = io::copy(&mut requests, &mut &*agent);
                let _ = agent.shutdown(Shutdown::Write);
            });
        }
    }

    /// Returns when the launch has ended.
    pub fn run(&self) {
        thread::scope(|scope| {
            let serve_all = || -> io::Result<()> {
                self.await_start()?;
                loop {
                    self.guest.await_room(MAX_CLIENTS)?;
                    let ((requests, replies), agent) =
                        (self.guest.accept()?, UnixStream::connect(&self.socket)?);
                    let thread = thread::Builder::new().stack_size(256 << 10);
                    thread.spawn_scoped(scope, move || self.serve(requests, replies, &agent))?;
                }
            };
            if let Err(error) = serve_all() {
                self.guest.fail(format!("the agent cannot serve: {error}"));
            }
        });
    }
}
