"""Times a signature by each agent, unshielded and as a ghost, in turns. Then it watches memory over many signatures."""

import os
import re
import statistics
import time
import unittest
from collections.abc import Callable

from agents import CLIENTS, P11_CLIENT, AgentCase
from harness import proc

ROUNDS = 301
SIGNATURES = int(os.environ.get("SIGNATURES", 100_000))
TARGET = 1.3
STOCK = {
    "ssh-agent": "SSH_AUTH_SOCK=$SOCKET exec ssh-keygen -q -Y sign -n file -f public",
    "gpg-agent": "exec gpg --homedir $SOCKET.home --no-autostart --detach-sign",
    "p11-kit": f"P11_KIT_SERVER_ADDRESS=unix:path=$SOCKET PKCS11_MODULE_PATH={P11_CLIENT} exec openssl dgst -sha256 "
    "-engine pkcs11 -keyform engine -sign 'pkcs11:token=web;object=tls;pin-value=1234'",
}
# Each client has the public half alone.
PUBLIC = {
    "ssh-agent": "cp .ssh/id.pub public",
    "gpg-agent": "mkdir -m 700 $SOCKET.home; cp .gnupg/*.* $SOCKET.home; ln -s $SOCKET $SOCKET.home/S.gpg-agent",
    "p11-kit": "",
}


def compare(name: str, signers: list[Callable[[], object]], rounds: int) -> None:
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for sign, each in zip(signers, times):
            start = time.perf_counter()
            assert sign()
            each.append(time.perf_counter() - start)
    plain, ghost = map(statistics.median, times)
    verdict = "met" if ghost <= TARGET * plain else "missed"
    print(f"{name}: {plain * 1e3:.2f} ms unshielded, {ghost / plain:.2f} times that as a ghost: {verdict}", flush=True)


class Signatures(AgentCase):
    def memory(self) -> int:
        """In KiB, of the proxy, the daemon, the worker and the agent."""
        processes = self.proxy.pid, self.host.daemon.pid, *self.host.processes()
        return sum(int(size) for it in processes for size in re.findall(r"RssAnon:\s+(\d+)", proc(it, "status")))

    def stock_client(self, agent: str, path: object) -> Callable[[], object]:
        env = dict(SOCKET=path)
        self.assert_ok(self.shell(PUBLIC[agent], env=env))
        return lambda: self.assert_ok(self.native("dash", "-c", STOCK[agent], env=env, input="text"))

    def measure(self, agent: str, kind: str, signatures: int = 0) -> None:
        self.make_keys(agent, kind)
        paths = self.serve_unshielded(agent), self.serve(agent)
        clients = [self.connect(agent, it) for it in paths]
        compare(f"{agent}, {kind}, the request", [it.sign for it in clients], ROUNDS)
        compare(f"{agent}, {kind}, a stock client", [self.stock_client(agent, it) for it in paths], ROUNDS // 5)
        sizes = []
        for _ in range(10 if signatures else 0):
            for _ in range(signatures // 1000):
                with CLIENTS[agent](paths[1]) as client:
                    assert all(client.sign() for _ in range(100))
            sizes.append(self.memory())
        if sizes:
            print(f"{agent}, KiB after each {signatures // 10} signatures:", *sizes, flush=True)

    def test_ssh_agent(self) -> None:
        self.measure("ssh-agent", "ed25519", SIGNATURES)

    def test_ssh_agent_rsa(self) -> None:
        self.measure("ssh-agent", "rsa")

    def test_gpg_agent(self) -> None:
        self.measure("gpg-agent", "ed25519", SIGNATURES)

    def test_gpg_agent_rsa(self) -> None:
        self.measure("gpg-agent", "rsa")

    def test_p11_kit(self) -> None:
        self.measure("p11-kit", "rsa", SIGNATURES)


if __name__ == "__main__":
    unittest.main()
