# shellcheck shell=dash
# Runs the daemon, and reads its journal and its metrics.

POLICY=/etc/louver/policy.toml
self_tests_own=0

# write_policy LEVEL [LINE]...: the lines follow the default's level.
write_policy() {
	local level=$1
	shift
	mkdir -p /etc/louver
	printf '%s\n' "version = 1" "[default]" "protection = \"$level\"" "$@" >$POLICY
}

# logged PATTERN: since the journal was last emptied.
logged() {
	grep -qE "$1" /tmp/journal
}

# await_event PATTERN: also empties the journal, into /tmp/daemon.console.
await_event() {
	for _ in $(seq 600); do
		if logged "$1"; then
			pass "$(grep -E "$1" /tmp/journal | tail -n 1)"
			cp /tmp/journal /tmp/events
			cat /tmp/events >>/tmp/daemon.console
			: >/tmp/journal
			return
		fi
		sleep 0.1
	done
	fail "the journal has no '$1': $(cat /tmp/journal)"
}

# pass_self_test: unless the loaded modules have. Its own guests run unprotected at first, which is not to count.
pass_self_test() {
	local before
	! louver check | grep -q "^self-test  passed" || return 0
	before=$(bare_instructions)
	must louver vm self-test
	self_tests_own=$((self_tests_own + $(bare_instructions) - before))
}

# start_daemon: with $daemon_options, if there are any.
start_daemon() {
	[ -n "${is_untested-}" ] || pass_self_test
	: >/tmp/journal
	ln -sf journal /tmp/journal.console
	# Busy vCPUs would starve it of a lone processor.
	sh -c "renice -n -15 -p \$\$ && exec louver daemon ${daemon_options-}" 2>>/tmp/journal &
	daemon=$!
	eventually "the daemon has started" logged event=started
}

kill_daemon() {
	kill -9 "$daemon" 2>/dev/null || true
	wait "$daemon" 2>/dev/null || true
}

# stop_daemon: and leaves nothing of it, but the self-test's verdict.
stop_daemon() {
	kill_daemon
	rm -rf /var/lib/louver/*.toml /var/lib/louver/stood-down /run/louver
	echo N | tee /sys/module/kvm_intel/parameters/untested >/sys/module/kvm_intel/parameters/arm
}

# change_policy LEVEL [LINE]...
change_policy() {
	write_policy "$@"
	kill -HUP "$daemon"
}

metrics() {
	busybox wget -qO- http://127.0.0.1:9775/metrics
}

# has_metric START VALUE [LABEL]
has_metric() {
	[ "$(metrics | grep -F "$1" | grep -F "${3-}" | sed -n '/^#/d; s/.* //p')" = "$2" ]
}

bare_instructions() {
	local all
	all=$(traced bare-instructions guest-user) || fail "the tracer does not count"
	echo $((all - self_tests_own))
}
