"""A ghost shares the guest's files with the guest's other processes, and hears of what goes wrong with them."""

import errno
import fcntl
import mmap
import os
import select
import signal

from caller import Caller
from harness import Case, eventually
from wiretap import Wiretap, signed

WRITE = os.O_WRONLY | os.O_CREAT
IS_LOCKED = b"\0\1" + signed(errno.EAGAIN)


class Files(Case):
    manifests = ["calls", "toy"]

    def open_both(self, flags=os.O_RDWR | os.O_CREAT, **rest):
        both = Caller(self, "calls", **rest), Caller(self)
        self.assertEqual([it("open", "a", 0, flags) for it in both], [0, 0])
        return both

    def test_a_lock_holds_both_ways(self):
        for call in (("flock", 0, fcntl.LOCK_EX | fcntl.LOCK_NB), ("lock", 0, fcntl.F_WRLCK)):
            for first, second in (self.open_both(), self.open_both()[::-1]):
                self.assertEqual([first(*call), second(*call)], [0, "EAGAIN"])
                self.assert_ok(self.finish(first.process))
                self.assertEqual([second(*call), second("close")], [0, 0])

    def test_a_ghost_waits_for_a_lock_until_it_is_free_or_a_signal_comes(self):
        for call in (("flock", 0, fcntl.LOCK_EX), ("await_lock", 0, fcntl.F_WRLCK)):
            taps = Wiretap(self), Wiretap(self)
            (ghost, neighbour), (second, _) = (self.open_both(env=it.env) for it in taps)
            self.assertEqual(neighbour(*call), 0)
            for each in (ghost, second):
                each.send(*call)
            # A worker that asks again after a refusal is keeping its ghost waiting.
            eventually(lambda: all([message for message, _ in it.to_host].count(IS_LOCKED) > 1 for it in taps))
            self.assertEqual(select.select([ghost.process.stdout, second.process.stdout], [], [], 0)[0], [])
            second.process.terminate()
            self.assertEqual(self.finish(second.process).returncode, -signal.SIGTERM)
            self.assertEqual([neighbour("close"), ghost.answer(), ghost("close")], [0, 0, 0])

    def test_what_another_process_appends_is_kept(self):
        ghost, neighbour = self.open_both()
        self.assertEqual([ghost("write", 0, 2), neighbour("flags", 0, os.O_APPEND), neighbour("write", 0, 3)],
                         [2, 0, 3])
        self.assertEqual([ghost("pwrite", 0, 1, 0), ghost("close")], [1, 0])
        self.assertEqual((self.home / "a").read_text(), "baaaa")

    def test_writers_at_once_lose_no_record(self):
        writers = [Caller(self, it) for it in ("calls", "calls", None)]
        for size, writer in enumerate(writers, 10):
            writer.send("open", "log", 0, WRITE | os.O_APPEND)
            for _ in range(300):
                writer.send("write", 0, size)
        for writer in writers:
            self.assert_ok(self.finish(writer.process))
        self.assertEqual((self.home / "log").stat().st_size, 300 * (10 + 11 + 12))

    def test_a_write_to_a_full_disk_fails(self):
        self.mount_small_disk(self.home)
        for caller in (Caller(self, "calls"), Caller(self)):
            self.assertEqual(caller("open", "a", 0, WRITE | os.O_TRUNC), 0)
            self.assertEqual([caller("write", 0, 3 << 20), caller("write", 0, 1)], [1 << 20, "ENOSPC"])
        stream = Caller(self, "sequential-calls")
        self.assertEqual([stream("open", "b", 0, WRITE), stream("write", 0, 1), stream("close")], [0, 1, "ENOSPC"])
        stream = Caller(self, "sequential-calls")
        self.assertEqual([stream("open", "b", 0, WRITE), stream("write", 0, 1), stream("unlink", "a")],
                         [0, 1, "ENOSPC"])
        self.assert_says(self.finish(stream.process), 1, "No space left")

    def test_a_stream_refuses_what_it_cannot_do(self):
        stream = Caller(self, "sequential-calls")
        self.assertEqual([stream("open", "a", 0, os.O_RDWR | os.O_CREAT), stream("open", "a", 0, WRITE)], ["EACCES", 0])
        self.assertEqual([stream("flock", 0, fcntl.LOCK_EX), stream("lock", 0, fcntl.F_WRLCK)], ["ENOLCK"] * 2)
        self.assert_says(self.finish(stream.process), 0,
                         "(?s)is `sequential`.*cannot lock a file that it has as a stream")

    def test_a_pipe_keeps_what_a_ghost_has_not_read(self):
        self.assert_prints(self.shell("echo abc | { $GHOST toy one_byte; $GHOST toy one_byte; cat; }"), 1, 1, "c")

    def test_so_does_a_pipe_that_it_has_opened_by_name(self):
        self.assert_ok(self.native("mkfifo", "p"))
        ghost, neighbour = Caller(self, "calls"), Caller(self)
        self.assertEqual([neighbour("open", "p", 0, os.O_RDWR | os.O_NONBLOCK), neighbour("write", 0, 9)], [0, 9])
        self.assertEqual([ghost("open", "p", 0, os.O_RDONLY), ghost("dup", 1, 0)], [0, 0])
        self.assertEqual([ghost("read", 0, 1) >> 32, ghost("read", 1, 2) >> 32], [1, 2])
        self.assertEqual(neighbour("read", 0, 99) >> 32, 6)

    def test_input_that_another_process_takes_too_ends_the_launch(self):
        ours, theirs = (self.enterContext(open(*it, buffering=0)) for it in zip(os.pipe(), ("rb", "wb")))
        theirs.write(b"abc")
        process = self.begin("toy", "byte_between_turns", stdin=ours)
        self.assertEqual(ours.read(3), b"abc")
        process.send_signal(signal.SIGUSR1)
        self.assert_says(self.finish(process), 1, "another process has read the same bytes")

    def test_a_mapping_follows_the_file(self):
        self.write("a", "x")
        ghost, neighbour = self.open_both()
        self.assertEqual([ghost("keep_mapping", 0, mmap.MAP_PRIVATE), ghost("pwrite", 0, 1, 0)], [0, 1])
        self.assertEqual([ghost("first_mapped"), ghost("unmap")], [ord("a"), 0])
        self.assertEqual([ghost("open", "a", 0, os.O_RDONLY), ghost("keep_mapping", 0, mmap.MAP_SHARED)], [0, 0])
        self.assertEqual([neighbour("pwrite", 0, 0, 0), neighbour("pwrite", 0, 1, 0), ghost("stat", "a") > 0],
                         [0, 1, True])
        self.assertEqual(ghost("first_mapped"), ord("b"))

    def test_a_file_is_let_go_with_its_last_mapping(self):
        self.write("a", "x")
        (ghost, neighbour), lock = self.open_both(os.O_RDONLY), ("flock", 0, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.assertEqual([ghost(*lock), ghost("keep_mapping", 0, mmap.MAP_PRIVATE), ghost("close")], [0, 0, 0])
        self.assertEqual([neighbour(*lock), ghost("unmap"), ghost("stat", "a") > 0, neighbour(*lock)],
                         ["EAGAIN", 0, True, 0])
