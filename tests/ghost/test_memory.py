"""Commitment, what the quota gives away, and swap."""

import os
import pathlib

from harness import TOY, Case, eventually

TABLE, PAGE, SLOT = 0x600000000000, 4096, 4096 + 16
HELD_KIB = 64 << 10


def absent_pages(pid):
    """Of each half of the table, of which the program uses the first."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(TABLE // PAGE * 8)
        absent = [not word >> 63 for word in memoryview(pagemap.read(HELD_KIB * 2)).cast("Q")]
    return [{index for index, is_absent in enumerate(half) if is_absent} for half in (absent[:8192], absent[8192:])]


class Allocation(Case):
    manifests = ["toy"]

    def faults(self):
        return dict(line.split() for line in self.assert_ok(self.ghost("toy", "faults")).splitlines()[:-1])

    def test_no_fault_follows_a_commit(self):
        self.assertEqual(set(self.faults().values()), {"0"})
        self.host.enroll_toy(settings="demand_paging = true")
        self.assertEqual([int(count) > 50 for count in self.faults().values()], [True] * 9)

    def measurements(self, kib, count):
        for _ in range(count):
            victim = self.begin("toy", "hold", kib)
            yield int(self.assert_ok(self.ghost("probe", "measure_quota")))
            self.assert_ok(self.finish(victim))
            eventually(lambda: not self.host.processes())

    def test_the_quota_does_not_give_sizes_away(self):
        self.host.enroll_toy("--quota", 40, name="probe", settings="demand_paging = true")
        small, large = (list(self.measurements(kib, 10)) for kib in (256, 2048))
        # With one distribution for both, this fails once in 184,756 runs.
        self.assertLessEqual(min(small), max(large))
        self.host.enroll_toy(settings="demand_paging = true")
        small, large = (list(self.measurements(kib, 2)) for kib in (256, 2048))
        self.assertEqual({a - b for a in small for b in large}, {7})


class Swap(Case):
    manifests = ["toy"]

    def setUp(self):
        super().setUp()
        self.host.enroll_toy("--quota", 160)
        self.victim = self.begin("toy", "hold", HELD_KIB, "threaded")
        self.worker, self.pid = self.host.processes()[1:]

    def press(self):
        """Returns a launch that has taken some of the victim's memory."""
        return self.begin("toy", "hold", HELD_KIB)

    def swap_file(self):
        links = pathlib.Path(f"/proc/{self.worker}/fd").iterdir()
        (path,) = [it for it in links if str(self.host.store) in os.readlink(it)]
        return self.enterContext(open(path, "r+b", buffering=0))

    def test_victims_are_random_and_all_come_back(self):
        chosen = []
        for _ in range(2):
            other = self.press()
            used, unused = absent_pages(self.pid)
            self.assertNotIn(b"\xe7\xc2\x5e\xe7\xc2\x5e", self.swap_file().read())
            self.assertGreater(len(used), 400)
            self.assertLess(abs(len(used) - len(unused)), 6 * (len(used) + len(unused)) ** 0.5)
            chosen.append(used)
            self.assert_ok(self.finish(other))
            self.assertEqual(self.step(self.victim), "ready\n")
            self.assertEqual(absent_pages(self.pid), [set(), set()])
        self.assertTrue(chosen[0] - chosen[1] and chosen[1] - chosen[0])
        self.assert_ok(self.finish(self.victim))
        # The control: a kernel's own paging shows what has been used.
        native = self.begin(TOY, "hold", HELD_KIB, is_ghost=False)
        self.assertEqual(list(map(len, absent_pages(native.pid))), [0, 8192])

    def test_two_that_do_not_fit_take_turns(self):
        other = self.press()
        for process in (self.victim, other, self.victim):
            self.assertEqual(self.step(process), "ready\n")
        self.assertGreaterEqual(self.host.audit().count("event=swapped"), 3)

    def test_all_of_a_share_can_be_taken(self):
        self.host.enroll_toy("--quota", 108)
        for process in (self.press(), self.victim):
            self.assertEqual(self.step(process), "ready\n")

    def test_a_large_program(self):
        self.host.enroll_toy("--quota", 720)
        for process in [self.begin("toy", "hold", 500 << 10) for _ in range(2)]:
            self.assertEqual(self.step(process), "ready\n")

    def assert_only_the_victim_ends(self, damage):
        other = self.press()
        damage(self.swap_file())
        self.assertEqual(self.step(other), "ready\n")
        self.assert_ok(self.finish(other))
        self.assert_says(self.finish(self.victim, "x\n"), 1, "a page has been altered, exchanged or replayed")

    def test_a_tampered_page(self):
        self.assert_only_the_victim_ends(lambda file: os.pwrite(file.fileno(), b"tampered", 5 * SLOT + 99))

    def test_exchanged_pages(self):
        def exchange(file):
            first, second = file.read(SLOT), file.read(SLOT)
            os.pwrite(file.fileno(), second + first, 0)
        self.assert_only_the_victim_ends(exchange)

    def test_a_replayed_page(self):
        other = self.press()
        old = self.swap_file().read(SLOT)
        self.assert_ok(self.finish(other))
        self.assertEqual(self.step(self.victim), "ready\n")
        self.assert_only_the_victim_ends(lambda file: file.write(old))
