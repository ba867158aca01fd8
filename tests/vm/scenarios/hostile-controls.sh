# shellcheck shell=dash disable=SC2034
# The checks against hostile input fail without their defences.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh
# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh

# rounds_exposed_by_misreads DEFENCE MODE TRACKER
rounds_exposed_by_misreads() {
	without "$1" >&2
	boot_hostile 1
	must louver vm protect g --mode "$2" --tracking "$3" >&2
	echo 7 >/sys/module/kvm_intel/parameters/misread_interval
	must in_guest g "cycles 30" >&2
	echo 0 >/sys/module/kvm_intel/parameters/misread_interval
	said exposed
	stop_guest g
}

rounds_exposed_by_misreads nothing trap cr3 >/tmp/rounds
expect "rounds exposed, while reads of the guest's tables fail" 0 "$(cat /tmp/rounds)"
rounds_exposed_by_misreads nothing gates reference >/tmp/rounds
expect "the same with gates" 0 "$(cat /tmp/rounds)"
rounds_exposed_by_misreads nothing gates roots >/tmp/rounds
expect "the same with shadows" 0 "$(cat /tmp/rounds)"

boot_old g 2
must louver vm protect g --mode gates --tracking cr3
echo 1 >/sys/module/kvm_intel/parameters/misread_interval
eventually "QEMU has stopped a VM whose tables stay unreadable" grep -q "kvm run failed Bad address" /tmp/g.console
echo 0 >/sys/module/kvm_intel/parameters/misread_interval
stop_guest g

set_tracer counting
rounds_exposed_by_misreads rereading trap cr3 >/tmp/rounds
expect_range "the same" 1 30 "$(cat /tmp/rounds)"

without copying-for-mmio
boot_hostile 1
must louver vm protect g --tracking cr3
must in_guest g "mmio 10"
expect_range "rounds exposed, with tables outside RAM" 1 10 "$(said exposed)"
stop_guest g

without tracking
start_test_kernel g hostile-pae 1
await_guest g
must louver vm protect g
expect "a PAE root with another kernel directory" 0x5 "$(in_guest g other-directory)"
stop_guest g

without copying
start_test_kernel g hostile-no-pae 1
await_guest g
must louver vm protect g
expect "a guest without PAE" 0x5 "$(in_guest g exposure)"
stop_guest g

without unmapping-ldts
boot_hostile 1
must louver vm protect g
must in_guest g "ldts 10"
expect_range "rounds exposed, once an LDT is no longer loaded" 1 10 "$(said exposed)"
stop_guest g

without revoking
boot_hostile 1
must louver vm protect g
expect "a freed module page, refilled by DMA" 0x5 "$(in_guest g reuse-by-dma)"
stop_guest g

# No EPT sees DMA, so only an audit can tell.
without nothing
boot_hostile 1
must louver vm protect g
must in_guest g share-by-dma
expect "audit's status, once DMA has refilled code that stays mapped" 1 "$(status_of louver vm audit g --json)"
expect_said '"shared_code"'
expect "that page, run by a process after VMFUNC" 0x5 "$(in_guest g run-shared)"
stop_guest g

without limits
boot_hostile 1
must louver vm protect g
must in_guest g "flood $((2 * FLOOD))"
expect_range "pages that it may run" $((2 * FLOOD)) $((2 * FLOOD + 32)) "$(status_field g executable_pages)"
must in_guest g shake
expect_range "instructions in the longest exit" $MAX_EXIT_INSTRUCTIONS 100000000000 "$(said longest)"
stop_guest g

without whole-plans
boot_old g 1
expect "the status of fuzz-ioctls" 1 "$(status_of /in/fuzz-ioctls g 0 100)"
grep "the module took" /tmp/said || fail "for another reason: $(cat /tmp/said)"
