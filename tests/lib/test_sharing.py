"""Two programs that do not trust each other share a library's state."""

import collections
import contextlib
import os
import select
import signal
import struct
import subprocess
import time

from harness import (CALLS, DEADLINE, LIBRARY_USER, WORK, Case, directory, launcher, plain, protected, settings)

SHARERS, SALES, STOCK = WORK / "sharers", WORK / "sales.toml", WORK / "stock.toml"
KILLS = int(os.environ.get("LOUVER_KILLS", 40))
DPDK = "--no-huge --no-shconf --no-pci --no-telemetry -m 32 -l 0 --log-level=error"
PCAP_HEADER, PCAP_RECORD = struct.Struct("<IHHiIII"), struct.Struct("<IIII")


class Sharing(Case):
    def setUp(self):
        self.data = directory(LIBRARY_USER)
        self.env = {"WAREHOUSE": self.data, "BURST_QUEUES": self.data / "queues", "RUNTIME_DIRECTORY": self.data}

    def run_with(self, manifest, *command):
        return protected(*command, protect=[manifest], options=["--data", self.data], as_root=True, env=self.env)

    def start(self, manifest, *command):
        words = [*launcher([manifest], ["--quiet", "--data", self.data], as_root=True), *map(str, command)]
        words.remove("--stats")
        program = subprocess.Popen(words, bufsize=0, **settings(self.env, stdin=subprocess.PIPE, stderr=None))
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(program)
        stack.callback(program.kill)
        return program

    def hear(self, program):
        line = b""
        while not line.endswith(b"\n"):
            self.assertTrue(select.select([program.stdout], [], [], DEADLINE)[0], "it is blocked")
            line += (byte := os.read(program.stdout.fileno(), 1))
            self.assertTrue(byte, "it has ended")
        return line.decode().strip()

    def ask(self, program):
        os.write(program.stdin.fileno(), b"\n")
        return self.hear(program)

    def kill_often(self, victims, count, moments, after_each):
        """The scheduler chooses where a signal lands, so this goes on past `count` until each of `moments` is hit."""
        deaths, deadline = collections.Counter(), None
        while deaths.total() < count or not moments <= deaths.keys():
            if deaths.total() >= count:
                deadline = deadline or time.monotonic() + DEADLINE
                self.assertLess(time.monotonic(), deadline, deaths)
            deaths[self.ask(victims)] += 1
            after_each()
        return deaths


class Database(Sharing):
    def test_each_program_has_its_own_transactions(self):
        self.assert_prints(plain(SHARERS, "offered", env={"WAREHOUSE": directory()}), *["done"] * 6, 0)
        self.assert_prints(self.run_with(SALES, SHARERS, "offered"), *["done"] * 3, *["refused"] * 3, 0)
        self.assert_prints(self.run_with(STOCK, SHARERS, "offered"), *["refused"] * 3, *["done"] * 3, 0)

    def test_stray_write_misses_the_database(self):
        env = {"WAREHOUSE": directory()}
        plain(SHARERS, "stray_write", env=env)
        self.assertGreater(int(plain(SHARERS, "audit", env=env).stdout), 0)
        self.assertIn(self.run_with(SALES, SHARERS, "stray_write").returncode, [0, signal.SIGSEGV])
        self.assert_prints(self.run_with(STOCK, SHARERS, "audit"), 0)

    def assert_survives(self, workload, victims_manifest, survivors_manifest):
        survivor = self.start(survivors_manifest, SHARERS, "survivor", workload)
        self.assertEqual(self.ask(survivor), "0")
        victims = self.start(victims_manifest, SHARERS, "victims", workload)
        moments = {"9 inside"} if KILLS < 1000 else {"9 inside", "9 between"}
        deaths = self.kill_often(victims, KILLS, moments, lambda: self.assertEqual(self.ask(survivor), "0"))
        print(f"\n{workload}: kills by signal and moment: {dict(sorted(deaths.items()))}")
        self.assertEqual({death.split()[0] for death in deaths}, {"9", "15"})

    def test_kills_in_transactions_of_one_call(self):
        self.assert_survives("warehouse", SALES, STOCK)

    def test_kills_in_transactions_of_many_calls(self):
        self.assert_survives("lmdb", "lmdb", "lmdb")

    def test_killed_reader_keeps_no_pages(self):
        payer = self.start(SALES, SHARERS, "payer", 1000)

        def growth():
            before = (self.data / "data.mdb").stat().st_blocks
            self.ask(payer)
            return (self.data / "data.mdb").stat().st_blocks - before

        self.ask(payer)
        reader = self.start("lmdb", SHARERS, "reader")
        self.assertEqual(self.hear(reader), "reading")
        while_it_reads = growth()
        reader.kill()
        # Its instance has the transaction, and keeps the output open until it ends.
        reader.communicate(timeout=DEADLINE)
        self.assertTrue(any(growth() < while_it_reads / 10 for _ in range(5)), while_it_reads)


