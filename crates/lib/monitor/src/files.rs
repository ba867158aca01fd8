//! Serves a protected library's system calls on files, in the monitor. Each call's buffers are copied out of the
//! library's memory and sent to its *broker*, the process that holds its descriptors, and the results are copied back.
//! So the program has none of those descriptors. A call that `shapes` does not list fails. Most calls
//! go by a `hatch` instead, and never come here.

use std::io::Result;

use libc::*;
use louver_crossing::files::{Shape, forbid_waiting, shapes};
use louver_sys::errno;
use louver_sys::memory::Memory;

use crate::broker::{Broker, Buffer, Request};
use crate::life::Served;
use crate::memory::Reach;

/// A request for more bytes becomes a short read or write.
const MAX_TRANSFER: u64 = 1 << 26;
const MAX_SIZED: usize = 1 << 16;
const LARGEST_STRUCT: usize = 256;

fn buffer(reach: Reach, shape: Shape, address: u64, length: u64) -> Result<Option<Buffer>> {
    let (bytes, room) = match shape {
        _ if address == 0 => return Ok(None),
        Shape::Number => return Ok(None),
        Shape::Path => {
            reach.check(address, PATH_MAX as u64)?;
            let mut text = reach.read_some(address, PATH_MAX as usize);
            let why = if text.len() < PATH_MAX as usize {
                EFAULT
            } else {
                ENAMETOOLONG
            };
            text.truncate(1 + memchr::memchr(0, &text).ok_or(errno(why))?);
            (text, 0)
        }
        Shape::In(size) => (reach.checked_read(address, size)?, 0),
        Shape::InOut(size) => (reach.checked_read(address, size)?, size),
        Shape::Sized => {
            let size =
                u32::from_le_bytes(reach.checked_read(address, 4)?.as_chunks().0[0]) as usize;
            let mut bytes = reach.checked_read(address, size.clamp(4, MAX_SIZED))?;
            // The kernel must find the size that the broker has room for, and may read its own struct whole.
            let room = bytes.len();
            bytes[..4].copy_from_slice(&(size.min(room) as u32).to_le_bytes());
            bytes.resize(room.max(LARGEST_STRUCT), 0);
            (bytes, room)
        }
        Shape::Out(size) => (Vec::new(), size),
        Shape::Written => (reach.checked_read(address, length as usize)?, 0),
        Shape::Read => (Vec::new(), length as usize),
    };
    Ok(Some(Buffer { bytes, room }))
}

fn gather(reach: Reach, broker: &mut Broker, number: i64, mut arguments: [u64; 6]) -> Result<u64> {
    let vectors = reach.checked_read(arguments[1], 16 * arguments[2].min(1024) as usize)?;
    let mut bytes = Vec::new();
    for [start, length] in vectors.as_chunks::<8>().0.as_chunks::<2>().0 {
        let length = u64::from_le_bytes(*length).min(MAX_TRANSFER - bytes.len() as u64);
        bytes.extend(reach.checked_read(u64::from_le_bytes(*start), length as usize)?);
    }
    arguments[2] = bytes.len() as u64;
    let request = Request {
        number: if number == SYS_writev {
            SYS_write
        } else {
            SYS_pwrite64
        },
        arguments,
        buffers: vec![None, Some(Buffer { bytes, room: 0 })],
    };
    Ok(broker.call(&request)?.0)
}

fn forward(reach: Reach, broker: &mut Broker, number: i64, mut arguments: [u64; 6]) -> Result<u64> {
    let unknown = if number == SYS_ioctl { ENOTTY } else { ENOSYS };
    let shapes = shapes(number, arguments[1]).ok_or(errno(unknown))?;
    let mut buffers = Vec::new();
    for (index, shape) in shapes.iter().enumerate() {
        if matches!(shape, Shape::Read | Shape::Written) {
            arguments[index + 1] = arguments[index + 1].min(MAX_TRANSFER);
        }
        buffers.push(buffer(
            reach,
            *shape,
            arguments[index],
            arguments[index + 1],
        )?);
    }
    let request = Request {
        number,
        arguments,
        buffers,
    };
    let (result, mut bytes) = broker.call(&request)?;
    if let Some(index) = request.returned() {
        if matches!(shapes[index], Shape::Read) {
            bytes.truncate(result as usize);
        }
        reach.checked_write(arguments[index], &bytes)?;
    }
    Ok(result)
}

pub fn serve(
    reach: Reach,
    broker: Option<&mut Broker>,
    number: i64,
    mut arguments: [u64; 6],
) -> Served {
    let Some(broker) = broker else {
        return Served::Crashed;
    };
    let would_wait = forbid_waiting(number, &mut arguments);
    let outcome = match [SYS_writev, SYS_pwritev].contains(&number) {
        true => gather(reach, broker, number, arguments),
        false => forward(reach, broker, number, arguments),
    };
    match outcome.as_ref().map_err(|error| error.raw_os_error()) {
        Err(Some(EAGAIN)) if would_wait => Served::Later,
        Err(None) => Served::Crashed,
        _ => Served::Answer(outcome),
    }
}
