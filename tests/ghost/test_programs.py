"""Debian's programs give the same results as ghosts, and cannot be talked out of their secrets."""

import bz2
import os
import pty
import random
import re
import select
import signal
import subprocess
import termios
import time

import sshd
from harness import DEADLINE, PROXY, USER, Case, eventually, proc
from wiretap import Wiretap

DATA = random.Random(1).randbytes(3 << 20) + bytes(1 << 20)
SOURCE = """#include <math.h>
#include <stdio.h>
#include "own.h"
int main(int count, char **words) { int unused; return printf("%s %.1f\\n", WORD, sqrt(count)) < 0; }
"""


class Programs(Case):
    def assert_same(self, script, files):
        """In two homes, with $G before each program that is a ghost in one of them."""
        outcomes = []
        for prefix in ("", f"{PROXY} --quiet --"):
            home = self.new_home(f"home-{len(outcomes)}")
            for name, contents in files.items():
                os.utime(self.write(home / name, contents), (1000, 1000))
            result = self.shell(script, home=home, env=dict(G=prefix))
            left = {it.name: (it.stat().st_mode, hash(it.read_bytes())) for it in home.iterdir() if it.is_file()}
            outcomes.append((result.returncode, result.stdout, result.stderr, left))
        self.assertEqual(*outcomes)
        self.assertIn("event=exited", self.host.audit())
        return outcomes[0]

    def at_terminal(self, command, *dialogue):
        """Answers each prompt, and returns the status and all that was shown."""
        ours, theirs = pty.openpty()
        os.chown(os.ttyname(theirs), USER, USER)
        command = ["setsid", "--ctty", "--wait", PROXY, "--quiet", "--", *command]
        process = self.begin(*command, is_ghost=False, awaits=None, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        shown = b""
        with open(ours, "r+b", buffering=0) as terminal:
            for prompt, answer in [*dialogue, (None, None)]:
                start = len(shown)
                try:
                    while not prompt or prompt not in shown[start:]:
                        shown += terminal.read(4096)
                    if prompt == b"passphrase:":
                        # gpg drops what is typed before it has turned echo off.
                        eventually(lambda: not termios.tcgetattr(terminal)[3] & termios.ECHO)
                    terminal.write(answer)
                except OSError:
                    self.assertIsNone(prompt, shown)
                except AssertionError:
                    self.fail(f"no {prompt} in {shown}")
        return process.wait(DEADLINE), shown


class BrokenPipes(Case):
    manifests = ["bzip2", "toy"]

    def test_a_writer_that_waits_gets_sigpipe(self):
        self.write("a.bz2", bz2.compress(bytes(16 << 20)))
        process = self.begin("bzcat", "a.bz2", awaits=None)
        (pid,) = eventually(lambda: self.host.processes("bzip2"))

        def is_stuck():
            before = proc(pid, "schedstat")
            time.sleep(0.2)
            return proc(pid, "syscall").startswith("1 0x1 ") and proc(pid, "schedstat") == before
        eventually(is_stuck)
        process.stdout.close()
        self.assertEqual((process.wait(DEADLINE), process.stderr.read()), (-signal.SIGPIPE, ""))

    def test_an_idle_writer_gets_it_once_a_write_has_failed_in_the_guest(self):
        process = self.begin("toy", "hold", 4)
        (pid,) = self.host.processes("toy")
        pipe = os.open(f"/proc/{pid}/fd/1", os.O_WRONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, pipe)
        breaking = select.poll()
        breaking.register(pipe, select.POLLERR)
        process.stdout.close()
        print("x", file=process.stdin, flush=True)
        self.assertTrue(breaking.poll(1000 * DEADLINE))
        print("x", file=process.stdin, flush=True)
        self.assertEqual(process.wait(DEADLINE), -signal.SIGPIPE)


class Bzip2(Programs):
    manifests = ["bzip2"]

    def test_files_pipes_and_failures(self):
        _, output, errors, _ = self.assert_same("""
            chmod 640 a; $G bzip2 -v a; stat -c %Y a.bz2; $G bunzip2 -k a.bz2; $G bzip2 a; echo $?
            $G bzip2 -1 <a | $G bzcat | cmp - a; $G bzip2 -c <(cat a) >>b.bz2; $G bzip2 -t bad.bz2 none; echo $?
            $G bzcat a.bz2 | head -c1 >/dev/null; echo ${PIPESTATUS[0]}; $G bzip2 -c /usr/bin/env | cksum
            $G bzip2 --help 2>&1 | head -n 3; $G bzip2 -tv a.bz2 2>/dev/full; echo $?
        """, {"a": DATA, "bad.bz2": "x"})
        self.assertEqual(output.split()[:4], ["1000", "1", "2", "141"], errors)

    def test_a_full_disk_loses_no_input(self):
        self.write("a", DATA)
        self.assert_says(self.shell("$GHOST bzip2 -c a >/dev/full"), 1, "No space left")
        self.assert_says(self.shell("trap '' XFSZ; ulimit -f 100; $GHOST bzip2 a"), 1, "File too large")
        self.assertEqual([it.name for it in self.home.iterdir()], ["a"])

    def test_sealed_files_stay_sealed(self):
        self.seal("bzip2", {"a": DATA})
        tap = Wiretap(self)
        self.assert_ok(self.ghost("bzip2", "-k", "sealed-bzip2/a", env=tap.env))
        self.assertEqual(self.unsealed("bzip2"), {"a": DATA, "a.bz2": bz2.compress(DATA)})
        self.assertNotIn(DATA[:16], tap.seen())
        self.assert_says(self.ghost("bzip2", "-c", "sealed-bzip2/a"), 1, 'refuses .*is sealed.*"-c" is not allowed')
        self.assert_says(self.ghost("bzcat", "sealed-bzip2/a.bz2"), 1, "refuses")
        (self.home / "link").symlink_to("sealed-bzip2/a")
        self.assert_says(self.ghost("bzip2", "-c", "link"), 1, "No such file")
        self.assertRegex(self.host.audit(), r'event=refused .*"-c", "sealed-bzip2/a"')
        # The control: unshielded, the guest has it.
        (self.home / "sealed-bzip2").mkdir()
        self.write("sealed-bzip2/a", DATA)
        self.assert_ok(self.shell("bzip2 -c link | bzcat | cmp - sealed-bzip2/a"))


class Compiler(Programs):
    manifests = ["cc"]

    def test_compiles(self):
        _, output, errors, _ = self.assert_same("""
            $G gcc -O2 -Wall a.c -lm; ./a.out; $G gcc -c -pipe a.c; $G gcc -S -o - -x c - <a.c; $G gcc -c bad.c; echo $?
        """, {"a.c": SOURCE, "own.h": '#define WORD "hi"', "bad.c": "?"})
        self.assertRegex(output, r"(?s)^hi 1.0\n.*main:.*\n1\n$")
        self.assertIn("unused variable", errors)

    def test_a_parallel_make_queues_for_room(self):
        objects = [f"{it}.o" for it in range(20)]
        for name in objects:
            self.write(name.replace(".o", ".c"), "int a;")
        self.assert_ok(self.shell(f'make -j16 CC="$GHOST cc" {" ".join(objects)}'))
        self.assertEqual(len(list(self.home.glob("*.o"))), 20)

    def test_a_guests_source_cannot_include_a_sealed_file(self):
        self.seal("cc", {"own.h": b'#define WORD "hidden"'})
        self.write("a.c", SOURCE.replace("own.h", "sealed-cc/own.h"))
        self.write("b.c", '__asm__(".incbin \\"sealed-cc/own.h\\"");')
        self.assert_says(self.ghost("cc", "-E", "a.c"), 1, 'refused: .*/sealed-cc/own.h" is sealed')
        self.assert_says(self.ghost("cc", "-c", "b.c"), 1, "is sealed")
        (self.home / "sealed-cc").mkdir()
        self.write("sealed-cc/own.h", '#define WORD "hidden"')
        self.assertIn("hidden", self.assert_ok(self.native("cc", "-E", "a.c")))

    def test_sealed_sources_give_only_a_status(self):
        self.seal("cc", {"a.c": SOURCE.encode(), "own.h": b'#define WORD "hidden"', "b.c": b'#include "../hidden.h"'})
        self.write("hidden.h", "")
        self.assert_prints(self.ghost("cc", "sealed-cc/a.c", "-lm", "-o", "sealed-cc/a"))
        self.write("a", self.unsealed("cc")["a"]).chmod(0o755)
        self.assert_prints(self.native("./a"), "hidden 1.0")
        for words in (["sealed-cc/b.c", "-o", "sealed-cc/b.o"], ["sealed-cc/a.c"]):
            tap = Wiretap(self)
            self.assertEqual(self.ghost("cc", "-c", *words, env=tap.env).returncode, 1)
            self.assertNotIn(b"hidden.h", tap.seen())
        self.assertIn(b"a.o", self.unsealed("cc")["cc.log"])
        self.assertEqual(self.ghost("cc", "-c", "sealed-cc/a.c", "-o", "sealed-cc/own.h").returncode, 1)
        self.assertIn(b"hidden", self.unsealed("cc")["own.h"])
        self.assertFalse((self.home / "a.o").exists())


class Gpg(Programs):
    manifests = ["gpg"]

    def make_key(self, passphrase=""):
        words = ["--batch", "--passphrase", passphrase, "--quick-generate-key", "a@example.org", "future-default"]
        self.assert_ok(self.ghost("gpg", *words))

    def test_signs_verifies_encrypts_and_decrypts(self):
        script = """
            trap 'gpgconf --kill gpg-agent' EXIT; exec 2>/dev/null
            $G gpg --batch --passphrase '' --quick-generate-key a@example.org future-default; echo $?
            $G gpg --sign a; $G gpg --status-fd 1 --verify a.gpg | grep -c GOODSIG; $G gpg -d a.gpg | cmp - a
            $G gpg -ab a; echo x >>a; $G gpg --verify a.asc; echo $?
            $G gpg -se -r a@example.org <a | $G gpg -d | $G gpg --clearsign | $G gpg --verify; echo ${PIPESTATUS[*]}
            $G gpg --batch -e -r nobody@example.org a; echo $?; $G gpg -K --with-colons | cut -d: -f1-4
            rm -f a.* .louver-*
        """
        self.assertEqual(self.assert_same(script, {"a": DATA})[1].split("\n")[:5], ["0", "1", "1", "0 0 0 0", "2"])

    def test_an_imported_key_signs_as_it_did_and_stays_in(self):
        self.addCleanup(self.native, "gpgconf", "--kill", "gpg-agent")
        generate = "--quick-generate-key", "a@example.org", "ed25519"
        self.assert_ok(self.native("gpg", "--batch", "--passphrase", "", *generate))
        self.host.must("import", "vm", "gpg", "--uid", USER, "--from", self.home / ".gnupg")
        self.write("a", "text")
        tap = Wiretap(self)
        self.assert_ok(self.ghost("gpg", "--sign", "a", env=tap.env))
        self.assert_says(self.native("gpg", "--verify", "a.gpg"), 0, "Good signature")
        (key,) = (self.home / ".gnupg/private-keys-v1.d").iterdir()
        # Its last bytes, since only some forms of a key start with a zero.
        secret = re.search(rb"\(d#\w*(\w{16})#", re.sub(rb"\s", b"", key.read_bytes()))[1]
        for form in (secret, bytes.fromhex(secret.decode())):
            self.assertNotIn(form, tap.seen() + (self.home / ".louver-gpg.sealed").read_bytes())
        smuggled = ["--batch", "-a", "--passphrase", "--comment", "-k", "--passphrase", "--export-secret-keys"]
        self.assertNotIn("PRIVATE KEY", self.assert_ok(self.ghost("gpg", *smuggled)))
        self.assertIn("PRIVATE KEY", self.assert_ok(self.native("gpg", *smuggled)))
        for words in (["--export-secret-keys"], ["--clearsign", "-o", "-", key], ["--store", "-z0", "-o", "-", key]):
            self.assert_says(self.ghost("gpg", "--batch", *words), 1, "refuses these arguments")
            shown = self.assert_ok(self.native("gpg", "--batch", *words, errors=None))
            self.assertTrue(secret in re.sub(rb"\s", b"", shown) or bytes.fromhex(secret.decode()) in shown)

    def test_the_agent_outlives_a_proxy_and_remembers_a_passphrase(self):
        self.make_key("open sesame")
        self.host.stop()
        self.host.start()
        self.write("a", "text")
        status, shown = self.at_terminal(["gpg", "-b", "a"], (b"passphrase:", b"open sesame\n"))
        self.assertEqual((status, b"sesame" in shown), (0, False), shown)
        (agent,) = self.host.processes("gpg-agent")
        self.assert_ok(self.ghost("gpg", "--batch", "--sign", "a"))
        self.assertEqual(self.host.processes("gpg-agent"), [agent])
        self.assertEqual(subprocess.run(["find", self.home, "-type", "s"], capture_output=True).stdout, b"")

    def test_a_prompt_cannot_rewrite_the_configuration_or_a_key(self):
        self.make_key()
        self.write("a", "log-file /tmp/log\n")
        self.assert_ok(self.ghost("gpg", "--sign", "a"))
        self.write("b", "")
        before = self.unsealed("gpg")
        for name in ["gpg-agent.conf", "pubring.kbx", next(it for it in before if it.endswith(".key"))]:
            dialogue = [(b"Overwrite?", b"n\n"), (b"new filename", f".gnupg/{name}\n".encode())]
            dialogue += [(b"Overwrite?", b"y\n")] * (name in before)
            status, shown = self.at_terminal(["gpg", "-o", "b", "-d", "a.gpg"], *dialogue)
            self.assertEqual((status, b"only from the host" in shown), (2, True), shown)
            self.assertEqual(self.unsealed("gpg").get(name), before.get(name))


class Ssh(Programs):
    manifests = ["ssh"]

    def server(self):
        self.assert_ok(self.ghost("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.home / ".ssh/id_ed25519"))
        public = self.assert_ok(self.ghost("ssh-keygen", "-y", "-f", ".ssh/id_ed25519"))
        self.assertEqual(self.unsealed("ssh")["id_ed25519.pub"].decode(), public)
        return self.enterContext(sshd.serving(self.top / "sshd", public))

    def test_logs_in_and_moves_files(self):
        login = " ".join(self.server())
        self.write("key", self.unsealed("ssh")["id_ed25519"]).chmod(0o600)
        self.write("a", DATA)
        script = f"""
            $SSH {login} 'id -un; echo two >&2; exit 7'; echo $?
            $SSH {login} cat <a | cmp - a; $SSH {login} cat {self.home}/a | cksum; $SSH -l none {login} true; echo $?
        """
        unshielded = "ssh -F/dev/null -i key -oUserKnownHostsFile=/dev/null -oBatchMode=yes"
        native = self.shell(script, env=dict(SSH=unshielded))
        ghost = self.shell(script, env=dict(SSH=f"{PROXY} --quiet -- ssh -oBatchMode=yes"))
        self.assertEqual((ghost.stdout, ghost.stderr), (native.stdout, native.stderr))
        self.assertRegex(ghost.stdout, rf"^tester\n7\n\d+ {len(DATA)}\n255\n$")
        self.assertIn(b"ssh-ed25519", self.unsealed("ssh")["known_hosts"])
        self.assertFalse((self.home / ".ssh").exists())
        self.assert_says(self.ghost("ssh", "-p", "1", "127.0.0.1"), 255, "Connection refused")

    def test_a_session_at_a_terminal(self):
        login = [it for it in self.server() if "Strict" not in it]
        command = b"perl -le '$| = 1; print 6 * 7; sleep 999'\n"
        dialogue = (b"(yes/no", b"yes\n"), (b"$ ", command), (b"42", b"\x03"), (b"$ ", b"exit 3\n")
        status, shown = self.at_terminal(["ssh", *login], *dialogue)
        self.assertEqual(status, 3, shown)

    def test_a_key_is_written_only_where_it_is_sealed(self):
        keygen = ["ssh-keygen", "-t", "ed25519", "-N", ""]
        self.assert_says(self.ghost(*keygen, "-f", "key"), 1, "is not sealed")
        self.assert_says(self.ghost(*keygen, input="key\n"), 1, "may write only sealed files")
        self.assertFalse((self.home / "key").exists())
        self.assert_ok(self.native(*keygen, input="key\n"))
        self.assertTrue((self.home / "key").exists())

    def test_an_unexpanded_tilde_is_the_home(self):
        self.assert_ok(self.ghost("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "~/.ssh/key"))
        self.assertIn("key.pub", self.unsealed("ssh"))

    def test_a_key_is_not_overwritten(self):
        self.seal("ssh", {"key": b"precious"})
        result = self.ghost("ssh-keygen", "-t", "ed25519", "-N", "", "-f", ".ssh/key", input="y\n")
        self.assert_says(result, 1, "can be replaced only from the host")
        self.assertEqual(self.unsealed("ssh"), {"key": b"precious"})
