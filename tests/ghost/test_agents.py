"""Ghosts that listen: stock clients use their keys, and a hostile one gets none and changes none."""

import concurrent.futures
import os
import re
import ssl
import socket
import struct

import sshd
from agents import CLIENTS, P11_CLIENT, SOFTHSM, AgentCase, counted, longs
from harness import DEADLINE, PROXY, STAGE, USER, eventually, proc, threads
from sandbox import Systemd

NGINX = """
daemon off; ssl_engine pkcs11; pid pid; error_log stderr; env P11_KIT_SERVER_ADDRESS; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen unix:{home}/web ssl;
        ssl_certificate certificate;
        ssl_certificate_key "engine:pkcs11:pkcs11:token=web;object=tls;type=private;pin-value=1234";
    }}
}}
"""
GIT = """
git config --global user.name a; git config --global user.email a@example.org
git init -q work; cd work; git commit -qS --allow-empty -m first; git verify-commit HEAD
"""


def secret_of_gpg(home):
    """The last bytes of a key, since only some of its forms start with a zero."""
    keys = sorted((home / ".gnupg/private-keys-v1.d").iterdir())
    return [re.search(rb"\(d#\w*(\w{16})#", re.sub(rb"\s", b"", it.read_bytes()))[1] for it in keys]


class StockClients(AgentCase):
    def test_ssh_scp_and_git(self):
        self.make_keys("ssh-agent")
        (self.home / ".ssh/id").unlink()
        login = self.enterContext(sshd.serving(self.top / "sshd", (self.home / ".ssh/id.pub").read_text()))
        remote = self.top / "remote"
        remote.mkdir()
        os.chown(remote, 65531, USER)
        options = (
            f"-F/dev/null -oUserKnownHostsFile={self.home}/hosts -oUser=tester -oPort={login[1]} {login[4]} {login[5]}"
        )
        script = f"""set -e
            ssh {options} localhost 'id -un; git init -q --bare {remote}/bare'
            seq 9999 >a; scp {options} a localhost:{remote}; cmp a {remote}/a
            git config --global gpg.format ssh; git config --global user.signingKey ~/.ssh/id.pub
            echo "a@example.org $(cat .ssh/id.pub)" >signers; git config --global gpg.ssh.allowedSignersFile ~/signers
            {GIT} export GIT_SSH_COMMAND="ssh {options}"
            git push -q localhost:{remote}/bare HEAD; git clone -q localhost:{remote}/bare ../copy
            git -C ../copy log --format=%G?
        """
        self.assert_prints(self.shell(script, env=dict(SSH_AUTH_SOCK=self.serve("ssh-agent"))), "tester", "G")
        fingerprint = self.assert_ok(self.native("ssh-keygen", "-lf", ".ssh/id.pub")).split()[1]
        self.assertEqual(self.host.audit().count(f'action="sign" key="{fingerprint}"'), 5)
        self.assertNotIn("denied", self.host.audit())

    def serve_gpg(self):
        self.assert_ok(self.shell("rm -r .gnupg/private-keys-v1.d"))
        self.serve("gpg-agent", self.assert_ok(self.native("gpgconf", "--list-dirs", "agent-socket")).strip())

    def test_gpg_and_git(self):
        self.make_keys("gpg-agent")
        self.serve_gpg()
        script = f"set -e; echo text | gpg -ser a@example.org | gpg -qd; gpg -K --with-colons | grep -c ^s[es]; {GIT}"
        self.assert_prints(self.shell(script), "text", 2)
        self.assertEqual(re.findall(r'event=used .* action="(\w+)"', self.host.audit()), ["sign", "decrypt", "sign"])
        self.assertNotIn("denied", self.host.audit())

    def test_gpg_gives_a_passphrase_that_the_host_has_set(self):
        self.make_keys("gpg-agent")
        change = "gpg", "--no-tty", "--command-fd=0", "--passwd", "a@example.org"
        self.assert_ok(
            self.host.louver("upkeep", "vm", "gpg-agent", "--uid", USER, "--", *change, input="sesame\n" * 4)
        )
        self.serve_gpg()
        sign = "gpg", "--batch", "--pinentry-mode=loopback", "-as", "--passphrase"
        self.assert_says(self.native(*sign, "wrong", input="text"), 2, "Bad passphrase")
        self.assert_ok(self.native(*sign, "sesame", input="text"))
        ghost = self.connect("gpg-agent", self.assert_ok(self.native("gpgconf", "--list-dirs", "agent-socket")).strip())
        self.assertTrue(ghost.sign())
        self.assertNotIn(b"sesame", b"".join(ghost.ask(f"GET_PASSPHRASE --data --no-ask {ghost.key} X X X")))
        ghost.ask(f"CLEAR_PASSPHRASE --mode=normal {ghost.key}")
        self.assertFalse(ghost.sign())

    def test_nginx(self):
        self.make_keys("p11-kit")
        self.assert_ok(self.shell("rm -r key .softhsm"))
        env = dict(P11_KIT_SERVER_ADDRESS=f"unix:path={self.serve('p11-kit')}", PKCS11_MODULE_PATH=P11_CLIENT)
        settings = self.write("nginx.conf", NGINX.format(home=self.home))
        nginx = self.begin(
            STAGE / "bin/nginx", "-e", "stderr", "-p", self.home, "-c", settings, is_ghost=False, awaits=None, env=env
        )
        self.addCleanup(lambda: (nginx.terminate(), nginx.wait(DEADLINE)))
        eventually(lambda: (self.home / "pid").exists() or self.assertIsNone(nginx.poll() and nginx.stderr.read()))
        context = ssl.create_default_context(cafile=self.home / "certificate")
        with context.wrap_socket(socket.socket(socket.AF_UNIX), server_hostname="web") as client:
            client.connect(str(self.home / "web"))
        self.assertIn('action="sign" key="pkcs11:object=tls;id=%01"', self.host.audit())
        self.assertNotIn("denied", self.host.audit())


