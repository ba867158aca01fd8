# shellcheck shell=dash disable=SC2154,SC2034
# The roots tracker hides a root before its first user instruction, and costs nothing at a switch.
# With $kernel, it also counts what that costs a Linux guest.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh
# shellcheck source=tests/vm/scenarios/parts/costs.sh
. /in/scenarios/parts/costs.sh
# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh

# Once the workers are warm.
flushes_in_switches() {
	local before
	expect_workers g >&2
	before=$(kvm_stat g remote_tlb_flush_requests)
	await_switches g 30 >&2
	echo $(($(kvm_stat g remote_tlb_flush_requests) - before))
}

guest_patience=20
without nothing
boot_old g 2
expect "roots with entries of their own, unprotected" 0x5 "$(in_guest g fresh-roots)"
for mode in trap gates; do
	must louver vm protect g --mode $mode
	expect "the default tracker of an unknown kernel" roots "$(status_field g tracking)"
	expect_isolated g exposure
	expect "$mode: roots with entries of their own, at their first use" 0x4 "$(in_guest g fresh-roots)"
done
expect "an entry that the running root gains" 0x4 "$(in_guest g own-entry)"
expect "mode after that" gates "$(status_field g mode)"
expect "flushes of the VM while its tasks take turns" 0 "$(flushes_in_switches)"
must louver vm protect g --tracking cr3
expect_range "the same under cr3" 10 100000 "$(flushes_in_switches)"
stop_guest g

set_tracer counting
protect_old_without nothing gates roots
expect_isolated g exposure
without new-roots
expect "roots with entries of their own, at their first use" 0x5 "$(in_guest g fresh-roots)"
stop_guest g
# A processor could go on by its TLB. Bochs walks the guest's own tables, which lack the gates.
protect_old_without root-checks gates roots
must in_guest g fresh-roots
expect "mode, once a gate has switched to a root without a shadow" trap "$(status_field g mode)"
stop_guest g
protect_old_without hiding trap roots
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
stop_guest g

# The controls for what hostile.sh does with freed roots and with VMFUNC.
without root-views
boot_hostile 2
must louver vm protect g
must in_guest g "freed-roots 10"
expect "wrong reads of a freed root, refilled by DMA" 10 "$(said wrong)"
must in_guest g "running-roots 10"
expect "wrong reads of the root that another vCPU is on" 10 "$(said wrong)"
must in_guest g "freed-root-code 10"
expect "rounds exposed, as a process runs a freed root" 10 "$(said exposed)"
stop_guest g
without absent-roots
boot_hostile 1
must louver vm protect g
# The first run has new code, for which the VM is flushed. Then the workers get their views again.
must in_guest g "views 511"
expect_workers g
must in_guest g "views 511"
expect_range "EPTs that show a process the kernel, which are the user view and its neighbours' views" 2 511 "$(said exposed)"
stop_guest g
without nothing
set_tracer fatal

[ -n "${kernel-}" ] || return 0
guest_patience=120
boot_for_costs "$kernel" 1
mark_log g
plain_costs=$(in_guest g "$COSTS") plain_switch=$(ldt_switch)
must louver vm protect g --mode gates --mitigate none
expect "the default tracker of Debian's kernel" reference "$(status_field g tracking)"
expect_cheap_ldt_switch "$plain_switch"
must louver vm protect g --mode gates --mitigate none --tracking roots
expect "tracking" roots "$(status_field g tracking)"
expect_range "exits of ours in a process that makes 5,000 system calls" 1 40 "$(exits_when_warm g "probe syscalls 5000")"
expect_range "exits of ours in 100 processes" 100 800 "$(exits_when_warm g "probe processes 100")"
flushes=$(kvm_stat g remote_tlb_flush_requests) switches=$(traced cr3-writes guest-kernel)
must in_guest g "taskset 1 probe ldt-switches 1000"
expect_range "switches between two processes" 1000 100000 $(($(traced cr3-writes guest-kernel) - switches))
expect_range "flushes of the VM, as those start and end" 1 50 $(($(kvm_stat g remote_tlb_flush_requests) - flushes))
must in_guest g "$COSTS"
expect_added "a null system call" syscall 2 26
expect_added "an interrupt from user mode" interrupt 2 50
expect_cheap_ldt_switch "$plain_switch"
must in_guest g "probe crossings && probe32 syscalls 100"
expect_isolated g "probe exposure"
expect_clean_log g
