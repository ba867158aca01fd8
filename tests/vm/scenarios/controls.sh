# shellcheck shell=dash disable=SC2034,SC2154
# Takes each defence out in turn, and shows that the check for it then fails.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

guest_patience=20
set_tracer counting

# expect_last_words COMMAND PATTERN: the test kernel stops at an event that it does not expect, and says which.
expect_last_words() {
	expect "the status of '$1'" 1 "$(status_of in_guest g "$1")"
	expect_said "$2"
}

# has_stopped_or_had_nmis COUNT: leaves the guest's count, or its last words, in /tmp/said.
has_stopped_or_had_nmis() {
	[ "$(status_of in_guest g nmis-on)" != 0 ] || [ $(($(cat /tmp/said))) -ge "$1" ]
}

protect_old_without hiding trap
expect_exposed g exposure
stop_guest g

protect_old_without tracking
expect "a top-level entry added later" 0x5 "$(in_guest g hotplug)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
must in_guest g own-entry
expect_workers g
expect "an entry that the reference lacks" "session=0x5 tables=0x4" "$(in_guest g own-exposure)"
stop_guest g

protect_old_without revoking
expect "a freed module page, run by a process after VMFUNC" 0x5 "$(in_guest g reuse-module)"
expect "the same for a page whose executable alias remains" 0x5 "$(in_guest g reuse-alias)"
expect "the same for read-only code that stays mapped" "kernel=0x5 fxsave=0x5 process=0x5" \
	"$(in_guest g reuse-read-only)"
expect_range "processes that the tracer saw in the kernel view" 5 1000000 "$(findings user-in-kernel-view)"
stop_guest g

# Bochs has no PEBS, so the modules pretend that each guest has turned it on.
entries_with_pebs() {
	local before
	echo Y >/sys/module/kvm_intel/parameters/pretends_pebs
	expect_workers g >&2
	before=$(traced entries-with-pebs guest-kernel guest-user)
	expect_workers g >&2
	echo $(($(traced entries-with-pebs guest-kernel guest-user) - before))
}

protect_old_without nothing
expect "entries into the guest with PEBS on" 0 "$(entries_with_pebs)"
without pebs-filter
expect_range "the same" 1 1000000 "$(entries_with_pebs)"
stop_guest g
echo N >/sys/module/kvm_intel/parameters/pretends_pebs

protect_old_without nothing
echo Y >/sys/module/kvm_intel/parameters/refuses_vmfunc
expect_workers g
expect_range "VMFUNCs of the gates that exited" 10 100000000 "$(status_field g vmfunc)"
expect "the guest's own check" "$ABSENT" "$(in_guest g exposure)"
without gate-vmfuncs
expect_last_words exposure "undefined instruction in the kernel"
echo N >/sys/module/kvm_intel/parameters/refuses_vmfunc
stop_guest g

protect_old_without execute-only
[ "$(answer g checksum)" != "$checksum" ] || fail "the guest did not notice a readable patch"
pass "the guest's checksum changes"
stop_guest g

protect_old_without unwinding
expect_range "times that QEMU saw a gate" 1 150 "$(gate_samples g)"
eventually "the guest has stopped, or had 600 NMIs" has_stopped_or_had_nmis 600
expect_said "outside the text|wrong|unexpected|page fault"
stop_guest g

for defence in gate-faults unmarked-fetches; do
	protect_old_without $defence
	[ $defence = gate-faults ] || must in_guest g drop-nx
	expect_last_words split-root "interrupted outside the text, at ffffffff80e"
	stop_guest g
done

without arming
start_test_kernel g old 1 -S
await_vm g
must louver vm protect g
monitor g cont
await_guest g
expect "a guest that was armed before it booted" "$PRESENT" "$(in_guest g exposure)"
stop_guest g

without copying
start_test_kernel g windows-shaped 1
await_guest g
must louver vm protect g --tracking cr3
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
stop_guest g

without no-execute
guest_patience=120
boot_linux g 6.1 1
must in_guest g "probe emulated"
mv /tmp/said /tmp/unprotected
must louver vm protect g --mode gates
expect "VMFUNC with gates" "refused=520 accepted=2 in-kernel-view=1" "$(in_guest g "probe vmfunc")"

without stepping
must in_guest g "probe emulated"
expect_range "cases that a process sees differently" 1 287 "$(diff /tmp/unprotected /tmp/said | grep -c '^+.*memory=')"

mark_log g
must in_guest g "echo '<4>planted' >/dev/kmsg"
[ "$(guest_warnings g)" != none ] || fail "a warning in the guest's log went unseen"
pass "a planted warning is seen"
