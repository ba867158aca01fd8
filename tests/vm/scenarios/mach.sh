# shellcheck shell=dash disable=SC2154,SC2034,SC2016
# GNU Mach runs its own test programs isolated, and they pass as they do unprotected. Takes $kernel.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

rounds() {
	grep -c "round " /tmp/g.console || true
}

expect_rounds() {
	local before
	before=$(rounds)
	eventually "its program goes on" eval '[ "$(rounds)" -gt $((before + 1)) ]'
}

has_ended() {
	grep -qE "passed: test|FAILED|Kernel .* trap|panic" /tmp/g.console
}

# run_test PROGRAM [protected]
run_test() {
	start_mach g "$kernel" "$1" -S -no-shutdown
	await_vm g
	[ -z "${2-}" ] || must louver vm protect g
	monitor g cont
	eventually "$1 has ended" has_ended
	grep -q "passed: test .* exit code 0" /tmp/g.console && ! grep -q FAILED /tmp/g.console && echo passed >/tmp/result ||
		echo failed >/tmp/result
	stop_guest g
}

start_mach g "$kernel" busy
expect_rounds
expect "audit's status" 1 "$(status_of louver vm audit g --json)"
expect_range "MiB that audit finds exposed" 16 4096 $(($(field exposed_bytes </tmp/said) >> 20))
must louver vm protect g
bare=$(bare_instructions)
expect_rounds
# Each process of the 64-bit kernel has its own copy of the directory that would map the gates.
expect "mode" trap "$(status_field g mode)"
expect "audit's status" 0 "$(status_of louver vm audit g --json)"
expect "user instructions outside any view" "$bare" "$(bare_instructions)"
must louver vm unprotect g
expect_rounds
stop_guest g

programs=0 passes=0
for program in "/in/guests/$kernel"/programs/test-*; do
	programs=$((programs + 1))
	bare=$(bare_instructions)
	run_test "${program##*/}" protected
	expect "user instructions outside any view" "$bare" "$(bare_instructions)"
	if [ "$(cat /tmp/result)" = passed ]; then
		passes=$((passes + 1))
		continue
	fi
	tail /tmp/g.console
	run_test "${program##*/}"
	expect "the same unprotected" failed "$(cat /tmp/result)"
	echo "not run: ${program##*/}, which fails unprotected too"
done
expect_range "programs that pass, of $programs" $((programs / 2 + 1)) $programs $passes
