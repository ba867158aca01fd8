#!/bin/bash
# Checks that kernel/apply-hooks names a hook that does not fit, and never guesses between two places.
# shellcheck disable=SC2154 # the sourced file sets them
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
source "$here/../common.sh"
need_host_kernel
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# hooks_after SED-SCRIPT: prints those that do not fit once it has changed kvm_main.c, and then the status.
hooks_after() {
	local status=0
	rm -rf "$work/tree"
	cp -r "$host_kernel/source" "$work/tree"
	cp -r "$root/kernel/louver" "$work/tree/arch/x86/kvm"
	sed -i "$1" "$work/tree/virt/kvm/kvm_main.c"
	"$root/kernel/apply-hooks" "$work/tree" 2>"$work/said" || status=$?
	echo "$(sed -n 's/^louver: the hook \(.*\) does not fit.*/\1, /p' "$work/said")$status"
}

# expect WHAT EXPECTED SED-SCRIPT
expect() {
	[[ $(hooks_after "$3") == "$2" ]] || die "FAILED: $1: $(<"$work/said")"
	echo "ok: $1"
}

expect "lines that have moved" 0 '1,20p'
expect "a line that has changed" "destroy-vm, 1" 's/kvm_arch_pre_destroy_vm(kvm);/vendor_destroy_vm(kvm);/'
expect "a line that stands twice" "destroy-vm, 1" 's/\tkvm_arch_pre_destroy_vm(kvm);/&\n\n&/'
