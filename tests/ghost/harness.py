"""A host with a daemon of its own, and a "guest": a home directory and an unprivileged proxy."""

import atexit
import json
import os
import pathlib
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import unittest

DEADLINE = int(os.environ.get("LOUVER_DEADLINE", 300))
USER = 65534
# Under a checkout, another user might not reach it.
STAGE = pathlib.Path(tempfile.mkdtemp(prefix="louver-stage-"))
shutil.copytree(os.environ["LOUVER_STAGE"], STAGE, symlinks=True, dirs_exist_ok=True)
atexit.register(shutil.rmtree, STAGE)
LOUVER, PROXY, TOY = STAGE / "bin/louver", STAGE / "lib/louver/louver-proxy", STAGE / "toys/usr/bin/toy"
# Under nohup or in the background these are ignored, which every program here would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def eventually(condition, seconds=DEADLINE):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it has not come about"
        time.sleep(0.005)
    return result


def proc(pid, name):
    return pathlib.Path(f"/proc/{pid}/{name}").read_text()


def proc_unless_gone(pid, name):
    try:
        return proc(pid, name)
    except (FileNotFoundError, ProcessLookupError):
        return ""


def threads(pid):
    try:
        return os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return []


def descendants(pid):
    children = [int(it) for task in threads(pid) for it in proc_unless_gone(pid, f"task/{task}/children").split()]
    return [it for child in children for it in (child, *descendants(child))]


def listener():
    return socket.create_server(("127.0.0.1", 0))


class Host:
    def __init__(self, top, user=None):
        top.mkdir()
        os.chown(top, user or 0, user or 0)
        self.top, self.store, self.daemon = top, top / "store", None
        self.user = dict(user=user, group=user, extra_groups=[]) if user else {}
        self.options, self.claims = [], []

    def louver(self, *words, **rest):
        command = [LOUVER, "ghost", "--store", self.store, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **self.user, **rest)

    def must(self, *words):
        result = self.louver(*words)
        assert result.returncode == 0, result.stderr
        self.claims += re.findall(r"LOUVER_GHOST_CLAIM=(\w+)", result.stdout)
        return result.stdout

    def enroll_toy(self, *options, settings="", vm="vm", kind="toy", name=None):
        text = (STAGE / f"{kind}.toml").read_text().replace(f'name = "{kind}"', f'name = "{name or kind}"\n{settings}')
        if name:
            text = text.replace('toy = "', f'{name} = "').replace('toy"]', f'{name}"]')
        (self.top / "toy.toml").write_text(text)
        self.must("enroll", vm, self.top / "toy.toml", "--from", STAGE / "toys", *options)

    def socket(self, vm="vm"):
        return self.top / f"{vm}.socket"

    def start(self, *before):
        sockets = [f"--socket={vm}={self.socket(vm)}" for vm in ("vm", "other")]
        with open(self.top / "journal", "w") as journal:
            command = [*before, LOUVER, "ghost", "--store", self.store, "daemon", *sockets, *self.options]
            self.daemon = subprocess.Popen(command, stderr=journal, stdin=subprocess.DEVNULL, **self.user)
        eventually(lambda: "event=started" in self.journal() or self.daemon.poll() is not None)
        assert self.daemon.poll() is None, self.journal()
        for vm in ("vm", "other"):
            os.chown(self.socket(vm), USER, USER)

    def stop(self):
        if self.daemon:
            left = descendants(self.daemon.pid)
            self.daemon.kill()
            self.daemon.wait()
            eventually(lambda: all(not proc_unless_gone(pid, "cmdline") for pid in left))
        self.daemon = None

    def processes(self, name=None):
        found = descendants(self.daemon.pid)
        assert self.daemon.poll() is None, f"the daemon has ended: {self.journal()}"
        return [pid for pid in found if not name or proc_unless_gone(pid, "comm") == f"{name}\n"]

    def journal(self):
        return (self.top / "journal").read_text()

    def audit(self):
        return (self.store / "vms/vm/audit.log").read_text()

    def listing(self):
        return json.loads(self.must("list", "--json"))


