//! The proxy's main loop: one run of a ghost, from the connection to the exit status.
//!
//! It connects to the host's daemon over vsock or a Unix socket, and describes the command, the user and the
//! environment. Then the main thread answers the host's requests, while another listens and keeps the streams flowing.
//! If the daemon is busy with this VM's other ghosts, the proxy connects again.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Result, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, thread};

use louver_protocol::line::{Line, lock, write_frame};
use louver_protocol::wire::*;
use louver_sys::{locale, passing};
use rustix::process::{getegid, geteuid, umask};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::files::Owners;
use crate::inherited::{self, Inherited};
use crate::listening::{Door, Doorman};
use crate::streams::{Pace, Streams, errno};
use crate::{requests, signals};

pub const SOCKET_VARIABLE: &str = "LOUVER_GHOST_SOCKET";
pub const FAILED: u8 = 1;
const UNSUPPORTED: u8 = 3;
const BETWEEN_TRIES: Duration = Duration::from_millis(200);

type Heard = Result<(FromHost, Vec<u8>)>;

pub fn say(text: &str) {
    let _ = io::stderr().write_all(format!("louver: {text}\n").as_bytes());
}

fn connect(socket: Option<&PathBuf>) -> Result<OwnedFd> {
    if let Some(path) = socket {
        return Ok(UnixStream::connect(path)?.into());
    }
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, VSOCK_PORT))?;
    Ok(socket.into())
}

/// The calling user. This reads /etc/passwd itself, since a static binary cannot use NSS.
fn user() -> User {
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let mut accounts = accounts.lines().map(|line| Vec::from_iter(line.split(':')));
    let own = accounts.find(|fields| fields.get(2).is_some_and(|it| it.parse() == Ok(uid)));
    let field = |index: usize| Some(own.as_ref()?.get(index)?.to_string());
    User {
        uid,
        gid,
        name: field(0)
            .or(env::var("USER").ok())
            .unwrap_or(format!("user{uid}")),
        home: env::var("HOME").ok().or(field(5)).unwrap_or("/".into()),
        host_name: rustix::system::uname().nodename().to_string_lossy().into(),
    }
}

fn local_zone() -> Option<String> {
    let target = fs::read_link(locale::LOCAL_ZONE)
        .ok()
        .map(|it| it.to_string_lossy().into_owned());
    let linked = target.and_then(|it| Some(it.split_once("zoneinfo/")?.1.to_owned()));
    let zone = linked.or_else(|| Some(fs::read_to_string("/etc/timezone").ok()?.trim().to_owned()));
    zone.filter(|it| !it.ends_with("UTC"))
}

/// Which of the zones and locales that the environment names, and the local zone, this guest has files for.
fn installed(zone: Option<&str>) -> Vec<String> {
    let named = env::vars_os().filter(|(name, _)| locale::is_variable(name.as_encoded_bytes()));
    let values = named
        .filter_map(|(_, value)| value.into_string().ok())
        .chain(zone.map(Into::into));
    let names = values.map(|value| {
        String::from_utf8_lossy(locale::zone_name(value.as_bytes()).unwrap_or(value.as_bytes()))
            .into_owned()
    });
    names
        .filter(|name| {
            locale::zone_file(name)
                .or_else(|| locale::locale_place(name))
                .is_some()
        })
        .collect()
}

fn environment() -> Vec<u8> {
    env::vars_os()
        .flat_map(|(name, value)| [name.into_vec(), b"=".into(), value.into_vec(), vec![0]])
        .flatten()
        .collect()
}

fn greet(line: &Line, is_unix: bool, hello: &Hello) -> Result<()> {
    let mut greeting = Vec::new();
    write_frame(&mut greeting, &GREETING, &[])?;
    let token = io::pipe()?.0;
    passing::send(line, &greeting, is_unix.then_some(token.as_fd()).as_slice())?;
    line.send_with(hello, &environment())
}

fn hello(plan: &Plan, streams: &Streams) -> Result<Hello> {
    use rustix::stdio::{stderr, stdin, stdout};
    let mut standard = [Status::default(); 3];
    for (handle, file) in [stdin(), stdout(), stderr()].into_iter().enumerate() {
        let file = File::from(file.try_clone_to_owned()?);
        standard[handle] = requests::status(&file)?;
        streams.hold(handle as Handle, file);
    }
    let no_directory =
        |error| io::Error::other(format!("cannot find the working directory: {error}"));
    let zone = local_zone();
    Ok(Hello {
        installed: installed(zone.as_deref()),
        zone,
        command: plan
            .command
            .iter()
            .cloned()
            .map(OsString::into_vec)
            .collect(),
        terminal_type: env::var("TERM").ok(),
        directory: env::current_dir()
            .map_err(no_directory)?
            .into_os_string()
            .into_vec(),
        user: user(),
        umask: plan.umask,
        listens: plan.door.is_some(),
        standard,
    })
}

