"""What a compromised guest can learn or change, and what a subverted ghost can reach."""

import os
import re
import shutil
import signal
import socket

from harness import STAGE, TOY, USER, Case, eventually, listener, proc
from wiretap import LIST, OPEN, READ, REQUEST, WANT, Wiretap, at, frame, signed, varint


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw", proc(pid, "maps"), re.M):
            memory.seek(int(start, 16))
            yield memory.read(int(end, 16) - int(start, 16))


def forms(canary):
    """Each half as it is, and its words as the protocol would spell them."""
    for half in (canary[:8], canary[8:]):
        number = int.from_bytes(half, "little", signed=True)
        yield from (half, signed(number), varint(number % 2 ** 64), varint(number % 2 ** 32))


class Secrecy(Case):
    manifests = ["toy"]

    def canary_run(self, program, *more, **rest):
        port = self.enterContext(listener()).getsockname()[1]
        self.write("plain", "")
        return self.begin(program, "canary", "sealed/canary", port, *more, **rest)

    def sightings(self, canary, process, tap=None):
        places = dict(memory=b"".join(memory_of(process.pid)), transport=tap.seen() if tap else b"")
        places["disk"] = b"".join(it.read_bytes() for it in self.home.rglob("*") if it.is_file())
        return {place for place, seen in places.items() if any(form in seen for form in forms(canary))}

    def test_a_canary_is_nowhere_in_the_guest(self):
        for leak, expected in (([], set()), (["leak"], {"transport", "disk"})):
            tap = Wiretap(self)
            process = self.canary_run("sealed-toy", *leak, env=tap.env)
            canary = self.unsealed("toy")["canary"]
            during = self.sightings(canary, process, tap)
            self.assert_ok(self.finish(process))
            self.assertEqual(during - {"memory"} if leak else during, expected)
            self.assertEqual(canary in tap.seen() + (self.home / ".louver-toy.sealed").read_bytes(), bool(leak))

    def test_an_unshielded_canary_is_found(self):
        self.assert_ok(self.native("mkdir", "sealed"))
        process = self.canary_run(TOY, is_ghost=False)
        self.assertEqual(self.sightings((self.home / "sealed/canary").read_bytes(), process), {"memory", "disk"})

    def test_the_proxy_hears_the_same_for_any_secret(self):
        heard, registers = [], []
        for secret in (b"0000", b"3917"):
            self.seal("toy", {"secret": secret})
            self.assert_ok(self.ghost("sealed-toy", "has_variable", "X"))
            tap = Wiretap(self)
            process = self.begin("sealed-toy", "look_up", "sealed/secret", env=tap.env)
            self.assertEqual([self.step(process) for _ in range(5)], ["ready\n"] * 4 + ["0\n"])
            self.assert_ok(self.finish(process))
            # When credit is given, and when a stream's end is noticed, are matters of timing.
            heard.append([it for it in tap.to_guest if it[0][0] not in (2, 3, 4, 10)])
            # The control: a kernel has the registers of any process of its own.
            process = self.begin(TOY, "look_up", self.write("secret", secret), is_ghost=False)
            self.step(process)
            registers.append(eventually(lambda: re.match(r"0 0x0 \S+ 0x2 (\S+)", proc(process.pid, "syscall")))[1])
        self.assertEqual(*heard)
        self.assertEqual(registers, ["0x0", "0x3"])

    def test_randomness_is_the_hosts(self):
        taps = [Wiretap(self), Wiretap(self)]
        first, second = (self.assert_ok(self.ghost("toy", "random", env=it.env)).split()[:3] for it in taps)
        self.assertFalse(set(first) & set(second))
        self.assertFalse([message for message, _ in taps[0].to_guest if message[0] == 0])
        chosen = ["strace", "-o/dev/null", "-einject=getrandom:retval=8:poke_exit=@arg1=0100000000000000"]
        self.assertEqual(self.assert_ok(self.native(*chosen, TOY, "random")).split()[0], "1")

    def test_signals_arrive_at_system_calls(self):
        def places(*command, **rest):
            for _ in range(3):
                process = self.begin(*command, "interrupted_at_call", **rest)
                pid = process.pid if rest else eventually(lambda: self.host.processes("toy"))[0]
                # It is in its loop once it has had two ticks of user time.
                eventually(lambda: int(proc(pid, "stat").split()[13]) > 1)
                process.send_signal(signal.SIGUSR1)
                yield self.assert_ok(self.finish(process)).strip()
        self.assertEqual(set(places("toy")), {"1"})
        self.assertIn("0", list(places(TOY, is_ghost=False)))


