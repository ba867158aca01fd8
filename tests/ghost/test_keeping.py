"""No import, kill or full disk loses a sealed file, and no manifest's guard is void."""

import json
import os
import random
import re
import signal
import subprocess
import time

from caller import Caller
from harness import USER, Case, eventually

OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Imports(Case):
    manifests = ["toy", "calls"]

    def bring(self, group, *words):
        return self.host.louver("import", "vm", group, "--uid", USER, *words)

    def test_another_groups_backup_is_refused(self):
        self.seal("toy", {"key": b"the toy's"})
        self.seal("calls", {"key": b"precious"})
        self.host.must("export", "vm", "toy", "--uid", USER, "--backup", self.top / "backup")
        self.assert_says(self.bring("calls", "--backup", self.top / "backup"), 1, 'a backup of "toy", and not of calls')
        self.assertEqual(self.unsealed("calls"), {"key": b"precious"})

    def test_what_an_import_replaces_can_be_brought_back(self):
        self.seal("toy", {"old": b"one"})
        self.host.must("export", "vm", "toy", "--uid", USER, "--backup", self.top / "backup")
        self.seal("toy", {"new": b"the only copy"})
        source, whole = self.new_home("source"), self.unsealed("toy")
        (source / "new").write_text("another")
        for words in (["--backup", self.top / "backup"], ["--from", source]):
            imported = json.loads(self.assert_ok(self.bring("toy", "--json", *words)))
            replaced = imported["replaced"]
            self.assertEqual(imported["replaced_files"], ["new"])
            self.assertNotEqual(self.unsealed("toy"), whole)
            self.assert_ok(self.bring("toy", "--backup", replaced))
            self.assertEqual(self.unsealed("toy"), whole)

    def test_imports_together_stay_within_the_limit_of_files(self):
        self.seal("toy", {str(it): b"" for it in range(10000)})
        self.write("one more", "")
        self.assert_says(self.bring("toy", "--from", self.home), 1, "at most 10000 files.* 10001")
        self.assert_prints(self.ghost("sealed-toy", "can_read", "sealed/9999"), 1)

    def test_a_full_or_read_only_store_gives_its_keys_out(self):
        self.host.stop()
        self.host.store = self.new_home("disk")
        self.mount_small_disk(self.host.store, "8m")
        self.host.enroll_toy()
        self.seal("toy", {"key": b"precious"})
        log = self.host.store / "vms/vm/audit.log"
        with log.open("a") as file:
            print("x" * (4095 - log.stat().st_size), file=file)
        subprocess.run(["cp", "/dev/zero", self.host.store], capture_output=True)
        self.assert_says(self.bring("toy", "--resend"), 1, "No space left")
        for options in ("rw", "ro"):
            subprocess.run(["mount", "-o", f"remount,{options}", self.host.store], check=True)
            self.assertEqual(self.unsealed("toy"), {"key": b"precious"})
            backup = self.host.louver("export", "vm", "toy", "--uid", USER, "--backup", self.top / options)
            self.assert_says(backup, 0, "(?s)event=exported.*this export's only record")
            self.assertEqual(self.host.listing()[0]["groups"][0]["name"], "toy")


