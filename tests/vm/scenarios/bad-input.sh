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
	"protected $ABSENT" | "unprotected $PRESENT") ;;
	*) fail "half-protected: $(louver vm status g)" ;;
	esac
}

# kill_throughout COMMAND BEFORE: kills it ever later, until it gets to finish.
kill_throughout() {
	local delay=0 kills=0 status
	while :; do
		must louver vm "$2" g
		louver vm "$1" g >/dev/null &
		usleep $delay
		status=0
		{ kill -9 $! || true; wait $! || status=$?; } 2>/dev/null
		expect_whole
		[ $status = 137 ] || break
		kills=$((kills + 1)) delay=$((delay + 4000 + delay / 8))
	done
	expect "its status, when left to finish" 0 $status
	expect_range "moments at which $1 was killed" 3 1000 $kills
}

# refuse_old COMMAND PATTERN
refuse_old() {
	boot_old odd 1
	must in_guest odd "$1"
	expect_refusal 3 "$2" louver vm protect odd
	expect "the dry run's status" 3 "$(status_of louver vm protect odd --dry-run --json)"
	field refusal </tmp/said | grep -q "cannot isolate" || fail "the dry run names no refusal"
	expect "state after the refusal" unprotected "$(status_field odd state)"
	[ "$1" = park-low ] || expect "the guest's own check" "$PRESENT" "$(in_guest odd exposure)"
	stop_guest odd
}

guest_patience=20
must louver check
expect "gates, by check" true "$(louver check --json | field gates)"
expect "VMs" "[]" "$(louver vm list --json)"
expect_refusal 1 "no running VM" louver vm protect nothing
expect_refusal 1 "no process" louver vm protect 999999
expect_refusal 1 "not a KVM virtual machine" louver vm protect 1
expect "status of wrong usage" 2 "$(status_of louver vm protect g --mode fast)"
expect "and of an unknown mitigation" 2 "$(status_of louver vm protect g --mitigate verw,mds)"

start_qemu early 1 -S -uuid $UUID
await_vm early
expect_refusal 3 "not booted yet" louver vm protect early --mode gates
expect_refusal 3 "not booted yet" louver vm audit early
expect "state by UUID, after the refusal" unprotected "$(status_field "$(echo $UUID | tr a A)" state)"

boot_old g 1
expect "VMs" 2 "$(louver vm list --json | fields pid | wc -w)"
expect "name by pid" g "$(status_field "$(cat /tmp/g.pid)" name)"
for command in "vm protect g" "vm audit g" "vm list" check; do
	expect_refusal 1 "permission denied" as_nobody "$command"
done
start_qemu twin 1 -S -name g
until [ "$(louver vm list | wc -l)" = 4 ]; do sleep 0.1; done
expect_refusal 1 "ambiguous" louver vm protect g
stop_guest twin
must louver vm protect early
expect "state of a VM without a kernel" armed "$(status_field early state)"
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
expect "mode and tracking after a reset" "gates roots" "$(status_field g mode) $(status_field g tracking)"
expect_isolated g exposure

kill_throughout protect unprotect
kill_throughout unprotect protect
kill_throughout audit protect

must in_guest g low-page
expect "state, once a kernel page lies among user addresses" exposed "$(status_field g state)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
stop_guest g

refuse_old low-page "among user addresses"
refuse_old nest "VMs of its own"
refuse_old park-low "outside the upper half"

must modprobe -r kvm_intel
expect_refusal 1 "no running VM" louver vm status g
expect "check without kvm_intel" 3 "$(status_of louver check)"

modprobe kvm_intel ept=0
boot_old g 1
expect_refusal 3 "without EPT" louver vm protect g
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