class Hostile(AgentCase):
    """Each sends every request to the ghost, and then to the same agent unshielded, which obeys."""

    def test_ssh_agent(self):
        self.make_keys("ssh-agent")
        ghost, plain = (self.connect("ssh-agent", it("ssh-agent")) for it in (self.serve, self.serve_unshielded))
        bodies = b"", counted(ghost.key), counted(SOFTHSM.encode()) + counted(b"1234"), counted(b"query")
        answered = {kind for kind in range(256) for body in bodies if ghost.ask(bytes([kind]) + body) != b"\5"}
        self.assertEqual(answered, {11})
        self.assertTrue(ghost.sign())
        self.assertEqual((plain.ask(b"\x12" + counted(plain.key)), plain.sign()), (b"\6", False))

    def test_gpg_agent(self):
        self.make_keys("gpg-agent")
        ghost, plain = (self.connect("gpg-agent", it("gpg-agent")) for it in (self.serve, self.serve_unshielded))
        commands = [line.split()[1].decode() for line in plain.ask("HELP")[:-1]]
        before, answered, heard = self.unsealed("gpg-agent"), set(), b""
        self.assertGreater(len(commands), 30)
        for command in sorted(set(commands) - {"BYE"}):
            for words in (
                "",
                ghost.key,
                f"--force {ghost.key}",
                "--export",
                f"--data {ghost.key}",
                "pinentry-program=/bin/sh",
            ):
                for line in f"{command} {words}", f"{command.lower()}\t{words}\r", f"NOP\0{command} {words}":
                    lines = ghost.ask(line)
                    heard += b"".join(lines)
                    answered |= set() if b"Forbidden" in lines[-1] else {command}
        expected = "NOP RESET OPTION HAVEKEY KEYINFO READKEY SIGKEY SETKEY SETKEYDESC PKSIGN PKDECRYPT"
        expected += " GET_PASSPHRASE CLEAR_PASSPHRASE"
        self.assertEqual(answered, set(expected.split()))
        for secret in secret_of_gpg(self.home):
            self.assertFalse(secret in heard or bytes.fromhex(secret.decode()) in heard)
        self.assertTrue(ghost.sign())
        self.assertEqual(self.unsealed("gpg-agent"), before)
        for line in "KEYWRAP_KEY --export", f"EXPORT_KEY {plain.key}", f"DELETE_KEY --force {plain.key}":
            self.assertEqual(plain.ask(line)[-1], b"OK\n")

    def test_gpg_agent_takes_no_command_among_data(self):
        self.make_keys("gpg-agent")
        path = self.serve("gpg-agent")
        ghost = self.connect("gpg-agent", path)
        ghost.ask(f"SETKEY {ghost.key}")
        ghost.socket.sendall(b"PKDECRYPT\n")
        self.assertRaises(ConnectionResetError, ghost.answer, f"DELETE_KEY --force {ghost.key}\n".encode())
        self.assertTrue(self.connect("gpg-agent", path).sign())

    def add_careless_keys(self):
        """Makes a private and a secret key that SoftHSM itself would give out, and seals them too."""
        plain = self.connect("p11-kit", self.serve_unshielded("p11-kit"))
        flags = b"".join(struct.pack(">IBIB", *it) for it in [(1, 1, 1, 1), (0x103, 1, 1, 0), (0x162, 1, 1, 1)])
        size = struct.pack(">IBIQ", 0x161, 1, 8, 16)
        made = plain.ask(58, "uMaA", plain.session + struct.pack(">III", 0x1080, 0xFFFFFFFF, 4) + flags + size)
        public = struct.pack(">IIBIQ", 1, 0x121, 1, 8, 1024)
        pair = plain.ask(
            59, "uMaAaA", plain.session + struct.pack(">II", 0, 0xFFFFFFFF) + public + struct.pack(">I", 3) + flags
        )
        self.host.must("import", "vm", "p11-kit", "--uid", USER, "--from", self.home / ".softhsm")
        return plain, [plain.attribute(made, 0x11)[17:33], plain.attribute(pair[8:], 0x123)[17:33]]

    def test_p11_kit(self):
        self.make_keys("p11-kit")
        plain, secrets = self.add_careless_keys()
        self.assertEqual([len(set(it)) > 4 for it in secrets], [True, True])
        ghost = self.connect("p11-kit", self.serve("p11-kit"))
        ghost.find(4)
        ghost.ask(26, "uaA", ghost.session + bytes(4))
        found = ghost.ask(27, "ufu", ghost.session + struct.pack(">I", 9))[5:]
        handles = [found[at:at + 8] for at in range(0, len(found), 8)]
        ghost.ask(28, "u", ghost.session)
        self.assertEqual(len(handles), 4)
        values = [ghost.attribute(handle, number) for handle in handles for number in range(0x200)]
        self.assertFalse(any(secret in it for it in values if isinstance(it, bytes) for secret in secrets))

        changing = {9, 14, 15, 16, 17, 20, 21, 22, 25, 31, 32, 35, 36, 40, 46, 47, *range(52, 64), *range(65, 100), 0}
        self.assertEqual({ghost.ask(call, "uu", ghost.session + ghost.key) for call in changing}, {0x54})
        self.assertEqual(ghost.ask(18, "uuay", ghost.session + longs(0) + b"\1" + counted(b"1234")), 0x103)
        # AES-GCM's parameter has pointers.
        self.assertEqual(
            ghost.ask(29, "uMu", ghost.session + struct.pack(">I", 0x1087) + counted(bytes(48)) + ghost.find(4)), 0x70
        )
        self.assertTrue(ghost.sign())
        self.assertEqual(plain.ask(22, "uu", plain.session + plain.key), b"")

    def test_a_guest_chooses_no_argument(self):
        for agent in CLIENTS:
            self.host.must("enroll", "vm", agent)
            self.assert_says(self.ghost(agent), 1, "listens; start it by")
            self.assert_says(self.ghost(agent, "sh"), 1, "is not allowed")
        self.assert_says(self.ghost("ssh-keygen", "-l"), 1, "is not enrolled")


