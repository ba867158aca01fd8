# shellcheck shell=dash disable=SC2154
# A host that cannot protect. Takes $cause, which louver must name, and $options for kvm_intel, if they are why.

if [ -n "${options-}" ]; then
	rmmod kvm_intel
	must modprobe kvm_intel "$options"
fi
expect "check's status" 3 "$(status_of louver check)"
grep -q "$cause" /tmp/said || fail "check said: $(cat /tmp/said)"
boot_old g 1
expect "state in the list" "$(is_open_to_meltdown && echo unprotected || echo not_affected)" "$(louver vm list --json | field state)"
for command in protect unprotect status audit; do
	expect_refusal 3 "$cause" louver vm $command g
done
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
