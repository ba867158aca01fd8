# shellcheck shell=dash disable=SC2154,SC2034
# A busy, protected guest moves to a host with a later series of Linux. Takes $series, which is that host's.

# shellcheck source=tests/vm/scenarios/parts/moving.sh
. /in/scenarios/parts/moving.sh

write_policy required "exit_budget = 0"
start_daemon
join_hosts

expect "the two series" "6.12 $series" "$(uname -r | cut -d. -f1,2) $(on b uname -r | cut -d. -f1,2)"
bare=$(bare_instructions)
boot_linux g 6.1 1 -m 128
mark_log g
start_load g
expect_protected

on b listen off
send b off
await_departure
stop_guest g
on b eventually "it has arrived" has_arrived
on b expect_protected
on b expect_progress g
on b expect_clean_log g
