"""The drop-ins in examples/services, under a real systemd in namespaces of its own."""

import os

import test_programs
from harness import (
    BACKEND,
    DEADLINE,
    LIBRARY_USER,
    LOUVER,
    PYTHON,
    ROOT,
    WORK,
    Case,
    directory,
    eventually,
    protected,
    run,
)
from sandbox import Systemd

APP = """#!/usr/bin/python3
import os, signal, socket, sqlite3
def tell(news):
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(news.encode(), os.environ["NOTIFY_SOCKET"])
db = sqlite3.connect("{data}/a.db", isolation_level=None)
db.executescript("pragma journal_mode = wal; create table if not exists starts(a)")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGTERM])
while True:
    db.execute("insert into starts values(1)")
    tell("READY=1\\nSTATUS=%d" % db.execute("select count(*) from starts").fetchone())
    if signal.sigwait([signal.SIGHUP, signal.SIGTERM]) == signal.SIGTERM:
        break
db.close()
"""
APP_UNIT = """
[Service]
Type=notify
User=nobody
ExecStart=/usr/local/bin/app
ExecReload=kill -HUP $MAINPID
NoNewPrivileges=yes
PrivateDevices=yes
ProtectHome=yes
ProtectSystem=strict
ReadWritePaths={data}
"""
ASK_NGINX = """
import ssl, urllib.request
context = ssl.create_default_context(cafile="{place}/certificate.pem")
context.check_hostname = False
print(urllib.request.urlopen("https://127.0.0.1", context=context).read().decode())
"""


class Services(Case):
    def start_systemd(self):
        self.units = directory(mode=0o755)
        systemd = Systemd(self, self.units, DEADLINE)
        self.write, self.inside, self.systemctl = systemd.write, systemd.inside, systemd.systemctl

    def install(self, name, unit, replacements):
        drop_in = (ROOT / f"examples/services/{name}.conf").read_text()
        for old, new in {"louver lib run": f"{LOUVER} lib run --backend {BACKEND}", **replacements}.items():
            drop_in = drop_in.replace(old, str(new))
        self.write(f"{name}.service", unit)
        self.write(f"{name}.service.d/louver.conf", drop_in)
        self.systemctl("daemon-reload")

    def stop(self, name):
        self.systemctl("stop", name)
        self.assertEqual(self.systemctl("show", "-P", "Result", name), "success")
        left = self.inside("pgrep", "louver")
        self.assertEqual((left.returncode, left.stdout, left.stderr), (1, "", ""))
        self.assertIn("resists a hostile caller", (self.units / "log").read_text())

    def test_service_that_notifies(self):
        self.start_systemd()
        data, app = directory(LIBRARY_USER), WORK / "app"
        app.write_text(APP.format(data=data))
        app.chmod(0o755)
        names = {
            "/var/lib/app-data": data,
            "/usr/local/bin/app": app,
            "user app-data": "user daemon",
            "user app": "user nobody",
        }
        self.install("app", APP_UNIT.format(data=data), names)
        self.systemctl("start", "app")
        self.assertEqual(self.systemctl("show", "-P", "StatusText", "app"), "1")
        self.systemctl("reload", "app")
        eventually(lambda: self.systemctl("show", "-P", "StatusText", "app") == "2")
        self.stop("app")
        self.assertEqual(os.listdir(data), ["a.db"])

    def test_debians_nginx_on_port_443(self):
        self.start_systemd()
        place, tokens, env = test_programs.prepare_nginx()
        run("chown", "-R", LIBRARY_USER.pw_name, tokens)
        settings = (place / "nginx.conf").read_text().replace("daemon off;", "").replace(f"unix:{place}/socket", "443")
        settings = settings.replace(f"{place}/pid", "/run/nginx.pid")
        (place / "nginx.conf").write_text(settings.replace("$pid", "first"))
        self.write(
            "nginx.service.d/environment.conf",
            "[Service]\n" + "".join(f"Environment={name}={it}\n" for name, it in env.items()),
        )
        nginx = f"{WORK}/usr/sbin/nginx -e stderr -c {place}/nginx.conf"
        names = {"www-data": "nobody", "user keys": f"user daemon --data {tokens}", "/usr/sbin/nginx": nginx}
        # Debian 13's unit starts only if that file is there.
        unit = (WORK / "nginx.service").read_text().replace("/usr/sbin/nginx", f"{WORK}/usr/sbin/nginx")

        self.install("nginx", unit, {**names, "--capability net_bind_service": ""})
        self.assertNotEqual(self.inside("systemctl", "start", "nginx").returncode, 0)
        self.assertIn("0.0.0.0:443 failed (13: Permission denied)", (self.units / "log").read_text())

        self.install("nginx", unit, names)
        self.systemctl("start", "nginx")
        ask = [PYTHON, "-c", ASK_NGINX.format(place=place)]
        self.assert_prints(self.inside(*ask), "first")
        (place / "nginx.conf").write_text(settings.replace("$pid", "second"))
        self.systemctl("reload", "nginx")
        eventually(lambda: self.inside(*ask).stdout == "second\n")
        self.stop("nginx")


class Capabilities(Case):
    def test_program_has_those_that_it_is_given_and_no_others(self):
        options = ["--capability", "CAP_NET_BIND_SERVICE", "--capability", "ipc_lock"]
        command = ["grep", "-E", "Cap(Prm|Eff)", "/proc/self/status"]
        self.assert_prints(
            protected(*command, options=options, as_root=True), *(f"Cap{it}:\t{0x4400:016x}" for it in ("Prm", "Eff"))
        )

    def test_one_that_could_reach_a_library_is_refused(self):
        for name in "sys_ptrace", "dac_override", "dac_read_search", "sys_admin", "setuid", "net_raw", "kill":
            self.assert_says(
                protected("true", options=["--capability", name], as_root=True), 1, "leaves a library safe"
            )
        self.assert_says(protected("true", options=["--capability", "ipc_lock"]), 1, "only root")
