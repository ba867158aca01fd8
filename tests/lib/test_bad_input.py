"""Each mistake gets an error that names it."""

import os
import signal

from harness import (AS_USER, CALLS, LOUVER, VAULT, WORK, Case, directory, protected, run)

REFUSAL = -2


def manifest(old, new):
    path = directory(mode=0o755) / "edited.toml"
    path.write_text(VAULT.read_text().replace(old, new).replace("./libvault", f"{WORK}/libvault"))
    return path


def library(contents):
    path = directory(mode=0o755) / "libbroken.so"
    path.write_bytes(contents)
    return manifest("./libvault.so", str(path))


class Launch(Case):
    def refused(self, protect, text, options=(), status=1):
        result = protected("echo", "ran", protect=protect, options=options)
        self.assert_says(result, status, text)
        self.assertEqual(result.stdout, "")

    def test_wrong_manifest(self):
        line = VAULT.read_text().splitlines().index('vault_pid = "() -> i32"') + 1
        self.refused([manifest('vault_pid = "() -> i32"', 'vault_pid = "() -> int"')], f"line {line}: `vault_pid`")
        self.refused([manifest("vault_pid", "vault_absent")], 'no function "vault_absent"')
        self.refused(["sqlight"], '"sqlight" is neither a file nor a manifest')
        self.refused([WORK / "libvault.so"], "holds no manifest")

    def test_fifo_does_not_block(self):
        os.mkfifo(WORK / "fifo")
        self.refused([WORK / "fifo"], "not a regular file")

    def test_wrong_library(self):
        whole = (WORK / "libvault.so").read_bytes()
        self.refused([library(whole[:5000])], 'libbroken.so": it is truncated')
        self.refused([library(whole[:-10])], "damaged or truncated")
        self.refused([library(whole[:18] + b"\xb7" + whole[19:])], "not for x86-64")
        self.refused([library(b"text")], "not an ELF file")
        self.refused([manifest("./libvault.so", "libabsent.so.1")], '"libabsent.so.1" is not installed')
        self.refused([manifest("./libvault.so", "libc.so.6")], "libc.so.6 cannot be protected")

    def test_too_many_libraries(self):
        self.refused([VAULT] * 64 + ["lmdb"], '"lmdb" is one too many')
        self.refused([VAULT] * 2, "vault is there twice")

    def test_wrong_directories(self):
        self.refused([VAULT], 'find the directory "/absent"', ["--data", "/absent"])
        self.refused([VAULT], "would be hidden", ["--data", WORK])
        self.refused([VAULT, "lmdb"], "NAME=DIRECTORY", ["--data", directory()])

    def test_root_is_refused(self):
        self.assert_says(run(LOUVER, "lib", "run", "--protect", VAULT, "--", "true"), 1, "--user")
        self.assert_says(run(LOUVER, "lib", "run", "--protect", VAULT, "--user", "0", "--", "true"), 1, "root")
        self.refused([VAULT], "only root", ["--user", "daemon"])

    def test_missing_program(self):
        self.assert_says(protected("/absent\x1b"), 1, r'cannot run "/absent\u{1b}"')

    def test_back_end_is_never_weakened(self):
        command = [LOUVER, "lib", "run", "--backend", "process", "--protect", manifest("init =", "sees = 'caller'\n#")]
        self.assert_says(run(*command, "--", "true", **AS_USER), 3, "the process back end is not available")


class Calls(Case):
    def test_refusals(self):
        for case, text in [
            ("undeclared_callback", "vault_undeclared_callback: `visit`: the manifest does not allow"),
            ("null_buffer", "vault_reverse: `from`: it is null"),
            ("huge_buffer", "`from`: its length is 1099511627776"),
            ("forged_handle", "is not an open box"),
            ("stale_handle", "is not an open box"),
        ]:
            result = protected(CALLS, case)
            self.assert_says(result, 0, text)
            self.assert_prints(result, REFUSAL)

    def test_call_that_cannot_report_its_refusal_aborts(self):
        for case, text in [
            ("undeclared", "vault: vault_undeclared: the manifest does not declare it"),
            ("superseded", "vault_version@VAULT_1: the manifest does not declare it"),
            ("bad_number", "`place`: the manifest does not allow 0x63"),
        ]:
            self.assert_says(protected(CALLS, case), -signal.SIGABRT, text)

    def test_bad_pointer(self):
        self.assert_says(protected(CALLS, "bad_pointer"), -signal.SIGSEGV, "vault_reverse: `from`: it is a bad pointer")

    def test_crash_loses_nothing_committed(self):
        path = directory() / "file"
        result = protected(CALLS, "crash", path)
        self.assert_says(result, 0, "vault: vault_crash: the library has crashed")
        self.assert_prints(result, 0, REFUSAL, REFUSAL)
        self.assertEqual(path.read_text(), "committed")
