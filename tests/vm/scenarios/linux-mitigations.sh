# shellcheck shell=dash disable=SC2154,SC2034
# A Debian guest gets the mitigations that it lacks, and no others. Takes $kernel. The processor
# is as for mitigations.sh.

# shellcheck source=tests/vm/scenarios/parts/crossings.sh
. /in/scenarios/parts/crossings.sh

WORK="probe syscalls 1000 && probe faults 100 && probe crossings && probe32 syscalls 200 && probe processes 3"

# boot VCPUS: the emulated host offers FSRM without ERMS, which Linux 6.1 does not survive.
boot() {
	boot_linux g "$kernel" "$1" -cpu host,-fsrm
}

# expect_applied "VERW BHB" [OPTION]...
expect_applied() {
	local expected=$1
	shift
	must louver vm protect g --json "$@"
	expect "VERW and the BHB sequence, in a guest with $guest_options" "$expected" \
		"$(mitigation verw applied) $(mitigation bhb applied)"
}

expect_both_on_every_crossing() {
	watch_crossings must in_guest g "$WORK"
	expect "crossings without either" "0 0" "$without_verw $without_bhb"
}

guest_options="pti=off"
boot 1
expect_applied "false false" --mitigate auto
expect "why" "the guest has its own" "$(mitigation bhb note)"
stop_guest g

# It still uses IBRS.
LACKS_BOTH="mds=off mmio_stale_data=off tsx_async_abort=off reg_file_data_sampling=off spectre_bhi=off"

guest_options="pti=off $LACKS_BOTH"
boot 2
mark_log g
expect_applied "true false" --mode gates
expect_applied "true true" --mode gates --mitigate auto
expect "cover" "full partial" "$(mitigation verw cover) $(mitigation bhb cover)"
expect_both_on_every_crossing
expect_gates g
expect_isolated g "probe exposure"
expect_clean_log g
stop_guest g

guest_options="pti=on $LACKS_BOTH"
boot 1
expect_applied "false false"
expect "state" guest_kpti "$(field state </tmp/said)"
watch_crossings must in_guest g "$WORK"
expect "crossings without either" "$returns $entries" "$without_verw $without_bhb"
expect_applied "true true" --mitigate auto
expect "mode" trap "$(field mode </tmp/said)"
expect_both_on_every_crossing
