# shellcheck shell=dash disable=SC2154,SC2034
# Has `protect --dry-run` foretell the cost of each of $workloads, and then measures it under each of $systems.
# One guest and one server go through them all, since where their pages lie changes a loss by more than a forecast may err.
# It takes the settings of compare.sh.

# shellcheck source=bench/host/rounds.sh
. "$inputs/host/rounds.sh"

# A dry run sleeps once all its counters are open.
is_counting() {
	stat -c %N "/proc/$1/fd/"* 2>/dev/null | grep -q perf_event && grep -q nanosleep "/proc/$1/wchan"
}

# The dry run watches one more round, and the idle guest around that.
foretell() {
	local watcher report="$guest_files/forecast"
	louver vm protect g1 --dry-run --json --sample $((3 * scale)) >"$report" &
	watcher=$!
	until is_counting $watcher; do
		kill -0 $watcher || fail "the dry run has failed"
		sleep 0.01
	done
	run_once "$1" >/dev/null
	kill -0 $watcher || fail "the round has outlasted the dry run"
	wait $watcher
	record forecast "\"workload\": \"$1\", \"round_trips\": $(pick round_trips <"$report"), \
\"cycles\": [$(pick cycles <"$report" | paste -sd ,)], \"losses\": [$(pick loss <"$report" | paste -sd ,)]"
}

system=plain
boot_guests
for workload in $workloads; do
	on_all "start ${workload%%-*}"
	system=plain
	measure "$workload"
	foretell "$workload"
	for system in $systems; do
		protect_as g1
		must g1 "/bench/meter touch"
		measure "$workload"
		louver vm unprotect g1 >/dev/null
	done
	must g1 "/bench/meter touch"
	on_all "stop ${workload%%-*}"
done
stop_guest g1
rm "$guest_files/data.g1"
