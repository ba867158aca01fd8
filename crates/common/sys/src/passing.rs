//! Sends and receives open descriptors over a Unix socket (`SCM_RIGHTS`), at most three with a message. Those that are
//! received are close-on-exec.

use std::io::{IoSlice, IoSliceMut, Result};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

/// The size of the control buffer for the most descriptors that one message carries.
const ROOM: usize = rustix::cmsg_space!(ScmRights(3));

pub fn send(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd]) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); ROOM];
    let mut extra = SendAncillaryBuffer::new(&mut room);
    if !files.is_empty() && !extra.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    let bytes = [IoSlice::new(bytes)];
    retry_on_intr(|| net::sendmsg(&socket, &bytes, &mut extra, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// How many bytes have come, and with which descriptors.
pub fn receive(socket: impl AsFd, bytes: &mut [u8]) -> Result<(usize, Vec<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); ROOM];
    let mut extra = RecvAncillaryBuffer::new(&mut room);
    let mut bytes = [IoSliceMut::new(bytes)];
    let received =
        retry_on_intr(|| net::recvmsg(&socket, &mut bytes, &mut extra, RecvFlags::CMSG_CLOEXEC))?;
    let files = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(Vec::from_iter(files)),
        _ => None,
    });
    Ok((received.bytes, files.unwrap_or_default()))
}
