# shellcheck shell=dash disable=SC2034,SC2154
# What loaders and kernels do only rarely must neither end the guest nor expose it.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

guest_patience=20

ring_0_on_user_pages() {
	boot_old g 1
	checksum=$(in_guest g checksum)
	stop_guest g
	start_armed g old
	for mode in trap gates; do
		must louver vm protect g --mode $mode
		expect "a checksum by a kernel whose pages are all user pages" "$checksum" "$(in_guest g as-loader)"
		expect "a user page that the kernel has run, after VMFUNC" 0x4 "$(in_guest g reuse-user-page)"
		expect_isolated g exposure
		expect_workers g
	done
	stop_guest g
}

vsyscall_page() {
	for mode in trap gates; do
		boot_old g 1
		must louver vm protect g --mode $mode
		expect "the fault on the vsyscall page, with $mode" 0x0 "$(in_guest g own-root)"
		expect_isolated g exposure
		stop_guest g
	done
}

read_only_code() {
	boot_old g 1
	must louver vm protect g --mode gates
	expect "code that stays mapped, run after VMFUNC by who has written it" \
		"kernel=0x4 fxsave=0x4 process=0x4" "$(in_guest g reuse-read-only)"
	expect "processes that the tracer saw in the kernel view" 0 "$(findings user-in-kernel-view)"
	expect_isolated g exposure
	stop_guest g
}

# The host's kernel warns of a ring that has overrun, and that fails the run.
dirty_ring() {
	guest_accelerator=kvm,dirty-ring-size=1024 boot_old g "${vcpus:-1}"
	# The kernel writes to its reference table, which only this tracker watches.
	must louver vm protect g --tracking reference
	log_dirty_pages g
	must in_guest g rep-stos
	expect_range "exits for 2,048 repeats" 1 3000 "$(status_field g write)"
	must in_guest g user-rep-stos
	must dmesg
	expect "warnings in the host's log" 0 "$(grep -c WARNING: /tmp/said)"
	expect_isolated g exposure
	stop_guest g
}

log_for_a_while() {
	boot_old g 1
	must louver vm protect g --mode gates
	log_dirty_pages g
	expect_workers g
	ask_monitor g migrate_cancel >/dev/null
	eventually "the logging has ended" eval 'ask_monitor g "info migrate" | grep -q "status: cancelled"'
}

# Linux 7's KVM then joins small pages into huge ones, with the rights of the first.
end_of_dirty_logging() {
	log_for_a_while
	expect_isolated g exposure
	expect_workers g
	stop_guest g
	uname -r | grep -q '^7' || return 0

	set_tracer counting
	without apart
	log_for_a_while
	expect "audit's status" 1 "$(status_of louver vm audit g --json)"
	expect "its state" exposed "$(field state </tmp/said)"
	stop_guest g
	without nothing
	set_tracer fatal
}

# flushes_for_grants: sets $flushes. KVM asks for one whenever it has walked the guest's tables, as each grant does.
flushes_for_grants() {
	local before setting=/sys/module/kvm_intel/parameters/vmentry_l1d_flush
	echo cond >$setting
	start_test_kernel g hostile 1
	await_guest g
	must louver vm protect g --mode gates
	before=$(kvm_stat g l1d_flush)
	must in_guest g "flood 6000"
	flushes=$(($(kvm_stat g l1d_flush) - before))
	stop_guest g
	echo never >$setting
}

l1_flush() {
	flushes_for_grants
	expect_range "flushes for 6,000 grants" 6000 100000 "$flushes"
	without l1-flushes
	flushes_for_grants
	expect_range "the same" 0 5999 "$flushes"
	without nothing
}

# Only where $only names it: the interrupts arrive without an exit only with APICv, on two processors.
returns_with_interrupts_on() {
	open_returns_first
	must in_guest g "storm 1000"
	expect "rounds exposed" 0 "$(number exposed </tmp/said)"
	must louver vm report g
	expect_said return_unfit
	stop_guest g

	echo "A return that has had them off before:"
	start_test_kernel g hostile 2
	await_guest g
	must louver vm protect g --mode gates
	must in_guest g "cycles 1"
	must in_guest g "open-returns 1"
	must in_guest g "storm 1000"
	expect "rounds exposed" 0 "$(number exposed </tmp/said)"
	stop_guest g

	without probing
	open_returns_first
	expect "the guest's status" 1 "$(status_of in_guest g "storm 1000")"
	expect_said "outside the text"
	stop_guest g
	without nothing
}

open_returns_first() {
	start_test_kernel g hostile 2
	await_guest g
	must in_guest g open-returns
	must louver vm protect g --mode gates
	must in_guest g "cycles 1"
}

run_cases ring_0_on_user_pages vsyscall_page read_only_code dirty_ring l1_flush end_of_dirty_logging
