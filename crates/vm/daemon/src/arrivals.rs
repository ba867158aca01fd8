//! Tells the daemon's main thread of new VMs.
//!
//! KVM sends a uevent when a VM is created, which gives the creator's thread id at once. A uevent can be lost, and
//! there is none for a VM that is older than the daemon, so every process is also scanned at the start and each 30
//! seconds.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use louver_discover::VmProcess;
use louver_vm::discover;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, recv, socket_with};

const KERNEL_GROUP: u32 = 1;
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// The uevent comes before the process has the VM's descriptor, which it may close at once.
const TIME_FOR_A_DESCRIPTOR: Duration = Duration::from_secs(2);
/// After that, the next scan finds it.
const TIME_FOR_A_VCPU: Duration = Duration::from_secs(60);
const MAX_EXPECTED: usize = 256;

pub struct Arrivals {
    uevents: OwnedFd,
    /// Processes whose new VM has no vCPU yet, and when to give up on each.
    expected: HashMap<i32, Instant>,
    next_scan: Instant,
}

/// The id of the thread that made a new VM.
fn creator(uevent: &[u8]) -> Option<i32> {
    let mut fields = str::from_utf8(uevent).ok()?.split('\0');
    let has = |wanted| fields.clone().any(|field| field == wanted);
    if !has("DEVNAME=kvm") || !has("EVENT=create") {
        return None;
    }
    fields
        .find_map(|field| field.strip_prefix("PID="))?
        .parse()
        .ok()
}

/// None once the thread has ended.
fn process_of(thread: i32) -> Option<i32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let id = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?;
    id.trim().parse().ok()
}

impl Arrivals {
    pub fn new() -> io::Result<Self> {
        let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
        let uevents = socket_with(family, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
        bind(&uevents, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
        Ok(Self {
            uevents,
            expected: HashMap::new(),
            next_scan: Instant::now(),
        })
    }

    fn listen(&mut self) {
        let milliseconds = if self.expected.is_empty() { 1000 } else { 50 };
        let patience = Timespec::try_from(Duration::from_millis(milliseconds)).ok();
        // A signal ends it early, which is as well.
        let _ = poll(
            &mut [PollFd::new(&self.uevents, PollFlags::IN)],
            patience.as_ref(),
        );

        let mut buffer = [0; 2048];
        loop {
            let thread = match recv(&self.uevents, &mut buffer[..], RecvFlags::DONTWAIT) {
                Ok((size, _)) => creator(&buffer[..size]),
                // Some uevents were lost.
                Err(Errno::NOBUFS) => {
                    self.scan_soon();
                    None
                }
                Err(_) => return,
            };
            match thread.map(process_of) {
                Some(Some(pid)) if self.expected.len() < MAX_EXPECTED => {
                    self.expected
                        .insert(pid, Instant::now() + TIME_FOR_A_DESCRIPTOR);
                }
                Some(_) => self.scan_soon(),
                None => {}
            }
        }
    }

    /// Not at once, so that no user can keep the daemon scanning, and the VM has its vCPUs by then.
    fn scan_soon(&mut self) {
        self.next_scan = self.next_scan.min(Instant::now() + TIME_FOR_A_DESCRIPTOR);
    }

    /// Waits for up to a second. VMs that were reported before may be among these.
    pub fn next(&mut self) -> louver_vm::Result<Vec<VmProcess>> {
        if Instant::now() >= self.next_scan {
            self.next_scan = Instant::now() + SCAN_INTERVAL;
            return discover::all();
        }
        self.listen();
        let mut found = Vec::new();
        self.expected
            .retain(|pid, deadline| match louver_discover::examine(*pid) {
                Ok(Some(process)) if process.vcpus == 0 => {
                    Instant::now() < *deadline + TIME_FOR_A_VCPU
                }
                Ok(None) => Instant::now() < *deadline,
                process => {
                    found.extend(process.ok().flatten());
                    false
                }
            });
        Ok(found)
    }
}

#[test]
fn only_a_new_vm_has_a_creator() {
    let uevent =
        "change@/devices/virtual/misc/kvm\0ACTION=change\0EVENT=create\0PID=42\0DEVNAME=kvm\0";
    assert_eq!(creator(uevent.as_bytes()), Some(42));
    assert_eq!(
        creator(uevent.replace("create", "destroy").as_bytes()),
        None
    );
}

#[test]
fn a_thread_stands_for_its_process() {
    let ask = || process_of(rustix::thread::gettid().as_raw_pid());
    let found = std::thread::spawn(ask).join().unwrap();
    assert_eq!(found, Some(std::process::id().cast_signed()));
    assert_eq!(process_of(i32::MAX), None);
}
