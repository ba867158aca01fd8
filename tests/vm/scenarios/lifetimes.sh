# shellcheck shell=dash disable=SC2154,SC2034
# Protecting again and again, and VMs that come and go, leak nothing. Takes $cycles and $lifetimes.

# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

mode_for() {
	[ $(($1 % 4)) = 0 ] && echo trap || echo gates
}

run_cycles() {
	boot_old g 1
	make_nice g
	for cycle in $(seq "$cycles"); do
		must louver vm protect g --mode "$(mode_for "$cycle")"
		usleep $((cycle % 3 * 1000))
		must louver vm unprotect g
	done
	expect_range "exits of ours in $cycles cycles" "$cycles" 100000000 "$(status_field g total)"
	expect_workers g
	stop_guest g
}

# Each ends in another way: killed while protected, while louver works on it, or unprotected.
run_lifetimes() {
	for life in $(seq "$lifetimes"); do
		boot_old g $((1 + life % 5 / 4))
		must louver vm protect g --mode "$(mode_for "$life")"
		[ "$(in_guest g exposure)" = "$ABSENT" ] || fail "life $life is exposed"
		case $((life % 3)) in
		0) must louver vm unprotect g ;;
		1) louver vm protect g >/dev/null 2>&1 & ;;
		esac
		usleep $((life % 7 * 5000))
		kill -9 "$(cat /tmp/g.pid)"
		wait 2>/dev/null
	done
	pass "$lifetimes lifetimes"
}

mark_memory
in_cgroup counted run_cycles
in_cgroup counted run_lifetimes
expect_no_leak
is_debug_host || expect_range "bytes left in the cgroup" 0 $CGROUP_SLACK "$(bytes_left_in_cgroup)"
