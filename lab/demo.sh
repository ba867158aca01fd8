# shellcheck shell=dash
# Protects a running Debian guest, on the emulated host.
set -eu
# shellcheck source=lab/host/guest.sh
. /lab/guest.sh
# shellcheck source=lab/host/tracer.sh
. /lab/tracer.sh

WORK="probe syscalls 10000 && probe faults 1000 && probe processes 100"

title() {
	printf '\n== %s\n' "$*"
}

# show STATUS COMMAND...
show() {
	local expected="$1" status=0
	shift
	echo "\$ $*"
	"$@" || status=$?
	[ "$status" = "$expected" ]
}

# ask_guest CODE
ask_guest() {
	local answer
	answer=$(in_guest demo "probe exposure")
	echo "The guest's page-fault tracepoint, as a process reads kernel addresses:"
	echo "  $answer   (0x5 present, 0x4 not present)"
	[ "$answer" = "text=$1 data=$1 direct-map=$1" ]
}

syscall_cost() {
	in_guest demo "probe instructions" | sed 's/^syscall=\([0-9]*\).*/\1/'
}

our_exits() {
	louver vm status demo --json | pick total
}

title "Booting a stock Debian guest with pti=off, under stock QEMU"
boot_linux demo 6.1 1
in_guest demo "echo Linux \$(uname -r), Meltdown: \$(cat /sys/devices/system/cpu/vulnerabilities/meltdown)"
plain=$(syscall_cost)

title "It is exposed"
ask_guest 0x5
show 1 louver vm audit demo

title "Protecting it while a workload runs"
in_guest demo "probe load >/dev/kmsg 2>&1 &"
[ "$(in_guest demo "probe progress 1")" = 1 ]
before=$(in_guest demo "probe rounds")
show 0 louver vm protect demo
[ "$(in_guest demo "probe progress 1")" = 1 ]
echo "The workload went on, from round $before to round $(in_guest demo "probe rounds")."

title "It is isolated"
ask_guest 0x4
show 0 louver vm audit demo

title "What that costs, counted by the emulator"
in_guest demo "killall probe; $WORK"
exits=$(our_exits) switches=$(vmfuncs)
in_guest demo "$WORK"
echo "10,000 system calls, 1,000 page faults and 100 fork+exec, once warm:"
echo "  $(($(vmfuncs) - switches)) VMFUNCs, $(($(our_exits) - exits)) VM exits caused by Louver"
echo "A null system call: $plain instructions before, $(syscall_cost) now."