/// Streams must flow while a request waits.
fn listen(line: &Line, streams: &Streams, rest: &Sender<Heard>) -> Result<()> {
    loop {
        match line.receive()? {
            (FromHost::Data(handle), bytes) => streams.write(handle, Some(bytes))?,
            (FromHost::End(handle), _) => streams.write(handle, None)?,
            (FromHost::Want(handle, count), _) => streams.want(handle, Pace::Window, count)?,
            (FromHost::Take(handle, count), _) => streams.want(handle, Pace::OneRead, count)?,
            (FromHost::Peek(handle), _) => streams.want(handle, Pace::OnePeek, CHUNK as u32)?,
            (FromHost::Close(handle), _) => streams.close(handle)?,
            other => drop(rest.send(Ok(other))),
        }
    }
}

/// What the user has asked for.
pub struct Plan {
    socket: Option<PathBuf>,
    is_quiet: bool,
    command: Vec<OsString>,
    umask: u32,
    pub inherited: Inherited,
    /// For a ghost that listens.
    pub door: Option<Door>,
    /// The latest such ghost has come so far as to ask for a client.
    pub has_listened: bool,
}

struct Session<'a> {
    plan: &'a mut Plan,
    line: Arc<Line>,
    streams: Arc<Streams>,
    owners: Owners,
    doorman: Option<Doorman>,
    /// A terminal, and its modes before the program changed them.
    terminal: Option<(Arc<File>, Vec<u8>)>,
}

impl Session<'_> {
    fn answer(&mut self, request: Request, payload: &[u8]) {
        if let (Request::Terminal { handle, .. }, None) = (&request, &self.terminal)
            && let Ok(file) = self.streams.file(*handle)
            && let Ok(modes) = requests::control_terminal(&file, libc::TCGETS as u32, &[])
        {
            self.terminal = Some((file, modes));
        }
        let (reply, payload) = requests::serve(
            &self.streams,
            (&mut self.owners, &mut self.plan.inherited),
            request,
            payload,
        )
        .unwrap_or_else(|error| (Reply::Failed(errno(&error)), Vec::new()));
        // The listener hears why, if the host has gone.
        let _ = self.line.send_with(&FromGuest::Reply(reply), &payload);
    }

    /// None if the host is too busy to start the program now.
    fn serve(&mut self, heard: &Receiver<Heard>) -> Result<Option<Ending>> {
        let streams = self.streams.clone();
        let gone = |_| {
            lock(&streams.shared_input).take().unwrap_or_else(|| io::Error::other("the host's daemon or worker has gone, or this guest has been moved; sealed files are as they were last saved"))
        };
        loop {
            match heard.recv().map_err(io::Error::other)?.map_err(gone)? {
                (FromHost::Request(request), payload) => self.answer(request, &payload),
                (FromHost::Started(text), _) => {
                    // Until now, a signal ends the proxy itself, and with it a wait for room on the host.
                    // It always ends an agent's.
                    if self.plan.door.is_none() {
                        signals::forward(self.line.clone())?;
                    }
                    if !self.plan.is_quiet {
                        say(&text);
                    }
                }
                (FromHost::Accept(handle), _) => {
                    self.plan.has_listened = true;
                    match &self.doorman {
                        Some(doorman) => doorman.expect(handle),
                        None => return Ok(Some(Ending::Exited(0))),
                    }
                }
                (FromHost::Warning(text), _) => say(&text),
                (FromHost::Busy, _) => return Ok(None),
                (FromHost::Refused(text), _) => return Err(io::Error::other(text)),
                (FromHost::Ended(ending, consumed), _) => {
                    self.streams.leave_rest_of_input(consumed)?;
                    return match lock(&self.streams.lost_output).take() {
                        Some(error) => Err(io::Error::other(format!(
                            "cannot write the program's output: {error}"
                        ))),
                        None => Ok(Some(ending)),
                    };
                }
                _ => {}
            }
        }
    }
}

