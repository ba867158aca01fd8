//! The program's system calls whose arguments point to further pointers or descriptors, such as `readv` and `sendmsg`.
//! The host's kernel would follow those into the monitor's memory, or a protected library's. Other threads can change
//! them after a check, so the kernel gets a copy that has been checked.
#![allow(unsafe_code)]

use std::io::Result;

use libc::*;
use louver_sys::errno;
use louver_sys::memory::exposed;

use crate::thread::{Thread, pointer};

const MAX_CONTROL: u64 = 1 << 16;
/// The words of a msghdr.
const NAME: usize = 0;
const NAME_SIZE: usize = 1;
const VECTORS: usize = 2;
const CONTROL: usize = 4;
const CONTROL_SIZE: usize = 5;
const FLAGS: usize = 6;
const CONTROL_HEADER: usize = size_of::<cmsghdr>();

/// For sendmsg and recvmsg.
struct Message {
    header: [u64; 7],
    _vectors: Vec<u8>,
}

impl Thread {
    fn vectors(&self, address: u64, count: u64) -> Result<Vec<u8>> {
        if count > UIO_MAXIOV as u64 {
            return Err(errno(EINVAL));
        }
        let bytes = if count == 0 {
            Vec::new()
        } else {
            self.task.read(address, 16 * count as usize)?
        };
        for [start, length] in bytes.as_chunks::<8>().0.as_chunks::<2>().0 {
            if *length != [0; 8] {
                pointer(u64::from_le_bytes(*start))?;
            }
        }
        Ok(bytes)
    }

    /// readv and its like.
    pub fn transfer(&self, number: i64, mut arguments: [u64; 6]) -> Result<u64> {
        let vectors = self.vectors(arguments[1], arguments[2])?;
        arguments[1] = exposed(vectors.as_ptr());
        // SAFETY: `pass` needs the program's own pointers and descriptors, or checked copies. The kernel only reads
        // `vectors`, in which each buffer that is not empty starts in the program's memory. `with_file` checks the
        // file.
        self.with_file(arguments[0], || unsafe { self.pass(number, arguments) })
    }

    fn message(&self, address: u64) -> Result<Message> {
        let mut header = self.task.words::<7>(address)?;
        let vectors = self.vectors(header[VECTORS], header[VECTORS + 1])?;
        header[VECTORS] = exposed(vectors.as_ptr());
        pointer(header[NAME])?;
        Ok(Message {
            header,
            _vectors: vectors,
        })
    }

    /// Checks a message's control data. The kernel walks it in the same way, and refuses what is malformed.
    fn check_control(&self, mut control: &[u8]) -> Result<()> {
        while let Some(header) = control.first_chunk::<CONTROL_HEADER>() {
            let [size, kind]: [u64; 2] = zerocopy::transmute!(*header);
            let data = control
                .get(CONTROL_HEADER..size as usize)
                .ok_or(errno(EINVAL))?;
            // Those of other families hold pointers.
            if ![SOL_SOCKET, SOL_IP, SOL_IPV6, SOL_UDP].contains(&(kind as i32)) {
                return Err(errno(EINVAL));
            }
            let mut numbers = data.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it));
            if kind == SOL_SOCKET as u64 | (SCM_RIGHTS as u64) << 32
                && numbers.any(|it| self.cell.descriptors.is_monitors(it.into()))
            {
                return Err(errno(EBADF));
            }
            control = control
                .get((size as usize).next_multiple_of(8)..)
                .unwrap_or_default();
        }
        Ok(())
    }

    pub fn send(&self, socket: u64, address: u64, flags: u64) -> Result<u64> {
        let mut message = self.message(address)?;
        let control = match message.header[CONTROL_SIZE] {
            0 => Vec::new(),
            size @ ..=MAX_CONTROL => self.task.read(message.header[CONTROL], size as usize)?,
            _ => return Err(errno(ENOBUFS)),
        };
        message.header[CONTROL] = exposed(control.as_ptr());
        self.with_file(socket, || {
            self.check_control(&control)?;
            // SAFETY: `pass` needs the program's own pointers and descriptors, or checked copies. The kernel only reads
            // our copies of the header, the vectors and the control data, whose other pointers and descriptors have
            // been checked.
            unsafe {
                self.pass(
                    SYS_sendmsg,
                    [socket, exposed(&message.header), flags, 0, 0, 0],
                )
            }
        })
    }

    /// Serves `sendmmsg`, but sends only the first message, which that call's users must expect.
    pub fn send_many(&self, [socket, address, count, flags, ..]: [u64; 6]) -> Result<u64> {
        if count as u32 == 0 {
            return Ok(0);
        }
        let sent = self.send(socket, address, flags)? as u32;
        self.task
            .write(address + size_of::<msghdr>() as u64, &sent.to_le_bytes())
            .map(|()| 1)
    }

    pub fn receive(&self, socket: u64, address: u64, flags: u64) -> Result<u64> {
        let mut message = self.message(address)?;
        pointer(message.header[CONTROL])?;
        let arguments = [socket, exposed(&raw mut message.header), flags, 0, 0, 0];
        // SAFETY: `pass` needs the program's own pointers and descriptors, or checked copies. The kernel writes sizes
        // and flags to our copy of the header. The name, buffers and control data have been checked to be the
        // program's.
        let size = self.with_file(socket, || unsafe { self.pass(SYS_recvmsg, arguments) })?;
        self.task
            .give(address + 8 * NAME_SIZE as u64, &[message.header[NAME_SIZE]])?;
        self.task.give(
            address + 8 * CONTROL_SIZE as u64,
            &message.header[CONTROL_SIZE..=FLAGS],
        )?;
        Ok(size)
    }

    pub fn select_with_mask(&self, mut arguments: [u64; 6]) -> Result<u64> {
        let mask = if arguments[5] == 0 {
            [0; 2]
        } else {
            self.task.words(arguments[5])?
        };
        (arguments[1..5].iter().chain(&mask[..1])).try_for_each(|each| pointer(*each).map(drop))?;
        arguments[5] = exposed(&mask);
        // SAFETY: `pass` needs the program's own pointers, or checked copies. The kernel only reads `mask`, our copy.
        // The pointer in it, the three sets and the timeout have just been checked to be the program's.
        unsafe { self.pass(SYS_pselect6, arguments) }
    }

    /// Closes the program's descriptors in that range, and skips the monitor's.
    pub fn close_range(&self, first: u64, last: u64, flags: u64) -> Result<u64> {
        let (mut first, last) = (first & 0xffff_ffff, last & 0xffff_ffff);
        if first > last || flags as u32 & !CLOSE_RANGE_CLOEXEC != 0 {
            return Err(errno(EINVAL));
        }
        self.with_descriptors(|| {
            for end in self
                .cell
                .descriptors
                .all_marked()
                .filter(|it| *it <= last)
                .chain([last + 1])
            {
                if first < end {
                    // SAFETY: `pass` must close no descriptor of the monitor's. This range lies between two marked
                    // ones, and within `with_descriptors` the monitor has no others.
                    unsafe { self.pass(SYS_close_range, [first, end - 1, flags, 0, 0, 0]) }?;
                }
                first = first.max(end + 1);
            }
            Ok(0)
        })
    }
}
