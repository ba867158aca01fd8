# shellcheck shell=dash disable=SC2034
# Has the tracer check IA32_SPEC_CTRL. The host must have enhanced IBRS.

# shellcheck source=tests/vm/scenarios/parts/crossings.sh
. /in/scenarios/parts/crossings.sh

# Of the lab's processors, only Sapphire Rapids has the later bits, and can virtualise the MSR.
if grep -qw serialize /proc/cpuinfo; then
	can_virtualise=true default_bits=0x441 default_names="ibrs bhi rrsba"
else
	can_virtualise=false default_bits=0x1 default_names=ibrs
fi
watch_spec_ctrl $default_bits

unforced() {
	traced instructions-without-bits guest-kernel guest-user
}

host_lapses() {
	traced host-value-lapses host-kernel host-user
}

# count_unforced COMMAND...: sets $lacking, to the guests' instructions that have run without the bits meanwhile.
count_unforced() {
	local before all
	before=$(unforced) all=$(traced instructions guest-kernel guest-user)
	"$@"
	lacking=$(($(unforced) - before))
	[ $(($(traced instructions guest-kernel guest-user) - all)) -gt 10000 ] || fail "no guest has run during '$*'"
}

# expect_forced WHEN COMMAND..., expect_unforced WHEN COMMAND...
expect_forced() {
	local when=$1
	shift
	count_unforced "$@"
	expect "instructions without the bits, and lapses of the host's value, $when" "0 0" "$lacking $(host_lapses)"
}

expect_unforced() {
	local when=$1
	shift
	count_unforced "$@"
	expect_range "instructions without the bits, $when" 1000 1000000000000 $lacking
}

# applied: the names of those mitigations, in the report in /tmp/said.
applied() {
	fields name applied=true </tmp/said
}

# verdict FLAW: of the report in /tmp/said.
verdict() {
	field verdict "flaw=$1" </tmp/said
}

# msr_exits GUEST COMMAND: ours, for the guest's accesses to the MSR.
msr_exits() {
	local before
	before=$(status_field "$1" msr)
	must in_guest "$1" "$2" >&2
	echo $(($(status_field "$1" msr) - before))
}

# expect_own_ibrs_is_free COMMAND...: g's kernel sets IBRS at each system call, and the command makes some. The processor
# keeps the bits with no exit if it can, and otherwise they are left to that kernel.
expect_own_ibrs_is_free() {
	must louver vm status g --json
	if $can_virtualise; then
		expect "exits of ours" 0 "$(field total </tmp/said)"
		expect_forced "while it clears IBRS at each return" "$@"
	else
		expect "what is applied, and Spectre v2" " not_covered" "$(applied) $(verdict "Spectre v2")"
		expect_said "sets it at each system call"
	fi
}

reboot_guest() {
	ask_monitor "$1" system_reset >/dev/null
	await_guest "$1"
}

has_migrated() {
	ask_monitor "$1" "info migrate" | grep -q "status: completed"
}

# migrate FROM TO: the second was started with `-incoming unix:/tmp/TO.migration`.
migrate() {
	await_vm "$2"
	monitor "$1" "migrate_set_parameter max-bandwidth 1G"
	monitor "$1" "migrate_set_parameter downtime-limit 100000"
	ask_monitor "$1" "migrate -d unix:/tmp/$2.migration" >/dev/null
	eventually "it has migrated" has_migrated "$1"
	stop_guest "$1"
}