class Kills(Case):
    manifests = ["calls"]

    def begin_writing(self):
        writer = Caller(self, "sealed-calls")
        for slot, name in enumerate(("key", "new")):
            self.assertEqual([writer("open", f"sealed/{name}", slot, OVERWRITE), writer("write", slot, 4)], [0, 4])
        return writer

    def test_half_of_a_write_is_never_saved(self):
        self.seal("calls", {"key": b"precious"})
        ends = [lambda it: it.process.kill(), lambda it: it.process.terminate(), lambda it: it.send("kill")]
        for end in ends:
            writer = self.begin_writing()
            self.assertEqual([writer("unlink", "sealed/none"), writer("open", "sealed/lock", 2, OVERWRITE)],
                             ["ENOENT", 0])
            self.assertEqual([writer("close", 2), writer("unlink", "sealed/lock")], [0, 0])
            # Another launch's end saves the directory meanwhile.
            self.assert_ok(self.ghost("sealed-calls", input="mkdir sealed/d - 0 0 0 0"))
            self.assertEqual(self.unsealed("calls"), {"key": b"precious"})
            end(writer)
            # This closes its input, which must not overtake the signal.
            self.assertIn(-self.finish(writer.process).returncode, (signal.SIGKILL, signal.SIGTERM))
            eventually(lambda: not self.host.processes("calls"))
            self.assertEqual(Caller(self, "sealed-calls")("stat", "sealed/new"), "ENOENT")
            self.host.stop()
            self.assertEqual(self.unsealed("calls"), {"key": b"precious"})
            self.host.start()

    def test_a_kill_at_any_moment_leaves_a_whole_file(self):
        self.seal("calls", {"key": b"precious"})
        dice = random.Random(5)
        for round in range(41):
            writer = Caller(self, "sealed-calls")
            writer.send("rewrite", "sealed/key", 0, 8)
            if round == 40:
                # The others may all be killed before they have saved anything.
                eventually(lambda: self.unsealed("calls")["key"] != b"precious")
            time.sleep(dice.uniform(0, 0.01))
            ends = self.host.audit().count("event=failed")
            writer.process.kill()
            eventually(lambda: self.host.audit().count("event=failed") > ends)
            self.assertEqual(len(self.unsealed("calls")["key"]), 8)
        self.assertRegex(self.unsealed("calls")["key"], rb"\A([a-z])\1{7}\Z")

    def test_no_launch_loses_what_another_has_finished(self):
        for name, end_first in (("exits", self.finish), ("is-killed", subprocess.Popen.kill)):
            first, second = Caller(self, "sealed-calls"), Caller(self, "sealed-calls")
            for each in (first, second):
                self.assertEqual(each("open", f"sealed/{name}", 0, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 0)
                self.assertEqual(each("write", 0, 1), 1)
            for end, each in ((end_first, first), (self.finish, second))[::1 if name == "exits" else -1]:
                end(each.process)
            eventually(lambda: not self.host.processes("calls"))
            _, status = self.assert_ok(self.ghost("sealed-calls", input=f"stat sealed/{name} - 0 0 0 0")).split()
            self.assertEqual(int(status) >> 24, 2)
            self.assertEqual(self.unsealed("calls")[name], b"aa")

    def test_what_is_closed_synced_or_left_at_an_exit_is_saved(self):
        writer = self.begin_writing()
        self.assertEqual([writer("close"), writer("sync", 1), writer("write", 1, 1)], [0, 0, 1])
        writer.send("kill")
        self.finish(writer.process)
        self.assertEqual(self.unsealed("calls"), {"key": b"aaaa", "new": b"bbbb"})
        writer = self.begin_writing()
        self.assertEqual(writer("write", 1, 1), 1)
        self.assert_ok(self.finish(writer.process))
        self.assertEqual(self.unsealed("calls"), {"key": b"aaaa", "new": b"bbbbc"})

    def test_the_audit_log_holds_only_whole_lines(self):
        for go_on in (lambda: self.ghost("calls"), lambda: (self.host.stop(), self.host.start())):
            before = self.host.audit()
            with open(self.host.store / "vms/vm/audit.log", "a") as log:
                log.write('event=launch command=["to')
            go_on()
            self.assertRegex(self.host.audit(), rf"\A{re.escape(before)}(event=\w+ time=.*\n)*\Z")


class Guards(Case):
    def attempts(self, settings):
        self.host.enroll_toy(kind="calls", settings=settings)
        (self.home / "keys").mkdir(exist_ok=True)
        self.write("keys/config", "precious")
        self.host.must("import", "vm", "calls", "--uid", USER, "--from", self.home)
        ghost = Caller(self, "sealed-calls")
        answers = [ghost("open", "sealed/keys/config", 0, os.O_RDONLY), ghost("fchmod", 0, 0o600),
                   ghost("open", "sealed/keys/config", 1, OVERWRITE), ghost("unlink", "sealed/keys/config"),
                   ghost("rename", "sealed/keys", "sealed/moved")]
        self.assert_ok(self.finish(ghost.process))
        (self.home / ".louver-calls.sealed").unlink()
        self.host.must("import", "vm", "calls", "--uid", USER, "--resend")
        return answers

    def test_each_spelling_freezes(self):
        self.assertEqual(self.attempts(""), [0] * 5)
        for pattern in ("keys/config", "./keys/config", "keys/", "keys", "~/sealed/keys/*"):
            with self.subTest(pattern):
                self.assertEqual(self.attempts(f'frozen = ["{pattern}"]'), [0] + ["EACCES"] * 4)
                self.assertEqual(self.unsealed("calls"), {"keys/config": b"precious"})

    def test_a_subdirectory_may_have_the_sealed_directorys_name(self):
        self.host.enroll_toy(kind="calls", settings='transient = ["sealed/*"]')
        self.seal("calls", {"key": b"precious"})
        self.assert_ok(self.ghost("sealed-calls"))
        self.assertEqual(self.unsealed("calls"), {"key": b"precious"})

    def test_a_pattern_that_can_match_nothing_is_refused(self):
        for key, pattern in (("frozen", "/keys"), ("kept", "../keys"), ("transient", "~/other/a")):
            with self.assertRaisesRegex(AssertionError, f'line 3: "{pattern}" can match nothing: `{key}`'):
                self.host.enroll_toy(kind="calls", settings=f'{key} = ["{pattern}"]')
