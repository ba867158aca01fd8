# shellcheck shell=dash disable=SC2034
# Wrong requests, awkward moments and a killed louver, on a host that can protect.

UUID=11111111-2222-3333-4444-5555555555aa

as_nobody() {
	# shellcheck disable=SC2086 # the words are arguments
	start-stop-daemon -S -c nobody -n none -a /usr/bin/louver -- $1
}

# Whatever louver last did, its report and the guest must agree.
expect_whole() {
	case "$(status_field g state) $(in_guest g exposure)" in
	"protected $ABSENT") protected=$((protected + 1)) ;;
	"unprotected $PRESENT") unprotected=$((unprotected + 1)) ;;
	*) fail "half-protected: $(louver vm status g)" ;;
	esac
}

# kill_during MICROSECONDS COMMAND...
kill_during() {
	local delay="$1"
	shift
	"$@" >/dev/null &
	usleep "$delay"
	kill -9 $! || true
	wait $! || true
} 2>/dev/null

guest_patience=20
must louver check
expect "gates, by check" true "$(louver check --json | field gates)"
expect "VMs" "[]" "$(louver vm list --json)"
expect_refusal 1 "no running VM" louver vm protect nothing
expect_refusal 1 "no process" louver vm protect 999999
expect_refusal 1 "not a KVM virtual machine" louver vm protect 1
expect "status of wrong usage" 2 "$(status_of louver vm protect g --mode fast)"

start_qemu early 1 -S -uuid $UUID
until louver vm status early 2>&1 | grep -q unprotected; do sleep 0.1; done
expect_refusal 3 "not in 64-bit mode" louver vm protect early
expect_refusal 3 "not in 64-bit mode" louver vm audit early
expect "state by UUID, after the refusal" unprotected "$(status_field "$(echo $UUID | tr a A)" state)"

boot_old g 1
expect "VMs" 2 "$(louver vm list --json | grep -c '"pid"')"
expect "name by pid" g "$(status_field "$(cat /tmp/g.pid)" name)"
for command in "vm protect g" "vm audit g" "vm list" check; do
	expect_refusal 1 "permission denied" as_nobody "$command"
done
start_qemu twin 1 -S -name g
until [ "$(louver vm list | wc -l)" = 4 ]; do sleep 0.1; done
expect_refusal 1 "ambiguous" louver vm protect g
stop_guest twin
stop_guest early
expect_exposed g exposure

must louver vm unprotect g
must louver vm protect g
must louver vm protect g
expect "mode after protecting twice" gates "$(status_field g mode)"
expect_isolated g exposure
must louver vm unprotect g
expect_exposed g exposure

ask_monitor g stop >/dev/null
must louver vm protect g
expect "audit's status, while paused" 0 "$(status_of louver vm audit g)"
monitor g cont
expect_isolated g exposure

monitor g system_reset
must await_guest g
expect "mode after a reset" trap "$(status_field g mode)"
expect_isolated g exposure
must louver vm protect g --mode gates
expect "tracking after protecting again" reference "$(status_field g tracking)"
expect_isolated g exposure

protected=0 unprotected=0
for step in $(seq 0 29); do
	must louver vm unprotect g
	kill_during $((step * step * 500)) louver vm protect g
	expect_whole
	kill_during $((step * 3000)) louver vm audit g
	kill_during $((step * 2000)) louver vm unprotect g
	expect_whole
done
expect_range "kills that left it protected" 1 59 "$protected"
expect_range "kills that left it unprotected" 1 59 "$unprotected"

must louver vm protect g
stop_guest g
must modprobe -r kvm_intel
expect_refusal 1 "no running VM" louver vm status g
expect "check without kvm_intel" 3 "$(status_of louver check)"

modprobe kvm_intel ept=0
boot_old g 1
expect_refusal 3 "without EPT" louver vm protect g
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
