# shellcheck shell=dash disable=SC2154,SC2034
# Forced bits of IA32_SPEC_CTRL are in the processor for each instruction of a kernel that knows nothing of them, and
# nobody else sees them.

# shellcheck source=tests/vm/scenarios/parts/forced.sh
. /in/scenarios/parts/forced.sh
# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

# boot NAME KERNEL [QEMU-ARG]...
boot() {
	local name=$1 kernel=$2
	shift 2
	TMPDIR=/tmp start_test_kernel "$name" "$kernel" 1 -m 64 -drive if=none,file=/tmp/disk,format=raw,snapshot=on "$@"
	make_nice "$name"
}

work() {
	must in_guest g call-cost
}

flood() {
	expect "writes that the guest has not read back" 0 $(($(answer g flood-spec-ctrl)))
}

a_running_guest() {
	expect_unforced "before" work
	call_cost=$(answer g call-cost)
	expect_refusal 3 "needs views" louver vm protect g --mode none --mitigate ibrs,verw
	expect_refusal 3 "would force no bit" louver vm protect g --mode none --mitigate none
	must louver vm protect g --mode none --dry-run --json
	expect "by the dry run" "none $default_names" "$(field mode </tmp/said) $(applied)"
	expect_unforced "after those" work

	must louver vm protect g --mode none --json
	expect "by default" "not_affected none $default_names" "$(field state </tmp/said) $(field mode </tmp/said) $(applied)"
	expect "Spectre v2 without SMEP, and SSB" "partial not_covered" "$(verdict "Spectre v2") $(verdict SSB)"
	expect_forced "with no views" work
	expect "instructions of a system call" "$call_cost" "$(answer g call-cost)"
	expect "what the guest reads" 0 $(($(answer g spec-ctrl)))
	expect "exits of ours" 0 "$(status_field g total)"
}

its_own_writes() {
	expect_forced "while it writes the MSR" flood
	expect "exits for 1000 accesses" "$($can_virtualise && echo 0 || echo 1000)" "$(msr_exits g flood-spec-ctrl)"
	expect_forced "after a reboot" reboot_guest g
	expect_forced "and its writes" flood
}

with_views() {
	local mode
	for mode in gates trap none; do
		expect_forced "on the way to mode $mode" must louver vm protect g --mode $mode --json
		expect "the mode" $mode "$(field mode </tmp/said)"
		expect "whether bhb is applied" "" "$(applied | grep -o bhb)"
		expect_forced "in that mode" flood
	done
}

on_request() {
	must louver vm protect g --mitigate bhb --json
	expect "with bhb alone" "$($can_virtualise || echo bhb ibrs)" "$(applied)"
	must louver vm protect g --mode none --mitigate ssbd,stibp,default,bhi --json
	expect "those that the processor has" "$default_names ssbd stibp" "$(applied)"
	must louver vm audit g --json
	expect "the audit's Spectre v2, BHI and SSB" "partial $($can_virtualise && echo mitigated || echo not_covered) mitigated" \
		"$(verdict "Spectre v2") $(verdict BHI) $(verdict SSB)"
	expect "what the audit names" "$default_names ssbd stibp" "$(fields applied </tmp/said)"
	watch_spec_ctrl 0x7
	expect_forced "with ssbd and stibp" flood
	must louver vm protect g --mode none
	expect_unforced "of those, by default" work
	watch_spec_ctrl $default_bits
}

migration() {
	must in_guest g set-stibp
	boot arrived old -incoming unix:/tmp/arrived.migration
	migrate g arrived
	expect_unforced "where nothing forces them" must in_guest arrived call-cost
	expect "what the guest reads there" 2 $(($(answer arrived spec-ctrl)))
	expect "exits of ours there" 0 "$(msr_exits arrived flood-spec-ctrl)"

	must in_guest arrived set-stibp
	echo $((default_bits)) >/sys/module/kvm_intel/parameters/force
	must louver vm protect arrived --mode none
	boot g old -incoming unix:/tmp/g.migration
	expect_forced "on the way to a host that forces them at once" eval "migrate arrived g; work"
	echo 0 >/sys/module/kvm_intel/parameters/force
	expect "what the guest reads there" 2 $(($(answer g spec-ctrl)))
	expect_forced "and its writes there" flood
}

a_snapshot() {
	must in_guest g set-stibp
	ask_monitor g "savevm one" >/dev/null
	flood
	expect_forced "back at a snapshot" eval 'ask_monitor g "loadvm one" >/dev/null; work'
	expect "what the guest reads there" 2 $(($(answer g spec-ctrl)))
}

afterwards() {
	must louver vm unprotect g --json
	expect "the mode, what is applied, and Spectre v2" "null  not_covered" \
		"$(field mode </tmp/said) $(applied) $(verdict "Spectre v2")"
	expect "exits for the guest's accesses" 0 "$(msr_exits g flood-spec-ctrl)"
	expect_unforced "after unprotect" work
}

# expect_call_cost WHEN LEAST MOST
expect_call_cost() {
	expect_range "instructions that a system call gains, $1" "$2" "$3" $(($(answer g call-cost) - call_cost))
}

a_kernel_that_sets_ibrs() {
	stop_guest g
	boot g sets-ibrs
	await_guest g
	must in_guest g ibrs-on
	call_cost=$(answer g call-cost)
	must louver vm protect g --mode none
	expect_call_cost "by default" 0 0
	expect_own_ibrs_is_free work
	! $can_virtualise || return 0
	expect_range "exits in 1000 system calls" 0 10 "$(msr_exits g call-cost)"

	must louver vm protect g --mode none --mitigate ibrs,ssbd
	expect_call_cost "with a bit that the kernel does not set" 1000 100000
	expect_forced "with that bit" work
	stop_setting
	expect_forced "once the kernel has stopped setting it" work
	must in_guest g ibrs-on
	reboot_guest g
	must louver vm status g --json
	expect "what is applied to the next kernel" ibrs "$(applied)"
	expect_forced "in that kernel" work
}

# A lease lasts for a second.
stop_setting() {
	must in_guest g ibrs-on
	must louver vm protect g --mode none
	work
	must in_guest g ibrs-off
	sleep 1.1
}

controls() {
	if ! $can_virtualise; then
		without lease-end
		stop_setting
		expect_unforced "once the kernel has stopped setting it" work
		without entry-check
		must louver vm status g
		expect_unforced "while it writes the MSR" flood
	fi
	without keeping-bits
	expect_unforced "while it writes the MSR" must in_guest g flood-spec-ctrl
	without forcing
	must in_guest g set-stibp
	expect_unforced "at any time" work
	without host-value
	work
	expect_range "lapses of the host's value" 1 1000000 "$(host_lapses)"
}

guest_patience=20
# Snapshots need a disk.
truncate -s 1M /tmp/disk
boot g old
await_guest g
run_cases a_running_guest its_own_writes with_views on_request migration a_snapshot afterwards a_kernel_that_sets_ibrs controls
