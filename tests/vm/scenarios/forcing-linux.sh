# shellcheck shell=dash disable=SC2154,SC2034
# Debian's Linux has the forced bits of IA32_SPEC_CTRL for each instruction, whatever it does, and pays nothing at a
# crossing.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=tests/vm/scenarios/parts/forced.sh
. /in/scenarios/parts/forced.sh

CALLS=5000
# Linux does not boot with all that Bochs offers of either processor.
MODEL=Nehalem,+smep,+spec-ctrl,+stibp,+ssbd,+vmx

start() {
	local name=$1 kernel=$2
	shift 2
	start_linux "$name" "$kernel" 1,maxcpus=2 -m 128 -cpu $MODEL \
		-drive "file=/in/guests/$kernel/files.img,format=raw,if=virtio,readonly=on" "$@"
}

# boot KERNEL OPTIONS
boot() {
	guest_options=$2
	start g "$1"
	await_guest g
	mark_log g
}

work() {
	must in_guest g "probe syscalls $CALLS"
}

call_cost() {
	answer g "probe instructions" | number syscall
}

# The tracer counts the timer's exits too, which are few.
expect_no_exits() {
	local before
	before=$(traced exits guest-kernel guest-user)
	work
	expect_range "all exits during $CALLS system calls" 0 $((CALLS / 10)) $(($(traced exits guest-kernel guest-user) - before))
}

plug_vcpu() {
	ask_monitor g "device_add Nehalem-x86_64-cpu,socket-id=0,core-id=1,thread-id=0" >/dev/null
	eventually "the guest has a second vCPU" in_guest g "echo 1 2>/dev/null >/sys/devices/system/cpu/cpu1/online"
	must in_guest g "taskset 2 probe syscalls $CALLS"
}

unpatched() {
	local plain
	boot 6.1 mitigations=off
	plain=$(call_cost)
	expect_unforced "before" work
	must louver vm protect g --mode none --json
	expect "Spectre v2, with SMEP" mitigated "$(verdict "Spectre v2")"
	expect_said "nothing here keeps one process from another"
	expect_forced "with no views" expect_no_exits
	expect "instructions of a system call" "$plain" "$(call_cost)"
	expect "exits of ours" 0 "$(status_field g total)"
	expect_forced "with a new vCPU" plug_vcpu
	expect_clean_log g "smpboot|CPU1"
	expect_forced "over a reboot" reboot_guest g
	stop_guest g
}

with_its_own_vms() {
	boot 6.1 mitigations=off
	must in_guest g "load_modules /disk-modules; mkdir /mnt && mount -t erofs -o ro /dev/vda /mnt && load_modules /mnt/kvm"
	expect "its VM" running "$(in_guest g "probe nested-spec-ctrl 1000000000 >/tmp/out 2>&1 & until [ -s /tmp/out ]; do sleep 0.1; done; cat /tmp/out")"
	expect_unforced "before" sleep 0.5
	expect_refusal 3 "VMs of its own" louver vm protect g
	must louver vm protect g --mode none --json
	expect "what is applied" "$default_names" "$(applied)"
	expect_forced "while that VM writes the MSR" sleep 1
	expect "its VM, which reads back what it writes" running "$(in_guest g "killall probe && cat /tmp/out")"
	expect_forced "in a new VM" must in_guest g "probe nested-spec-ctrl 30"
	stop_guest g
}

without_pae() {
	boot no-pae mitigations=off
	expect_unforced "before" work
	must louver vm protect g --mode none
	expect_forced "with no views" work
	must louver vm protect g --json
	expect "the mode" trap "$(field mode </tmp/said)"
	expect_forced "in trap mode" work
	stop_guest g
}

# It has its own KPTI too.
setting_ibrs_at_each_crossing() {
	local plain
	boot 6.1 "pti=on spectre_v2=ibrs"
	plain=$(call_cost)
	must louver vm protect g --json
	expect "the state and the mode" "guest_kpti none" "$(field state </tmp/said) $(field mode </tmp/said)"
	expect_no_exits
	expect "instructions of a system call" "$plain" "$(call_cost)"
	expect_own_ibrs_is_free work
	if ! $can_virtualise; then
		must louver vm protect g --mitigate ibrs,stibp
		expect_forced "with a bit that it does not set" work
		expect_range "exits in 1000 system calls" 2000 10000 "$(msr_exits g "probe syscalls 1000")"
	fi
	expect_clean_log g
	stop_guest g
}

required() {
	write_policy required
	start_daemon
	expect_forced "from its first instruction" boot 6.1 "pti=on spectre_v2=retpoline"
	eventually "it has no views" has_field g mode none
	start arrived 6.1 -incoming unix:/tmp/arrived.migration
	expect_forced "through a migration" eval "migrate g arrived; must in_guest arrived 'probe syscalls $CALLS'"
	expect "what it reads there" 0 \
		"$(answer arrived "load_modules /spare; dd if=/dev/cpu/0/msr bs=8 count=1 skip=9 2>/dev/null | od -An -td8 | xargs")"
	eventually "the metrics have its verdict" has_metric 'louver_vm_flaw_info{flaw="Spectre v2"' 1 'verdict="mitigated"'
}

run_cases unpatched with_its_own_vms without_pae setting_ibrs_at_each_crossing required
