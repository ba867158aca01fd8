//! Starts the launcher's helper processes, such as pku's monitor, by running `louver` again. A `Line` is the socket
//! between the two, which the helper finds as its standard input. The launcher sends one line of JSON, the helper's
//! *orders*. After that, either side sends an empty line for success, or a line that says what is wrong.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use louver_sys::process::{close_all_but, fork, leave};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Line(BufReader<UnixStream>);

impl Line {
    /// Runs `louver lib WORDS`.
    pub fn start(
        words: &[&str],
        orders: &impl Serialize,
        prepare: impl FnOnce(&mut Command),
    ) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        prepare(
            command
                .arg0("louver")
                .arg("lib")
                .args(words)
                .stdin(OwnedFd::from(theirs)),
        );
        // The child forks and exits at once, so that the program has no child that it does not know of.
        // If SIGCHLD is ignored, the wait ends in an error.
        let _ = command.spawn()?.wait();
        drop(command);
        ours.write_all(&[serde_json::to_vec(orders)?, b"\n".into()].concat())?;
        Ok(Self(BufReader::new(ours)))
    }

    /// For the helper. `inherited` says which descriptors its orders name.
    pub fn accept<O: DeserializeOwned>(
        inherited: impl FnOnce(&O) -> Vec<RawFd>,
    ) -> io::Result<(Self, O)> {
        if !fork()? {
            leave();
        }
        // A signal to the program's group must not cut a call short.
        let _ = rustix::process::setsid();
        louver_sys::process::outlast_program();
        let (socket, mut text) = (io::stdin().as_fd().try_clone_to_owned()?, String::new());
        let mut line = BufReader::new(UnixStream::from(socket));
        line.read_line(&mut text)?;
        let orders = serde_json::from_str(&text)?;
        close_all_but(&[inherited(&orders), vec![line.get_ref().as_raw_fd()]].concat());
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
        Ok((Self(line), orders))
    }

    /// An empty line, or else what is wrong.
    pub fn say<T>(&mut self, outcome: &Result<T, impl ToString>) {
        let problem = outcome
            .as_ref()
            .err()
            .map(|error| error.to_string().replace(char::is_control, "?"));
        let _ = self
            .0
            .get_mut()
            .write_all(format!("{}\n", problem.unwrap_or_default()).as_bytes());
    }

    /// Tells the other end that it may go on.
    pub fn agree(&mut self) {
        self.say(&Ok::<_, String>(()));
    }

    pub fn hear(&mut self, who: &str) -> Result<(), String> {
        let mut answer = String::new();
        let _ = self.0.read_line(&mut answer);
        match answer.strip_suffix('\n') {
            Some("") => Ok(()),
            problem => Err(format!(
                "{who}: {}",
                problem.unwrap_or("it has crashed as it started")
            )),
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}
