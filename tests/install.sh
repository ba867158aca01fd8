#!/bin/bash
# Checks that `make install` honours PREFIX and DESTDIR, and that what it installs runs.
set -euo pipefail
cd "$(dirname "$0")/.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
settings=(DESTDIR="$stage/a root" PREFIX=/opt/louver)

make -s install "${settings[@]}"
(cd / && "$stage/a root/opt/louver/bin/louver" --version)
[[ -f "$stage/a root/opt/louver/share/doc/louver/docs/vm/README.md" ]]
make -s uninstall "${settings[@]}"
[[ -z $(find "$stage" -type f) ]]
echo "pass install"
