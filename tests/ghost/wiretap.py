"""Stands between a proxy and the daemon, as a compromised guest would: it records, and may lie."""

import contextlib
import os
import socket
import struct
import threading
import uuid

from harness import USER

# The first bytes of a message are its variants' numbers.
REQUEST = 0
OPEN, READ, LIST, RENAME, WRITE = ([REQUEST, it] for it in (0, 5, 3, 10, 6))
WANT, STARTED = [3], [5]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def signed(number):
    return varint(2 * number if number >= 0 else -2 * number - 1)


def frame(message, payload=b""):
    return struct.pack("<II", len(payload), len(message)) + payload + bytes(message)


def frames(connection):
    with connection.makefile("rb") as stream, contextlib.suppress(OSError, struct.error):
        while True:
            payload, message = struct.unpack("<II", stream.read(8))
            yield stream.read(payload), stream.read(message)


class Wiretap:
    """`lie` sees each message of the host's. Any bytes that it returns go to the host, and the proxy hears nothing."""

    def __init__(self, case, lie=lambda message: None):
        self.path, self.target, self.lie = case.top / f"tap-{uuid.uuid4()}", case.host.socket(), lie
        self.to_guest, self.to_host = [], []
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(self.path))
        self.server.listen()
        os.chown(self.path, USER, USER)
        self.env = dict(LOUVER_GHOST_SOCKET=self.path, LOUVER_GHOST_CLAIM=",".join(case.host.claims))
        threading.Thread(target=self.serve, daemon=True).start()

    def serve(self):
        with self.server, self.server.accept()[0] as proxy, socket.socket(socket.AF_UNIX) as host:
            host.connect(str(self.target))
            self.lock = threading.Lock()
            threading.Thread(target=self.pass_up, args=(proxy, host), daemon=True).start()
            with contextlib.suppress(OSError):
                for payload, message in frames(host):
                    self.to_guest.append((message, payload))
                    if (answer := self.lie(message)) is None:
                        proxy.sendall(frame(message, payload))
                        continue
                    with self.lock:
                        host.sendall(answer)
            for each in (proxy, host):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

    def pass_up(self, proxy, host):
        with contextlib.suppress(OSError):
            for payload, message in frames(proxy):
                self.to_host.append((message, payload))
                with self.lock:
                    host.sendall(frame(message, payload))
            host.shutdown(socket.SHUT_WR)

    def seen(self):
        return b"".join(message + payload for message, payload in self.to_guest)


def at(start, answer):
    return lambda message: answer if message.startswith(bytes(start)) else None
