"""What a program can reach. Each case succeeds unprotected, which is its control."""

import fcntl
import os
import shutil
import termios

from harness import (
    CALLS,
    DIRECT,
    LIBRARY_USER,
    NEIGHBOUR,
    PROGRAM_USER,
    REACH,
    VAULT,
    Case,
    directory,
    plain,
    protected,
)

PLACES = range(4)


class Isolation(Case):
    def setUp(self):
        # Anyone may read it, so that only Louver's guards are tested.
        self.data = directory(LIBRARY_USER, 0o755)
        self.file = self.data / "file"
        self.file.write_text("data")

    def assert_refused(self, *case, reached=1, protect=(VAULT,), **rest):
        self.assert_prints(plain(REACH, *case, **rest), reached)
        for as_root in (False, True):
            # A library that has a user of its own takes no data that the program's can open.
            self.data.chmod(0o700 if as_root else 0o755)
            options = ["--data", f"vault={self.data}"]
            self.assert_prints(protected(REACH, *case, protect=protect, options=options, as_root=as_root, **rest), 0)
        self.data.chmod(0o755)

    def test_read(self):
        for place in PLACES:
            self.assert_refused("read", place)

    def test_write(self):
        for place in PLACES:
            self.assert_refused("write", place)

    def test_another_thread_during_a_call(self):
        self.assert_refused("thread", reached=3)

    def test_signal_handler(self):
        self.assert_refused("handler", reached=3)

    def test_registers_after_a_call(self):
        self.assert_refused("registers", reached=3)
        self.assert_refused("registers", reached=3, protect=[DIRECT])

    def test_another_library(self):
        self.assert_refused("neighbour", NEIGHBOUR, protect=(VAULT, NEIGHBOUR))
        self.assert_refused("neighbour_file", NEIGHBOUR, self.file, protect=(VAULT, NEIGHBOUR))

    def test_library_sees_only_buffers(self):
        self.assert_refused("caller_memory")

    def test_other_ways_into_memory(self):
        for case in ["proc_mem", "process_vm", "ptrace", "core"]:
            with self.subTest(case):
                self.assert_refused(case)

    def test_files_and_descriptors(self):
        for case in ["file", "proc_root", "proc_descriptor", "descriptor", "pidfd", "mount"]:
            with self.subTest(case):
                self.assert_refused(case, self.file, self.data)

    def test_inherited_directory(self):
        root = os.open("/", os.O_RDONLY)
        self.addCleanup(os.close, root)
        self.assert_refused("inherited_directory", self.file, root, pass_fds=[root])

    def test_library_has_its_own_files_and_no_others(self):
        self.assert_prints(protected(REACH, "library_file", self.file, options=["--data", self.data]), 1)
        self.assert_refused("library_file", "/etc/passwd")

    def test_library_does_not_open_its_own_memory_for_the_caller(self):
        self.assert_prints(plain(REACH, "library_file", "/proc/self/mem"), 1)
        self.assert_prints(protected(REACH, "library_file", "/proc/self/mem"), 0)

    def test_program_cannot_type_into_roots_terminal(self):
        def take_terminal():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        ends = os.openpty()
        for end in ends:
            self.addCleanup(os.close, end)
        terminal = {"stdin": ends[1], "start_new_session": True, "preexec_fn": take_terminal}
        self.assert_prints(plain(REACH, "terminal", **terminal), 1)
        self.assert_prints(protected(REACH, "terminal", as_root=True, **terminal), 0)

    def test_promise_follows_the_files(self):
        private, shared = directory(LIBRARY_USER), directory(mode=0o777)
        for options, as_root, promise in [
            (["--data", private], True, "resists a hostile caller"),
            (["--data", private, "--share", shared], True, "contains stray accesses; it shares"),
            (["--data", directory(PROGRAM_USER)], False, "hidden, but open to the program's user"),
            (["--quiet", "--data", directory(LIBRARY_USER, parent=directory(mode=0o755))], True, "user can replace"),
            ([], True, "contains stray accesses; without --data"),
        ]:
            self.assert_says(protected(CALLS, "add", options=options, as_root=as_root), 0, promise)

    def test_promise_follows_what_the_library_loads_and_reads(self):
        own, options = directory(LIBRARY_USER, 0o755), ["--data", directory(LIBRARY_USER)]
        shutil.copy(NEIGHBOUR, own)
        needed, setting = shutil.copy(NEIGHBOUR.with_name("libvault.so"), own), own / "settings/file"
        setting.parent.mkdir()
        setting.touch()
        (own / "m.toml").write_text("version = 1\nname = 'm'\nlibrary = './libneighbour.so'\nlevel = 'hostile-caller'\n"
                                    "reads = ['settings']\n[functions]\nneighbour_add = '(a: i64) -> i64'\n")

        def launch():
            return protected("true", protect=[own / "m.toml"], options=options, as_root=True)

        self.assert_says(launch(), 0, "resists a hostile caller")
        for path in needed, setting:
            os.chown(path, PROGRAM_USER.pw_uid, -1)
            self.assert_says(launch(), 0, f'can replace "{path}"')
            os.chown(path, 0, -1)

    def test_library_that_is_never_called_is_reported(self):
        self.assert_says(protected("true"), 0, "the program has made no call")
