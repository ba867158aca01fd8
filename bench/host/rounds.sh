# shellcheck shell=dash disable=SC2154,SC2034
# Boots guests as $system says, and records rounds of a workload in them. compare.sh has the settings.

guests=$(seq "$vms" | sed s/^/g/)

protect_as() {
	case $system in
	plain | kpti) ;;
	louver) protect "$1" --mode gates --mitigate none ;;
	trap) protect "$1" --mode trap --mitigate none ;;
	verw | bhb | fence) protect "$1" --mode gates --mitigate "$system" ;;
	*) protect "$1" --mode gates --mitigate none --tracking "$system" ;;
	esac
}

# The baselines must be what they are called.
check_guest() {
	local has_kpti=false
	[ "$system" != kpti ] || has_kpti=true
	# shellcheck disable=SC2016 # the guest expands it
	[ "$(ask "$1" 'for flag in pti pcid; do grep -qw $flag /proc/cpuinfo && echo true || echo false; done | xargs')" = \
		"$has_kpti $pcid" ] || fail "the guest's KPTI or PCID is not as asked"
}

boot_guests() {
	local guest
	guest_options="$NO_OTHER_MITIGATIONS pti=off"
	[ "$system" != kpti ] || guest_options="$NO_OTHER_MITIGATIONS pti=on"
	$pcid || guest_options="$guest_options nopcid"
	for guest in $guests; do
		truncate -s 4G "$guest_files/data.$guest"
		start_bench_guest "$guest" "$kernel" -m "$memory" \
			-drive "file=$inputs/disks/${programs:-programs}.img,format=raw,if=virtio,readonly=on" \
			-drive "file=$guest_files/data.$guest,format=raw,if=virtio,discard=unmap"
		await_bench_guest "$guest"
		check_guest "$guest"
		must "$guest" /bench/setup
		protect_as "$guest"
		must "$guest" "/bench/meter touch"
	done
}

# on_all WORDS: of `workload`.
on_all() {
	local guest
	for guest in $guests; do
		must "$guest" "chroot /programs /bench/workload $1"
	done
}

all_our_exits() {
	local guest sum=0
	for guest in $guests; do
		sum=$((sum + $(our_exits "$guest")))
	done
	echo $sum
}

# Several guests are measured together, from the host.
run_once() {
	local command="chroot /programs /bench/workload run $1 $scale"
	if [ "$vms" = 1 ]; then
		ask g1 "$command"
	else
		# shellcheck disable=SC2086 # one word for each guest
		guest_files=$guest_files "$inputs/disks/meter" run "$vms" \
			"$shell" "$inputs/host/together.sh" "$library" "$command" $guests
	fi
}

watch() {
	! $in_lab || set_watching "$1"
}

setting() {
	echo "\"kernel\": \"$kernel\", \"pcid\": $pcid, \"system\": \"$system\""
}

# The first run warms the guest up. The tracer's TLB is warm again within microseconds.
measure() {
	local before result
	run_once "$1" >/dev/null
	for _ in $(seq "$rounds"); do
		before=$(all_our_exits)
		watch on
		result=$(run_once "$1")
		watch off
		record round "$(setting), \"part\": \"$part\", \"vms\": $vms, \"workload\": \"$1\", \"our_exits\": $(($(all_our_exits) - before)), $result"
	done
}

# A vCPU that polls while it waits would be counted as working.
! $in_lab || echo 0 >/sys/module/kvm/parameters/halt_poll_ns