impl Plan {
    /// Without a socket, it calls the host over vsock.
    pub fn new(socket: Option<PathBuf>, is_quiet: bool, command: Vec<OsString>) -> Self {
        let inherited = inherited::take();
        // The proxy holds the open files of all the ghost's processes.
        louver_service::allow_many_files();
        Self {
            socket: socket.or(env::var_os(SOCKET_VARIABLE).map(Into::into)),
            is_quiet,
            command,
            // From now on the ghost's own counts.
            umask: umask(rustix::fs::Mode::empty()).bits(),
            inherited,
            door: None,
            has_listened: false,
        }
    }

    fn converse(&mut self, socket: OwnedFd) -> Result<Option<Ending>> {
        if self
            .command
            .iter()
            .map(|word| word.len() + 1)
            .sum::<usize>()
            > MAX_ARGUMENT_BYTES
        {
            return Err(io::Error::other("a ghost's arguments have at most 128 KiB"));
        }
        if environment().len() > LIMITS.payload {
            return Err(io::Error::other("a ghost's environment has at most 1 MiB"));
        }
        let line = Arc::new(Line::new(socket, LIMITS));
        let streams = Arc::new(Streams::new(line.clone()));
        let hello = hello(self, &streams)?;
        // A host that refuses at once says why.
        let _ = greet(&line, self.socket.is_some(), &hello);

        let (sender, heard) = mpsc::channel();
        let mut session = Session {
            doorman: self
                .door
                .as_ref()
                .map_or(Ok(None), |it| it.attend(&line, &streams))?,
            plan: self,
            line: line.clone(),
            streams: streams.clone(),
            owners: Owners::default(),
            terminal: None,
        };
        thread::Builder::new().spawn(move || {
            signals::block();
            listen(&line, &streams, &sender).or_else(|error| sender.send(Err(error)))
        })?;
        let ending = session.serve(&heard);
        if let (Err(_), Some((file, modes))) = (&ending, &session.terminal) {
            let _ = requests::control_terminal(file, libc::TCSETS as u32, modes);
        }
        if session.plan.door.is_some() {
            session.line.hang_up();
            drop(session.doorman);
            session.streams.close_all();
        }
        ending
    }

    /// One launch. A failure is said, and gives the status for it.
    pub fn launch(&mut self) -> Ending {
        loop {
            let connection = match connect(self.socket.as_ref()) {
                Ok(connection) => connection,
                Err(error) => {
                    let (place, more) = match &self.socket {
                        Some(path) => (format!("{path:?}"), ", and give this user its socket"),
                        None => (
                            format!("the host's vsock port {VSOCK_PORT}"),
                            ", and this VM needs a vsock device",
                        ),
                    };
                    say(&format!(
                        "no daemon answers at {place}: {error}; the host must run `louver ghost daemon`{more}"
                    ));
                    return Ending::Exited(UNSUPPORTED);
                }
            };
            match self.converse(connection).transpose() {
                None => thread::sleep(BETWEEN_TRIES),
                Some(outcome) => return or_failed(outcome),
            }
        }
    }
}

pub fn or_failed(outcome: Result<Ending>) -> Ending {
    outcome.unwrap_or_else(|error| {
        say(&error.to_string());
        Ending::Exited(FAILED)
    })
}

pub fn status_of(ending: Ending) -> u8 {
    match ending {
        Ending::Exited(status) => status,
        Ending::Killed(signal) => 128u8.wrapping_add(signal as u8),
    }
}

/// Runs `command` as a ghost, and returns the exit status. Call it from the main thread.
pub fn run(socket: Option<PathBuf>, is_quiet: bool, command: Vec<OsString>) -> u8 {
    let ending = Plan::new(socket, is_quiet, command).launch();
    if let Ending::Killed(signal) = ending {
        signals::die_of(signal);
    }
    status_of(ending)
}

/// The same on the host, where `serve` takes the daemon's place, on a thread of its own. Also returns what that does.
pub fn run_on<T: Send>(
    command: Vec<OsString>,
    serve: impl FnOnce(OwnedFd) -> T + Send,
) -> Result<(u8, Option<T>)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut plan = Plan::new(None, true, command);
    // The daemon's part makes files.
    umask(rustix::fs::Mode::from_raw_mode(0o077));
    thread::scope(|scope| {
        let server = thread::Builder::new().spawn_scoped(scope, || {
            signals::block();
            serve(theirs.into())
        })?;
        let socket = ours.try_clone()?;
        let ending = or_failed(
            plan.converse(ours.into())
                .map(|it| it.unwrap_or(Ending::Exited(FAILED))),
        );
        let _ = socket.shutdown(std::net::Shutdown::Both);
        Ok((status_of(ending), server.join().ok()))
    })
}
