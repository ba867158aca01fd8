"""A real systemd for a test, in namespaces of its own, where it can write only /tmp."""

import json
import os
import pathlib
import subprocess
import time


class Systemd:
    """It has only the units in that directory, which is also its /etc/systemd/system."""

    def __init__(self, case, units, deadline):
        self.case, self.units, self.deadline = case, units, deadline
        self.write("default.target", "[Unit]\n")
        self.write("socket.d/test.conf", "[Unit]\nDefaultDependencies=no\n")
        self.write(
            "service.d/test.conf", f"[Unit]\nDefaultDependencies=no\n[Service]\nStandardOutput=append:{units}/log\n"
        )
        group = (
            pathlib.Path(self.run("findmnt", "-nfo", "TARGET", "-t", "cgroup2").stdout.strip())
            / f"louver-{os.getpid()}"
        )
        group.mkdir()
        case.addCleanup(self.await_success, "find", group, "-depth", "-type", "d", "-delete")
        read, write = os.pipe()
        command = f"""/usr/bin/bwrap --ro-bind / / --dev /dev --dev-bind-try /dev/fuse /dev/fuse --proc /proc
            --tmpfs /run --bind /tmp /tmp --bind {units} /etc/systemd/system --bind {group} /sys/fs/cgroup --cap-add ALL
            --as-pid-1 --die-with-parent --unshare-pid --unshare-net --unshare-uts --unshare-ipc --unshare-cgroup
            --info-fd {write} /lib/systemd/systemd"""
        sandbox = subprocess.Popen(
            command.split(),
            pass_fds=[write],
            env={"container": "test", "SYSTEMD_UNIT_PATH": "/etc/systemd/system"},
            preexec_fn=lambda: (group / "cgroup.procs").write_text("0"),
        )
        case.addCleanup(sandbox.wait, deadline)
        case.addCleanup(sandbox.kill)
        os.close(write)
        with open(read) as info:
            self.enter = ["nsenter", "--all", "--target", json.load(info)["child-pid"]]
        self.await_success("test", "-S", f"/proc/{self.enter[-1]}/root/run/systemd/private")
        self.await_success(*self.enter, "systemctl", "is-active", "default.target")

    def run(self, *command):
        words = [str(it) for it in command]
        return subprocess.run(words, capture_output=True, text=True, timeout=self.deadline, stdin=subprocess.DEVNULL)

    def await_success(self, *command):
        end = time.monotonic() + self.deadline
        while (result := self.run(*command)).returncode:
            self.case.assertLess(time.monotonic(), end, result.stderr)
            time.sleep(0.02)

    def write(self, name, text):
        (self.units / name).parent.mkdir(exist_ok=True)
        (self.units / name).write_text(text)

    def inside(self, *command):
        return self.run(*self.enter, *command)

    def systemctl(self, *words):
        result = self.inside("systemctl", *words)
        self.case.assertEqual(result.returncode, 0, result.stderr + self.run("cat", self.units / "log").stdout)
        return result.stdout.strip()
