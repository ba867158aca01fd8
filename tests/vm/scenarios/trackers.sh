# shellcheck shell=dash disable=SC2154,SC2034
# The five trackers: what each costs, and whether it sees a top-level entry far from the others.
# Takes $vcpus, and $kernel for a Linux guest too.

# Sets $loads to the exits for CR3 while the workers take turns.
count_loads() {
	local before
	expect_workers g
	before=$(status_field g cr3)
	await_switches g 30
	loads=$(($(status_field g cr3) - before))
}

guest_patience=20
boot_old g 1
expect_refusal 3 "only the benchmark's modules" louver vm protect g --tracking l3
stop_guest g
eventually "the modules are free" grep -qx 0 /sys/module/kvm_intel/refcnt

# These have bench/l3.patch too.
use_modules /in/controls
boot_old g "$vcpus"
for tracker in cr3 cr3-targets roots reference l3; do
	echo "$tracker:"
	must louver vm protect g --mode gates --tracking $tracker
	expect "tracking" $tracker "$(status_field g tracking)"
	expect_isolated g exposure
	count_loads
	if [ $tracker = cr3 ]; then
		expect_range "loads of CR3 that exited" 10 10000 $loads
	else
		expect "loads of CR3 that exited" 0 $loads
	fi
	[ $tracker = l3 ] || expect "a top-level entry added later" 0x4 "$(in_guest g hotplug)"
done

expect "the paper's rule misses that entry" 0x5 "$(in_guest g hotplug)"
expect "state after that" exposed "$(status_field g state)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
must louver vm protect g
expect_isolated g exposure
must louver vm protect g --tracking l3
expect "an entry added once a table is full" 0x4 "$(in_guest g fill-and-hotplug)"

must louver vm protect g --tracking reference
must in_guest g own-entry
expect_workers g
expect "an entry that the reference lacks" "session=0x4 tables=0x4" "$(in_guest g own-exposure)"
must louver vm protect g --tracking reference
expect "tracking, for the rest of that kernel's life" roots "$(status_field g tracking)"
expect "the same by the dry run" roots "$(louver vm protect g --tracking reference --dry-run --json | field tracking)"
stop_guest g

[ -n "${kernel-}" ] || return 0
# Processes come and go, so roots are freed and their frames used again.
guest_patience=120
boot_linux g "$kernel" "$vcpus"
mark_log g
for tracker in cr3 cr3-targets l3; do
	must louver vm protect g --mode gates --tracking $tracker
	expect_isolated g "probe exposure"
	exits=$(exits_when_warm g "probe processes 20")
	pass "$tracker: exits of ours in 20 processes: $exits"
done
expect_clean_log g
