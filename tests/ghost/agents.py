"""Starts the three agents, as ghosts and unshielded, and speaks their protocols byte by byte."""

import hashlib
import os
import socket
import struct

from harness import PROXY, USER, Case, eventually

SOFTHSM = "/usr/lib/softhsm/libsofthsm2.so"
P11_CLIENT = "/usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-client.so"
DIGEST = hashlib.sha256(b"text").digest()


def counted(data):
    return struct.pack(">I", len(data)) + data


def longs(*numbers):
    return struct.pack(f">{len(numbers)}Q", *numbers)


class Client:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self.stream = self.socket.makefile("rb")
        try:
            self.begin()
        except OSError:
            self.__exit__()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()

    def read(self, count):
        if len(data := self.stream.read(count)) < count:
            raise ConnectionResetError
        return data

    def read_counted(self):
        return self.read(*struct.unpack(">I", self.read(4)))


class Ssh(Client):
    def begin(self):
        listing = self.ask(b"\x0b")
        self.key = listing[9:][:int.from_bytes(listing[5:9])]

    def ask(self, request):
        self.socket.sendall(counted(request))
        return self.read_counted()

    def sign(self):
        return self.ask(b"\x0d" + counted(self.key) + counted(DIGEST) + struct.pack(">I", 2))[0] == 14


class Gpg(Client):
    def begin(self):
        self.answer()
        keys = [line.split()[2].decode() for line in self.ask("KEYINFO --list")[:-1]]
        self.key = next(it for it in keys if b"Curve25519" not in self.ask(f"READKEY {it}")[0])

    def answer(self, data=b""):
        lines = []
        while not lines or not lines[-1].startswith((b"OK", b"ERR")):
            lines.append(self.read(1) + self.stream.readline())
            if lines[-1].startswith(b"INQUIRE"):
                self.socket.sendall(data + b"END\n")
        return lines

    def ask(self, line):
        self.socket.sendall(line.encode() + b"\n")
        return self.answer()

    def sign(self):
        lines = f"SIGKEY {self.key}", f"SETHASH 8 {DIGEST.hex()}", "PKSIGN"
        return all(self.ask(line)[-1].startswith(b"OK") for line in lines)


class Pkcs11(Client):
    def begin(self):
        self.socket.sendall(b"\0")
        self.read(1)
        self.ask(1, "ayyay", b"\1" + counted(b"PRIVATE-GNOME-KEYRING-PKCS11-PROTOCOL-V-1") + b"\0\1" + counted(b"\0"))
        self.slot = self.ask(4, "yfu", b"\1" + struct.pack(">I", 8))[5:13]
        self.session = self.ask(10, "uu", self.slot + longs(6))
        assert self.ask(18, "uuay", self.session + longs(1) + b"\1" + counted(b"1234")) == b""
        self.key = self.find(3)

    def ask(self, call, types, arguments):
        """Returns the results, or the number of an error."""
        self.socket.sendall(
            struct.pack(">II", 1, 0) + counted(struct.pack(">I", call) + counted(types.encode()) + arguments)
        )
        self.read(8)
        reply = self.read_counted()
        results = reply[8:][int.from_bytes(reply[4:8]):]
        return results if reply[:4] != bytes(4) else int.from_bytes(results)

    def find(self, kind):
        self.ask(26, "uaA", self.session + struct.pack(">IIBI", 1, 0, 1, 8) + longs(kind))
        found = self.ask(27, "ufu", self.session + struct.pack(">I", 1))[5:]
        self.ask(28, "u", self.session)
        return found

    def attribute(self, handle, number):
        return self.ask(24, "uufA", self.session + handle + struct.pack(">III", 1, number, 1024))

    def sign(self):
        if self.ask(42, "uMu", self.session + struct.pack(">II", 1, 0xFFFFFFFF) + self.key) != b"":
            return False
        return isinstance(
            self.ask(43, "uayfy", self.session + b"\1" + counted(DIGEST) + struct.pack(">I", 1024)), bytes
        )


CLIENTS = {"ssh-agent": Ssh, "gpg-agent": Gpg, "p11-kit": Pkcs11}
# Each makes keys in the guest, in the directory beside it.
KEYS = {
    "ssh-agent": (".ssh", "ssh-keygen -q -t $KIND -N '' -f .ssh/id"),
    "gpg-agent": (
        ".gnupg",
        "gpg -q --batch --passphrase '' --quick-generate-key 'a <a@example.org>' $KIND; gpgconf --kill all",
    ),
    "p11-kit": (
        ".softhsm",
        """
        echo "directories.tokendir = $HOME/.softhsm" >softhsm.conf
        openssl req -config /dev/null -x509 -newkey rsa -nodes -subj /CN=web -keyout key -out certificate
        softhsm2-util --init-token --free --label web --pin 1234 --so-pin 1234
        softhsm2-util --import key --token web --label tls --id 01 --pin 1234""",
    ),
}
UNSHIELDED = {
    "ssh-agent": "exec ssh-agent -a $SOCKET sh -c 'ssh-add -q .ssh/id; echo ready; exec cat'",
    "gpg-agent": "exec gpg-agent --daemon "
    "sh -c 'ln -s $(gpgconf --list-dirs agent-socket) $SOCKET; echo ready; exec cat'",
    "p11-kit": f"/usr/libexec/p11-kit/p11-kit-server -f --provider {SOFTHSM} -n $SOCKET pkcs11: |"
    "(read; echo ready; cat)",
}


class AgentCase(Case):
    def make_keys(self, agent, kind=None):
        """The ghost gets a copy of them."""
        directory, script = KEYS[agent]
        kind = kind or {"ssh-agent": "ed25519", "gpg-agent": "future-default"}.get(agent, "")
        env = dict(KIND=kind, SOFTHSM2_CONF=self.home / "softhsm.conf")
        self.assert_ok(self.shell(f"set -e; mkdir -m 700 {directory}; {script}", env=env))
        self.host.must("enroll", "vm", agent)
        self.host.must("import", "vm", agent, "--uid", USER, "--from", self.home / directory)

    def serve(self, agent, path=None, **rest):
        path = path or self.home / f"{agent}.socket"
        self.proxy = self.begin(
            PROXY, "ghost", "serve", "--listen", path, "--", agent, is_ghost=False, awaits=None, **rest
        )
        self.assertRegex(self.proxy.stderr.readline(), "hidden from this guest: .* socket")
        return path

    def serve_unshielded(self, agent):
        path = self.home / f"unshielded-{agent}"
        env = dict(SOCKET=path, SOFTHSM2_CONF=self.home / "softhsm.conf")
        process = self.begin("bash", "-c", UNSHIELDED[agent], is_ghost=False, env=env, start_new_session=True)
        self.addCleanup(os.killpg, process.pid, 9)
        eventually(path.exists)
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(str(path))
            server = struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self.addCleanup(self.native, "kill", "-9", server)
        return path

    def connect(self, agent, path):
        """p11-kit's server takes only its own user."""
        os.setegid(USER)
        os.seteuid(USER)
        try:
            client = CLIENTS[agent](path)
        finally:
            os.seteuid(0)
            os.setegid(0)
        return self.enterContext(client)
