# shellcheck shell=dash disable=SC2154,SC2034
# Under `required`, Debian's kernels run no user instruction unprotected, unless they have KPTI.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

write_policy required "exit_budget = 0"
start_daemon

echo "A guest whose addresses change as it reboots:"
guest_image=vmlinuz
boot_linux g 6.1 1
await_event 'event=protected .* mode="gates"'
expect_gates g
first=$(louver vm report g | grep ' syscall$')
# KASLR takes the same place again about once in 500 boots, and such a boot shows nothing.
for _ in 1 2 3 4 5; do
	in_guest g "reboot -f"
	eventually "it has gates again" has_field g mode gates
	must louver vm report g
	expect_said ' syscall$'
	[ "$(grep ' syscall$' /tmp/said)" = "$first" ] || break
done
[ "$(grep ' syscall$' /tmp/said)" != "$first" ] || fail "the kernel has not moved"
expect_gates g
expect_isolated g "probe exposure"
expect "user instructions outside any view" 0 "$(bare_instructions)"
stop_guest g

echo "A guest with its own KPTI:"
guest_image=vmlinux guest_options=pti=on
boot_linux g 6.1 1 -drive file=/in/disks/tools.img,format=raw,if=virtio,readonly=on \
	-drive file=/in/guests/6.1/files.img,format=raw,if=virtio,readonly=on
must in_guest g mount_tools
await_event event=guest_kpti
expect "its state" guest_kpti "$(status_field g state)"
expect_isolated g "probe exposure"
must has_metric 'louver_unprotected_vms{policy="required"}' 0
change_policy required "exit_budget = 0" "trust_guest_kpti = false"
await_event 'event=protected .* mode="trap"'
expect "unprotected intervals" 0 "$(grep -c ^event=unprotected /tmp/daemon.console)"
change_policy required "exit_budget = 0"
await_event event=guest_kpti

echo "Its next kernel may have none, and the daemon may be dead by then:"
kill_daemon
bare=$(bare_instructions)
expect_range "user instructions outside any view, under its KPTI" 1000 100000000000 "$bare"
must in_guest g "mkdir /files && mount -t erofs -o ro /dev/vdb /files"
must in_guest g "/tools/sbin/kexec -l /files/vmlinuz --initrd=/files/initrd --append='console=ttyS0 quiet pti=off'"
in_guest g "/tools/sbin/kexec -e"
expect_isolated g "probe exposure"

echo "The same, by a reset:"
ask_monitor g system_reset >/dev/null
await_guest g
start_daemon
await_event event=guest_kpti
kill_daemon
ask_monitor g stop >/dev/null
bare=$(bare_instructions)
ask_monitor g system_reset >/dev/null
monitor g cont
await_guest g
expect "user instructions outside any view since" "$bare" "$(bare_instructions)"
expect "its state" protected "$(status_field g state)"

echo "The control: a guest that is only unprotected stays so."
must louver vm unprotect g
ask_monitor g system_reset >/dev/null
await_guest g
expect_range "user instructions outside any view" $((bare + 1000)) 100000000000 "$(bare_instructions)"
