"""Compares a manifest with the imports of packages, each in a file. `coverage` runs it."""

import collections
import pathlib
import sys
import tomllib

# The caller's own copy of SQLite takes a VFS, but the protected library cannot then open a database by it.
USELESS = {"sqlite3_vfs_register"}


def carried(manifest: dict, left_out: tuple[str, ...]) -> set[str]:
    """The variables, and the functions that have a signature which starts with none of those words."""
    names = set(manifest["variables"])
    for name, body in manifest["functions"].items():
        variants = body if isinstance(body, list) else [str(body)]
        if any(not it.startswith(left_out) for it in variants):
            names.add(name)
    return names - USELESS


def main() -> None:
    manifest = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())
    listed = [set(pathlib.Path(it).read_text().split()) for it in sys.argv[2:]]
    packages = [it for it in listed if it]
    print(f"{len(listed)} packages depend on it, and {len(packages)} import from it.")
    for title, names in {
        "Declared": {*manifest["functions"], *manifest["variables"]},
        "Carried": carried(manifest, ("refused",)),
        "Carried for a hostile caller": carried(manifest, ("refused", "trusting")),
    }.items():
        count = sum(it <= names for it in packages)
        lacking = collections.Counter(name for it in packages for name in sorted(it - names))
        print(f"{title}: {count}, or {count / len(packages):.1%}. The others import {dict(lacking.most_common(6))}")


main()
