"""Sealed files over tampering, crashes, backups and moves."""

import bz2
import contextlib
import os
import pathlib
import random
import shutil
import signal
import threading
import time

from harness import USER, Case, eventually
from wiretap import RENAME, REQUEST, WRITE, Wiretap, at, frame, signed

FORMATS = pathlib.Path(__file__).with_name("formats")


class Sealed(Case):
    manifests = ["toy"]

    def setUp(self):
        super().setUp()
        self.file = self.home / ".louver-toy.sealed"
        self.seal("toy", {"first": b"one"})
        self.assert_has("first")

    def assert_has(self, name, **rest):
        self.assert_prints(self.ghost("sealed-toy", "can_read", f"sealed/{name}", **rest), 1)

    def add(self, name, **rest):
        return self.ghost("sealed-toy", "can_write", f"sealed/{name}", **rest)

    def test_a_wrong_copy_is_refused_and_nothing_is_lost(self):
        old = self.file.read_bytes()
        self.assert_prints(self.add("second"), 1)
        good = self.file.read_bytes()
        flipped = good[:99] + bytes([good[99] ^ 1]) + good[100:]
        wrong = {"rolled back to version 1, from 2": old, "tampered with": flipped,
                 "been tampered": good[:-1], "has been tampered": b""}
        for words, contents in wrong.items():
            self.write(self.file, contents)
            self.assert_says(self.add("third"), 1, f"{words}.*; nothing is lost")
            self.assertEqual(self.file.read_bytes(), contents)
        self.write(self.file, good)
        self.assert_has("second")
        self.file.unlink()
        self.assert_says(self.add("third"), 1, "is missing")
        self.host.must("import", "vm", "toy", "--uid", USER, "--resend")
        self.assert_has("second")
        self.assertEqual((self.file.read_bytes(), self.file.stat().st_mode & 0o777), (good, 0o600))
        self.write(self.file, old)
        self.assert_says(self.add("third"), 1, "rolled back")

    def test_a_guest_that_drops_the_new_copy_gets_no_old_data(self):
        for start in (WRITE, RENAME):
            full = Wiretap(self, at(start, frame(b"\0\1" + signed(28))))
            self.assert_says(self.add(str(start), env=full.env), 0, "No space left.*the host has kept it")
            self.host.stop()
            self.host.start()
            self.assert_has(start)

    def test_moves_to_another_host_and_back_from_a_backup(self):
        backup, owner = self.top / "backup", ["vm", "toy", "--uid", USER]
        self.host.must("export", *owner, "--backup", backup)
        self.assert_says(self.host.louver("export", *owner, "--backup", backup), 1, "already exists")
        at_backup = self.file.read_bytes()
        self.assert_prints(self.add("second"), 1)
        later = self.write("later", self.file.read_bytes())

        self.host = self.new_host("second")
        self.host.enroll_toy()
        self.host.start()
        self.assert_says(self.add("x"), 1, "is unknown to this host")
        self.assert_says(self.host.louver("import", *owner, "--sealed", later), 1, "another key")
        self.assert_says(self.host.louver("import", *owner, "--backup", later), 1, "not a whole backup")
        self.assert_says(self.host.louver("import", *owner[:3], 7, "--backup", backup), 1, f"belongs to user {USER}")
        self.host.must("import", *owner, "--backup", backup)
        self.assert_says(self.add("x"), 1, "is later than the backup .* --backup FILE --sealed FILE")
        self.host.must("import", *owner, "--backup", backup, "--sealed", later)
        self.assert_has("second")

        self.write(self.file, at_backup)
        self.assert_says(self.add("x"), 1, "rolled back")
        self.host.must("import", *owner, "--backup", backup)
        self.assert_has("first")
        self.assertEqual(self.unsealed("toy"), {"first": b"one"})

    def test_an_import_names_what_it_leaves_out(self):
        self.host.enroll_toy(settings="transient = ['*.tmp']")
        source = self.new_home("source")
        (source / "d.tmp").mkdir()
        for name in ("a.tmp", "d.tmp/b"):
            (source / name).touch()
        result = self.host.louver("import", "vm", "toy", "--uid", USER, "--from", source)
        self.assert_says(result, 0, '"a.tmp" is left out')
        self.assert_has("d.tmp/b")

    def test_an_upgrade_keeps_the_data(self):
        self.host.must("withdraw", "vm", "toy")
        self.host.enroll_toy(settings="linger_seconds = 0")
        self.assert_has("first")

    def test_launches_at_once(self):
        self.assert_ok(self.shell("""
            seq 12 | xargs -P12 -I{} $GHOST sealed-toy can_write sealed/{}
        """))
        self.assertEqual(len(self.unsealed("toy")), 13)
        self.assert_has("12")

    def test_an_import_that_cannot_be_taken_changes_nothing(self):
        source = self.new_home("source")
        for words, make in {
            "is a link": lambda it: it.symlink_to("/etc/passwd"),
            "at most 256 MiB": lambda it: (it.touch(), os.truncate(it, 1 << 30)),
            "room_mib": lambda it: it.write_bytes(bytes(5 << 20)),
        }.items():
            make(source / "a")
            self.assert_says(self.host.louver("import", "vm", "toy", "--uid", USER, "--from", source), 1, words)
            (source / "a").unlink()
        self.assertEqual(self.unsealed("toy"), {"first": b"one"})