class Serving(AgentCase):
    def test_64_clients_at_once_lose_no_signature(self):
        for agent in CLIENTS:
            with self.subTest(agent):
                self.make_keys(agent)
                path = self.serve(agent)
                clients = [self.connect(agent, path) for _ in range(64)]
                with concurrent.futures.ThreadPoolExecutor(64) as pool:
                    self.assertEqual(
                        list(pool.map(lambda it: [it.sign() for _ in range(3)], clients)), [[True] * 3] * 64
                    )

    def test_clients_that_come_and_go_leave_nothing(self):
        self.make_keys("ssh-agent")
        path = self.serve("ssh-agent")
        self.connect("ssh-agent", path)

        def held():
            processes = self.proxy.pid, self.host.processes()[1]
            return [(len(threads(it)), len(os.listdir(f"/proc/{it}/fd"))) for it in processes]

        before = held()
        for _ in range(300):
            with CLIENTS["ssh-agent"](path) as client:
                client.socket.sendall(counted(b"\x0b") + b"\0\0")
        eventually(lambda: all(now[0] <= was[0] + 1 and now[1] <= was[1] for now, was in zip(held(), before)))

    def test_it_comes_back_after_the_daemon(self):
        self.make_keys("ssh-agent")
        path = self.serve("ssh-agent")
        client = self.connect("ssh-agent", path)
        self.host.stop()
        self.assertRaises(ConnectionError, client.sign)
        self.assertRaises(ConnectionError, self.connect, "ssh-agent", path)
        self.host.start()
        self.assertTrue(self.connect("ssh-agent", path).sign())

    def test_its_memory_is_committed(self):
        def absent_pages():
            self.assertTrue(self.connect("ssh-agent", path).sign())
            (pid,) = self.host.processes("ssh-agent")
            areas = re.findall(r"^\S+ rw-p .*\nSize: +(\d+)(?:.*\n)+?Rss: +(\d+)", proc(pid, "smaps"), re.MULTILINE)
            return sum(int(size) - int(resident) for size, resident in areas)

        self.make_keys("ssh-agent")
        path = self.serve("ssh-agent")
        self.assertEqual(absent_pages(), 0)
        shipped = (STAGE / "share/louver/manifests/ghost/ssh-agent.toml").read_text()
        self.host.must("enroll", "vm", self.write("paged.toml", f"demand_paging = true\n{shipped}"))
        eventually(lambda: not self.host.processes())
        self.assertGreater(absent_pages(), 0)

    def test_any_other_protocol_passes_whole(self):
        shipped = (STAGE / "share/louver/manifests/ghost/ssh-agent.toml").read_text()
        self.make_keys("ssh-agent")
        self.host.must(
            "enroll", "vm", self.write("any.toml", shipped.replace('protocol = "ssh-agent"', 'protocol = "any"'))
        )
        client = self.connect("ssh-agent", self.serve("ssh-agent"))
        self.assertEqual((client.sign(), client.ask(b"\x13"), client.sign()), (True, b"\6", False))
        self.assertIn('action="connect"', self.host.audit())

    def test_systemd_starts_it_on_demand(self):
        self.make_keys("ssh-agent")
        self.host.must("import", "vm", "ssh-agent", "--uid", 0, "--from", self.home / ".ssh")
        systemd = Systemd(self, self.new_home("units"), DEADLINE)
        # Root's home is read-only in there.
        systemd.write("louver-agent@.service.d/home.conf", f"[Service]\nEnvironment=HOME={self.home}\n")
        install = "env", f"HOME={self.home}", PROXY, "ghost", "install", "--system", "--socket", self.host.socket()
        self.assert_says(systemd.inside(*install, "gpg-agent"), 1, "is not enrolled")
        self.assert_prints(systemd.inside(*install, "ssh-agent"), "export SSH_AUTH_SOCK=/run/louver/ssh-agent")
        self.assertEqual(systemd.systemctl("show", "-P", "ActiveState", "louver-agent@ssh-agent"), "inactive")
        listing = "env", "SSH_AUTH_SOCK=/run/louver/ssh-agent", "ssh-add", "-l"
        self.assertIn("ED25519", self.assert_ok(systemd.inside(*listing)))
        self.host.stop()
        self.assertNotEqual(systemd.inside(*listing).returncode, 0)
        self.host.start()
        self.assertIn("ED25519", self.assert_ok(systemd.inside(*listing)))
        systemd.systemctl("stop", "louver-agent@ssh-agent")
        self.assertIn("ED25519", self.assert_ok(systemd.inside(*listing)))
