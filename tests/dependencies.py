"""Holds the rules of what may depend on what, which CONTRIBUTING.md explains. `make lint` runs it."""

import json
import pathlib
import subprocess
import sys
from collections.abc import Iterator

ROOT = pathlib.Path(__file__).resolve().parent.parent
PRODUCTS = {"vm", "lib", "ghost"}
# What runs in a guest or in a protected library's caller.
UNTRUSTED = {"ghost/proxy", "lib/runtime"}
# Within `lib`, a crate may use only those of the rows above its own.
LIB_LAYERS = [
    {"manifest", "author"}, {"marshal"}, {"crossing"}, {"runtime", "domain", "monitor"}, {"pku", "cell"}, {"launcher"},
]


def crate_dependencies() -> Iterator[tuple[str, str]]:
    """Pairs of folders under crates/."""
    command = ["cargo", "metadata", "--no-deps", "--locked", "--format-version=1"]
    for package in json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]:
        user = pathlib.Path(package["manifest_path"]).parent.relative_to(ROOT / "crates")
        for dependency in package["dependencies"]:
            if "path" in dependency:
                yield str(user), str(pathlib.Path(dependency["path"]).relative_to(ROOT / "crates"))


def lib_layer(crate: str) -> int:
    return next(number for number, names in enumerate(LIB_LAYERS) if crate.removeprefix("lib/") in names)


def broken_rule(user: str, used: str) -> str | None:
    own, other = user.split("/")[0], used.split("/")[0]
    # The command line holds all three products, and `louver ghost run` is the proxy. The tools test them all.
    if own not in PRODUCTS | {"common"}:
        return None
    if other not in (own, "common"):
        return "a product, and `common`, may use only itself and `common`"
    if used in UNTRUSTED:
        return "trusted code may not use code that is not"
    if own == other == "lib" and lib_layer(used) >= lib_layer(user):
        return "a crate of `lib` may use only lower layers"
    return None


def main() -> int:
    pairs = list(crate_dependencies())
    assert ("lib/pku", "lib/monitor") in pairs, "cargo has listed no dependencies"
    faults = [f"crates/{user} uses crates/{used}: {rule}" for user, used in pairs if (rule := broken_rule(user, used))]
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
