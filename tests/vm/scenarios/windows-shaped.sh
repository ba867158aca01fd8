# shellcheck shell=dash disable=SC2154,SC2034
# The test kernel that does what Windows does, and stops if anything looks wrong. Takes $vcpus.

guest_patience=20
# KVM flushes when the host joins a huge page, and then each root's next turn exits.
echo never >/sys/kernel/mm/transparent_hugepage/enabled
start_test_kernel g windows-shaped "$vcpus"
await_guest g
checksum=$(in_guest g checksum)
expect_exposed g exposure
expect "the process's own kernel entries" "session=0x5 tables=0x5" "$(in_guest g own-exposure)"

check_isolation() {
	expect_isolated g exposure
	expect "the process's own kernel entries" "session=0x4 tables=0x4" "$(in_guest g own-exposure)"
	expect "a top-level entry added later" 0x4 "$(in_guest g hotplug)"
	expect "a freed module page, run by a process" 0x4 "$(in_guest g reuse-module)"
	expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
	expect_workers g
}

must louver vm protect g --tracking cr3
grep -q "Windows.*untested" /tmp/said || fail "no word that Windows is untested: $(cat /tmp/said)"
expect "mode and tracking" "trap cr3" "$(status_field g mode) $(status_field g tracking)"
check_isolation

must louver vm protect g
grep -q "Windows.*untested" /tmp/said || fail "no word that Windows is untested: $(cat /tmp/said)"
expect "mode and tracking" "gates roots" "$(status_field g mode) $(status_field g tracking)"
expect "vectors with a gate, while the GDT shares the IDT's page" 0 "$(status_field g vectors)"
check_isolation
must in_guest g move-gdt
eventually "interrupts have gates" eval '! has_field g vectors 0'
expect_range "the same once it has a page of its own" 230 256 "$(status_field g vectors)"
check_isolation

# Its chores write to its root, run new code and read its text, each of which has to exit.
must in_guest g chores-off
await_switches g 30
before=$(status_field g total)
await_switches g 50
expect "exits of ours once warm" 0 $(($(status_field g total) - before))
must in_guest g chores-on
check_isolation
expect "mode after all that" gates "$(status_field g mode)"
must louver vm unprotect g
expect_exposed g exposure
expect_workers g
stop_guest g

boot_old g "$vcpus"
must louver vm protect g --mode gates --tracking cr3
must in_guest g self-map
expect "mode, once a guest with gates maps its own root" trap "$(status_field g mode)"
expect_isolated g exposure
expect_workers g