class Locks(Sharing):
    """A lock that is not robust is the control: nothing releases that."""

    def outcome(self, is_robust, how, end=None):
        path = self.data / f"{is_robust}-{how}"
        holder = self.start(WORK / "vault.toml", CALLS, "hold_lock", path, is_robust, how)
        self.assertEqual(self.hear(holder), "held")
        if end:
            self.assert_prints(self.run_with(WORK / "vault.toml", CALLS, "take_lock", path, 0), "busy", 0)
            holder.send_signal(end)
            holder.wait(DEADLINE)
        patience = 60_000 if is_robust else 500
        return self.run_with(WORK / "vault.toml", CALLS, "take_lock", path, patience).stdout.split()[0]

    def test_killed_holder(self):
        self.assertEqual([self.outcome(it, "idle", signal.SIGKILL) for it in (0, 1)], ["busy", "inherited"])

    def test_crashed_holder_whose_program_goes_on(self):
        self.assertEqual([self.outcome(it, "crash") for it in (0, 1)], ["busy", "inherited"])

    def test_call_that_never_returns_is_ended(self):
        self.assertEqual(self.outcome(1, "endless", signal.SIGTERM), "inherited")

    def test_end_of_a_child_leaves_its_parents_lock_alone(self):
        self.assertEqual(self.outcome(1, "fork", signal.SIGKILL), "inherited")


class Port(Sharing):
    def client(self, number, weight):
        path = WORK / f"client-{number}-{weight}.toml"
        text = (WORK / "client.toml").read_text()
        path.write_text(text.replace('"burst_join", 0, 1', f'"burst_join", {number}, {weight}'))
        return path

    def start_owner(self, *arriving):
        """The port is DPDK's pcap driver, so that what it has sent can be counted from outside."""
        records = [PCAP_RECORD.pack(0, 0, len(frame), len(frame)) + frame for frame in arriving]
        (self.data / "in").write_bytes(PCAP_HEADER.pack(0xA1B2C3D4, 2, 4, 0, 0, 65535, 1) + b"".join(records))
        self.env["BURST_OPTIONS"] = f"{DPDK} --vdev=net_pcap0,rx_pcap={self.data}/in,tx_pcap={self.data}/out"
        owner = self.start(WORK / "owner.toml", SHARERS, "owner", 4096)
        self.assertEqual(self.hear(owner), "open")
        return owner

    def sent_frames(self):
        capture, at = (self.data / "out").read_bytes(), PCAP_HEADER.size
        while at < len(capture):
            size, at = PCAP_RECORD.unpack_from(capture, at)[3], at + PCAP_RECORD.size
            yield capture[at:at + size]
            at += size

    def bytes_by_sender(self):
        sent = collections.Counter()
        for frame in self.sent_frames():
            sent[frame[11]] += len(frame)
        return sent

    def greedy_share(self, greedy_weight, polite_weight):
        owner = self.start_owner()
        greedy = self.start(self.client(1, greedy_weight), SHARERS, "sender", 64, 1500, 200)
        polite = self.start(self.client(2, polite_weight), SHARERS, "sender", 16, 300, 2000)
        self.assertEqual([self.hear(greedy), self.hear(polite)], ["-1", "-1"])
        for program in [greedy, polite, owner] * 20:
            self.ask(program)
        sent = self.bytes_by_sender()
        print(f"\nbytes by sender, at weights of {greedy_weight} and {polite_weight}: {sent[1]} and {sent[2]}")
        self.assertEqual(set(sent), {1, 2})
        return sent[1] / sent.total()

    def test_greedy_sender_gets_its_share(self):
        self.assertAlmostEqual(self.greedy_share(1, 3) / 0.25, 1, delta=0.05)

    def test_greedy_sender_takes_more_if_it_may(self):
        self.assertAlmostEqual(self.greedy_share(3, 1) / 0.75, 1, delta=0.05)

    def test_killed_sender_tears_no_frame_and_blocks_nobody(self):
        owner, victims = self.start_owner(), self.start(self.client(1, 1), SHARERS, "victims", "burst")
        bystander = self.start(self.client(2, 1), SHARERS, "sender", 16, 300, 2000)
        self.hear(bystander)
        sent = self.bytes_by_sender()

        def assert_both_go_on():
            nonlocal sent
            self.ask(bystander)
            self.ask(owner)
            before, sent = sent, self.bytes_by_sender()
            self.assertEqual(set(sent - before), {1, 2})

        self.kill_often(victims, min(KILLS, 100), {"9 inside"}, assert_both_go_on)
        self.assertEqual({len(set(frame[14:])) for frame in self.sent_frames()}, {1})

    def test_each_client_receives_only_its_own(self):
        frames = [bytes([2, 0, 0, 0, 0, to] + [0] * 8) + text * 50 for to, text in [(1, b"a"), (2, b"b"), (1, b"c")]]
        self.ask(self.start_owner(*frames))
        self.assert_prints(self.run_with(self.client(1, 1), SHARERS, "receiver"), "a", "c", 0)
        self.assert_prints(self.run_with(self.client(2, 1), SHARERS, "receiver"), "b", 0)
