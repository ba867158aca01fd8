# shellcheck shell=dash
# A guest that runs a VM is refused, and a protected one cannot start one.

boot_linux g 6.1 1 -drive file=/in/guests/6.1/files.img,format=raw,if=virtio,readonly=on
must in_guest g "load_modules /disk-modules; mkdir /mnt && mount -t erofs -o ro /dev/vda /mnt && load_modules /mnt/kvm"
expect "a VM of the guest's own" ran "$(in_guest g "probe nested 0")"

must louver vm protect g
expect "the same, while protected" refused "$(in_guest g "probe nested 0")"
expect "state after that" protected "$(status_field g state)"
expect_isolated g "probe exposure"
expect_gates g

must louver vm unprotect g
expect "the same, once unprotected" ran "$(in_guest g "probe nested 1000 >/tmp/out & until [ -s /tmp/out ]; do sleep 0.1; done; cat /tmp/out")"
expect_refusal 3 "VMs of its own" louver vm protect g

# Its VM could not go on where it is armed.
echo Y >/sys/module/kvm_intel/parameters/arm
start_linux armed 6.1 1 -drive file=/in/guests/6.1/files.img,format=raw,if=virtio,readonly=on \
	-incoming unix:/tmp/armed.migration
await_vm armed
monitor g "migrate_set_capability return-path on"
ask_monitor g "migrate unix:/tmp/armed.migration" >/dev/null
eventually "the destination refuses it" sh -c "dmesg | grep -q 'cannot protect a guest that runs VMs'"
expect "the guest at the source" there "$(ask_monitor g cont >/dev/null && in_guest g "echo there")"
