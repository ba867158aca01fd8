# shellcheck shell=dash disable=SC2034
# A call gate that a 32-bit kernel makes while it has gates works, even if APICv interrupts the call.

# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

protect_without() {
	without "$1"
	start_test_kernel g hostile-pae 1 -no-reboot -no-shutdown
	await_guest g
	must louver vm protect g --mode gates
}

has_triple_faulted() {
	ask_monitor g "info status" | grep -q "paused (shutdown)"
}

# expect_wrong COMMAND: the guest says where it has faulted, or has no stack left to say it with. A first call may
# exit for a page that is new, which mends it.
expect_wrong() {
	for _ in 1 2 3; do
		guest_patience=20 in_guest g "$1" >/tmp/said 2>&1 || true
		grep -qx 0x1111 /tmp/said || break
	done
	grep -Eqx '0x[0-9a-f]+' /tmp/said || has_triple_faulted || fail "$1 has gone another way: $(cat /tmp/said)"
	expect "right results of $1" 0 "$(grep -cx 0x1111 /tmp/said)"
	stop_guest g
}

expect "APICv" Y "$(cat /sys/module/kvm_intel/parameters/enable_apicv)"
protect_without nothing
expect "the result of a call" 0x1111 "$(answer g gate)"
for _ in 1 2 3; do
	expect "the result of one that is interrupted" 0x1111 "$(answer g interrupted-gate)"
done
expect_range "gates that have found two frames" 1 3 "$(status_field g vmfunc)"
expect "mode" gates "$(status_field g mode)"
expect "its own check" 0x4 "$(answer g exposure)"
stop_guest g

protect_without frame-checks
expect "the result of a call" 0x1111 "$(answer g gate)"
expect_wrong interrupted-gate

protect_without far-calls
expect_wrong gate
