# shellcheck shell=dash
# Checks for the scenarios, which run on the emulated host. The first to fail ends the run.
set -eu
# shellcheck source=lab/host/guest.sh
. /lab/guest.sh
# shellcheck source=lab/host/tracer.sh
. /lab/tracer.sh

# shellcheck disable=SC2034
PRESENT="text=0x5 data=0x5 direct-map=0x5" ABSENT="text=0x4 data=0x4 direct-map=0x4"

# A value is mostly read in a subshell, whose `exit` ends only that. So a failure is left in a file, and the next
# check finds it.
stop_if_failed() {
	[ -e /tmp/failures ] || return 0
	cat /tmp/failures
	tail -n 40 /tmp/*.console 2>/dev/null
	exit 1
} >&2

pass() {
	stop_if_failed
	echo "ok: $*"
}

fail() {
	echo "FAILED: $*" >>/tmp/failures
	stop_if_failed
}

# The runner calls this after a scenario, and takes no other status for a pass.
reach_end() {
	stop_if_failed
	exit 100
}

# expect WHAT EXPECTED GOT
expect() {
	[ "$3" = "$2" ] || fail "$1: expected '$2', got '$3'"
	pass "$1: $3"
}

# expect_range WHAT LEAST MOST GOT
expect_range() {
	if ! { [ "$4" -ge "$2" ] && [ "$4" -le "$3" ]; }; then
		fail "$1: expected $2 to $3, got '$4'"
	fi
	pass "$1: $4"
}

# must COMMAND...: shows the output only if it fails.
must() {
	"$@" >/tmp/said 2>&1 || fail "'$*' gave status $?: $(cat /tmp/said)"
}

# status_of COMMAND...: leaves the output in /tmp/said.
status_of() {
	local status=0
	"$@" >/tmp/said 2>&1 || status=$?
	echo "$status"
}

# expect_said PATTERN: of the last command that left its output.
expect_said() {
	grep -qE "$1" /tmp/said || fail "expected '$1' in: $(cat /tmp/said)"
	pass "$(grep -m1 -E "$1" /tmp/said)"
}

# expect_refusal STATUS PATTERN COMMAND...: one line, with a cause and then a remedy.
expect_refusal() {
	local expected="$1" pattern="$2" status
	shift 2
	status=$(status_of "$@")
	if [ "$status" != "$expected" ] || [ "$(wc -l </tmp/said)" != 1 ] ||
		! grep -q "^louver: .*$pattern.*; ." /tmp/said; then
		fail "'$*' gave status $status: $(cat /tmp/said)"
	fi
	pass "$(cat /tmp/said)"
}

# fields NAME [MEMBER=VALUE]: its values in the JSON on standard input, on one line.
fields() {
	local values
	values=$(pick "$@" 2>&1) || fail "$values"
	echo "$values" | paste -sd ' '
}

# field NAME [MEMBER=VALUE]: the first of those.
field() {
	local values
	values=$(pick "$@" 2>&1) || fail "$values"
	echo "$values" | head -n 1
}

# number NAME: from the words NAME=VALUE on standard input.
number() {
	local value
	value=$(tr ' ' '\n' | sed -n "s/^$1=//p" | grep .) || fail "the guest has given no $1"
	echo $((value))
}

# answer GUEST COMMAND: for a check that an empty answer would pass.
answer() {
	in_guest "$@" | grep . || fail "'$2' has got no answer"
}

# await_vm GUEST: until QEMU has made its VM and its vCPUs.
await_vm() {
	for _ in $(seq 100); do
		grep -q QEMU "/tmp/$1.monitor.out" && ask_monitor "$1" "info status" >/dev/null && return
		sleep 0.1
	done
	fail "QEMU did not start"
}

# status_json GUEST: only a state that calls for action excuses an exit status other than 0.
status_json() {
	local json status=0
	json=$(louver vm status "$1" --json) || status=$?
	case $status:$json in
	0:?* | 1:*'"state": "unprotected"'* | 1:*'"state": "exposed"'* | 3:*'"state": "held"'*) echo "$json" ;;
	*) fail "'louver vm status $1' gave status $status: $json" ;;
	esac
}

# status_field GUEST NAME
status_field() {
	status_json "$1" | field "$2"
}

# has_field GUEST NAME VALUE
has_field() {
	[ "$(status_field "$1" "$2")" = "$3" ]
}

is_open_to_meltdown() {
	! grep -q "Not affected" /sys/devices/system/cpu/vulnerabilities/meltdown
}

# expect_exposed GUEST COMMAND, expect_isolated GUEST COMMAND: by the guest's word and by the audit.
expect_exposed() {
	expect "the guest's own check" "$PRESENT" "$(in_guest "$1" "$2")"
	if ! is_open_to_meltdown; then
		expect "audit's status and state" "0 not_affected" \
			"$(status_of louver vm audit "$1" --json) $(field state </tmp/said)"
		return
	fi
	expect "audit's status" 1 "$(status_of louver vm audit "$1" --json)"
	expect_range "MiB that audit finds exposed" 64 4096 $(($(field exposed_bytes </tmp/said) >> 20))
}

expect_isolated() {
	expect "the guest's own check" "$ABSENT" "$(in_guest "$1" "$2")"
	expect "audit's status" 0 "$(status_of louver vm audit "$1" --json)"
	expect "bytes that audit finds exposed" 0 "$(field exposed_bytes </tmp/said)"
}

# A Linux guest says little after it has booted, so any warning or error is ours.
mark_log() {
	must in_guest "$1" "dmesg -c >/dev/null"
}

# Levels 0 to 4 are the kernel's, and 8 to 12 the same from a process.
guest_warnings() {
	answer "$1" "dmesg -r >/log && { grep -E '^<([0-4]|8|9|1[0-2])>' /log | grep -vE '${2:-^$}' || echo none; }"
}

# expect_clean_log GUEST [PATTERN-TO-IGNORE]
expect_clean_log() {
	expect "warnings in the guest's log" none "$(guest_warnings "$@")"
}

start_load() {
	must in_guest "$1" "for _ in 1 2; do probe load >>/dev/kmsg 2>&1 & done"
}

expect_progress() {
	local going
	going=$(in_guest "$1" "probe progress 2")
	[ "$going" = 2 ] || in_guest "$1" "dmesg | tail -n 40"
	expect "loads that go on" 2 "$going"
}

# trapped GUEST: the crossings so far that took the trap path.
trapped() {
	local status
	status=$(status_json "$1")
	echo $(($(echo "$status" | field entry) + $(echo "$status" | field return)))
}

# exits_for_views GUEST: all of ours so far, but for those of forced bits.
exits_for_views() {
	local status
	status=$(status_json "$1")
	echo $(($(echo "$status" | field total) - $(echo "$status" | field msr)))
}

# exits_when_warm GUEST COMMAND: ours, in the second of two runs. An exact count must come before `probe exposure`.
# Its tracepoint patches the kernel's text, and a patched page exits when it next runs, which may be at any time.
exits_when_warm() {
	local before
	must in_guest "$1" "$2" >&2
	before=$(status_field "$1" total)
	must in_guest "$1" "$2" >&2
	echo $(($(status_field "$1" total) - before))
}

# expect_gates GUEST: they are in place, and the guest's crossings use them.
expect_gates() {
	local before work="probe syscalls 5000 && probe faults 500"
	must in_guest "$1" "$work"
	expect "mode" gates "$(status_field "$1" mode)"
	before=$(trapped "$1")
	must in_guest "$1" "$work"
	expect "crossings that trapped" 0 $(($(trapped "$1") - before))
}

# expect_workers GUEST: those of a test kernel go on.
expect_workers() {
	local before
	before=$(($(answer "$1" rounds)))
	for _ in $(seq 50); do
		sleep 0.1
		[ $(($(answer "$1" rounds))) = "$before" ] || break
	done
	expect_range "rounds of the slowest worker" 1 1000000 $(($(answer "$1" rounds) - before))
}

has_had_nmis() {
	[ $(($(answer "$1" nmis-on))) -ge "$2" ]
}

# survive_nmis GUEST COUNT: a test kernel takes at least so many more.
survive_nmis() {
	eventually "it has survived $2 NMIs" has_had_nmis "$1" $(($(answer "$1" nmis-on) + $2))
	must in_guest "$1" nmis-off
}

# switches GUEST: its changes of address space so far. The tracer does not count those that exit.
switches() {
	echo $(($(traced cr3-writes guest-kernel) + $(status_field "$1" cr3)))
}

has_switched() {
	[ "$(switches "$1")" -ge "$2" ]
}

# await_switches GUEST COUNT
await_switches() {
	eventually "$2 more context switches" has_switched "$1" $(($(switches "$1") + $2))
}

# make_nice GUEST: a test kernel's workers would starve louver of a lone processor. Where the host can, they also get
# only a tenth of the time, since the emulator skips the rest of a wait.
make_nice() {
	local pid cgroups=/sys/fs/cgroup
	read -r pid <"/tmp/$1.pid"
	if grep -qw cpu $cgroups/cgroup.controllers && grep -qx 0::/ "/proc/$pid/cgroup"; then
		echo +cpu >$cgroups/cgroup.subtree_control
		mkdir -p "$cgroups/nice-$1"
		echo "5000 50000" >"$cgroups/nice-$1/cpu.max"
		echo "$pid" >"$cgroups/nice-$1/cgroup.procs"
	else
		# shellcheck disable=SC2046 # one word for each thread
		renice -n 10 -p $(ls "/proc/$pid/task")
	fi
}

# Under `lab/run --nested`, the tracer is out of reach, and the TSC counts the outer host's instructions too.
is_nested() {
	grep -qw hypervisor /proc/cpuinfo
}

is_debug_host() {
	[ -e /proc/allocinfo ]
}

# in_cgroup NAME COMMAND...: what the command starts stays in that cgroup.
in_cgroup() {
	echo +memory >/sys/fs/cgroup/cgroup.subtree_control
	mkdir -p "/sys/fs/cgroup/$1"
	echo $$ >"/sys/fs/cgroup/$1/cgroup.procs"
	shift
	"$@"
	echo $$ >/sys/fs/cgroup/cgroup.procs
}

# eventually WHAT COMMAND...: within a minute.
eventually() {
	local what=$1
	shift
	for _ in $(seq 300); do
		! "$@" || { pass "$what" && return; }
		stop_if_failed
		sleep 0.2
	done
	fail "$what: not so after a minute"
}

# gate_samples GUEST: in how many of 150 looks QEMU finds a test kernel's RIP in the gates.
gate_samples() {
	local start samples
	start=$(stat -c %s "/tmp/$1.monitor.out")
	for _ in $(seq 150); do
		# shellcheck disable=SC2016 # the monitor expands it
		monitor "$1" 'p/x $pc'
		usleep 1000
	done
	ask_monitor "$1" "info status" >/dev/null
	samples=$(tail -c "+$((start + 1))" "/tmp/$1.monitor.out")
	[ "$(echo "$samples" | grep -c ^0x)" = 150 ] || fail "QEMU has not given each sample"
	echo "$samples" | grep -c ^0xffffffff80e || true
}

# run_cases FUNCTION...: or those that $only names. Each leaves the host as it found it.
run_cases() {
	local name
	for name in ${only:-$*}; do
		echo "$name:"
		"$name"
	done
}

# start_armed NAME old|hostile: protected before its first instruction.
start_armed() {
	start_test_kernel "$1" "$2" 1 -S
	await_vm "$1"
	must louver vm protect "$1"
	monitor "$1" cont
	await_guest "$1"
}

# kvm_stat GUEST NAME
kvm_stat() {
	cat "/sys/kernel/debug/kvm/$(cat "/tmp/$1.pid")"-*/"$2" || fail "KVM has no $2 for $1"
}

# log_dirty_pages GUEST: starts a migration that is too slow to end.
log_dirty_pages() {
	monitor "$1" "migrate_set_parameter max-bandwidth 1k"
	ask_monitor "$1" "migrate -d exec:cat>/dev/null" >/dev/null
	eventually "its dirty pages are logged" is_migrating "$1"
}

is_migrating() {
	ask_monitor "$1" "info migrate" | grep -q "status: active"
}
