"""What the program finds of a library's files: true names and no contents, also after an upgrade."""

import errno
import json
import os
import shutil
import subprocess
import time

from harness import (AS_USER, BACKEND, CALLS, DEADLINE, LIBRARY_USER, PROGRAM_USER, PYTHON, VAULT, WORK, Case,
                     directory, launcher, plain, protected, run, settings)

LIST = """
import json, os, sys
def describe(path):
    about = os.lstat(path)
    size = os.readlink(path) if os.path.islink(path) else os.path.isdir(path) or about.st_size
    return [os.path.relpath(path, sys.argv[1]), size, about.st_mtime_ns]
def listing():
    below = [f"{top}/{name}" for top, *both in os.walk(sys.argv[1]) for name in sum(both, [])]
    return sorted(map(describe, [sys.argv[1], *below]))
"""
APP = """
import os, sqlite3, sys
path = sys.argv[1] + "/app.db"
is_new = not os.path.exists(path)
db = sqlite3.connect(path)
if is_new:
    db.executescript("drop table if exists t; create table t(a)")
for _ in range(50):
    db.execute("insert into t values(zeroblob(5000))")
    assert os.path.exists(path + "-journal")
    db.commit()
    assert os.listdir(sys.argv[1]) == ["app.db"]
    assert os.path.getsize(path) == 4096 * db.execute("pragma page_count").fetchone()[0]
print(*db.execute("select count(*) from t").fetchone())
"""
ATTEMPTS = """
import os, sys
os.chdir(sys.argv[1])
for attempt in sys.argv[2:]:
    try:
        print(eval(attempt))
    except OSError as error:
        print(error.errno)
"""
# Root serves the view by FUSE. So does another user, if the machine lets them.
BOTH_USERS = [(True, LIBRARY_USER), (False, PROGRAM_USER)]


def data_of(owner):
    data = directory(owner)
    (data / "inner/deep").mkdir(parents=True)
    (data / "inner/file").write_text("secret")
    (data / "odd \n name").write_bytes(bytes(70000))
    (data / "link").symlink_to("inner/file")
    os.utime(data / "inner/file", ns=(1, 10**18 + 7))
    run("chown", "-hR", owner.pw_name, data)
    return data


class Data(Case):
    def test_names_sizes_and_times_are_true(self):
        command = [PYTHON, "-c", LIST + "print(json.dumps(listing()))"]
        for as_root, owner in BOTH_USERS:
            data = data_of(owner)
            result = protected(*command, data, options=["--data", data], as_root=as_root)
            self.assert_prints(result, run(*command, data).stdout.strip())
            self.assertEqual(len(json.loads(result.stdout)), 6)

    def test_program_sees_what_each_call_has_done(self):
        for as_root, owner in BOTH_USERS:
            data = directory(owner)
            for rows in 50, 100:
                result = protected(PYTHON, "-c", APP, data, protect=["sqlite"], options=["--data", data],
                                   as_root=as_root)
                self.assert_prints(result, rows)

    def test_program_sees_what_others_do(self):
        script = LIST + "import time\nprint(flush=True)\nwanted = json.loads(input())\n"
        script += "while listing() != wanted: time.sleep(0.01)"
        for as_root, owner in BOTH_USERS:
            data = data_of(owner)
            words = [*launcher(options=["--data", data], as_root=as_root), PYTHON, "-c", script, data]
            with subprocess.Popen(words, **settings(stdin=subprocess.PIPE), **({} if as_root else AS_USER)) as program:
                program.stdout.readline()
                (data / "inner").rename(data / "moved")
                (data / "moved/deep/new").write_text("new")
                (data / "link").unlink()
                (data / "link").mkdir()
                os.truncate(data / "moved/file", 2)
                wanted = run(PYTHON, "-c", LIST + "print(json.dumps(listing()))", data).stdout
                self.addCleanup(program.kill)
                said = program.communicate(wanted, timeout=DEADLINE)[1]
            self.assertEqual(program.returncode, 0, said)

    def test_nothing_opens_or_changes(self):
        opens = ["open('inner/file')", "open('link', 'r+')", "open('inner/file', 'a')"]
        changes = ["open('inner/file', 'w')", "open('new', 'x')", "os.chmod('inner/file', 0o666)", "os.unlink('link')"]
        for as_root, owner in BOTH_USERS:
            data = data_of(owner)
            result = protected(PYTHON, "-c", ATTEMPTS, data, *opens, *changes, options=["--data", data],
                               as_root=as_root)
            errors = [int(line) for line in result.stdout.splitlines()]
            self.assertEqual(errors[:3], [errno.EACCES] * 3, result.stderr)
            self.assertIn(errors[3:], ([errno.EACCES] * 4, [errno.EROFS] * 4))

    def test_backup_fails(self):
        for as_root, owner in BOTH_USERS:
            data = data_of(owner)
            result = protected("tar", "cf", directory() / "backup", data, options=["--data", data], as_root=as_root)
            self.assert_says(result, 2, "inner/file: Cannot open: Permission denied")

    def test_data_that_the_programs_user_can_reach_is_refused(self):
        for mode in 0o755, 0o711:
            result = protected("true", options=["--quiet", "--data", directory(LIBRARY_USER, mode)], as_root=True)
            self.assert_says(result, 1, f'is open to "{PROGRAM_USER.pw_name}"')

    def test_hard_link_from_outside_is_refused(self):
        for as_root, owner in BOTH_USERS:
            data = data_of(owner)
            os.link(data / "inner/file", data / "second")
            self.assert_prints(protected("true", options=["--data", data], as_root=as_root))
            os.link(data / "inner/file", directory(mode=0o755) / "third")
            self.assert_says(protected("true", options=["--data", data], as_root=as_root), 1, "has a hard link outside")

    def test_other_mounts_of_the_data_are_hidden_too(self):
        data, place = data_of(PROGRAM_USER), directory(mode=0o755)
        for source, file in (data / "inner", "file"), (WORK, f"{data.name}/inner/file"):
            mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" "$1"; shift; exec "$@"', source, place]
            self.assert_prints(run(*mounted, "cat", place / file), "secret")
            words = [it for it in launcher(options=["--data", data], as_root=True) if it != LIBRARY_USER.pw_name]
            words.remove("--library-user")
            self.assert_says(run(*mounted, *words, "cat", place / file), 1, "Permission denied")