class Identity(Case):
    manifests = ["toy"]

    def test_altered_code_gets_no_key(self):
        self.seal("toy", {"a": b"secret"})
        for path in ("usr/bin/toy", "usr/lib/x86_64-linux-gnu/libc.so.6"):
            code = (STAGE / "toys" / path).read_bytes()
            (kept,) = [it for it in (self.host.store / "objects").iterdir() if it.read_bytes() == code]
            kept.write_bytes(code[:-1] + b"\1")
            self.assert_says(self.ghost("sealed-toy", "can_read", "sealed/a"), 1, f'"/{path}" has been altered')
            kept.write_bytes(code)
        record = self.host.store / "vms/vm/groups/toy/enrolment"
        record.write_text(record.read_text().replace("room_mib = 4", "room_mib = 5"))
        self.assert_says(self.ghost("sealed-toy", "can_read", "sealed/a"), 1, "enrolment of toy has been altered")
        self.host.enroll_toy()
        self.assert_prints(self.ghost("sealed-toy", "can_read", "sealed/a"), 1)

    def test_the_guests_own_code_and_environment_count_for_nothing(self):
        self.write("toy", "#!/bin/sh\necho altered\n").chmod(0o755)
        self.assert_prints(self.ghost("./toy", "has_variable", "LD_PRELOAD", env=dict(LD_PRELOAD="./toy")), 0)
        self.assert_prints(self.native("./toy"), "altered")
        self.assert_says(self.ghost("sh", "-c", "true"), 1, '"sh" is not enrolled')

    def test_another_vm_has_neither_its_programs_nor_its_key(self):
        self.seal("toy", {"a": b"secret"})
        self.assert_prints(self.ghost("sealed-toy", "can_read", "sealed/a"), 1)
        other = dict(env=dict(LOUVER_GHOST_SOCKET=self.host.socket("other")))
        self.assert_says(self.ghost("toy", **other), 1, "no program is enrolled for this VM")
        shutil.copytree(self.host.store / "vms/vm", self.host.store / "vms/other")
        self.assert_says(self.ghost("toy", **other), 1, "has been altered")
        self.host.enroll_toy(vm="other")
        self.assert_says(self.ghost("sealed-toy", "can_read", "sealed/a", **other), 1, "sealed under another key")
        shutil.rmtree(self.host.store / "vms/other/groups/toy/users")
        self.assert_says(self.ghost("sealed-toy", "can_read", "sealed/a", **other), 1, "is unknown to this host")

    def test_another_user_cannot_join_a_worker(self):
        self.begin("sealed-toy", "hold", 4)
        self.assert_says(self.ghost("sealed-toy", "can_read", "sealed", home=self.new_home("other")), 1, "is missing")
        self.assert_prints(self.ghost("sealed-toy", "can_read", "sealed"), 1)


class Iago(Case):
    manifests = ["toy"]

    def test_each_lie_ends_the_launch(self):
        self.write("a", "x" * 16)
        status = bytes([0, 2, 1, 1]) + varint(0o100644) + bytes([1, 0, 0])
        lies = {
            "too large": (READ, frame([0, 0], bytes((1 << 20) + 1))[:8]),
            "wrong length": (OPEN, frame(status + bytes(8), b"more")),
            "wrong kind": (OPEN, frame([0, 0])),
            "impossible size": (OPEN, frame(status + varint(1 << 63) + bytes(7))),
            "impossible error": (OPEN, frame(b"\0\1" + signed(-3))),
            "never opened": (OPEN, frame([1, 9], b"x")),
            "more bytes than were asked": (OPEN, frame([1, 0], b"x")),
            "more bytes written": (OPEN, frame([3, 1, 1, 0])),
            "forbidden signal": (OPEN, frame(b"\4" + signed(signal.SIGSEGV))),
            "left over": (OPEN, frame([0, 0, 0])),
        }
        for words, (start, answer) in lies.items():
            with self.subTest(words):
                result = self.ghost("toy", "read_16", "a", input="", env=Wiretap(self, at(start, answer)).env)
                self.assert_says(result, 1, f"the guest has lied: .*{words}")
                self.assertEqual(result.stdout, "")
        tap = Wiretap(self, at(LIST, frame([0, 0], b"\x08../a\0")))
        self.assert_says(self.ghost("toy", "files", env=tap.env), 1, "impossible name")

    def test_a_lie_that_nothing_asked_for_ends_it_too(self):
        """This program makes no request, of which the lie could pass for the answer."""
        file = self.enterContext(open(self.write("a", "x" * 16)))
        lies = {"after its end": frame([2, 0, 0]) + frame([1, 0], b"x"), "no request": frame([0, 0])}
        for words, lie in lies.items():
            with self.subTest(words):
                tap = Wiretap(self, at(WANT, lie))
                result = self.ghost("toy", "spin", stdin=file, env=tap.env)
                self.assert_says(result, 1, f"the guest has lied: .*{words}")
                self.assertEqual([message for message, _ in tap.to_guest if message[0] == REQUEST], [])

    def test_lengths_and_descriptors_are_the_hosts(self):
        self.write("a", "x" * 16)
        answers = iter([frame([0, 0], bytes(9999)), frame([0, 0])])
        tap = Wiretap(self, lambda message: next(answers) if message.startswith(bytes(READ)) else None)
        self.assert_prints(self.ghost("toy", "read_16", "a", env=tap.env), 16)
        self.assert_prints(self.ghost("toy", "open_twice", "a"), 0)

    def test_an_unshielded_program_believes_its_kernel(self):
        self.write("a", "x" * 16)
        strace = ["strace", "-o/dev/null", "-Pa", f"-P{self.home}/a"]
        self.assert_prints(self.native(*strace, "-einject=pread64:retval=9999", TOY, "read_16", "a"), 9999)
        self.assert_prints(self.native(*strace, "-einject=openat:retval=1", TOY, "open_twice", "a"), 1)
        forged = self.native(*strace, "-einject=openat:signal=SEGV", TOY, "read_16", "a")
        self.assertEqual(forged.returncode, -signal.SIGSEGV)


