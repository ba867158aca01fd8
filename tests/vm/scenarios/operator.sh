# shellcheck shell=dash disable=SC2154,SC2034
# What an operator is told, for one VM and for many, and the way back to stock behaviour.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh

guest_patience=20

boot_two() {
	for name in a b; do
		boot_old $name 1
		make_nice $name
	done
}

an_armed_guest() {
	start_test_kernel g old 1 -S
	await_vm g
	must louver vm protect g
	expect "audit's status" 0 "$(status_of louver vm audit g)"
	must louver vm list
	expect_said "armed .* g$"
	stop_guest g
}

several_vms() {
	boot_two
	must louver vm protect a b --dry-run --json
	expect "the dry runs" "gates gates" "$(fields mode </tmp/said)"
	expect_refusal 1 "no running VM" louver vm protect a nobody
	expect "state, after a name that fits no VM" unprotected "$(status_field a state)"
	must louver vm protect a
	expect "audits, with one exposed" "1 true false" "$(status_of louver vm audit --all --json) $(fields isolated </tmp/said)"
	must louver vm protect --all --json
	expect "states" "protected protected" "$(fields state </tmp/said)"
	expect_isolated b exposure
	must louver vm unprotect a b
	expect_exposed a exposure
	expect_exposed b exposure
	stop_guest a
	stop_guest b
}

evidence() {
	hostname lab-host
	write_policy required
	start_daemon
	boot_old g 1
	make_nice g
	await_event 'event=protected .* mode="gates"'
	must louver vm audit g --json
	expect "its host, mode and policy" "lab-host gates required" \
		"$(for name in host_name mode policy; do field $name </tmp/said; done | xargs)"
	expect_said '"since": "20'
	expect "files with a verdict" "$(ls /sys/devices/system/cpu/vulnerabilities)" \
		"$(pick file </tmp/said | grep -vx null | sort -u)"
	expect_said "0xffff"
	for json in "" --json; do
		must louver vm audit g --for-auditor $json
		expect_said CVE-2017-5754
		expect "addresses in the auditor's form" 0 "$(grep -ciE '0x[0-9a-f]{8}|ffff[0-9a-f]{12}|[0-9]{19}' /tmp/said)"
	done

	must louver vm unprotect g
	expect_said "the daemon will undo this"
	stop_guest g
	stop_daemon
}

the_way_back() {
	write_policy required
	for daemon_is in running dead; do
		start_daemon
		boot_two
		for name in a b; do
			eventually "$name has gates" has_field $name mode gates
		done
		must louver vm list
		expect_said "new VMs start with protection on"
		[ $daemon_is = running ] || kill_daemon

		must louver vm stand-down
		must louver vm list
		expect_said "the host has been stood down"
		expect "new VMs are armed" N "$(cat /sys/module/kvm_intel/parameters/arm)"
		ask_monitor a system_reset >/dev/null
		await_guest a
		boot_old new 1
		make_nice new
		[ $daemon_is = dead ] || eventually "the daemon has seen it" has_metric 'louver_vm_isolated{name="new"' 0
		for name in a b new; do
			expect "$name's own check, with the daemon $daemon_is" "$PRESENT" "$(in_guest $name exposure)"
		done
		if [ $daemon_is = running ]; then
			must has_metric louver_host_stood_down 1
			kill -HUP "$daemon"
			eventually "a reload ends it" has_field new mode gates
			kill_daemon
		fi
		for name in a b new; do
			stop_guest $name
		done
	done
	stop_daemon
}

# released-fields.txt has a command on each line, and then the fields that its JSON had at the first release,
# each after its depth.
released_interfaces() {
	boot_old g 1
	make_nice g
	while IFS=: read -r command names; do
		# shellcheck disable=SC2086 # the words are arguments
		must louver $command --json
		for name in $names; do
			grep -qE "^ {$((2 * ${name%%.*}))}\"${name#*.}\":" /tmp/said || fail "'$command' has lost ${name#*.}"
		done
		pass "the fields of '$command'"
		must in_guest g rounds
	done </in/scenarios/parts/released-fields.txt
	stop_guest g

	must louver daemon --check --policy /in/scenarios/parts/released-policy.toml
}

run_cases released_interfaces an_armed_guest several_vms evidence the_way_back
