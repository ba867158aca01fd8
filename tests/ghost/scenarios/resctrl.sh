# shellcheck shell=dash
# The tests of the daemon's use of resctrl, on the kernel's own. Bochs offers it cache allocation.

must mount -t resctrl resctrl /sys/fs/resctrl
cd /in/ghost-tests || exit
export LOUVER_STAGE=/in/ghosts LOUVER_RESCTRL=/sys/fs/resctrl LOUVER_DEADLINE=3000
python3 -B -m unittest -v test_cache || fail "the tests of resctrl"
