# shellcheck shell=dash disable=SC2154,SC2086
# An observer's hits in the tracer's model of the cache, whose masks are those that the kernel sets for the daemon.
# A victim's secret is one bit: whether it walks its table.

# shellcheck source=lab/host/ghosts.sh
. /lab/ghosts.sh

ghost="louver ghost run --quiet --socket /tmp/socket -- toy"

# begin NAME COMMAND...: a toy on the host, which `tell` then drives.
begin() {
	local name=$1
	shift
	rm -f /tmp/$name.in /tmp/$name.out
	mkfifo /tmp/$name.in /tmp/$name.out
	"$@" 0<>/tmp/$name.in 1<>/tmp/$name.out &
	echo $! >/tmp/$name.pid
	read -r _ </tmp/$name.out
}

end() {
	for name; do
		kill "$(cat /tmp/$name.pid)"
		wait "$(cat /tmp/$name.pid)" || true
	done
} 2>/dev/null

# tell NAME ORDER: prints its hits.
tell() {
	if [ $1 = guest ]; then
		in_guest g "echo $2 >/tmp/in; head -n 1 /tmp/out"
	else
		echo $2 >/tmp/$1.in
		head -n 1 /tmp/$1.out
	fi
}

# observe OBSERVER PREPARATION MODEL: sets its hits for each secret, in $idle and $busy.
observe() {
	for secret in n w; do
		set_cache_model $3
		tell $1 $2 >/dev/null
		tell victim $secret >/dev/null
		idle=${busy-} busy=$(tell $1 w)
	done
	set_cache_model off
}

expect_leak() {
	[ $((idle > busy ? idle - busy : busy - idle)) -gt 1000 ] || fail "$1: the control shows nothing: $idle and $busy"
	pass "$1: $idle and $busy"
}

must mount -t resctrl resctrl /sys/fs/resctrl
expect_range "lines of check that say so" 1 1 "$(louver check | grep -c 'ghost can divide the cache')"
enroll_toy g
boot_for_ghosts g 3
must in_guest g "mkfifo /tmp/in /tmp/out; toy use_cache 1024 0<>/tmp/in 1<>/tmp/out & head -n 1 /tmp/out"
head -c 1048576 /usr/bin/louver >/tmp/table

echo "An observer in the guest:"
start_ghost_daemon --socket g=/tmp/socket
begin victim $ghost use_cache 16384
observe guest w window
expect_leak "its hits with overlapping masks"
end victim
start_ghost_daemon --socket g=/tmp/socket --cache-ways 8
begin victim $ghost use_cache 16384
observe guest w window
expect "its hits for both secrets" $idle $busy
expect_range "of its 16,384 lines" 12000 16384 $busy

echo "Another ghost, once the class has been divided:"
begin observer $ghost use_cache 512
observe observer w window
expect "its hits for both secrets" $idle $busy
expect_range "of its 8,192 lines" 4000 8192 $busy
end victim observer

echo "A ghost whose ways are divided when the victim arrives:"
for model in window window-without-flushes; do
	for secret in n w; do
		start_ghost_daemon --socket g=/tmp/socket --cache-ways 8
		begin observer $ghost use_cache 2048
		set_cache_model $model
		tell observer w >/dev/null
		begin victim $ghost use_cache 4096
		tell victim $secret >/dev/null
		idle=$busy busy=$(tell observer w)
		set_cache_model off
		end victim observer
	done
	if [ $model = window ]; then expect "its hits for both secrets" $idle $busy; else expect_leak "its hits with no flush"; fi
done

echo "An observer that maps the victim's file:"
begin observer $toy use_cache 1024 /tmp/table
begin victim $ghost use_cache 1024 /tmp/table
observe observer f window
expect "its hits for both secrets" $idle $busy
end victim
start_ghost_daemon --socket g=/tmp/socket --cache-ways 8
begin victim $toy use_cache 1024 /tmp/table
cat /tmp/victim.pid >/sys/fs/resctrl/louver-0/tasks
observe observer f window
expect_leak "its hits with the same masks, and shared frames"
end victim observer

echo "Two ghosts that take turns in one class:"
start_ghost_daemon --socket g=/tmp/socket --cache-ways 4
begin victim $ghost use_cache 4096
begin observer $ghost use_cache 512
observe observer w window
expect "the observer's hits for both secrets" $idle $busy
observe observer w window-without-flushes
expect_leak "its hits with no flush"
end victim observer

echo "The self-test, on a processor that has one core and no cache:"
kill $ghost_daemon
wait $ghost_daemon || true
expect "status" 1 "$(status_of louver ghost self-test)"
expect_said "needs two cores"
expect "groups left" "" "$(find /sys/fs/resctrl -name 'louver-*')"
