"""Builds the fixtures where any user can reach them, and runs programs with and without Louver."""

import atexit
import os
import pathlib
import pwd
import re
import shutil
import subprocess
import tempfile
import time
import unittest

HERE = pathlib.Path(__file__).resolve().parent
ROOT = HERE.parent.parent
BACKEND = os.environ.get("LOUVER_BACKEND", "process")
PROGRAM_USER, LIBRARY_USER = pwd.getpwnam("nobody"), pwd.getpwnam("daemon")
PYTHON = "/usr/bin/python3"
DEADLINE = int(os.environ.get("LOUVER_DEADLINE", 300))

os.umask(0o022)
WORK = pathlib.Path(tempfile.mkdtemp(prefix="louver-"))
atexit.register(shutil.rmtree, WORK)
shutil.copytree(os.environ["LOUVER_STAGE"], WORK, dirs_exist_ok=True)
WORK.chmod(0o755)
LOUVER = WORK / "bin/louver"
VAULT, DIRECT, NEIGHBOUR = WORK / "vault.toml", WORK / "direct.toml", WORK / "libneighbour.so"
CALLS, REACH = WORK / "calls", WORK / "reach"
KVM_GROUPS = {os.stat("/dev/kvm").st_gid} - {0} if BACKEND in ("vmfunc", "pagetable") else ()
AS_USER = {"user": PROGRAM_USER.pw_uid, "group": PROGRAM_USER.pw_gid, "extra_groups": list(KVM_GROUPS)}


def eventually(condition):
    end = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < end, "it has not come about"
        time.sleep(0.02)
    return result


def directory(owner=PROGRAM_USER, mode=0o700, parent=WORK):
    path = pathlib.Path(tempfile.mkdtemp(dir=parent))
    os.chown(path, owner.pw_uid, owner.pw_gid)
    path.chmod(mode)
    return path


def settings(env=None, **rest):
    environment = {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8", **(env or {})}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return {"cwd": WORK, "env": environment, "text": True, "errors": "replace", **pipes, **rest}


def run(*command, **rest):
    return subprocess.run([str(word) for word in command], timeout=DEADLINE, **settings(**rest))


def launcher(protect=(VAULT,), options=(), as_root=False):
    """The words before the program. Root gives the library a user of its own."""
    users = ["--user", PROGRAM_USER.pw_name, "--library-user", LIBRARY_USER.pw_name] if as_root else []
    manifests = [word for each in protect for word in ("--protect", each)]
    words = [LOUVER, "lib", "run", "--backend", BACKEND, "--stats", *manifests, *users, *options, "--"]
    return [str(word) for word in words]


def protected(*command, protect=(VAULT,), options=(), as_root=False, **rest):
    return run(*launcher(protect, options, as_root), *command, **({} if as_root else AS_USER), **rest)


def plain(*command, **rest):
    return run(*command, **AS_USER, **rest)


def crossings(said):
    return sum(int(count) for count in re.findall(r"served (\d+) calls", said))


class Case(unittest.TestCase):
    def assert_prints(self, result, *lines):
        self.assertEqual((result.returncode, result.stdout.splitlines()), (0, [str(it) for it in lines]), result.stderr)

    def assert_same(self, *command, **rest):
        """Returns the lines that it prints, either way."""
        expected, result = plain(*command), protected(*command, **rest)
        self.assertEqual(expected.returncode, 0, expected.stderr)
        self.assert_prints(result, *expected.stdout.splitlines())
        self.assertGreater(crossings(result.stderr), 0, result.stderr)
        return expected.stdout.splitlines()

    def assert_says(self, result, status, text):
        self.assertIn(text, result.stderr)
        self.assertEqual(result.returncode, status, result.stderr)
