# shellcheck shell=dash disable=SC2034,SC2016
# A required guest with kernel pages among its processes' addresses runs none of them, even with no daemon to look.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

user_instructions() {
	traced instructions guest-user
}

# arrive: until a daemon says otherwise, an armed VM is required.
arrive() {
	before=$(user_instructions)
	start_test_kernel g old 1 -m 64 -incoming "exec:cat /tmp/state"
	await_vm g
	while ask_monitor g "info status" | grep -q inmigrate; do sleep 0.1; done
	ask_monitor g cont >/dev/null
}

start_test_kernel g old 1 -m 64
await_guest g
must in_guest g low-page
ask_monitor g stop >/dev/null
ask_monitor g 'migrate "exec:cat >/tmp/state"' >/dev/null
stop_guest g
echo Y >/sys/module/kvm_intel/parameters/arm

arrive
eventually "the module holds it" has_field g state held
# The tracer counts the kernel's return as user mode's first instruction.
expect_range "user instructions since it arrived" 0 1 $(($(user_instructions) - before))
must louver vm unprotect g
expect_exposed g exposure
stop_guest g

without low-pages
arrive
eventually "its processes run" eval '[ "$(user_instructions)" -gt $((before + 1)) ]'
