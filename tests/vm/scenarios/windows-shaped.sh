# shellcheck shell=dash disable=SC2154,SC2034
# The test kernel that does what Windows does, and stops if anything looks wrong. Takes $vcpus.

guest_patience=20
start_test_kernel g windows-shaped "$vcpus"
await_guest g
checksum=$(in_guest g checksum)
expect_exposed g exposure
expect "the process's own kernel entries" "session=0x5 tables=0x5" "$(in_guest g own-exposure)"

must louver vm protect g
grep -q "Windows.*untested" /tmp/said || fail "no word that Windows is untested: $(cat /tmp/said)"
expect "mode and tracking" "trap cr3" "$(status_field g mode) $(status_field g tracking)"
expect_isolated g exposure
expect "the process's own kernel entries" "session=0x4 tables=0x4" "$(in_guest g own-exposure)"
expect "a top-level entry added later" 0x4 "$(in_guest g hotplug)"
expect "a freed module page, run by a process" 0x4 "$(in_guest g reuse-module)"
expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
expect_workers g
before=$(status_field g total) rounds=$(($(in_guest g rounds)))
sleep 1
# Every vCPU but the first has three workers, and a round has 81 entries and returns.
expect_range "exits of ours for each round" 162 400 \
	$((($(status_field g total) - before) / (($(in_guest g rounds) - rounds) * (3 * vcpus - 1))))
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
