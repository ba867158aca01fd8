# shellcheck shell=dash disable=SC2154,SC2034
# What a policy's rules match, and what the daemon does to a guest that fights it or cannot be protected.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

UUID=0123abcd-0000-4000-8000-00000000beef
guest_patience=20

# rule KEY TEXT: as lines for write_policy.
rule() {
	printf '[[vm]]\n%s = "%s"\nprotection = "required"' "$1" "$2"
}

# storm_until_over_budget: the guest's process keeps exiting until the daemon has noticed.
storm_until_over_budget() {
	for _ in $(seq 100); do
		must in_guest g sidt
		! logged 'event=(over_budget|unprotected) ' || break
	done
}

a_process_spends_the_budget() {
	write_policy preferred "exit_budget = 100" "budget_seconds = 2"
	start_daemon
	boot_old g 1
	make_nice g
	await_event 'event=protected .* mode="gates"'
	bare=$(bare_instructions)
	storm_until_over_budget
	must in_guest g sidt
	expect_isolated g exposure
	expect "user instructions outside any view" "$bare" "$(bare_instructions)"
	await_event 'event=over_budget .*policy="preferred"'
	expect "its mode" gates "$(status_field g mode)"

	echo "Control, with protection off:"
	change_policy off
	await_event event=unprotected
	expect_exposed g exposure
	[ "$(bare_instructions)" -gt "$bare" ] || fail "the tracer missed user instructions outside any view"
	stop_guest g
	stop_daemon
}

# Nothing in these guests' processes can cause either, but their kernels can.
a_required_guest_that_cannot_be_isolated() {
	for obstacle in low-page nest; do
		write_policy off
		start_daemon
		boot_old g 1
		make_nice g
		must in_guest g $obstacle
		change_policy required
		await_event 'event=held .*reason="..*"'
		expect "status, after $obstacle" "3 held" "$(status_of louver vm status g --json) $(field state </tmp/said)"
		eventually "the metrics show it" has_metric 'louver_vm_held{' 1
		ran=$(traced exits guest-kernel guest-user)
		sleep 1
		expect "exits while it is held" "$ran" "$(traced exits guest-kernel guest-user)"
		change_policy off
		expect_exposed g exposure
		stop_guest g
		stop_daemon
	done
}

rules_and_their_vms() {
	start_test_kernel g old 1 -name guest=ERP-legacy -smbios type=1,uuid=$UUID
	await_guest g
	make_nice g
	expect "the UUID from -smbios" $UUID "$(status_field ERP-legacy uuid)"

	for slip in "web, db" $UUID; do
		write_policy off "$(rule name "$slip")"
		expect_refusal 1 "policy.toml, line [45]" louver daemon --check
	done
	write_policy off "$(rule name erp-legacy)" "$(rule name 'ERP-*')"
	must louver daemon --check
	expect_said 'ERP-legacy.*required.*name=ERP-\*'
	expect_said 'name=erp-legacy.*differs only in case from ERP-legacy'

	start_daemon
	eventually "the journal has the rule that matches nothing" logged 'event=rule_unmatched .*erp-legacy'
	await_event 'event=protected vm="ERP-legacy".*policy="required"'
	eventually "the metrics count that rule" has_metric louver_policy_unmatched_rules 1
	expect "the guest's own check" "$ABSENT" "$(in_guest g exposure)"
	expect "HEAD" "HTTP/1.1 200 OK" "$(printf 'HEAD /metrics HTTP/1.1\r\n\r\n' | nc 127.0.0.1 9775 | sed -n '1s/\r//p')"
	kill_daemon

	echo "A trial of another policy leaves the real daemon's last good one alone:"
	printf 'version = 1\n[default]\nprotection = "off"\n' >/tmp/trial.toml
	daemon_options=--policy=/tmp/trial.toml start_daemon
	await_event 'event=unprotected '
	kill_daemon
	echo oops >>$POLICY
	start_daemon
	await_event 'event=protected .*policy="required"'
	stop_guest g
	stop_daemon
}

run_cases a_process_spends_the_budget a_required_guest_that_cannot_be_isolated rules_and_their_vms
