# shellcheck shell=dash disable=SC2154
# A Debian guest's whole life under Louver. Takes $kernel, $vcpus, $cycles, and optionally $brief.

# shellcheck source=tests/vm/scenarios/parts/costs.sh
. /in/scenarios/parts/costs.sh

WORK="probe syscalls 100000 && probe faults 10000 && probe processes 1000"
[ -z "${brief-}" ] || WORK="probe syscalls 20000 && probe faults 2000 && probe processes 100"

# Sets $kvm and $ours to the exits that the work causes, once warm.
count_exits() {
	local kvm_before ours_before
	must in_guest g "$WORK"
	ours_before=$(status_field g total)
	kvm_before=$(kvm_exits g)
	must in_guest g "$WORK"
	kvm=$(($(kvm_exits g) - kvm_before))
	ours=$(($(status_field g total) - ours_before))
}

check_crossing_cost() {
	local before
	before=$(vmfuncs)
	must in_guest g "probe syscalls 100000"
	# Interrupts, and starting the probe, add a few.
	expect_range "VMFUNCs in 100,000 system calls" 200000 202000 $(($(vmfuncs) - before))
	must in_guest g "$COSTS"
	expect_added "a null system call" syscall 2 16
	expect_added "an interrupt from user mode" interrupt 2 40
	expect_added "a fault from user mode" user_fault 2 40
	expect_added "a fault from kernel mode" kernel_fault 0 4
}

cycle() {
	local round mode pause=5000
	# Busy vCPUs would starve louver of a lone processor. They run in the pauses instead.
	if [ "$(nproc)" = 1 ]; then
		pause=30000
		renice -n -15 -p $$
	fi
	for round in $(seq "$cycles"); do
		mode=gates
		[ $((round % 4)) != 0 ] || mode="trap"
		must louver vm protect g --mode "$mode"
		usleep $((round % 7 * pause))
		must louver vm unprotect g
	done
	[ "$(nproc)" != 1 ] || renice -n 15 -p $$
	pass "$cycles protect/unprotect cycles under load"
}

# migrate FROM TO [QEMU-ARG]...
migrate() {
	local from="$1" to="$2"
	shift 2
	start_linux "$to" "$kernel" "$vcpus" -incoming "unix:/tmp/$to.migration" "$@"
	until [ -S "/tmp/$to.migration" ]; do sleep 0.1; done
	must louver vm protect "$from" --mode gates --tracking "${tracking:-auto}"
	monitor "$from" "migrate_set_parameter downtime-limit 100"
	ask_monitor "$from" "migrate unix:/tmp/$to.migration" >/dev/null
	expect "migration" completed "$(ask_monitor "$from" "info migrate" | sed -n 's/^Migration status: //p')"
	while ask_monitor "$to" "info status" | grep -q inmigrate; do sleep 0.1; done
}

# compare_memory GUEST GUEST: both are paused.
compare_memory() {
	local name
	for name; do
		ask_monitor "$name" "pmemsave 0x100000 0xff00000 \"/tmp/$name.ram\"" >/dev/null
	done
	expect "bytes compared" "$((0xff00000)) $((0xff00000))" "$(stat -c %s /tmp/*.ram | xargs)"
	# KVM itself rewrites the guest's clock and steal-time records on arrival.
	[ "$(status_of cmp -l /tmp/*.ram)" -le 1 ] || fail "cmp: $(cat /tmp/said)"
	expect_range "pages that differ" 0 $((1 + vcpus)) "$(awk '{ print int(($1 - 1) / 4096) }' /tmp/said | uniq | wc -l)"
}

boot_linux g "$kernel" "$vcpus"
mark_log g
expect "vCPUs" "$vcpus" "$(in_guest g nproc)"
expect_exposed g "probe exposure"
plain_costs=$(in_guest g "$COSTS")
count_exits
plain_kvm=$kvm

must louver vm protect g --mode trap
expect_isolated g "probe exposure"
must in_guest g "probe crossings && probe syscalls 1000"
expect_range "entries that trap mode trapped" 1000 100000 "$(status_field g entry)"
expect "VMFUNC in trap mode" "refused=522 accepted=0 in-kernel-view=0" "$(in_guest g "probe vmfunc")"

must louver vm protect g
expect "mode" gates "$(status_field g mode)"
expect "tracking" reference "$(status_field g tracking)"
expect_isolated g "probe exposure"
must in_guest g "probe crossings"
expect "VMFUNC with gates" "refused=520 accepted=2 in-kernel-view=0" "$(in_guest g "probe vmfunc")"
if is_nested; then
	must louver vm status g
	expect_said "warning .* itself a VM"
else
	check_crossing_cost
fi

must louver vm unprotect g
expect_exposed g "probe exposure"

# On text that has not been patched since `protect`; exits_when_warm says why.
must louver vm protect g
must in_guest g "probe crossings"
count_exits
[ "$ours" = 0 ] || louver vm report g
expect "exits of ours once warm" 0 "$ours"
expect_range "KVM's exits, against $plain_kvm unprotected" 0 $((plain_kvm * 5 / 4)) "$kvm"
must louver vm unprotect g

start_load g
cycle
expect_progress g
expect_clean_log g

migrate g away
stop_guest g
expect_progress away
expect "state after migrating" unprotected "$(status_field away state)"
expect_exposed away "probe exposure"
# QEMU carries the TSC and kvmclock over at different moments, which a slow host sets far apart. Two QEMUs also take
# the processors from the vCPUs, and the guest says so if that happens to fall within its timer's handler.
expect_clean_log away "clocksource:|TSC found unstable|hrtimer: interrupt took"

# A page that dirty logging misses need not break the guest at once.
# Comparing is slow, and slower still on two emulated processors.
if [ "$(nproc) $vcpus${brief-}" = "1 1" ]; then
	for tracking in reference roots; do
		migrate away "with-$tracking" -S
		compare_memory away "with-$tracking"
		stop_guest "with-$tracking"
		rm /tmp/*.ram
		monitor away cont
		expect_progress away
	done
fi
