# shellcheck shell=dash disable=SC2154,SC2034
# The test kernel with the layout of Linux before 4.15. Takes $vcpus.
# Its workers check registers and event frames all the time, and stop it if one is wrong.

check_isolation() {
	expect_isolated g exposure
	expect "a top-level entry added later" 0x4 "$(in_guest g hotplug)"
	expect "a freed module page, run by a process after VMFUNC" 0x4 "$(in_guest g reuse-module)"
	expect "the same for a page whose executable alias remains" 0x4 "$(in_guest g reuse-alias)"
	expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
	expect "a write to the page of the returns" 0xff "$(in_guest g rewrite)"
	must in_guest g breakpoints
	survive_nmis g 300
	expect_workers g
}

guest_patience=20
start_test_kernel g old "$vcpus" -S
await_vm g
must louver vm protect g
monitor g cont
await_guest g
expect "a guest that was armed before it booted" "$ABSENT" "$(in_guest g exposure)"
must louver vm unprotect g
checksum=$(in_guest g checksum)
expect_exposed g exposure
expect "a top-level entry added later" 0x5 "$(in_guest g hotplug)"

must louver vm protect g --mode trap
check_isolation

must louver vm protect g --mode gates --tracking reference
expect "tracking" reference "$(status_field g tracking)"
check_isolation
expect "mode after all that" gates "$(status_field g mode)"
expect "times that QEMU saw a gate" 0 "$(gate_samples g)"
before=$(status_field g total)
is_nested || switches=$(vmfuncs)
expect_workers g
expect "exits of ours once warm" 0 $(($(status_field g total) - before))
is_nested || expect_range "VMFUNCs meanwhile" 10000 100000000 $(($(vmfuncs) - switches))

must in_guest g disguise
expect "tracking, once it no longer looks like Linux" roots "$(status_field g tracking)"
must louver vm status g
expect_said "not recognised as Linux"
check_isolation
expect "mode after all that" gates "$(status_field g mode)"

must in_guest g split-root
expect "mode, once a root lacks the gates" trap "$(status_field g mode)"
expect_isolated g exposure
expect_workers g

must louver vm unprotect g
expect_exposed g exposure
expect_workers g
stop_guest g

boot_old g 1
must louver vm protect g --mode gates
must in_guest g drop-nx
expect_workers g
expect "mode without NX and SMEP" gates "$(status_field g mode)"
must in_guest g split-root
expect "mode, once a root of that guest lacks the gates" trap "$(status_field g mode)"
expect_isolated g exposure
