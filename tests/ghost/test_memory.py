"""Commitment, what the quota gives away, and swap."""

import os
import pathlib

from harness import TOY, Case, eventually

TABLE, PAGE, SLOT = 0x600000000000, 4096, 4096 + 16
HELD_KIB = 64 << 10
# Within one step of the quota, and large enough to be swapped out even if only the half that is used is in memory.
SMALL_KIB, LARGE_KIB = 8192 + 256, 8192 + 2048


def absent_pages(pid):
    """Of each half of the table, of which the program uses the first."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        pagemap.seek(TABLE // PAGE * 8)
        absent = [not word >> 63 for word in memoryview(pagemap.read(HELD_KIB * 2)).cast("Q")]
    return [{index for index, is_absent in enumerate(half) if is_absent} for half in (absent[:8192], absent[8192:])]


def swap_path(host, worker):
    (path,) = [it for it in pathlib.Path(f"/proc/{worker}/fd").iterdir() if str(host.store) in os.readlink(it)]
    return path


class Allocation(Case):
    manifests = ["toy"]

    def faults(self):
        return dict(line.split() for line in self.assert_ok(self.ghost("toy", "faults")).splitlines()[:-1])

    def test_no_fault_follows_a_commit(self):
        self.assertEqual(set(self.faults().values()), {"0"})
        self.host.enroll_toy(settings="demand_paging = true")
        self.assertEqual([int(count) > 50 for count in self.faults().values()], [True] * 9)

    def measure(self, kib):
        """How many chunks a probe gets before it is refused, or a victim of that size has to make room."""
        victim = self.begin("toy", "hold", kib)
        swap, swaps = swap_path(self.host, self.host.processes()[1]), self.host.audit().count("event=swapped")
        probe, chunks = self.begin("probe", "measure_quota"), 0
        # The file is written before the probe gets the room, and the audit log only afterwards.
        while (answer := self.step(probe)) != "ENOMEM\n" and not swap.stat().st_size:
            chunks += 1
            self.assertEqual(answer, f"{chunks}\n")
        eventually(lambda: answer == "ENOMEM\n" or self.host.audit().count("event=swapped") > swaps)
        for process in (probe, victim):
            self.assert_ok(self.finish(process))
        eventually(lambda: not self.host.processes())
        return chunks

    def test_the_quota_does_not_give_sizes_away(self):
        self.host.enroll_toy("--quota", 48, name="probe", settings="demand_paging = true")
        # With one distribution for both, 22 of each fall wholly apart once in C(44, 22) runs, or 2e12. Once they
        # overlap, the rest cannot change the verdict.
        small, large = [], []
        while len(small) < 22 and not (small and min(small) <= max(large)):
            small.append(self.measure(SMALL_KIB))
            large.append(self.measure(LARGE_KIB))
        self.assertLessEqual(min(small), max(large))
        self.host.enroll_toy(settings="demand_paging = true")
        small, large = ([self.measure(kib) for _ in range(2)] for kib in (SMALL_KIB, LARGE_KIB))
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
        return self.enterContext(open(swap_path(self.host, self.worker), "r+b", buffering=0))

    def test_victims_are_random_and_all_come_back(self):
        chosen, idle = [], 0
        for _ in range(2):
            other = self.press()
            used, unused = absent_pages(self.pid)
            self.assertNotIn(b"\xe7\xc2\x5e\xe7\xc2\x5e", self.swap_file().read())
            self.assertGreater(len(used), 400)
            chosen.append(used)
            idle += len(unused)
            self.assert_ok(self.finish(other))
            self.assertEqual(self.step(self.victim), "ready\n")
            self.assertEqual(absent_pages(self.pid), [set(), set()])
        # By Hoeffding's inequality, a fair choice fails this less than once in 1e13 runs.
        busy = sum(map(len, chosen))
        self.assertLess(abs(busy - idle), 8 * (busy + idle) ** 0.5)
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
