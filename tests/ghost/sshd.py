"""Debian's sshd, on a port of its own, for one key."""

import contextlib
import os
import socket
import subprocess

from harness import STAGE, eventually, listener


@contextlib.contextmanager
def serving(directory, public_key):
    """It runs as an account that can log in, and with a picture of /etc in which there is one."""
    directory.mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", directory / "key"], check=True)
    (directory / "authorized").write_text(public_key)
    (directory / "passwd").write_text("nobody:*:65534:65534::/:/bin/sh\ntester:*:65531:65534::/:/bin/sh\n")
    os.chown(directory / "key", 65531, 65534)
    with listener() as free:
        port = free.getsockname()[1]
    settings = dict(ListenAddress=f"127.0.0.1:{port}", HostKey=directory / "key", PidFile="none", StrictModes="no",
                    AuthorizedKeysFile=directory / "authorized", PasswordAuthentication="no", LogLevel="ERROR",
                    Subsystem="sftp internal-sftp")
    script = 'mount --bind "$0" /etc/passwd && exec setpriv --reuid 65531 --regid tty --clear-groups "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, directory / "passwd", STAGE / "bin/sshd", "-De", "-f/dev/null"]
    with open(directory / "log", "w") as log:
        server = subprocess.Popen(command + [f"-o{name}={value}" for name, value in settings.items()], stderr=log)

    def is_up():
        assert server.poll() is None, (directory / "log").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_up)
        yield ["-p", str(port), "-l", "tester", "-oStrictHostKeyChecking=accept-new", "-oLogLevel=ERROR", "localhost"]
    finally:
        server.kill()
        server.wait()