class Case(unittest.TestCase):
    manifests = ()
    maxDiff = None

    def setUp(self):
        signal.signal(signal.SIGALRM, lambda *_: self.fail("it has passed its deadline"))
        signal.alarm(DEADLINE)
        self.addCleanup(signal.alarm, 0)
        self.top = pathlib.Path(tempfile.mkdtemp(prefix="louver-"))
        self.top.chmod(0o755)
        self.addCleanup(shutil.rmtree, self.top)
        self.home = self.new_home("home")
        self.host = self.new_host("host")
        for manifest in self.manifests:
            is_toy = manifest in ("toy", "calls")
            self.host.enroll_toy(kind=manifest) if is_toy else self.host.must("enroll", "vm", manifest)
        self.host.start()

    def tearDown(self):
        self.assertNotIn("panicked", self.host.journal())

    def new_host(self, name, user=None):
        host = Host(self.top / name, user)
        self.addCleanup(host.stop)
        return host

    def new_home(self, name):
        (self.top / name).mkdir(0o755)
        os.chown(self.top / name, USER, USER)
        return self.top / name

    def mount_small_disk(self, place, size="1m"):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size},mode=755,uid={USER}", "none", place], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", place], check=True)

    def write(self, path, contents):
        path = self.home / path
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        os.chown(path, USER, USER)
        return path

    def as_user(self, home=None, env={}, **rest):
        home = home or self.home
        usual = dict(cwd=home, user=USER, group=USER, extra_groups=[], umask=0o022, errors="surrogateescape")
        ghost = f"{PROXY} --quiet --"
        environment = dict(HOME=home, PATH="/usr/bin:/bin", LOUVER_GHOST_SOCKET=self.host.socket(), GHOST=ghost)
        return usual | rest | dict(env=environment | env)

    def native(self, *command, **rest):
        rest |= {} if "input" in rest or "stdin" in rest else dict(stdin=subprocess.DEVNULL)
        return subprocess.run(list(map(str, command)), capture_output=True, timeout=DEADLINE, **self.as_user(**rest))

    def ghost(self, *command, **rest):
        return self.native(PROXY, "ghost", "run", "--quiet", "--", *command, **rest)

    def shell(self, script, **rest):
        return self.native("bash", "-c", script, **rest)

    def begin(self, *command, is_ghost=True, awaits="ready\n", **rest):
        command = [PROXY, "--quiet", "--", *command] if is_ghost else command
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        process = subprocess.Popen(list(map(str, command)), **self.as_user(**pipes | rest))
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        if awaits and (line := process.stdout.readline()) != awaits:
            self.fail(f"{line!r} {process.communicate(timeout=DEADLINE)}")
        return process

    def step(self, process):
        process.stdin.write("x\n")
        process.stdin.flush()
        return process.stdout.readline()

    def finish(self, process, input=None):
        output, errors = process.communicate(input, timeout=DEADLINE)
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def seal(self, group, files, host=None):
        directory = pathlib.Path(tempfile.mkdtemp(dir=self.top))
        for name, contents in files.items():
            (directory / name).write_bytes(contents)
            (directory / name).chmod(0o600)
        (host or self.host).must("import", "vm", group, "--uid", USER, "--from", directory)

    def unsealed(self, group, host=None):
        directory = pathlib.Path(tempfile.mkdtemp(dir=self.top)) / "files"
        (host or self.host).must("export", "vm", group, "--uid", USER, "--to", directory)
        return {str(it.relative_to(directory)): it.read_bytes() for it in directory.rglob("*") if it.is_file()}

    def assert_ok(self, result):
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def assert_prints(self, result, *lines):
        self.assertEqual(self.assert_ok(result).splitlines(), [str(it) for it in lines], result.stderr)

    def assert_says(self, result, status, words):
        self.assertRegex(result.stderr, words)
        self.assertEqual(result.returncode, status, result.stderr)
