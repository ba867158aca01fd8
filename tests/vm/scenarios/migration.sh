# shellcheck shell=dash disable=SC2154,SC2034
# A busy guest moves between two hosts: into protection, within it and out of it. Takes $moves.

# shellcheck source=tests/vm/scenarios/parts/moving.sh
. /in/scenarios/parts/moving.sh

expect_well() {
	if [ -e /dev/louver ]; then
		expect_protected
	else
		expect "the guest's own check" "$PRESENT" "$(in_guest g "probe exposure")"
		expect_range "user instructions outside any view" $((bare + 1)) 1000000000000 "$(bare_instructions)"
	fi
	expect_progress g
	expect_clean_log g
}

# move stock|ours on|off
move() {
	on "$there" load_kvm "$1"
	on "$there" listen "$2"
	on "$here" send "$there" "$2"
	on "$here" await_departure
	[ "$2" = off ] ||
		expect_range "pages that it asked for" 1 1000000 "$(on "$here" migration_field "postcopy request count")"
	on "$here" stop_guest g
	swap_hosts
	on "$here" eventually "it has arrived" has_arrived
	on "$here" expect_well
}

# interrupt HOST COMMAND...: a migration that is too slow to end first.
interrupt() {
	on "$there" listen off
	on "$here" send "$there" off 1M
	on "$here" eventually "it is under way" migration_is active
	on "$@"
	on "$here" eventually "it is over" migration_is "failed|cancelled"
	on "$there" kill_guest
	on "$here" expect_well
}

kill_guest() {
	kill -9 "$(cat /tmp/g.pid)" 2>/dev/null || true
}

write_policy required "exit_budget = 0"
start_daemon
join_hosts

load_kvm stock
boot_linux g 6.1 1 -m 128
mark_log g
start_load g
for number in $(seq "$moves"); do
	modules=ours postcopy=off
	[ $((number % 3)) != 0 ] || modules=stock
	[ $((number % 4)) -lt 2 ] || postcopy=on
	echo "Move $number, to $modules modules on host $there, with post-copy $postcopy:"
	move $modules $postcopy
done

echo "The daemon dies while the guest moves:"
move ours off
on "$there" load_kvm ours
on "$there" listen off
on "$here" send "$there" off
on "$here" kill_daemon
on "$there" kill_daemon
on "$here" await_departure
on "$here" stop_guest g
swap_hosts
expect "the guest's own check" "$ABSENT" "$(on "$here" in_guest g "probe exposure")"
on a start_daemon
on b start_daemon
on "$here" expect_well

echo "A migration is cancelled, and one loses its destination:"
interrupt "$here" monitor g migrate_cancel
interrupt "$there" kill_guest
