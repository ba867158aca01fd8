# shellcheck shell=dash disable=SC2154,SC2034
# With the shipped policy, a guest that needs nothing is left alone, whatever is done to it.
# Takes $guest_options, $cpu, $state, which is what Louver should call it, and $standby,
# which is 0 if no kernel would need views on this host.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

CALLS=5000

# Without Louver no crossing exits at all. The tracer counts those of the timer too, which are few.
expect_left_alone() {
	local before
	before=$(traced exits guest-user)
	must in_guest g "probe syscalls $CALLS"
	expect_range "exits from user mode in $CALLS system calls, $1" 0 $((CALLS / 20)) $(($(traced exits guest-user) - before))
	expect "exits of ours" "$ours" "$(exits_for_views g)"
	expect "its state" "$state" "$(status_field g state)"
}

move_mouse() {
	for step in 1 2 3 4 5; do
		ask_monitor g "mouse_move $step $step" >/dev/null
		sleep 0.1
	done
	ask_monitor g "mouse_button 1" >/dev/null
}

mkdir -p /etc/louver
cp /in/policy.toml $POLICY
start_daemon
truncate -s 1M /tmp/disk
# The mouse is among the devices that -nodefaults leaves, and its driver asks QEMU through a port.
TMPDIR=/tmp boot_linux g 6.1 1 -m 128 -cpu "$cpu" -vga std -drive if=none,file=/tmp/disk,format=raw,snapshot=on \
	-drive file=/in/guests/6.1/files.img,format=raw,if=virtio,readonly=on
must in_guest g "load_modules /mouse"
eventually "the mouse's driver has taken it" eval 'ask_monitor g "info mice" | grep -q "^\* .*vmmouse"'
eventually "the daemon leaves it" logged "event=$state"
# Protection is on while a kernel boots, until its KPTI shows.
ours=$(exits_for_views g)
expect_left_alone "after booting"

move_mouse
expect_left_alone "after the mouse has moved"
for command in "info registers" "info lapic" "x/i \$pc" stop cont; do
	ask_monitor g "$command" >/dev/null
done
expect_left_alone "after the monitor's commands"
ask_monitor g "savevm one" >/dev/null
expect_left_alone "after a snapshot"
# QEMU resets the guest first. A look by the daemon just then would find no kernel, and rightly arm it.
kill -STOP "$daemon"
eventually "its reader waits for a question" grep -q '^0 ' "/proc/$(pidof louver-reader)/syscall"
ask_monitor g "loadvm one" >/dev/null
kill -CONT "$daemon"
expect_left_alone "after going back to it"
ask_monitor g system_reset >/dev/null
await_guest g
ours=$(exits_for_views g)
expect_left_alone "after a reboot"

if [ "${cpu%%,*}" = host ]; then
	must in_guest g "load_modules /disk-modules; mkdir /mnt && mount -t erofs -o ro /dev/vda /mnt && load_modules /mnt/kvm"
	expect "a VM of the guest's own" ran "$(in_guest g "probe nested 0")"
	expect "exits of ours" "$ours" "$(exits_for_views g)"
fi

expect "standby" "$standby" "$(louver vm list --json | field standby | grep -c true)"
must has_metric 'louver_vm_standby{' "$standby"
expect "standbys that the reboot has ended" "$standby" "$(grep -c ^event=standby_ended /tmp/journal)"
must louver vm list
expect_said "$state .* g$"
expect "audit's status" 0 "$(status_of louver vm audit g --json)"
expect "the guest's kernel" "$(in_guest g "uname -r")" "$(field guest_kernel </tmp/said)"
expect "the word exposed, as a verdict or a state" 0 "$(grep -c '"exposed"' /tmp/said)"
expect "unprotected intervals" 0 "$(grep -c ^event=unprotected /tmp/journal)"
expect_range "crossings that trapped, which is to each kernel's first process at most" 0 2 "$(trapped g)"

echo "When its policy is off:"
change_policy off
eventually "it is not on standby" has_field g standby false
eventually "the daemon has been round since" has_metric 'louver_vm_info{' 1 'policy="off"'
expect "times that it was called unprotected" 0 "$(grep -c ^event=unprotected /tmp/journal)"
