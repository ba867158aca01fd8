# shellcheck shell=dash disable=SC2154,SC2034
# The dry run foretells the cost, with Louver's modules and from outside on stock KVM. It needs `lab/run --counters`.

dry_run() {
	status_of louver vm protect "$1" --dry-run --sample 1 --json
}

# The test kernel's workers make 81 round trips in a round. Its shell and its timer add a few.
expect_counted_round_trips() {
	local rounds
	rounds=$(($(answer g rounds)))
	expect "the dry run's status" "$1" "$(dry_run g)"
	cp /tmp/said /tmp/forecast
	expect_range "round trips, of at most 200 in each of the slowest worker's rounds" 1000 \
		$((200 * ($(answer g rounds) - rounds))) "$(field round_trips </tmp/forecast)"
}

guest_patience=20
boot_old g 1
expect_counted_round_trips 0
expect "the basis, before any self-test" published "$(field basis </tmp/forecast)"
expect "state after it" "unprotected 0" "$(status_field g state) $(status_field g total)"
ask_monitor g stop >/dev/null
expect "the dry run's status" 0 "$(dry_run g)"
expect_said "the cost, since no process"
must louver vm self-test
monitor g cont
must louver vm protect g --dry-run --sample 1
expect_said "would lose about [0-9]+% with gates, and about [0-9]+% in trap mode, modelled from this host's self-test"
stop_guest g

# busy_milliseconds WHETHER-POLLING-IS-INCLUDED
busy_milliseconds() {
	expect "the dry run's status" 0 "$(dry_run g)" >&2
	expect "whether it counts polling" "$1" "$(field includes_polling </tmp/said)" >&2
	field busy_seconds </tmp/said | awk '{ print int(1000 * $1) }'
}

echo "A guest that mostly idles, while KVM polls:"
for setting in ns ns_grow_start; do
	echo 100000000 >/sys/module/kvm/parameters/halt_poll_$setting
done
guest_patience=300 boot_linux g 6.1 1
must in_guest g "mkfifo /tmp/silent && { while :; do read -t 0.05 <>/tmp/silent; done & }"
busy_milliseconds false >/tmp/busy
expect_range "milliseconds of work in a second" 1 400 "$(cat /tmp/busy)"
must umount /sys/kernel/debug
busy_milliseconds true >/tmp/busy
expect_range "the same without debugfs" 600 2000 "$(cat /tmp/busy)"
must mount -t debugfs none /sys/kernel/debug
stop_guest g

echo "On stock KVM:"
eventually "the modules are free" grep -qx 0 /sys/module/kvm_intel/refcnt
use_modules /in/stock
boot_old g 1
expect_counted_round_trips 3
expect "its outlook" likely "$(field qualifies </tmp/forecast)"
expect "the dry run's status" 3 "$(status_of louver vm protect g --dry-run --sample 1)"
expect_said "the stock ones"
expect_said "would probably qualify: it runs a 64-bit kernel"
expect_said "unknown +whether it runs its own KPTI"
ask_monitor g stop >/dev/null
expect "the dry run's status" 3 "$(dry_run g)"
expect "the outlook of a paused guest" unknown "$(field qualifies </tmp/said)"
stop_guest g

# Its firmware finds nothing to boot, and waits.
start_qemu g 1
await_vm g
expect "the dry run's status" 3 "$(dry_run g)"
expect "the outlook of a guest in the lower half" unlikely "$(field qualifies </tmp/said)"
