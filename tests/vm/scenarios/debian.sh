# shellcheck shell=dash disable=SC2154,SC2034
# Debian's kernels all get gates. Takes $kernel, $apicv (Y or N), and $ways to boot it.

WORK="probe syscalls 10000 && probe faults 1000 && probe processes 20"
WORK_32="probe32 syscalls 5000 && probe32 int80 5000 && probe32 faults 500"

boot_by() {
	local guest_image=vmlinux guest_options=pti=off
	local disk="file=/in/disks/boot.img,format=raw,if=virtio,snapshot=on"
	case $2 in
	plain) boot_linux g "$1" 1 ;;
	kaslr)
		guest_image=vmlinuz guest_options=mitigations=off
		boot_linux g "$1" 1
		;;
	bare)
		boot_linux g "$1" 1 -cpu host,-pcid,-invpcid,-smep,-smap
		expect "features" 0 "$(in_guest g "grep -cwE 'pcid|smep|smap' /proc/cpuinfo")"
		;;
	seabios) start_with_shell g 1 -drive "$disk" && await_guest g ;;
	ovmf)
		start_with_shell g 1 -drive "$disk" -bios /usr/share/ovmf/OVMF.fd && await_guest g
		must in_guest g "test -d /sys/firmware/efi"
		;;
	*) fail "no way to boot is called $2" ;;
	esac
}

check_dry_run() {
	must louver vm protect g --dry-run --json
	expect "the dry run" "gates reference false false" \
		"$(for name in mode tracking syscall sysenter; do field $name </tmp/said; done | xargs)"
	expect "#GP among the vectors without gates" 1 "$(pick vectors </tmp/said | grep -cx 13)"
	expect "state after it" unprotected "$(status_field g state)"
}

# The kernel calls the firmware on a root of its own, which has supervisor pages among user addresses.
audit_while_reading_variables() {
	local variables=/sys/firmware/efi/efivars
	must in_guest g "insmod /spare/*efivarfs.ko && mount -t efivarfs none $variables && cat $variables/* >/dev/null"
	must in_guest g "while cat $variables/* >/dev/null; do :; done >/dev/null 2>&1 &"
	for _ in $(seq 10); do
		must louver vm audit g
		must louver vm status g
	done
	pass "ten audits while the guest reads its UEFI variables"
}

modprobe -r kvm_intel
modprobe kvm_intel "enable_apicv=$apicv"
expect "APICv" "$apicv" "$(cat /sys/module/kvm_intel/parameters/enable_apicv)"
mbec=$(grep -qw ept_mode_based_exec /proc/cpuinfo && echo true || echo false)

for way in $ways; do
	echo "$way:"
	boot_by "$kernel" "$way"
	in_guest g "uname -r"
	mark_log g
	check_dry_run
	expect_exposed g "probe exposure"

	must louver vm protect g
	expect "tracking" reference "$(status_field g tracking)"
	expect "MBEC" "$mbec" "$(status_field g mbec)"
	expect_gates g
	must in_guest g "probe crossings"
	expect "exits of ours once warm" 0 "$(exits_when_warm g "$WORK")"
	expect "the same for 32-bit programs" 0 "$(exits_when_warm g "$WORK_32")"
	expect_isolated g "probe exposure"
	expect "VMFUNC" "refused=520 accepted=2 in-kernel-view=0" "$(in_guest g "probe vmfunc")"
	[ "$mbec" = false ] || expect "pages granted, with MBEC" 0 "$(status_field g executable_pages)"
	[ "$way" != ovmf ] || audit_while_reading_variables
	expect_clean_log g
	stop_guest g
done
