# shellcheck shell=dash disable=SC2034
# Drives the hostile guest.

# The bounds of docs/vm/threat-model.md.
MAX_EXIT_INSTRUCTIONS=100000000 MAX_KIB=$((32 << 10)) MAX_GRANTS=8192
# Just short of three times the grants that the module keeps, so that it ends with nearly all.
FLOOD=24500
# testb $1, (%rdi); ret
CODE_AS_UUID=f60701c3-0000-0000-0000-000000000000

guest_patience=120

# What the host's kernel holds for the VM, KVM's own tables included.
kernel_bytes() {
	sed -n 's/^kernel //p' /sys/fs/cgroup/g/memory.stat | grep . || fail "the VM's cgroup counts nothing"
}

kib_gained() {
	echo $((($(kernel_bytes) - unprotected_bytes) >> 10))
}

# boot_hostile VCPUS [QEMU-ARG]...
boot_hostile() {
	in_cgroup g start_test_kernel g hostile "$@" -uuid $CODE_AS_UUID
	await_guest g
	unprotected_bytes=$(kernel_bytes)
}

# said NAME: a number from the guest's last answer.
said() {
	number "$1" </tmp/said
}

# The TSC counts instructions on one processor, and a debug kernel's costs are not the product's.
abuse() {
	must in_guest g "$1"
	expect "$1: rounds exposed" 0 "$(said exposed)"
	if ! is_debug_host && ! is_nested && [ "$(nproc)" = 1 ]; then
		expect_range "$1: instructions in the longest exit" 1 $MAX_EXIT_INSTRUCTIONS "$(said longest)"
		expect_range "$1: KiB that the host has gained" 1 $MAX_KIB "$(kib_gained)"
	fi
}

# Has louver look at a guest in chaos, which may have hung or rebooted, and boots it again.
end_life() {
	sleep 0.05
	status_json g >/dev/null
	sleep 0.05
	# The guest may have mapped its kernel for its processes, or left paging, so any verdict will do, or a refusal.
	case $(status_of louver vm audit g --json) in
	0 | 1) field state </tmp/said >/dev/null ;;
	3) ;;
	*) fail "audit: $(cat /tmp/said)" ;;
	esac
	ask_monitor g stop >/dev/null
	timeout 1 cat <>/tmp/g.shell.out >/dev/null 2>&1 || true
	ask_monitor g system_reset >/dev/null
	monitor g cont
	await_guest g
}
