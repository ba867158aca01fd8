"""What is wrong or missing gets a clear error, and frees what it held."""

import random
import select
import socket

from harness import PROXY, TOY, Case, eventually, proc
from wiretap import Wiretap, frame, frames

NANOSLEEP, CLOCK_NANOSLEEP = "35", "230"


class BadInput(Case):
    manifests = ["toy"]

    def connect(self, vm="vm"):
        connection = self.enterContext(socket.socket(socket.AF_UNIX))
        connection.settimeout(60)
        connection.connect(str(self.host.socket(vm)))
        return connection

    def test_an_absent_daemon(self):
        process = self.begin("sealed-toy", "hold", 4)
        self.host.stop()
        self.assert_says(self.finish(process), 1, "daemon (or worker )?has gone")
        self.assert_says(self.ghost("toy"), 3, "no daemon answers at .*louver ghost daemon")

    def test_a_dead_proxy_frees_its_worker(self):
        self.host.enroll_toy(settings="linger_seconds = 9999")
        for program in ("toy", "sealed-toy"):
            process = self.begin(program, "spin")
            self.assertTrue(self.host.listing()[0]["running"])
            process.kill()
            eventually(lambda: not self.host.processes() and not self.host.listing()[0]["running"])
        self.assertIn("the proxy has gone", self.host.audit())
        self.assert_prints(self.ghost("toy", "has_variable", "HOME"), 1)

    def test_an_exhausted_quota(self):
        self.seal("toy", {"a": b"kept"})
        self.host.enroll_toy("--quota", 5)
        self.assert_says(self.ghost("sealed-toy", "hold", 4), 1, "quota of ghost memory is exhausted: toy needs 7 MiB")
        self.host.enroll_toy("--quota", 8)
        result = self.ghost("sealed-toy", "hold", 4)
        self.assert_says(result, 1, "(?s)quota of ghost memory is exhausted.*no room to start")
        self.host.enroll_toy("--quota", 40)
        self.assert_says(self.ghost("sealed-toy", "hold", 40 << 10), 9, "quota of ghost memory is exhausted")
        self.assert_says(self.ghost("toy", "can_reserve"), 0, "quota of ghost memory is exhausted")
        self.assert_prints(self.ghost("sealed-toy", "hold", 4 << 10), "ready", 0)
        self.assertEqual(self.unsealed("toy"), {"a": b"kept"})

    def test_a_launch_does_not_queue_for_ever_behind_one_that_only_waits(self):
        self.host.enroll_toy("--quota", 100, kind="calls", settings="room_mib = 60")
        self.begin("calls")
        self.assert_says(self.ghost("calls"), 1, "quota of ghost memory is exhausted: calls needs 6")

    def test_a_file_larger_than_the_room(self):
        self.assert_says(self.ghost("toy", "can_read", self.write("a", bytes(5 << 20))), 0, "does not fit .*room_mib")

    def test_limits_of_a_launch(self):
        self.assert_says(self.ghost("toy", *["x" * 1000] * 140), 1, "at most 128 KiB")
        self.assert_says(self.ghost("sealed-toy", *["x" * 1000] * 9), 1, "at most 8 KiB, so that the audit log")
        for home in ("/usr/lib", "relative", "/a/../etc", "/a:b", "/a%u", "/a\nroot"):
            self.assert_says(self.ghost("toy", env=dict(HOME=home)), 1, "HOME must be")
        self.assert_says(self.native(PROXY, "ghost", "run", "toy"), 2, "usage")
        self.assert_says(self.ghost('a"\nevent=forged'), 1, "not enrolled")
        self.assertNotIn("\nevent=forged", self.host.audit())

    def test_wrong_enrolments(self):
        for words, arguments in {
            "cannot name a VM": ["../x", "gpg"],
            "neither a file nor": ["vm", "pgp"],
            "line 2: ": ["vm", self.write("a.toml", "version = 1\nname = 3\n")],
            "is not UTF-8|at most 64 KiB": ["vm", TOY],
        }.items():
            self.assert_says(self.host.louver("enroll", *arguments), 1, words)
        self.assert_says(self.host.louver("daemon", f"--socket=vm={self.top}/s"), 1, "another daemon serves")

    def test_one_vm_cannot_take_all_connections(self):
        self.host.enroll_toy(vm="other")
        for _ in range(64):
            self.connect()
        self.assert_says(self.ghost("toy"), 1, "at most 64 ghosts")
        other = dict(LOUVER_GHOST_SOCKET=self.host.socket("other"))
        self.assert_prints(self.ghost("toy", "has_variable", "HOME", env=other), 1)

    def test_launches_past_the_limit_wait_their_turn(self):
        running = [self.begin("toy", "hold", 4) for _ in range(64)]
        late = self.begin("toy", "hold", 4, awaits=None)

        def has_spoken():
            return select.select([late.stdout], [], [], 0)[0]
        # A proxy sleeps only once the daemon has told it to try again.
        eventually(lambda: has_spoken() or proc(late.pid, "syscall").split()[0] in (NANOSLEEP, CLOCK_NANOSLEEP))
        self.assertFalse(has_spoken())
        self.assert_ok(self.finish(running[0]))
        self.assert_prints(self.finish(late), "ready", 0)

    def test_damaged_conversations_leave_the_daemon_serving(self):
        tap, dice = Wiretap(self), random.Random(4)
        self.assert_ok(self.ghost("toy", "files", env=tap.env))
        whole = b"".join(frame(*it) for it in tap.to_host)
        for _ in range(150):
            damaged = bytearray(whole[:dice.randrange(9, len(whole))])
            for _ in range(dice.randrange(3)):
                damaged[dice.randrange(len(damaged))] = dice.randrange(256)
            with self.connect() as connection:
                connection.sendall(damaged)
                connection.shutdown(socket.SHUT_WR)
                list(frames(connection))
        self.assert_prints(self.ghost("toy", "has_variable", "HOME"), 1)
        eventually(lambda: not self.host.processes())
        self.assert_prints(self.ghost("toy", "has_variable", "HOME"), 1)
