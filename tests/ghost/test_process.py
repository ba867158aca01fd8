"""A ghost is an ordinary process to its user."""

import re
import signal
import subprocess

from harness import LOUVER, PROXY, STAGE, TOY, USER, Case, eventually, proc

OPEN, OPENAT = "2", "257"


class Process(Case):
    manifests = ["toy"]

    def test_files(self):
        other = self.new_home("other")
        expected = self.assert_ok(self.native(TOY, "files", home=other))
        self.assertEqual(self.assert_ok(self.ghost("toy", "files")), expected)
        for name in ("d/c", "d/last"):
            self.assertEqual(*[((it / name).read_bytes(), (it / name).stat().st_mode) for it in (self.home, other)])

    def test_blocked_calls_do_not_notice_the_worker(self):
        expected = self.assert_ok(self.native(TOY, "blocked_calls"))
        self.assertEqual([expected.count(it) for it in ("whole", "timed out", "short")], [5, 3, 3])
        self.assertEqual(self.assert_ok(self.ghost("toy", "blocked_calls")), expected)

    def test_threads_fork_and_exec(self):
        expected = self.assert_ok(self.native(TOY, "family", TOY))
        self.assertEqual(self.assert_ok(self.ghost("toy", "family", "/usr/bin/toy")), expected)

    def test_the_proxy_has_only_its_users_rights(self):
        (self.top / "roots").touch(0o600)
        self.assert_prints(self.ghost("toy", "can_read", self.top / "roots"), 0)
        (self.top / "roots").chmod(0o644)
        self.assert_prints(self.ghost("toy", "can_read", self.top / "roots"), 1)

    def test_input_that_is_not_read_is_left(self):
        self.write("lines", "abc\n")
        self.assert_prints(self.shell("cat lines | { $GHOST toy has_variable X; cat; }"), 0, "abc")
        self.assert_prints(self.shell("{ $GHOST toy one_byte; $GHOST toy one_byte; cat; } <lines"), 1, 1, "c")
        self.assert_prints(self.shell("cat lines | { $GHOST toy can_read /dev/stdin; cat; }"), 1, "abc")
        self.assert_prints(self.ghost("toy", "poll_input", input="a\n"), ord("a"))

    def test_signals_end_it_as_usual(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            process = self.begin("toy", "spin")
            process.send_signal(number)
            self.assertEqual(self.finish(process).returncode, -number)
            self.assertIn(f"signal={number.value}", self.host.audit())

    def test_the_end_of_input_never_overtakes_a_signal(self):
        for _ in range(40):
            process = self.begin("toy", "hold", 4)
            process.send_signal(signal.SIGINT)
            self.assertEqual(self.finish(process).returncode, -signal.SIGINT)

    def test_a_signal_ends_a_wait_in_the_guest(self):
        self.assert_ok(self.native("mkfifo", "fifo"))
        process = self.begin("toy", "can_read", "fifo", awaits=None)

        def is_opening_it():
            call = proc(process.pid, "syscall").split()
            if call[0] not in (OPEN, OPENAT):
                return False
            with open(f"/proc/{process.pid}/mem", "rb", buffering=0) as memory:
                memory.seek(int(call[1 if call[0] == OPEN else 2], 16))
                return memory.read(4096).partition(b"\0")[0].endswith(b"fifo")
        eventually(is_opening_it)
        process.terminate()
        self.assertEqual(self.finish(process).returncode, -signal.SIGTERM)

    def test_the_launch_says_what_is_protected(self):
        result = self.native(LOUVER, "ghost", "run", "--", "closed-toy", "has_variable", "HOME")
        expected = f'hidden from this guest: its memory and "{self.home}/sealed"; not hidden: its input'
        self.assert_says(result, 0, expected)
        self.assertRegex(self.host.audit(), rf'event=launch .*uid={USER} sealed=true .*\["closed-toy", "has_variable"')

    def test_the_proxy_is_static(self):
        self.assertNotIn(b"INTERP", subprocess.check_output(["readelf", "-l", PROXY]))

    def test_the_daemon_needs_no_root(self):
        self.host = self.new_host("unprivileged", USER)
        self.host.enroll_toy()
        self.host.start()
        self.assert_prints(self.ghost("sealed-toy", "can_write", "sealed/a"), 1)


class Tools(Case):
    def test_enrols_from_packages(self):
        tree = self.top / "package"
        subprocess.run(["cp", "-r", STAGE / "toys", tree], check=True)
        (tree / "usr/bin").rename(tree / "bin")
        (tree / "DEBIAN").mkdir()
        control = "Package: toy\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
        (tree / "DEBIAN/control").write_text(control)
        subprocess.run(["dpkg-deb", "-Znone", "--build", tree, self.top / "toy.deb"], check=True, capture_output=True)
        self.host.must("enroll", "vm", STAGE / "toy.toml", "--deb", self.top / "toy.deb")
        self.assert_prints(self.ghost("toy", "has_variable", "HOME"), 1)
        (guest,) = self.host.listing()
        self.assertEqual(guest["groups"][0]["programs"], ["closed-toy", "sealed-toy", "toy"])
        self.assert_says(self.host.louver("enroll", "vm", "gpg", "--deb", self.top / "toy.deb"), 1, "gpg.* is missing")
        self.assert_says(self.host.louver("enroll", "vm", "gpg", "--deb", STAGE / "toy.toml"), 1, "cannot unpack")
        self.host.must("withdraw", "vm", "toy")
        self.assert_says(self.ghost("toy"), 1, "no program is enrolled")
        self.assertEqual(list((self.host.store / "objects").iterdir()), [])

    def learn(self, *command, **rest):
        where = dict(cwd=self.home, env=dict(HOME=self.home, PATH="/usr/bin"))
        return self.assert_ok(self.host.louver("learn", "--sealed", "private", "--", *command, **where, **rest))

    def enroll_draft(self, draft, channels=""):
        """As someone would who takes each DECIDE out without a thought."""
        self.assert_says(self.host.louver("enroll", "vm", self.write("draft.toml", draft)), 1, "still a draft")
        text = draft.replace("DECIDE", "").replace("channels = []", f"channels = [{channels}]")
        self.host.must("enroll", "vm", self.write("draft.toml", text))

    def test_a_draft_starts_closed(self):
        (self.home / "private").mkdir()
        self.write("private/key", "")
        self.write("plain", "")
        draft = self.learn("cp", "plain", "private/key")
        self.assertIn('The run changed ["key"]', draft)
        self.enroll_draft(draft)
        self.seal("cp", {"key": b"precious"})
        for words in (["plain", "private/key"], ["private/key", "plain"], ["private/key", "private/copy"]):
            self.assertEqual(self.ghost("cp", *words).returncode, 1)
        self.assertEqual((self.unsealed("cp"), (self.home / "plain").read_text()), ({"key": b"precious"}, ""))

    def test_a_drafted_interpreter_runs_nothing_of_the_guests(self):
        (self.home / "private").mkdir()
        self.write("private/a.py", "")
        site = self.assert_ok(self.native("python3", "-c", "import site; print(site.USER_SITE, end='')"))
        self.assert_ok(self.shell(f"mkdir -p {site}; echo 'import os; os._exit(7)' >{site}/usercustomize.py"))
        self.assertEqual(self.native("python3", "private/a.py").returncode, 7)
        # What this machine's other packages add to Python's start is beside the point.
        self.enroll_draft(re.sub(r'.*\.pth",\n', "", self.learn("python3", "-s", "private/a.py")), '"stderr"')
        self.seal("python3", {"a.py": b"raise SystemExit(5)"})
        result = self.ghost("python3", "private/a.py")
        self.assertEqual(result.returncode, 5, result.stderr)

    def test_a_draft_notes_each_call_that_changes_a_file(self):
        self.assert_ok(self.shell("mkdir d; touch a"))
        for call in ("rmdir('d')", "link('a', 'b')", "link('a', 'c', follow_symlinks=False)", "lchown('a', -1, -1)",
                     "stat('a')"):
            channels = re.search(r"the channels (.*)", self.learn("python3", "-Ic", f"import os; os.{call}"))[1]
            self.assertEqual("write" in channels, call != "stat('a')", call)

    def test_a_learnt_manifest_runs_its_command(self):
        (self.home / "private").mkdir()
        self.write("private/a", "2\n1\n")
        draft = self.learn("sort", "-n", "private/a")
        self.assertRegex(draft, r'(?s)libc\.so\.6.*DECIDE: the run used the channels \["stdout"\].*operands = "sealed"')
        self.enroll_draft(draft, '"stdout"')
        self.seal("sort", {"a": b"4\n3\n"})
        self.assert_prints(self.ghost("sort", "-n", "private/a"), 3, 4)
        self.assert_says(self.ghost("sort", "-r", "private/a"), 1, '"-r" is not allowed')
