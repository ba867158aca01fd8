"""What the daemon does with resctrl: the real one if LOUVER_RESCTRL names it, and else a stand-in."""

import os
import pathlib
import re
import subprocess
import sys

from harness import LOUVER, TOY, Case, eventually, proc
from wiretap import OPEN, Wiretap, at

REAL = os.environ.get("LOUVER_RESCTRL")


class Cache(Case):
    def setUp(self):
        super().setUp()
        self.resctrl = pathlib.Path(REAL or self.top / "resctrl")
        if not REAL:
            self.resctrl.mkdir()
            server = self.enterContext(subprocess.Popen([sys.executable, "-B", "resctrl.py", self.resctrl, "4"]))
            self.addCleanup(server.kill)
            eventually(lambda: (self.resctrl / "info").exists() or server.poll() is not None)
            self.assertIsNone(server.poll(), "the stand-in for resctrl has ended; it needs /dev/fuse")
            self.addCleanup(subprocess.run, ["umount", "--lazy", self.resctrl], check=True)
        self.whole = self.mask("")
        self.addCleanup(self.host.must, "daemon", "--clean-up")
        self.addCleanup(self.host.stop)
        self.host.enroll_toy()

    def divide(self, ways, *more):
        self.host.stop()
        self.host.options = ["--resctrl", self.resctrl, "--cache-ways", str(ways), *more]
        self.host.start()

    def refusal(self, ways):
        self.host.stop()
        return self.host.louver("daemon", f"--socket=vm={self.top}/s", "--resctrl", self.resctrl, "--cache-ways", ways)

    def mask(self, group):
        (mask,) = set(re.findall(r"=(\w+)", re.search("L3:.*", (self.resctrl / group / "schemata").read_text())[0]))
        return int(mask, 16)

    def set_mask(self, group, mask):
        line = re.search("L3:.*", (self.resctrl / group / "schemata").read_text())[0]
        (self.resctrl / group / "schemata").write_text(re.sub(r"=\w+", f"={mask:x}", line) + "\n")

    def groups(self):
        ours = self.resctrl.glob("louver-*")
        return {it.name: self.mask(it.name) for it in ours if self.mask(it.name) != self.mask("")}

    def members(self, group):
        return set(map(int, (self.resctrl / group / "tasks").read_text().split()))

    def foreign_group(self, name):
        (self.resctrl / name).mkdir()
        self.addCleanup((self.resctrl / name).rmdir)

    def test_classes_are_divided_as_programs_arrive(self):
        self.divide(8)
        first = self.begin("toy", "hold", 4, "threaded")
        _, worker, pid = self.host.processes()
        threads = set(map(int, os.listdir(f"/proc/{pid}/task")))
        self.assertEqual((self.mask(""), self.groups()), (self.whole & ~0xff, {"louver-workers": 3, "louver-0": 0xfc}))
        self.assertEqual(self.members("louver-0"), threads)
        self.assertIn(worker, self.members("louver-workers"))
        second = self.begin("toy", "hold", 4)
        self.assertEqual([self.step(first), self.step(second)], ["ready\n"] * 2)
        self.assertEqual(self.groups(), {"louver-workers": 3, "louver-0": 0x1c, "louver-1": 0xe0})
        (other,) = set(self.host.processes("toy")) - {pid}
        self.assertCountEqual([self.members("louver-0"), self.members("louver-1")], [threads, {other}])
        for process in (first, second):
            self.assert_ok(self.finish(process))

    def test_a_child_shares_its_class_or_gets_its_own(self):
        self.divide(6)
        for settings, sizes in (("", [2]), ("children = 'own'", [1, 1])):
            self.host.enroll_toy(settings=settings)
            process = self.begin("toy", "pair")
            self.assertEqual(self.step(process), "ready\n")
            eventually(lambda: [len(self.members(it)) for it in self.groups() if it != "louver-workers"] == sizes)
            self.assert_ok(self.finish(process))
            expected = self.native(TOY, "family", TOY).stdout
            self.assertEqual(self.assert_ok(self.ghost("toy", "family", "/usr/bin/toy")), expected)
            eventually(lambda: not self.host.processes())

    def test_programs_take_turns_when_classes_run_out(self):
        self.divide(4)
        for _ in range(3):
            self.begin("toy", "spin")
        pids, seen = self.host.processes("toy"), set()

        def runnable():
            return {pid for pid in pids if proc(pid, "stat").split()[2] == "R"}

        def look():
            before = self.members("louver-0")
            running = runnable()
            # Twice in a row, so that it is not a handover.
            if before == self.members("louver-0") and running == runnable():
                self.assertLessEqual(len(before), 1)
                self.assertLessEqual(running, before)
                seen.update(running)
            return seen == set(pids)
        eventually(look)

    def test_taking_turns_disturbs_no_program(self):
        self.divide(4)
        process = self.begin("toy", "wait_calmly", self.write("short", "x"))
        for _ in range(3):
            self.assert_prints(self.ghost("toy", "has_variable", "X"), 0)
        self.assert_prints(self.finish(process, "x\n"), 1)

    def test_a_guest_that_stalls_loses_its_class(self):
        self.divide(4)
        self.host.enroll_toy(vm="other")
        tap = Wiretap(self, at(OPEN, b""))
        stalled = self.begin("toy", "can_read", "a", awaits=None, env=tap.env)
        eventually(lambda: any(message.startswith(bytes(OPEN)) for message, _ in tap.to_guest))
        other = dict(LOUVER_GHOST_SOCKET=self.host.socket("other"))
        self.assert_prints(self.ghost("toy", "has_variable", "X", env=other), 0)
        self.assert_says(self.finish(stalled), 1, "kept its part of the cache for too long")
        self.assert_says(self.ghost("toy"), 1, "has kept others out of the cache")

    def test_a_program_that_is_swapped_out_gives_its_class_up(self):
        self.divide(4)
        self.host.enroll_toy("--quota", 124)
        for process in [self.begin("toy", "hold", 60 << 10, "threaded") for _ in range(2)]:
            self.assertEqual(self.step(process), "ready\n")
        self.assertIn("event=swapped", self.host.audit())

    def test_a_class_gets_a_whole_core(self):
        core = pathlib.Path("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list").read_text().strip()
        self.divide(8, "--cores", core)
        self.begin("toy", "hold", 4)
        self.assertIn(f"Cpus_allowed_list:\t{core}\n", proc(self.host.processes("toy")[0], "status"))
        said = self.native(LOUVER, "ghost", "run", "--", "toy", "has_variable", "X")
        self.assert_says(said, 0, "it has ways of the cache to itself, but may share its core: .*where this VM runs")
        self.assertEqual(len(self.groups()), 2)

    def test_a_crash_is_cleaned_up(self):
        for clean_up in (lambda: self.host.must("daemon", "--clean-up"), self.host.start):
            self.divide(6)
            self.begin("toy", "spin")
            self.host.stop()
            self.assertTrue(self.groups())
            self.host.options = ["--resctrl", self.resctrl]
            clean_up()
            self.assertEqual((self.mask(""), list(self.resctrl.glob("louver-*"))), (self.whole, []))

    def test_without_it_each_launch_says_so(self):
        said = self.native(LOUVER, "ghost", "run", "--", "toy", "has_variable", "X")
        self.assert_says(said, 0, "the cache is not divided: .")
        self.host.enroll_toy(settings="cache = 'required'")
        self.assert_says(self.ghost("toy", "has_variable", "X"), 1, "requires a divided cache")
        said = self.native(LOUVER, "check").stdout
        self.assertEqual("ghost cannot divide the cache" in said, not os.path.exists("/sys/fs/resctrl/info/L3"), said)
        self.divide(4)
        self.assert_prints(self.ghost("toy", "has_variable", "X"), 0)

    def test_a_resctrl_that_will_not_do_is_reported(self):
        self.assert_says(self.refusal(self.whole.bit_count() - 1), 1, "--cache-ways must")
        self.foreign_group("tenant")
        self.assert_says(self.refusal(4), 1, "cannot write .*mode.*overlaps")
        self.set_mask("tenant", self.whole & ~0xff)
        for number in range(int((self.resctrl / "info/L3/num_closids").read_text()) - 3):
            self.foreign_group(f"more-{number}")
        self.assert_says(self.refusal(4), 1, "resctrl is full")
        self.assertEqual((self.mask(""), list(self.resctrl.glob("louver-*"))), (self.whole, []))

    def test_a_read_only_resctrl_is_reported(self):
        self.host.stop()
        script = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@" --resctrl "$0" --cache-ways 4'
        daemon = [LOUVER, "ghost", "--store", self.host.store, "daemon", f"--socket=vm={self.top}/s"]
        result = self.native("unshare", "--mount", "sh", "-c", script, self.resctrl, *daemon, user=0, group=0)
        self.assert_says(result, 1, "cannot write .*schemata.*Read-only")

    def test_a_change_by_someone_else_is_reported(self):
        self.host.enroll_toy(name="strict", settings="cache = 'required'")
        for change in (
            lambda: (self.resctrl / "louver-0/mode").write_text("shareable\n"),
            lambda: self.set_mask("louver-1", 0x60),
            lambda: (self.resctrl / "louver-0/tasks").write_text(f"{os.getpid()}\n"),
            lambda: (self.resctrl / "tasks").write_text(max(os.listdir(f"/proc/{self.host.processes('toy')[0]}/task"))),
        ):
            self.divide(8)
            strict, lenient = self.begin("strict", "hold", 4, "threaded"), self.begin("toy", "hold", 4)
            self.assertEqual([self.step(strict), self.step(lenient)], ["ready\n"] * 2)
            change()
            self.assertRegex(lenient.stderr.readline(), "the cache is no longer divided: someone else has")
            strict.wait()
            self.assert_says(self.finish(strict), 1, "no longer divided")
            self.assert_ok(self.finish(lenient))
            self.assertIn("event=cache_lost", self.host.journal())
            self.assert_says(self.ghost("strict"), 1, "requires a divided cache, but someone else")

    def test_with_classes_in_the_second_level_too(self):
        if REAL:
            print("\nnot run: classes in the second level, which only the stand-in for resctrl has")
            self.skipTest("no second level")
        (self.resctrl / "info/L2").mkdir()
        self.divide(4)
        process = self.begin("toy", "hold", 4)
        self.assertEqual(self.groups(), {"louver-workers": 3, "louver-0": 0xc})
        self.foreign_group("late")
        self.assertRegex(process.stderr.readline(), "no longer divided: .*late.*overlaps")
