# shellcheck shell=dash disable=SC2154,SC2034
# A 32-bit guest that does its worst stays isolated, with PAE and without, and harms no host. Takes $lives.

# shellcheck source=tests/vm/scenarios/parts/abuse.sh
. /in/scenarios/parts/abuse.sh
# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

# check_guest KERNEL MODE
check_guest() {
	start_test_kernel g "$1" 1
	await_guest g
	expect "$1: its own check" 0x5 "$(in_guest g exposure)"
	must louver vm protect g
	expect "mode" "$2" "$(status_field g mode)"
	expect "its own check" 0x4 "$(in_guest g exposure)"
	expect "audit's status" 0 "$(status_of louver vm audit g)"
	must in_guest g bad-segment
	expect "mode, after its return has loaded a bad segment" "$2" "$(status_field g mode)"
	expect "the result of a call through a gate that is new" 0x1111 "$(in_guest g gate)"
	expect "mode after that" "$2" "$(status_field g mode)"
	expect "its own check, on a root with another kernel directory" 0x4 "$(in_guest g other-directory)"
	must louver vm protect g --mode trap
	expect "the result of a call through a gate" 0x1111 "$(in_guest g gate)"
	expect "its own check" 0x4 "$(in_guest g exposure)"
	expect "the status of asking for gates then" 3 "$(status_of louver vm protect g --mode gates)"

	for life in $(seq "$lives"); do
		end_life 2>/dev/null
		expect "its own check, at life $life" 0x4 "$(in_guest g exposure)"
		must louver vm protect g --mode "$([ $((life % 3)) = 0 ] && echo trap || echo "$2")"
		must in_guest g "chaos $life"
	done
	stop_guest g
}

mark_memory
check_guest hostile-pae gates
check_guest hostile-no-pae trap
expect_no_leak