class Crashes(Case):
    manifests = ["bzip2"]

    def test_any_part_may_die_at_any_moment(self):
        data, dice = random.Random(2).randbytes(20000), random.Random(3)
        self.seal("bzip2", {"a": data})

        def state():
            files = self.unsealed("bzip2")
            self.assertTrue(files.get("a") == data or files.get("a.bz2") == bz2.compress(data), list(files))
            return ["-f", "sealed-bzip2/a"] if files.get("a") == data else ["-df", "sealed-bzip2/a.bz2"]

        def timed_run():
            arguments, start = state(), time.monotonic()
            self.assert_ok(self.ghost("bzip2", *arguments))
            return time.monotonic() - start

        def kill(victim, proxy):
            """The proxy, the daemon or the worker."""
            for pid in [[proxy.pid], [self.host.daemon.pid], self.host.processes()[:2]][victim]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

        def restart(proxy):
            """Returns the proxy's status."""
            status = self.finish(proxy).returncode
            self.host.stop()
            self.host.start()
            return status

        duration = timed_run()
        for round in range(int(os.environ.get("LOUVER_KILLS", 45))):
            before = state()
            proxy = self.begin("bzip2", *before, awaits=None)
            time.sleep(dice.uniform(0, duration))
            kill(round % 3, proxy)
            self.assertTrue(restart(proxy) != 0 or state() != before)
            duration = timed_run()
        # Those kills may all have come too late. These cannot, since a request gets no answer until afterwards. By the
        # time that the guest's new copy is written, a launch can succeed without the daemon, so that dies earlier.
        for victim, (request, status) in enumerate([(WRITE, -signal.SIGKILL), ([REQUEST], 1), (WRITE, 1)]):
            is_held, is_killed = threading.Event(), threading.Event()

            def withhold(message):
                if message.startswith(bytes(request)):
                    is_held.set()
                    is_killed.wait()

            proxy = self.begin("bzip2", *state(), awaits=None, env=Wiretap(self, withhold).env)
            eventually(is_held.is_set)
            kill(victim, proxy)
            is_killed.set()
            self.assertEqual(restart(proxy), status)
            timed_run()


class Formats(Case):
    def test_each_released_store_and_backup_opens(self):
        """Each folder was written by the release that brought its format. The store's secret is public."""
        for folder in sorted(FORMATS.iterdir()):
            self.host = self.new_host(folder.name)
            shutil.copytree(folder / "store", self.host.store)
            self.assertEqual(self.unsealed("toy"), {"a": b"one", "d/b": b""})
            self.assertEqual([it["problem"] for it in self.host.listing()[0]["groups"]], [None])
            self.host.enroll_toy()
            self.host.start()
            self.write(".louver-toy.sealed", (folder / "guest.sealed").read_bytes())
            self.assert_prints(self.ghost("sealed-toy", "can_write", "sealed/new"), 1)
            self.host.must("import", "vm", "toy", "--uid", USER, "--backup", folder / "backup")
            self.assertEqual(self.unsealed("toy"), {"a": b"one", "d/b": b""})

    def test_a_backup_that_names_no_group_replaces_no_other_groups_files(self):
        self.host.enroll_toy(kind="calls")
        self.seal("calls", {"key": b"precious"})
        result = self.host.louver("import", "vm", "calls", "--uid", USER, "--backup", FORMATS / "1/backup")
        self.assert_says(result, 1, "seems to be another group's")
        self.assertEqual(self.unsealed("calls"), {"key": b"precious"})

    def test_an_enrolment_of_a_released_manifest_gets_todays_rules(self):
        for manifest in (FORMATS / "1/manifests").iterdir():
            self.host.must("enroll", "vm", manifest)
        self.write("a.c", "")
        for command in ("gpg -k", "ssh-keygen -q -t ed25519 -N sesame -f .ssh/key", "cc -c a.c", "bzip2 a.c"):
            self.assert_ok(self.ghost(*command.split(), env=dict(BZIP2="-k", CPATH=".")))
        self.assertTrue((self.home / "a.c").exists())
        self.assertIn('"-t", "ed25519", "-N", "…"', self.host.audit())
