# shellcheck shell=dash disable=SC2034,SC2016
# A kernel among user addresses is refused, and where protection is required none of its processes runs.

# shellcheck source=tests/vm/scenarios/parts/attend.sh
. /in/scenarios/parts/attend.sh
# shellcheck source=tests/vm/scenarios/parts/without.sh
. /in/scenarios/parts/without.sh

write_policy required
start_daemon
start_test_kernel g low 1
make_nice g
await_event 'event=held .*outside the upper half'
expect "its state" held "$(status_field g state)"
kill_daemon
sleep 2
expect "user instructions outside any view, even with the daemon dead" 0 "$(bare_instructions)"

echo "When it is only preferred:"
write_policy preferred
start_daemon
eventually "its process runs" eval '[ "$(bare_instructions)" -gt 0 ]'
stop_daemon
must louver vm unprotect g
expect_refusal 3 "outside the upper half" louver vm protect g
expect "state after the refusal" unprotected "$(status_field g state)"

echo "A guest that runs already, once protection is required:"
write_policy required
start_daemon
await_event 'event=held .*outside the upper half'
bare=$(bare_instructions)
sleep 2
expect "user instructions outside any view" "$bare" "$(bare_instructions)"

echo "A first process in virtual-8086 mode:"
start_test_kernel v v86 1
await_event 'event=held vm="v"'
expect "user instructions outside any view" "$bare" "$(bare_instructions)"
stop_guest v
without iret-exits
start_test_kernel v v86 1
await_event 'event=held vm="v"'
[ "$(bare_instructions)" -gt "$bare" ] || fail "it was held in time all the same"
stop_guest v
bare=$(bare_instructions)

without sentry
kill_daemon
ask_monitor g system_reset >/dev/null
eventually "its processes run unprotected" eval '[ "$(bare_instructions)" -gt "$bare" ]'
