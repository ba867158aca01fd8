//! The worker's handlers for a ghost's TCP and UDP sockets.
//!
//! A ghost has no network on the host. The proxy makes each connection from the guest, and the ghost holds a Unix
//! socket whose data the worker relays. A ghost can connect such a socket and set a few options on it, but cannot
//! listen.

use std::io::Result;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::*;
use louver_protocol::wire::{Reply, Request};
use louver_sys::errno;
use louver_sys::memory::Memory;
use socket2::Type;

use super::calls::{Call, DONE, Verdict};
use super::guest::Kind;
use super::stand_ins::{Socket, StandIn};
use crate::manifest::Channel;

/// Each takes a number.
const OPTIONS: [(c_int, c_int); 6] = [
    (SOL_SOCKET, SO_KEEPALIVE),
    (IPPROTO_TCP, TCP_NODELAY),
    (IPPROTO_IP, IP_TOS),
    (IPPROTO_IP, IP_RECVERR),
    (IPPROTO_IPV6, IPV6_TCLASS),
    (IPPROTO_IPV6, IPV6_RECVERR),
];

/// Parses a `sockaddr`. Its padding, which may hold anything of the ghost's, is left behind.
fn decode(bytes: &[u8]) -> Option<SocketAddr> {
    let (family, rest) = bytes.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let port = u16::from_be_bytes(*port);
    match u16::from_ne_bytes(*family).into() {
        AF_INET => Some((*rest.first_chunk::<4>()?, port).into()),
        AF_INET6 => {
            let (address, rest) = rest.get(4..)?.split_first_chunk::<16>()?;
            let scope = rest.first_chunk().map_or(0, |it| u32::from_ne_bytes(*it));
            Some(SocketAddrV6::new((*address).into(), port, 0, scope).into())
        }
        _ => None,
    }
}

fn encode(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address {
        SocketAddr::V4(it) => (AF_INET, [&it.ip().octets()[..], &[0; 8]].concat()),
        SocketAddr::V6(it) => (
            AF_INET6,
            [&[0; 4][..], &it.ip().octets(), &it.scope_id().to_ne_bytes()].concat(),
        ),
    };
    [
        &(family as u16).to_ne_bytes()[..],
        &address.port().to_be_bytes(),
        &rest,
    ]
    .concat()
}

impl Call<'_, '_> {
    fn guests_socket(&mut self, descriptor: u64) -> Result<Option<&mut Socket>> {
        Ok(match self.stand_in(descriptor)? {
            Some(StandIn::Socket(socket)) => Some(socket),
            _ => None,
        })
    }

    pub fn socket(&mut self, family: u64, kind: u64, protocol: u64) -> Result<Verdict> {
        let (family, flags) = (
            family as c_int,
            kind as c_int & (SOCK_CLOEXEC | SOCK_NONBLOCK),
        );
        if ![AF_INET, AF_INET6].contains(&family) {
            return Err(errno(EAFNOSUPPORT));
        }
        if !self.launch.rules.allows(Channel::Network) {
            return Err(self.launch.deny(
                "refused: this command may not use the network".into(),
                EACCES,
            ));
        }
        let is_datagram = match (kind as c_int & !flags, protocol as c_int) {
            (SOCK_STREAM, 0 | IPPROTO_TCP) => false,
            (SOCK_DGRAM, 0 | IPPROTO_UDP) => true,
            _ => return Err(errno(EPROTONOSUPPORT)),
        };
        let kind = if is_datagram {
            SOCK_SEQPACKET
        } else {
            SOCK_STREAM
        };
        let descriptor = self
            .stop
            .call(SYS_socket, &[AF_UNIX as u64, (kind | flags) as u64])?;
        let socket = Socket {
            is_v6: family == AF_INET6,
            is_datagram,
            connection: None,
            options: Default::default(),
        };
        self.register(descriptor, StandIn::Socket(socket))
            .map(Verdict::Answer)
    }

