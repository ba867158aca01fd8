# shellcheck shell=dash disable=SC2154,SC2034
# Debian's 32-bit kernel with PAE, under gates. Takes $vcpus.

# shellcheck source=tests/vm/scenarios/parts/costs.sh
. /in/scenarios/parts/costs.sh

boot_for_costs pae "$vcpus"
mark_log g
plain_costs=$(in_guest g "$COSTS") plain_switch=$(ldt_switch)
must louver vm protect g --dry-run --json
expect "the dry run" "gates roots false" "$(for name in mode tracking sysenter; do field $name </tmp/said; done | xargs)"

must louver vm protect g --mitigate none
expect "mode and tracking" "gates roots" "$(status_field g mode) $(status_field g tracking)"
expect "exits of ours once warm" 0 \
	"$(exits_when_warm g "probe syscalls 20000 && probe int80 5000 && probe faults 2000 && probe processes 20")"
if [ "$vcpus" = 1 ]; then
	must in_guest g "$COSTS"
	expect_added "a null system call by SYSENTER" syscall 2 30
	expect_added "one by int 0x80" interrupt 2 40
	expect_added "a fault from user mode" user_fault 2 40
	expect_cheap_ldt_switch "$plain_switch"
fi
expect_isolated g "probe exposure"
expect "VMFUNC" "refused=520 accepted=2 in-kernel-view=0" "$(in_guest g "probe vmfunc")"
must in_guest g "insmod /spare/*dummy.ko"
expect_gates g

must louver vm protect g --mitigate verw,bhb
expect_gates g
must louver vm protect g --mode trap
expect_isolated g "probe exposure"
must louver vm unprotect g
expect_exposed g "probe exposure"
expect_clean_log g
