# shellcheck shell=dash disable=SC2034
# Ten protected VMs, some with gates and some without, beside two that are not protected.

PROTECTED=$(seq 10) PLAIN="11 12"

# Each is paused once it has booted, or the later ones would take long.
for n in $PROTECTED $PLAIN; do
	start_test_kernel "g$n" old 1 -m 64
	await_guest "g$n"
	monitor "g$n" stop
done
for n in $PROTECTED; do
	must louver vm protect "g$n" --mode "$([ "$n" -le 8 ] && echo gates || echo trap)"
done
renice -n -15 -p $$
for n in $PROTECTED $PLAIN; do
	monitor "g$n" cont
done

expect "states" "10 protected 2 unprotected" \
	"$(louver vm list --json | pick state | sort | uniq -c | xargs)"
for n in $PROTECTED; do
	expect_isolated "g$n" exposure
	expect_workers "g$n"
done
for n in $PLAIN; do
	expect "the own check of one that is not protected" "$PRESENT" "$(in_guest "g$n" exposure)"
	expect "its exits of ours" 0 "$(status_field "g$n" total)"
	expect_workers "g$n"
done

stop_guest g1
must louver vm unprotect g2
expect "one that was unprotected" "$PRESENT" "$(in_guest g2 exposure)"
expect_isolated g3 exposure
