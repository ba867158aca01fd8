# shellcheck shell=dash disable=SC2154,SC2034
# Runs $workloads on each of $systems in turn, each in a guest of its own that goes through the
# same steps. Also takes $part, $kernel, $pcid, $vms, $memory, $rounds and $scale,
# perhaps $programs, another disk of those, and in the lab $modules, a directory of others to load.

# shellcheck source=bench/host/rounds.sh
. "$inputs/host/rounds.sh"

[ -z "${modules-}" ] || use_modules "$modules"

for system in $systems; do
	boot_guests
	# What trap mode adds is the host's work, which the probe leaves out.
	if $in_lab && [ "$vms" = 1 ] && [ "$system" != trap ]; then
		costs=$(ask g1 "probe instructions")
		record crossings "$(setting), $(echo "$costs" | sed 's/ /, /g; s/\([a-z_]*\)=/"\1": /g')"
	fi
	family=
	for workload in $workloads; do
		if [ "${workload%%-*}" != "$family" ]; then
			[ -z "$family" ] || on_all "stop $family"
			family=${workload%%-*}
			on_all "start $family"
		fi
		measure "$workload"
	done
	for guest in $guests; do
		stop_guest "$guest"
		rm "$guest_files/data.$guest"
	done
done
