# shellcheck shell=dash disable=SC2154,SC2034
# Arbitrary plans and requests, against a guest that works on. Takes $seed and $steps.

# shellcheck source=tests/vm/scenarios/parts/leaks.sh
. /in/scenarios/parts/leaks.sh

mark_memory
boot_old g "$(nproc)"
checksum=$(in_guest g checksum)
renice -n -15 -p $$
must /in/fuzz-ioctls g "$seed" "$steps"
read -r counts </tmp/said
for count in $counts; do
	expect_range "${count%=*}" $((steps / 50)) "$steps" "${count#*=}"
done
expect "the checksum of its text, IDT and LSTAR" "$checksum" "$(in_guest g checksum)"
expect_isolated g exposure
expect_workers g
stop_guest g
expect_no_leak