class Upgrades(Case):
    def assert_stays_protected(self, upgrade):
        for as_root, _ in BOTH_USERS:
            place = directory(mode=0o755)
            (place / "lib").mkdir()
            shutil.copy(WORK / "libvault.so", place / "lib/libvault.so.1.0")
            (place / "lib/libvault.so").symlink_to("libvault.so.1.0")
            (place / "m.toml").write_text(VAULT.read_text().replace("./lib", "./lib/lib"))
            # The cover is a stub, which has another size.
            script = f'echo; read -r _; until [ $(stat -Lc %s "$1") != {(WORK / "libvault.so").stat().st_size} ]; '
            script += 'do sleep 0.01; done; LD_PRELOAD=$1 exec "$0" back_end'
            words = [*launcher([place / "m.toml"], as_root=as_root), "sh", "-c", script, CALLS]
            user = {} if as_root else AS_USER
            with subprocess.Popen([*words, place / "lib/libvault.so"], **settings(stdin=subprocess.PIPE), **user) as it:
                self.addCleanup(it.kill)
                it.stdout.readline()
                upgrade(place / "lib")
                printed, said = it.communicate("\n", timeout=DEADLINE)
            self.assertEqual(printed.split(), [BACKEND, "0"], said)
            self.assert_prints(plain(CALLS, "back_end", env={"LD_PRELOAD": place / "lib/libvault.so"}), "none", 0)

    def test_file_is_replaced(self):
        def upgrade(lib):
            shutil.copy(WORK / "libvault.so", lib / "libvault.so.1.0.dpkg-new")
            (lib / "libvault.so.1.0.dpkg-new").rename(lib / "libvault.so.1.0")
        self.assert_stays_protected(upgrade)

    def test_version_is_replaced(self):
        def upgrade(lib):
            shutil.copy(WORK / "libvault.so", lib / "libvault.so.1.1")
            (lib / "next").symlink_to("libvault.so.1.1")
            (lib / "next").rename(lib / "libvault.so")
            (lib / "libvault.so.1.0").unlink()
        self.assert_stays_protected(upgrade)

    def test_directory_is_replaced(self):
        def upgrade(lib):
            shutil.copytree(lib, lib.with_name("next"), symlinks=True)
            shutil.rmtree(lib)
            lib.with_name("next").rename(lib)
        self.assert_stays_protected(upgrade)

    def test_helpers_end_with_the_program(self):
        marker = directory(LIBRARY_USER)
        self.assert_prints(protected(CALLS, "add", options=["--data", marker], as_root=True), 42)
        deadline = time.monotonic() + DEADLINE
        while any(marker.name.encode() in command for command in commands()):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)


def commands():
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/cmdline", "rb") as file:
                yield file.read()
        except (FileNotFoundError, ProcessLookupError):
            pass
