# shellcheck shell=dash disable=SC2154,SC2034
# A guest that is armed before it boots stays isolated, whatever restarts it. Takes $kernel and $vcpus.

KEXEC=/tools/sbin/kexec NEXT_KERNEL="/mnt/vmlinuz --initrd=/mnt/initrd --reuse-cmdline"

expect_protected() {
	expect "state $1" protected "$(status_field g state)"
	expect_isolated g "probe exposure"
}

# Nobody has vouched for the kernel that comes back, so it gets the tracker under which a new process exits.
expect_gates_unasked() {
	expect_range "exits of ours in two processes' 5,500 crossings" 1 40 "$(exits_when_warm g "probe syscalls 5000 && probe faults 500")"
	expect "mode and tracking" "gates roots" "$(status_field g mode) $(status_field g tracking)"
}

# restart COMMAND: the guest's next answer is that it has booted.
restart() {
	local before
	before=$(in_guest g "cat /proc/sys/kernel/random/boot_id")
	must in_guest g "$1; sleep 1000"
	[ "$(answer g "cat /proc/sys/kernel/random/boot_id")" != "$before" ] || fail "'$1' started no kernel"
}

mount_disks() {
	must in_guest g "mount_tools && mkdir /mnt && mount -t erofs -o ro /dev/vdb /mnt"
}

# QEMU loads a vmlinux again as it wakes the guest, which then reboots.
guest_image=vmlinuz
guest_options="pti=off nokaslr crashkernel=160M nr_cpus=$vcpus no_console_suspend"
start_linux g "$kernel" "$vcpus" -S -m 512,slots=1,maxmem=1G \
	-drive file=/in/disks/tools.img,format=raw,if=virtio,readonly=on \
	-drive "file=/in/guests/$kernel/files.img,format=raw,if=virtio,readonly=on"
await_vm g
must louver vm protect g
expect "state before it boots" armed "$(status_field g state)"
monitor g cont
await_guest g
expect_protected "after booting"
expect "tracking" roots "$(status_field g tracking)"
must louver vm protect g
expect "tracking, once its kernel is known" reference "$(status_field g tracking)"
expect_gates g
mark_log g

ask_monitor g "object_add memory-backend-ram,id=more,size=128M" >/dev/null
ask_monitor g "device_add pc-dimm,memdev=more" >/dev/null
must in_guest g "cd /sys/devices/system/memory; until [ -e memory32 ]; do sleep 0.1; done; \
	grep -q online memory32/state || echo online >memory32/state"
expect_protected "with more memory"
expect_gates g
expect_clean_log g

boot_id=$(in_guest g "cat /proc/sys/kernel/random/boot_id")
echo "echo mem >/sys/power/state" 1<>/tmp/g.shell.in
until ask_monitor g "info status" | grep -q suspended; do sleep 0.1; done
monitor g system_wakeup
await_guest g
expect "its boot_id" "$boot_id" "$(in_guest g "cat /proc/sys/kernel/random/boot_id")"
expect_protected "after a suspend"
expect_gates_unasked

restart "reboot -f"
expect_protected "after a reboot"
expect_gates_unasked

mount_disks
restart "$KEXEC -l $NEXT_KERNEL && $KEXEC -e"
expect_protected "after kexec"
must louver vm protect g
expect_gates g

mount_disks
restart "$KEXEC -p --no-checks $NEXT_KERNEL --append='nr_cpus=1 reset_devices' && taskset $((1 << (vcpus - 1))) sh -c 'echo c >/proc/sysrq-trigger'"
must in_guest g "grep elfcorehdr /proc/cmdline"
expect_protected "after a crash"
must louver vm protect g
expect_gates g