class Confinement(Case):
    manifests = ["toy"]

    def test_a_subverted_ghost_reaches_nothing_of_the_host(self):
        name = f"louver-test-{os.getpid()}"
        abstract = self.enterContext(socket.socket(socket.AF_UNIX))
        abstract.bind("\0" + name)
        abstract.listen()
        bystander = self.begin(TOY, "hold", 4, is_ghost=False)
        copy = self.write("copy", TOY.read_bytes())
        copy.chmod(0o755)
        cases = [
            ["closed-toy", "can_read", "/etc/hostname" if os.path.exists("/etc/hostname") else "/etc/hosts"],
            ["closed-toy", "can_read", "/proc/self/maps"], ["closed-toy", "can_read", copy],
            ["closed-toy", "can_write", "new"], ["closed-toy", "can_make_tcp"], ["toy", "can_signal", bystander.pid],
            ["toy", "can_reach_abstract", name], ["toy", "can_unshare"], ["toy", "can_make_netlink"],
            ["toy", "can_make_link", "link"], ["toy", "can_make_code"], ["toy", "can_map_new_code"],
            ["toy", "can_map_code", copy], ["toy", "execute", copy], ["toy", "can_share", copy], ["toy", "can_merge"],
        ]
        for program, *words in cases:
            with self.subTest(words):
                self.assert_prints(self.ghost(program, *words), 0)
                self.assert_prints(self.native(TOY, *words), 1)
        self.assert_says(self.ghost("toy", "can_trace_parent"), 0, "cannot make the system call ptrace")
        self.assert_says(self.ghost("toy", "can_write", "/usr/bin/toy"), 0, "is a system file")
        self.assert_says(self.ghost("sealed-toy", "can_write", "sealed/frozen"), 0, "only from the host")
        self.assert_prints(self.ghost("toy", "descriptors"), 3)

    def test_a_worker_and_its_ghost_have_no_privilege(self):
        self.begin("toy", "hold", 4)
        _, worker, ghost = self.host.processes()
        for pid, capabilities in ((worker, "2"), (ghost, "0")):
            expected = rf"(?s)Uid:(\s65532){{4}}.*CapPrm:\s0+{capabilities}\n.*NoNewPrivs:\s1\nSeccomp:\s2"
            self.assertRegex(proc(pid, "status"), expected)
            for kind in ("user", "mnt", "net", "pid", "ipc", "uts"):
                self.assertNotEqual(os.readlink(f"/proc/{pid}/ns/{kind}"), os.readlink(f"/proc/self/ns/{kind}"))
        self.assertEqual(proc(ghost, "uid_map").split(), [str(USER), "65532", "1"])
        mounts = {line.split()[4] for line in proc(ghost, "mountinfo").splitlines()}
        self.assertEqual(mounts, {"/", "/usr", "/etc", "/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"})

    def test_no_frame_is_shared(self):
        def frames(pid):
            found = set()
            with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
                for start, end in re.findall(r"^(\w+)-(\w+) r(?!.*\[v)", proc(pid, "maps"), re.M):
                    pagemap.seek(int(start, 16) // 512)
                    words = memoryview(pagemap.read((int(end, 16) - int(start, 16)) // 512)).cast("Q")
                    found |= {word % 2 ** 55 for word in words if word >> 63}
            self.assertGreater(len(found), 100)
            return found
        natives = [self.begin(TOY, "hold", 4, is_ghost=False).pid for _ in range(2)]
        for _ in range(2):
            self.begin("toy", "hold", 4)
        first, second = map(frames, self.host.processes("toy"))
        self.assertFalse(first & (second | frames(natives[0])))
        self.assertGreater(len(frames(natives[0]) & frames(natives[1])), 100)
