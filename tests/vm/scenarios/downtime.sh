# shellcheck shell=dash disable=SC2154,SC2034
# What protection adds to a migration's downtime, for an idle guest.

# shellcheck source=tests/vm/scenarios/parts/moving.sh
. /in/scenarios/parts/moving.sh

# Otherwise the pages that QEMU leaves for last would drown all else.
downtime_limit=1

# From `cont` to the guest's first instruction.
count_resumption() {
	local before ran
	ran=$(traced instructions guest-kernel)
	# QEMU then loads the registers again, as it did on arrival.
	ask_monitor g "info registers" >/dev/null
	before=$(traced instructions-until-guest host-kernel host-user)
	set_watching on
	monitor g cont
	sleep 0.2
	set_watching off
	[ "$(traced instructions guest-kernel)" -gt "$ran" ] || fail "the guest has not run within the count"
	echo $(($(traced instructions-until-guest host-kernel host-user) - before))
}

host_instructions() {
	traced instructions host-kernel host-user
}

# The daemon has no part in the downtime, but its rounds would be counted.
signal_daemon() {
	kill "-$1" "$daemon"
}

# From the stopped guest to its arrival. QEMU's own figure holds the wait for the other emulator too.
count_departure() {
	local before
	on "$here" signal_daemon STOP
	before=$(on "$here" host_instructions)
	on "$here" monitor g "migrate_continue pre-switchover"
	on "$there" eventually "it has arrived" has_arrived >&2
	echo $(($(on "$here" host_instructions) - before))
	on "$here" signal_daemon CONT
}

# downtime stock|ours: sets $least, from the least at each end.
downtime() {
	local round source destination sources='' destinations=''
	for round in 0 1 2 3 4; do
		on "$there" load_kvm "$1"
		# So the guest arrives as the module alone has armed it, and gets its gates later.
		on "$there" signal_daemon STOP
		on "$there" listen off -S
		on "$here" monitor g "migrate_set_capability pause-before-switchover on"
		on "$here" send "$there" off
		on "$here" eventually "it has stopped" migration_is pre-switchover
		source=$(count_departure)
		on "$here" stop_guest g
		swap_hosts
		destination=$(on "$here" count_resumption)
		echo "with $1 modules: $source at the source, $destination at the destination"
		expect_range "the lesser count" 1000000 1000000000 "$(least_of "$source $destination")"
		[ "$1" = stock ] || expect "its check, with no daemon" "$ABSENT" "$(on "$here" in_guest g "probe exposure")"
		on "$here" signal_daemon CONT
		[ "$1" = stock ] || on "$here" expect_protected
		# The first may have come from the other kind of host.
		[ $round = 0 ] || sources="$sources $source" destinations="$destinations $destination"
	done
	least=$(($(least_of "$sources") + $(least_of "$destinations")))
}

least_of() {
	echo "$1" | xargs -n1 | sort -n | head -n 1
}

write_policy required "exit_budget = 0"
start_daemon
join_hosts
load_kvm stock
boot_linux g 6.1 1 -m 128

downtime stock
stock=$least
downtime ours
expect_range "instructions that protection adds to $stock" -3000000 2999999 $((least - stock))
