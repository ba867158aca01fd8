"""Holds the rules of what may depend on what, which CONTRIBUTING.md explains. `make lint` runs it.

usage: dependencies.py INCLUDE, the folder that holds the host kernel's linux/kvm_host.h
"""

import graphlib
import json
import pathlib
import re
import subprocess
import sys
from collections.abc import Iterator

ROOT = pathlib.Path(__file__).resolve().parent.parent
PRODUCTS = {"vm", "lib", "ghost"}
# What runs in a guest or in a protected library's caller.
UNTRUSTED = {"ghost/proxy", "lib/runtime", "lib/watcher"}
# Within `lib`, a crate may use only those of the rows above its own.
LIB_LAYERS = [
    {"manifest", "author"}, {"marshal"}, {"crossing"}, {"compiler", "watcher"},
    {"runtime", "domain", "monitor"}, {"pku", "cell"}, {"launcher"},
]
MODULE = ROOT / "kernel/louver"
# A file of the module may call into its own folder and those before it. The last is the top folder itself.
MODULE_LAYERS = ["kvm", "base", "guest", "memory", "tracking", "gates", "writes", "life", "run", "control", "louver"]
KVM_FIELDS = r"->arch\b|\bto_(?:kvm_)?vmx\b|\bvcpu_vmx\b|\bvmcs_config\b|\bkvm_host\.|\bx86_emulate_ctxt\b"
KVM_CALLS = r"\b((?:_*kvm|_*vmx|_*vmcs|cpu_has|ept|is|\w*_controls)_\w+)\("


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


def crate_faults() -> list[str]:
    pairs = list(crate_dependencies())
    assert ("lib/pku", "lib/monitor") in pairs, "cargo has listed no dependencies"
    return [f"crates/{user} uses crates/{used}: {rule}" for user, used in pairs if (rule := broken_rule(user, used))]


def code_of(path: pathlib.Path) -> str:
    return re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)


def module_calls() -> dict[pathlib.Path, set[pathlib.Path]]:
    """For each C file, the others whose functions it names."""
    sources = {path: code_of(path) for path in MODULE.rglob("*.c")}
    exported = r"^(?!static)\w.*?\b(\w*louver_\w+)\("
    homes = {name: path for path, code in sources.items() for name in re.findall(exported, code, re.MULTILINE)}
    assert homes["louver_watch"].name == "frames.c", "the module's functions were not found"
    return {path: {homes[word] for word in re.findall(r"\w+", code) if word in homes} - {path}
            for path, code in sources.items()}


def layer_faults() -> Iterator[str]:
    calls = module_calls()
    for user, used_files in calls.items():
        for used in used_files:
            if MODULE_LAYERS.index(used.parent.name) > MODULE_LAYERS.index(user.parent.name):
                yield f"{user.relative_to(ROOT)} calls up into {used.relative_to(ROOT)}"
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as circle:
        yield "these files call one another in a circle: " + ", ".join(path.name for path in circle.args[1])


def kvm_faults(kernel_headers: pathlib.Path) -> Iterator[str]:
    """Uses of KVM's insides that kvm/kvm.h neither wraps nor lists."""
    listed = (MODULE / "kvm/kvm.h").read_text().partition("#ifndef")[0]
    public = (kernel_headers / "linux/kvm_host.h").read_text()
    allowed_names = {*re.findall(r"\w+", listed + public), "is_power_of_2"}
    for path in MODULE.rglob("*.[ch]"):
        if path.parent.name == "kvm":
            continue
        code = code_of(path)
        own = re.findall(r"^static .*?(\w+)\(", code, re.MULTILINE)
        uses = {*re.findall(KVM_CALLS, code)} - {*own} - allowed_names | {*re.findall(KVM_FIELDS, code)}
        uses |= {name for name in re.findall(r'#include "(.*)"', code) if not (path.parent / name).exists()}
        for use in sorted(uses):
            if not use.startswith("louver_"):
                yield f"{path.relative_to(ROOT)} uses KVM's `{use}` past kvm/kvm.h"


def main() -> int:
    faults = [*crate_faults(), *layer_faults(), *kvm_faults(pathlib.Path(sys.argv[1]))]
    for fault in faults:
        print(fault, file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
