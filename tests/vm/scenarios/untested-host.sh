# shellcheck shell=dash disable=SC2154,SC2034
# The daemon protects nothing until the host has passed its self-test, and no required guest runs meanwhile.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

RESULT=louver_host_self_test_info
UNTESTED=/sys/module/kvm_intel/parameters/untested
is_untested=yes guest_patience=20

# prepare NAME: libvirt's hook, for a domain of that name.
prepare() {
	echo "<domain type='kvm'><name>$1</name><uuid>0123abcd-0000-4000-8000-00000000beef</uuid></domain>" |
		louver libvirt-hook prepare
}

# A test kernel always has work, so one that causes no exit is not running.
expect_still() {
	local before
	before=$(kvm_exits "$1")
	sleep 0.3
	expect "exits of $1 meanwhile" "$before" "$(kvm_exits "$1")"
}

# The self-test waits for this lock, which `let_test_run` releases.
keep_test_waiting() {
	mkdir -p /run/louver
	flock /run/louver/self-test.lock sh -c 'touch /tmp/waits; while [ -e /tmp/waits ]; do sleep 0.1; done' &
	eventually "the self-test must wait" test -e /tmp/waits
}

let_test_run() {
	rm /tmp/waits
}

start_held() {
	start_test_kernel "$1" old 1
	eventually "$1 has its vCPU" sh -c "louver vm list 2>/dev/null | grep -q $1"
	expect "QEMU" "VM status: running" "$(ask_monitor "$1" "info status" | grep "^VM status")"
	expect "its state" held "$(status_field "$1" state)"
	expect "its exits" 0 "$(kvm_exits "$1")"
}

runs() {
	dmesg | grep -c 'louver: kvm-.*: protection is on'
}

write_policy preferred "[[vm]]" "name = 'needy*'" "protection = 'required'"
for name in needy easy; do
	boot_old $name 1
	make_nice $name
done

echo "Until the test has run:"
keep_test_waiting
start_daemon
eventually "the required guest is held" logged 'event=held vm="needy" .*yet to pass its self-test'
eventually "the preferred one runs on" logged 'event=unprotected vm="easy" .*yet to pass its self-test'
expect_still needy
expect "the guest's own check" "$PRESENT" "$(in_guest easy exposure)"
boot_old late 1
eventually "a new preferred one loses its arming" logged 'event=unprotected vm="late" .*yet to pass its self-test'
stop_guest late
must has_metric $RESULT 1 'result="not_run"'
must has_metric louver_host_ready 0

echo "Once it has passed, under a daemon that did not hold the guest itself:"
kill_daemon
start_daemon
let_test_run
for name in needy easy; do
	eventually "$name has gates" logged "event=protected vm=\"$name\" .*mode=\"gates\""
	expect_isolated $name exposure
done
must logged event=self_test_passed
expect "events of the self-test's own guests" 0 "$(grep -c 'vm=""' /tmp/journal)"
must has_metric $RESULT 1 'result="passed"'
must has_metric louver_host_ready 1
before=$(runs)
kill_daemon
start_daemon
await_event event=self_test_passed
expect "guests that a new daemon has tried" "$before" "$(runs)"

echo "A host that fails:"
set_tracer counting
without execute-only
expect "the self-test's status" 3 "$(status_of louver vm self-test)"
without nothing
eventually "the journal says why" logged 'event=self_test_failed .*its own code changed'
eventually "the required guest is held" logged 'event=held vm="needy" .*failed its self-test'
eventually "the preferred one is unprotected" logged 'event=unprotected vm="easy" .*failed its self-test'
expect_still needy
must has_metric $RESULT 1 'own code changed (own-code, gates)",result="failed"'
must has_metric louver_host_ready 0
expect "check's status" 3 "$(status_of louver check)"
expect_said "unavailable: this host has failed its self-test: the kernel has found its own code changed"
expect_refusal 3 "failed its self-test" louver vm protect easy
expect_refusal 3 "is required, and this host has failed its self-test" prepare needy-too
must prepare easy-too
stop_guest easy

echo "The module holds a new guest before the daemon has seen it:"
kill -STOP "$daemon"
expect "the parameter" Y "$(cat $UNTESTED)"
echo N >$UNTESTED
boot_old needy-control 1
pass "control: without the parameter, one boots"
stop_guest needy-control
echo Y >$UNTESTED
start_held needy-too
monitor needy-too system_reset
expect_still needy-too
kill -CONT "$daemon"
eventually "the daemon leaves it held" logged 'event=held vm="needy-too" .*failed its self-test'
expect "its exits" 0 "$(kvm_exits needy-too)"

echo "It passes again:"
: >/tmp/journal
must louver vm self-test
eventually "the guest goes on" logged 'event=protected vm="needy"'
expect_workers needy
must await_guest needy-too
expect_isolated needy-too exposure
stop_guest needy-too

echo "With no daemon, a guest that was protected before a failure is not said to be:"
kill_daemon
without execute-only
expect "the self-test's status" 3 "$(status_of louver vm self-test)"
without nothing
expect "its state" exposed "$(status_field needy state)"
expect "audit's status" 1 "$(status_of louver vm audit needy)"
must louver vm unprotect needy
stop_guest needy

echo "And a new one waits until the host passes:"
start_held alone
must louver vm self-test
must await_guest alone
expect_isolated alone exposure
stop_guest alone

echo "libvirt's hook runs the test, unless the host has gone down twice in it:"
verdict=$(echo /var/lib/louver/self-test/*.json)
rm "$verdict"
echo one-boot >"${verdict%.json}.begun"
must prepare needy
expect "the verdict" true "$(field passed <"$verdict")"
rm "$verdict"
printf '%s\n' one-boot another >"${verdict%.json}.begun"
expect_refusal 3 "the host has gone down each time" prepare needy

echo "A test that cannot run is no verdict:"
rm "$verdict"
mount --bind /dev/null /dev/kvm
expect_refusal 1 "the self-test could not run" louver vm self-test
must louver check
expect_said "^warning .*could not run"
expect_said "^self-test  not run"
umount /dev/kvm

echo "A full disk:"
mount -t tmpfs -o ro full /var/lib/louver
must louver vm self-test
must louver check
expect_said "^self-test  passed"
