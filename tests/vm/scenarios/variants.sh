# shellcheck shell=dash disable=SC2154,SC2034
# Other ways to boot a Debian guest, and things that it does. Takes $kernel.

guest_image=vmlinuz guest_options="mitigations=off vsyscall=emulate"
boot_linux g "$kernel" 2,maxcpus=3
mark_log g
expect_exposed g "probe exposure"
must louver vm protect g --mode gates
expect_isolated g "probe exposure"
must in_guest g "probe crossings && probe vsyscall"
expect_gates g

# The module has one page of code. Now and then a page of the kernel's own gains or loses its right in the same moment, so
# one unloading alone shows nothing. Without revocation each would give 0.
for _ in $(seq 9); do
	must in_guest g "insmod /spare/*dummy.ko && ip link set dummy0 up"
	loaded=$(status_field g executable_pages)
	must in_guest g "rmmod dummy"
	echo $((loaded - $(status_field g executable_pages))) >>/tmp/given-up
done
expect "executable pages given up with a module, as the median of $(xargs </tmp/given-up)" 1 "$(sort -n /tmp/given-up | sed -n 5p)"
expect_isolated g "probe exposure"

must in_guest g "echo 0 >/sys/devices/system/cpu/cpu1/online && echo 1 >/sys/devices/system/cpu/cpu1/online"
expect_isolated g "taskset 2 probe exposure"
ask_monitor g "device_add host-x86_64-cpu,socket-id=0,core-id=2,thread-id=0" >/dev/null
expect "state, with a vCPU that has never run" protected "$(status_field g state)"
must in_guest g "until [ -e /sys/devices/system/cpu/cpu2/online ]; do sleep 0.1; done; echo 1 >/sys/devices/system/cpu/cpu2/online"
expect_isolated g "taskset 4 probe exposure"
expect "mode after all that" gates "$(status_field g mode)"
expect_clean_log g
stop_guest g

guest_image=vmlinux guest_options="pti=on"
boot_linux g "$kernel" 1
expect_isolated g "probe exposure"
expect "protect, for a guest with its own KPTI" guest_kpti "$(louver vm protect g --json | field state)"
expect "state after that" guest_kpti "$(status_field g state)"
expect_refusal 3 "its own KPTI" louver vm protect g --mode gates
must louver vm protect g --mode trap
expect_isolated g "probe exposure"
