"""A protected library behaves as it does unprotected."""

import signal
import subprocess

from harness import (AS_USER, BACKEND, CALLS, DEADLINE, DIRECT, VAULT, WORK, Case, directory, eventually,
                     launcher, plain, protected, settings)

# In milliseconds.
ENDLESS = 1 << 30


class Calls(Case):
    def test_whole_abi(self):
        lines = self.assert_same(CALLS, "abi")
        self.assertEqual(lines[1:], ["-6 3 4.5 1099511627777", "11 3 25", "4 2.5", "18", "33", "2"])

    def test_large_buffers(self):
        self.assertEqual(self.assert_same(CALLS, "buffers"), ["0"])

    def test_callbacks_nest(self):
        self.assertEqual(len(self.assert_same(CALLS, "callbacks")), 15)

    def test_a_thousand_threads_each_have_their_own_tls(self):
        self.assertEqual(self.assert_same(CALLS, "threads", 1000), ["2001"])

    def test_fork_copies_the_library_while_another_thread_calls(self):
        self.assertEqual(self.assert_same(CALLS, "fork"), ["inherited 2", "0"] * 3 + ["2"])

    def test_fork_during_the_first_call(self):
        self.assertEqual(self.assert_same(CALLS, "fork_in_first_call"), ["0"])

    def test_fork_while_other_threads_start_and_end(self):
        # Only an instance in a process of its own forks itself, and a lock's window is one fork in thousands.
        forks = 10000 if BACKEND == "process" else 20
        self.assert_prints(protected(CALLS, "fork_among_threads", forks, DEADLINE), forks)

    def test_fork_with_another_allocator(self):
        jemalloc = ["env", "LD_PRELOAD=libjemalloc.so.2", "MALLOC_CONF=tcache:false"]
        result = protected(*jemalloc, CALLS, "fork")
        self.assert_prints(result, *["inherited 2", 0] * 3, 2)
        self.assertNotIn("cannot be preloaded", result.stderr)

    def test_subprocess_is_protected_too(self):
        self.assert_prints(protected(CALLS, "subprocess", CALLS), BACKEND, 0, "shell", 7)

    def test_exec(self):
        self.assertEqual(self.assert_same(CALLS, "exec", CALLS), ["42"])

    def test_daemon_outlives_its_launcher(self):
        self.assertEqual(self.assert_same(CALLS, "daemon"), ["42"])

    def test_generated_code_calls(self):
        self.assertEqual(self.assert_same(CALLS, "jit"), ["42"])

    def test_code_that_changes_and_holds_stray_bytes(self):
        for case in ["changing_code", "stray_bytes"]:
            self.assertEqual(self.assert_same(CALLS, case)[-4:], ["30201", "ef010f", "60504", "42"])

    def test_thread_of_the_librarys_own(self):
        self.assertEqual(self.assert_same(CALLS, "thread_of_its_own"), ["1"])

    def test_direct_calls(self):
        for case in [["add"], ["threads", 20], ["signal"], ["direct"]]:
            self.assert_same(CALLS, *case, protect=[DIRECT])
        path = directory() / "file"
        self.assert_prints(protected(CALLS, "crash", path, protect=[DIRECT]), 0, -2, -2)

    def test_handler_waits_for_a_call_but_not_for_long(self):
        during, after = 1, 2
        self.assert_prints(plain(CALLS, "deferral", "long"), during)
        # With the library in a process of its own the handler runs at once, and so races a short call's end.
        if BACKEND != "process":
            self.assert_prints(protected(CALLS, "deferral", "short"), after)
        for manifest in [VAULT, DIRECT]:
            self.assert_prints(protected(CALLS, "deferral", "long", protect=[manifest]), during)

    def test_handler_never_waits_for_its_own_thread(self):
        manifest = WORK / "interrupted.toml"
        manifest.write_text(VAULT.read_text().replace('i32, data: opaque) -> i32"', 'i32, data: opaque) -> status"'))
        self.assert_prints(plain(WORK / "interrupter"), "0 0")
        result = protected(WORK / "interrupter", protect=[manifest])
        self.assert_prints(result, "0 1")
        self.assertIn("a signal handler has made this call", result.stderr)

    def test_exit_waits_for_another_threads_call(self):
        for how, delay, left in [(plain, ENDLESS, ""), (protected, 500, "whole")]:
            path = directory() / "file"
            self.assert_prints(how(CALLS, "exit_in_call", path, delay), 0)
            self.assertEqual(path.read_text(), left)

    def test_endless_call_does_not_keep_the_program_alive(self):
        self.assertEqual(protected(CALLS, "endless_call").returncode, -signal.SIGALRM)

    def test_signal_during_a_call(self):
        self.assertEqual(self.assert_same(CALLS, "signal"), ["1", str(signal.SIGALRM.value)])

    def test_call_outlasts_its_callers_end(self):
        for words, delay, left in [([], ENDLESS, ""), (launcher(), 1000, "whole")]:
            path = directory() / "file"
            command = [*words, CALLS, "ended_in_call", path, str(delay)]
            with subprocess.Popen(command, **settings(), **AS_USER) as caller:
                eventually(lambda: path.exists() or caller.poll() is not None)
                caller.terminate()
                caller.communicate(timeout=DEADLINE)
            self.assertEqual((caller.returncode, path.read_text()), (-signal.SIGTERM, left))

    def test_init_runs_before_privileges_drop(self):
        key = WORK / "key"
        key.touch(0o600)
        key.write_text("*")
        self.assert_prints(protected(CALLS, "key", as_root=True, env={"VAULT_KEY": key}), 42)
        # In the program's own process it runs at the first call.
        status = 1 if BACKEND == "process" else -signal.SIGABRT
        self.assert_says(protected(CALLS, "key", env={"VAULT_KEY": key}), status, "vault_init has returned 1")

    def test_paths_follow_the_caller(self):
        place = directory()
        command = ["sh", "-c", 'cd "$1" && umask 077 && exec "$0" append file text', CALLS, place]
        self.assert_prints(protected(*command), 0)
        self.assertEqual(((place / "file").read_text(), (place / "file").stat().st_mode & 0o777), ("text", 0o600))

    def test_library_written_in_rust(self):
        library = WORK / "libcounter.so"
        self.assert_prints(protected(CALLS, "author", library, protect=[library]), 2)
        self.assert_prints(plain(CALLS, "author", library), -1)
