"""DPDK drives an emulated card from a domain, by VFIO. It needs a lab's host with `--cards`."""

import os
import pathlib
import random
import socket
import subprocess

from harness import BACKEND, DEADLINE, LIBRARY_USER, WORK, Case, directory, launcher, run, settings

DEVICES = pathlib.Path("/sys/bus/pci/devices")
NEAR, FAR = DEVICES / "0000:00:08.0", DEVICES / "0000:00:09.0"
OPTIONS = f"--no-huge --no-shconf --no-telemetry -m 32 -l 0 --log-level=error -a {FAR.name} --iova-mode=va"
FRAMES = 1500
EXPERIMENTAL = 0x88B5


def setUpModule():
    run("/busybox/modprobe", "-a", "vfio-pci", "vfio_iommu_type1", check=True)
    (FAR / "driver_override").write_text("vfio-pci")
    pathlib.Path("/sys/bus/pci/drivers_probe").write_text(FAR.name)
    run("/busybox/modprobe", "e1000", check=True)
    run("chown", "-R", LIBRARY_USER.pw_name, "/dev/vfio", check=True)
    os.chmod("/dev/vfio", 0o700)


class Card(Case):
    def echo(self, words, **user):
        """Has more frames sent back than a ring holds, and returns what the program can reach."""
        name, = os.listdir(NEAR / "net")
        pathlib.Path(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6").write_text("1")
        run("/busybox/ip", "link", "set", name, "promisc", "on", "up", check=True)
        command = [*words, WORK / "card", "echo", str(FRAMES), "/dev/vfio/vfio"]
        env = {"BURST_OPTIONS": OPTIONS, "RUNTIME_DIRECTORY": self.data}
        with (socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire,
              subprocess.Popen(command, **settings(env, stdin=subprocess.PIPE, stderr=None), **user) as program):
            try:
                self.assertEqual(program.stdout.readline(), "open 0\n")
                while (NEAR / "net" / name / "operstate").read_text() != "up\n":
                    self.assertIsNone(program.poll())
                wire.bind((name, EXPERIMENTAL))
                wire.settimeout(DEADLINE)
                dice, header = random.Random(1), b"\xff" * 6 + b"\x02" * 6 + EXPERIMENTAL.to_bytes(2, "big")
                for _ in range(FRAMES // 20):
                    burst = [header + dice.randbytes(dice.randint(46, 1500)) for _ in range(20)]
                    for frame in burst:
                        wire.send(frame)
                    self.assertEqual([wire.recv(2048) for _ in burst], burst)
                return program.communicate("\n", timeout=DEADLINE)[0].splitlines()
            finally:
                program.kill()

    def setUp(self):
        self.data = directory(LIBRARY_USER)

    def test_unprotected_program_reaches_all(self):
        self.assertEqual(self.echo([], user=LIBRARY_USER.pw_uid),
                         ["vfio-device 1 1", "nohuge 1 1", "/dev/vfio/vfio 1", "0"])

    def test_protected_program_reaches_neither_registers_nor_rings(self):
        words = launcher([WORK / "owner.toml"], ["--data", "/dev/vfio", "--data", self.data], as_root=True)
        is_mapped = int(BACKEND != "process")
        self.assertEqual(self.echo(words),
                         [f"vfio-device {is_mapped} 0", f"nohuge {is_mapped} 0", "/dev/vfio/vfio 0", "0"])
