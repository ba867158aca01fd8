#!/bin/bash
# Checks lab/run itself, on the quick TCG host.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")/..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# expect WHAT STATUS OUTPUT SCRIPT [OPTION]...
expect() {
	local status=0 output
	echo "$4" >"$work/script"
	output=$("$root/lab/run" --cpu tcg --timeout 120 "${@:5}" "$work/script" 2>"$work/errors") || status=$?
	if [[ $status != "$2" || $output != "$3" ]]; then
		cat "$work/errors"
		echo "FAILED: $1: status $status, output '$output'"
		exit 1
	fi
	echo "ok: $1"
}

echo hello >"$work/a file"
expect "files, packages, output and status" 42 $'hello\n3\n0' \
	'cat "/in/a file"; echo "[1,2]" | jq add; sleep 1000 & id -u >&2; exit 42' \
	--add "$work/a file" --package jq --cpus 2
expect "a script that kills its group, and leaves processes" 0 bye \
	'(trap "" TERM; while :; do sleep 1000 & sleep 0.01; done) & sleep 0.1; trap "" TERM; kill 0; echo bye'
expect "a deadline" 124 "" "sleep 1000" --timeout 3
expect "a host that crashes" 125 "" "echo c >/proc/sysrq-trigger"
expect "a host that warns, under a script that succeeds" 125 "" \
	"echo '<4>WARNING: CPU: 0 PID: 1 at a test' >/dev/kmsg"
expect "an unknown processor" 2 "" true --cpu pentium
expect "a missing file" 2 "" true --add "$work/missing"
