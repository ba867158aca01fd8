# shellcheck shell=dash disable=SC2034
# A VM that is not protected behaves and costs as on stock KVM, beside one that is, and after it was.

# For a second after a VM's start, KVM's own jump labels add to each exit.
exit_cost() {
	ask_monitor "$1" stop >/dev/null
	sleep 1.5
	monitor "$1" cont
	echo $(($(in_guest "$1" exit-cost)))
}

# Each is about one tick of the guest's timer, or one look at its serial port.
exits_in_a_while() {
	local before
	before=$(traced exits guest-kernel guest-user)
	sleep 1
	echo $(($(traced exits guest-kernel guest-user) - before))
}

guest_patience=20
# Linux 7's scheduler may add 1,200 interrupts a second for its own ends, as its run queue happens to stand.
echo NO_HRTICK >/sys/kernel/debug/sched/features
use_modules /in/stock
[ ! -e /dev/louver ] || fail "these are not the stock modules"
boot_old g 1
stock_cost=$(exit_cost g) stock_exits=$(exits_in_a_while) checksum=$(in_guest g checksum)
stop_guest g
most=$((stock_cost * 101 / 100))

rmmod kvm_intel kvm
modprobe kvm_intel
boot_old neighbour 1
must louver vm protect neighbour
ask_monitor neighbour stop >/dev/null
boot_old g 1
expect_range "instructions for an exit, against $stock_cost on stock KVM" 1 $most "$(exit_cost g)"
expect_range "exits, against $stock_exits" $((stock_exits * 90 / 100)) $((stock_exits * 110 / 100)) "$(exits_in_a_while)"
expect "its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
must louver vm protect g
expect_workers g
must louver vm unprotect g
expect_range "instructions for an exit, after it was protected" 1 $most "$(exit_cost g)"
expect_range "exits" $((stock_exits * 90 / 100)) $((stock_exits * 110 / 100)) "$(exits_in_a_while)"
stop_guest g
stop_guest neighbour

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh
without detaching
boot_old g 1
must louver vm protect g
must louver vm unprotect g
expect_range "instructions for an exit, after it was protected" $((most + 1)) 10000 "$(exit_cost g)"
