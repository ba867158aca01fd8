# shellcheck shell=dash disable=SC2154,SC2034
# The test kernel with the layout of Linux before 4.15. Takes $vcpus.
# Its workers check registers and event frames all the time, and stop it if one is wrong.

expect_workers() {
	local before
	before=$(($(in_guest g rounds)))
	sleep 0.1
	expect_range "rounds of the slowest worker" 1 1000000 $(($(in_guest g rounds) - before))
}

survive_nmis() {
	local before
	before=$(($(in_guest g nmis-on)))
	sleep 0.3
	expect_range "NMIs survived" 300 1000000 $(($(in_guest g nmis-off) - before))
}

check_isolation() {
	expect_isolated g exposure
	expect "a top-level entry added later" 0x4 "$(in_guest g hotplug)"
	expect "a freed module page, run by a process after VMFUNC" 0x4 "$(in_guest g reuse-module)"
	expect "the same for a page whose executable alias remains" 0x4 "$(in_guest g reuse-alias)"
	expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
	expect "a write to the page of the returns" 0xff "$(in_guest g rewrite)"
	must in_guest g breakpoints
	survive_nmis
	expect_workers
}

guest_patience=20
boot_old g "$vcpus"
checksum=$(in_guest g checksum)
expect_exposed g exposure
expect "a top-level entry added later" 0x5 "$(in_guest g hotplug)"

must louver vm protect g --mode trap
check_isolation

must louver vm protect g --mode gates
expect "tracking" reference "$(status_field g tracking)"
check_isolation
expect "mode after all that" gates "$(status_field g mode)"
before=$(status_field g total) switches=$(vmfuncs)
expect_workers
expect "exits of ours once warm" 0 $(($(status_field g total) - before))
expect_range "VMFUNCs meanwhile" 10000 100000000 $(($(vmfuncs) - switches))

must in_guest g disguise
expect "tracking, once it no longer looks like Linux" cr3 "$(status_field g tracking)"
check_isolation
expect "mode after all that" gates "$(status_field g mode)"

must louver vm unprotect g
expect_exposed g exposure
expect_workers
