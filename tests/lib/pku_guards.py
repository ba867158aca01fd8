"""The guards that only pku needs. test_isolation.py has the rest. Each case succeeds unprotected."""

import os
import re
import shutil

from harness import CALLS, PROGRAM_USER, PYTHON, REACH, VAULT, WORK, Case, directory, plain, protected, run

GUARDS = WORK / "guards"
CASES = {
    "remapping": "unmap map_over protect rekey move move_over attach_over copy_as_code",
    "discarding": "discard discard_from_afar advice_by_pidfd",
    "reusing_a_key": "keys",
    "deferred_io": "io_uring aio vmsplice zero_copy",
    "devices_that_map_memory": "kvm vhost vfio",
    "sampling": "perf_event",
    "userfaultfd": "userfaultfd userfaultfd_device",
    "writable_code": "personality writable_code rewritten_code",
    "code_behind_a_file": "through_file through_alias",
    "edges": "across_pages moved_code",
    "stray_instructions": "stray_wrpkru stray_xrstor rewritten_stray libcs_wrpkru loaders_xrstor",
    "gate_midway": "gate_midway",
    "forged_frame": "forged_frame",
    "frames_in_a_domain": "signal_stack signal_stack_by_frame frame_on_secret",
    "rseq": "rseq",
    "process_settings": "later_filter set_mm user_dispatch ldt user_namespace",
    "compat_calls": "compat_call",
    "forged_base": "forged_base",
    "pointers_that_the_kernel_keeps": "tid_address cleared_tid robust_list",
    "races": "raced_argument",
    "clones": "shared_memory_process shared_files_process untraced_process clone3",
    "forks": "fork_in_a_call fork_in_a_handler",
}


def refusal_of(cases):
    def test(self):
        for case in cases.split():
            with self.subTest(case):
                self.assert_prints(plain(GUARDS, case), 1)
                self.assert_prints(protected(GUARDS, case), 0)
    return test


class Guards(Case):
    locals().update({f"test_{name}": refusal_of(cases) for name, cases in CASES.items()})

    def test_image_that_was_dumpable_gets_no_domain(self):
        loader = shutil.copy("/lib64/ld-linux-x86-64.so.2", WORK)
        for before in [], ["/usr/bin/env"], ["/bin/sh", "-c", '"$@"; true', "-"]:
            result = protected(loader, *before, CALLS, "append", directory() / "file", "text")
            self.assert_says(result, 0, "start a program that calls it through /lib64/ld-linux-x86-64.so.2")
            self.assert_prints(result, -2)

    def test_code_of_a_file_that_only_seems_installed(self):
        os.makedirs("/opt", exist_ok=True)
        installed = directory(mode=0o755, parent="/opt")
        self.addCleanup(shutil.rmtree, installed)
        for path, owner, mode in [(WORK / "roots.log", 0, 0o644), (installed / "own", PROGRAM_USER.pw_uid, 0o644),
                                  (installed / "open", 0, 0o666)]:
            with self.subTest(path.name), open(path, "wb+", buffering=0) as file:
                file.write(b"\x7fELF".ljust(8192, b"\0"))
                os.chown(path, owner, 0)
                path.chmod(mode)
                command = ["sh", "-c", 'exec "$0" through_elf_file 9<&0', GUARDS]
                self.assert_prints(plain(*command, stdin=file), 1)
                self.assert_prints(protected(*command, stdin=file), 0)

    def test_installed_code_is_not_copied_even_on_an_overlay(self):
        os.makedirs("/opt", exist_ok=True)
        layer, empty, installed = directory(mode=0o755), directory(mode=0o755), directory(mode=0o755, parent="/opt")
        self.addCleanup(installed.rmdir)
        shutil.copy(shutil.which("cat"), layer)
        for name, owner in ("roots.so", 0), ("own.so", PROGRAM_USER.pw_uid):
            os.chown(shutil.copy(WORK / "libledger.so", layer / name), owner, 0)
        run("mount", "-t", "overlay", "-o", f"lowerdir={layer}:{empty}", "layers", installed, check=True)
        self.addCleanup(run, "umount", installed, check=True)
        command = ["env", f"LD_PRELOAD={installed}/roots.so {installed}/own.so", installed / "cat", "/proc/self/maps"]

        def in_place(result):
            return set(re.findall(rf" r-xp .* {installed}/(.*)", result.stdout))
        self.assertEqual(in_place(plain(*command)), {"cat", "roots.so", "own.so"})
        self.assertEqual(in_place(protected(*command)), {"cat", "roots.so"})

    def test_library_may_be_given_its_callers_memory(self):
        manifest = WORK / "sees.toml"
        manifest.write_text("sees = 'caller'\n" + VAULT.read_text())
        self.assert_prints(protected(REACH, "caller_memory", protect=[manifest]), 1)
        self.assert_prints(protected(REACH, "read", 0, protect=[manifest]), 0)


class StrayBytes(Case):
    def run_both_ways(self, *command):
        """Returns whether any code has run a step at a time."""
        expected, result = plain(*command), protected(*command)
        self.assertEqual(expected.returncode, 0, expected.stderr)
        self.assert_prints(result, *expected.stdout.splitlines())
        return "a step at a time" in result.stderr

    def test_they_are_rewritten(self):
        self.assertFalse(self.run_both_ways(WORK / "strays", "at_full_speed"))
        self.assertTrue(self.run_both_ways(WORK / "strays", "stepped"))

    def test_what_cannot_be_gives_the_same(self):
        self.run_both_ways(WORK / "strays", "slowly")

    def test_page_that_is_hidden_or_discarded_afterwards(self):
        self.run_both_ways(WORK / "strays", "reused")

    def test_page_that_a_system_call_reads(self):
        self.run_both_ways(WORK / "strays", "read_by_the_kernel")

    def test_libcrypto(self):
        script = "import hashlib; print(hashlib.new('sm3', bytes(1 << 20)).hexdigest())"
        self.assertFalse(self.run_both_ways(PYTHON, "-c", script))