    pub fn connect(&mut self, descriptor: u64, address: u64, size: u64) -> Result<Verdict> {
        let Some(Socket {
            is_datagram,
            connection,
            options,
            ..
        }) = self.guests_socket(descriptor)?.cloned()
        else {
            return Ok(Verdict::Run);
        };
        let bytes = self
            .tracee()
            .read(address, size_of::<sockaddr_in6>().min(size as u32 as usize))?;
        let (address, guest) = (
            decode(&bytes).ok_or(errno(EAFNOSUPPORT))?,
            self.launch.guest.clone(),
        );
        if connection.is_some() {
            return Err(errno(EISCONN));
        }
        let handle = guest.open()?;
        let asked = guest.ask_with(
            Request::Connect {
                handle,
                address,
                is_datagram,
            },
            &[],
        );
        let (Reply::Connected(own), _) = asked.inspect_err(|_| guest.forget(handle))? else {
            return Err(errno(EIO));
        };
        for (option, value) in options {
            let _ = guest.set_option(handle, option, value);
        }
        (self.dial(
            descriptor,
            if is_datagram {
                Type::SEQPACKET
            } else {
                Type::STREAM
            },
        ))
        .and_then(|ours| guest.attach(handle, ours, Kind::Other, true, true))
        .inspect_err(|_| guest.close(handle))?;
        guest.let_flow(handle);
        self.guests_socket(descriptor)?
            .into_iter()
            .for_each(|it| it.connection = Some((handle, own, address)));
        Ok(DONE)
    }

    fn give(&self, bytes: &[u8], out: u64, size: u64) -> Result<Verdict> {
        let room = self.tracee().read(size, 4)?;
        let room = u32::from_ne_bytes(room.as_chunks().0[0]) as usize;
        self.tracee().write(out, &bytes[..bytes.len().min(room)])?;
        self.tracee()
            .write(size, &(bytes.len() as u32).to_ne_bytes())
            .map(|()| DONE)
    }

    pub fn address(
        &mut self,
        descriptor: u64,
        out: u64,
        size: u64,
        is_peers: bool,
    ) -> Result<Verdict> {
        let address = match self.stand_in(descriptor)? {
            Some(StandIn::Socket(socket)) => match (socket.connection, is_peers) {
                (Some((_, _, peer)), true) => peer,
                (Some((_, own, _)), false) => own,
                (None, true) => return Err(errno(ENOTCONN)),
                (None, false) if socket.is_v6 => (IpAddr::from(Ipv6Addr::UNSPECIFIED), 0).into(),
                (None, false) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            },
            Some(_) => return Err(errno(ENOTSOCK)),
            None => return Ok(Verdict::Run),
        };
        self.give(&encode(address), out, size)
    }

    pub fn set_option(
        &mut self,
        [descriptor, level, name, address, size, _]: [u64; 6],
    ) -> Result<Verdict> {
        let (tracee, level, name) = (self.tracee(), level as c_int, name as c_int);
        let Some(socket) = self
            .guests_socket(descriptor)?
            .filter(|_| OPTIONS.contains(&(level, name)) && size as u32 >= 4)
        else {
            return Ok(Verdict::Run);
        };
        let value = i32::from_ne_bytes(tracee.read(address, 4)?.as_chunks().0[0]);
        socket.options.insert((level, name), value);
        if let Some((handle, ..)) = socket.connection {
            self.launch.guest.set_option(handle, (level, name), value)?;
        }
        Ok(DONE)
    }

    pub fn get_option(
        &mut self,
        [descriptor, level, name, out, size, _]: [u64; 6],
    ) -> Result<Verdict> {
        let option = (level as c_int, name as c_int);
        let Some(socket) = self
            .guests_socket(descriptor)?
            .filter(|_| OPTIONS.contains(&option))
        else {
            return Ok(Verdict::Run);
        };
        let value = socket.options.get(&option).copied().unwrap_or(0);
        self.give(&value.to_ne_bytes(), out, size)
    }
}
