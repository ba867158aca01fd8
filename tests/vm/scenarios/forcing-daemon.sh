# shellcheck shell=dash disable=SC2154,SC2034
# On a host without Meltdown, the daemon gives each guest the bits of its rule, and views only where VERW is needed.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=tests/vm/scenarios/parts/forced.sh
. /in/scenarios/parts/forced.sh
# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

PARAMETERS=/sys/module/kvm_intel/parameters

# has_verdict FLAW VERDICT
has_verdict() {
	metrics | grep -F "louver_vm_flaw_info{flaw=\"$1\"" | grep -qF "verdict=\"$2\""
}

starts_with() {
	[ "$(cat $PARAMETERS/arm $PARAMETERS/force | xargs)" = "$1 $(($2))" ]
}

boot() {
	start_test_kernel g old 1 -m 64
	make_nice g
	await_guest g
}

work() {
	must in_guest g flood-spec-ctrl
}

guest_patience=60
# The lab's Ice Lake is open to MDS too.
only_bits=$($can_virtualise || echo 'mitigate = "ibrs"')

echo "A required guest waits for the self-test:"
boot
write_policy required "$only_bits"
mkdir -p /run/louver
flock /run/louver/self-test.lock sh -c 'touch /tmp/locked; until [ -e /tmp/go ]; do sleep 0.2; done' &
eventually "the self-test cannot begin" test -e /tmp/locked
is_untested=yes start_daemon
await_event event=held
touch /tmp/go
await_event 'event=not_affected.* mode="none"'
expect_forced "once the host has passed" work
stop_guest g

echo "It has the bits from its first instruction, with or without the daemon:"
must starts_with N $default_bits
kill_daemon
expect_forced "from its start" boot
expect_forced "over a reboot" reboot_guest g
start_daemon
eventually "the metrics have its verdict" has_verdict "Spectre v2" partial
must has_metric 'louver_vm_info{' 1 'mode="none"'
must has_metric louver_host_enhanced_ibrs 1
expect "exits for views" 0 "$(exits_for_views g)"

echo "By hand, and by the policy:"
must louver vm unprotect g
expect_said "the daemon will undo this"
await_event 'event=forced.* mitigations="ibrs.*" before=""'
must has_field g mode none
lacked=$($can_virtualise && echo bhb || echo rrsba)
change_policy preferred "mitigate = 'ibrs,ssbd,$lacked'"
await_event "event=unavailable.* mitigations=\"$lacked\""
must louver daemon --check
expect_said "it goes without $lacked"
eventually "new VMs start with nothing" starts_with N 0
eventually "SSB is mitigated" has_verdict SSB mitigated
change_policy off
eventually "Spectre v2 is not covered" has_verdict "Spectre v2" not_covered
expect_unforced "under off" work
stop_guest g

echo "By default:"
change_policy preferred
boot
eventually "the metrics have its verdict" has_verdict "Spectre v2" partial
if $can_virtualise; then
	must has_verdict BHI mitigated
	must has_field g total 0
else
	eventually "it has gates" has_field g mode gates
	eventually "MDS is mitigated" has_verdict MDS mitigated
	must has_verdict BHI not_covered
fi
expect_forced "by then" work

echo "A guest that runs VMs is not held for want of views:"
change_policy required "$only_bits"
eventually "it has no views" has_field g mode none
must in_guest g nest
# Sapphire Rapids needs no VERW, so there the default rule wants no views either.
if ! $can_virtualise; then
	change_policy required
	eventually "the daemon has been round since" has_metric 'louver_vm_standby{' 1
fi
expect "its state and mode" "not_affected none" "$(status_field g state) $(status_field g mode)"
expect_forced "in that guest" work

change_policy required "$only_bits"
eventually "new VMs start with the bits" starts_with N $default_bits
eventually "it has no views" has_field g mode none
must louver vm stand-down
must starts_with N 0
expect_unforced "after a stand-down" work
stop_guest g
stop_daemon

echo "libvirt's hook, with no daemon:"
write_policy required 'mitigate = "ibrs,ssbd"'
must louver libvirt-hook prepare <<END
<domain type='kvm'><name>g</name><uuid>0123abcd-0000-4000-8000-00000000beef</uuid></domain>
END
must starts_with N 0x5
watch_spec_ctrl 0x5
expect_forced "from the guest's start" boot

echo "After a failed self-test:"
start_daemon
await_event 'event=not_affected.* mode="none"'
without forcing
expect "the self-test's status" 3 "$(status_of louver vm self-test)"
await_event 'event=held.*failed its self-test'
without nothing
must louver vm self-test
await_event 'event=not_affected.* mode="none"'
expect_forced "once the host has passed again" work
