//! The system calls whose arguments point to further pointers or descriptors. Other threads can change those,
//! so the kernel gets a copy that has been checked.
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
        // SAFETY: it only reads the copy, whose pointers are the program's.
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

    /// The kernel walks them in the same way, and refuses what is malformed.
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
            // SAFETY: it only reads the copies.
            unsafe {
                self.pass(
                    SYS_sendmsg,
                    [socket, exposed(&message.header), flags, 0, 0, 0],
                )
            }
        })
    }

    /// It sends only the first, which its callers must expect.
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
        // SAFETY: it writes to the header's numbers, and through pointers that are the program's.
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
        // SAFETY: it only reads the copy, and all else is the program's.
        unsafe { self.pass(SYS_pselect6, arguments) }
    }

    /// Around the monitor's own.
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
                    // SAFETY: none of them is the monitor's.
                    unsafe { self.pass(SYS_close_range, [first, end - 1, flags, 0, 0, 0]) }?;
                }
                first = first.max(end + 1);
            }
            Ok(0)
        })
    }
}
