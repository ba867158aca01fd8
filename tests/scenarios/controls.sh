# shellcheck shell=dash disable=SC2034
# Takes each defence out in turn, and shows that the check for it then fails.

modprobe -r kvm_intel
unxz -c /in/controls/kvm-intel.ko.xz >/tmp/kvm-intel.ko
modprobe kvm
insmod /tmp/kvm-intel.ko

without() {
	echo "$1" >/sys/module/kvm_intel/parameters/without
	echo "without $1:"
}

# protect_old_without DEFENCE [MODE]
protect_old_without() {
	without "$1"
	boot_old g 1
	checksum=$(in_guest g checksum)
	must louver vm protect g --mode "${2:-gates}"
}

guest_patience=20

protect_old_without hiding trap
expect_exposed g exposure
stop_guest g

protect_old_without tracking
expect "a top-level entry added later" 0x5 "$(in_guest g hotplug)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
stop_guest g

protect_old_without revoking
expect "a freed module page, run by a process after VMFUNC" 0x5 "$(in_guest g reuse-module)"
expect "the same for a page whose executable alias remains" 0x5 "$(in_guest g reuse-alias)"
stop_guest g

protect_old_without execute-only
[ "$(in_guest g checksum)" != "$checksum" ] || fail "the guest did not notice a readable patch"
pass "the guest's checksum changes"
stop_guest g

protect_old_without unwinding
said=$(in_guest g nmis-on && sleep 0.3 && in_guest g nmis-off) || true
case $said in
*"outside the text"* | *"wrong"* | *"unexpected"* | *"page fault"*) pass "the guest says: $(echo "$said" | tail -n 1)" ;;
*) fail "the guest did not notice an event in a gate: $said" ;;
esac
stop_guest g

without copying
start_test_kernel g windows-shaped 1
await_guest g
must louver vm protect g
expect "the guest's own check" "$PRESENT" "$(in_guest g exposure)"
expect "audit's status" 1 "$(status_of louver vm audit g)"
stop_guest g

without no-execute
guest_patience=120
boot_linux g 6.1 1
must louver vm protect g --mode gates
expect "VMFUNC with gates" "refused=520 accepted=2 in-kernel-view=1" "$(in_guest g "probe vmfunc")"

mark_log g
must in_guest g "echo '<4>planted' >/dev/kmsg"
[ "$(guest_warnings g)" != none ] || fail "a warning in the guest's log went unseen"
pass "a planted warning is seen"
