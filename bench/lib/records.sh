# shellcheck shell=dash
# Measures protected libraries, in a copy of build/libraries, on this machine or in the lab.
# Each record is a line: the workload, the back end, and its figures. It runs as root or as any user.

DPDK="--no-huge --no-shconf --no-pci --no-telemetry -m 64 -l 0 --log-level=error"
export RUNTIME_DIRECTORY="$PWD/data" BURST_OPTIONS="$DPDK --vdev=net_null0 --vdev=net_null1"
SOFTHSM=/usr/lib/softhsm/libsofthsm2.so
user=
[ "$(id -u)" != 0 ] || user="--user nobody"

ready_back_ends() {
	{ bin/louver check || true; } | sed -n 's/^louver lib \(.*\) is ready/\1/p' | grep -vxE "${LEFT_OUT:-}"
}

# launcher BACKEND MANIFEST: the words before a program.
launcher() {
	[ "$1" = unprotected ] || echo bin/louver lib run --quiet --backend "$1" "$user" --protect "$2" --
}

new_directory() {
	rm -rf data
	mkdir -m 777 data
}

# record WORKLOAD BACKEND MANIFEST COMMAND...
record() {
	local workload="$1" backend="$2" manifest="$3" said
	shift 3
	new_directory
	# shellcheck disable=SC2046 # it gives words
	said=$(WAREHOUSE=$PWD/data timeout 900 $(launcher "$backend" "$manifest") "$@")
	[ "$(echo "$said" | tail -n 1)" = 0 ] || return
	echo "record $workload $backend $(echo "$said" | tail -n 2 | head -n 1)"
}

record_redis() {
	local server said
	new_directory
	export STACK_WIRE="$PWD/data/wire"
	# shellcheck disable=SC2046 # it gives words
	$(launcher "$1" stack.toml) env "LD_PRELOAD=$PWD/libsockets.so" ./redis-server \
		--save '' --bind 0.0.0.0 --protected-mode no --maxclients 100 >data/log &
	server=$!
	until grep -qs 'Ready to accept' data/log; do
		kill -0 $server
		sleep 0.1
	done
	said=$(timeout 900 ./redis-load) || said=
	kill -9 $server
	wait $server 2>/dev/null || true
	[ -n "$said" ]
	echo "record redis $1 $said"
}

record_operations() {
	local operation
	for operation in system_call stack_switch context_switch semaphore pipe; do
		record $operation unprotected - ./speed $operation
	done
	! grep -qw ospke /proc/cpuinfo || record wrpkru unprotected - ./instructions wrpkru
}

# record_calls BACKEND
record_calls() {
	record call "$1" direct.toml ./speed call
	record message "$1" vault.toml ./speed message
	[ "$1" = unprotected ] || record system_call "$1" direct.toml ./speed system_call
	[ "$1" != vmfunc ] || record vmfunc vmfunc direct.toml ./instructions vmfunc
}

# with_token COMMAND...: with a new token of SoftHSM's, which outlasts `new_directory`.
with_token() (
	export SOFTHSM2_CONF="$PWD/tokens/conf"
	rm -rf tokens
	mkdir tokens
	echo "directories.tokendir = $PWD/tokens" >"$SOFTHSM2_CONF"
	softhsm2-util --init-token --free --label bench --pin 1234 --so-pin 1234 >/dev/null
	[ -z "$user" ] || chown -R nobody tokens
	"$@"
)

record_p11_kit_server() {
	local server
	export P11_KIT_SERVER_ADDRESS="unix:path=$PWD/p11.socket"
	rm -f p11.socket
	p11-kit server --foreground --name "$PWD/p11.socket" --provider $SOFTHSM pkcs11:token=bench >/dev/null &
	server=$!
	until [ -S p11.socket ]; do
		kill -0 $server
		sleep 0.1
	done
	record sign_by_server unprotected - ./token sign /usr/lib/x86_64-linux-gnu/pkcs11/p11-kit-client.so
	kill $server
}

# while_busy COMMAND...: with a process that never waits for each processor.
while_busy() {
	local loops status=0
	loops=$(for _ in $(seq "$(nproc)"); do
		timeout 900 sh -c 'while :; do :; done' >/dev/null &
		echo $!
	done)
	"$@" || status=$?
	# shellcheck disable=SC2086 # it gives words
	kill $loops
	return $status
}

# record_real_work BACKEND: what only a clock can measure, since it is mostly system calls, or waiting for a processor.
record_real_work() {
	local work
	for work in rows commits sm3; do
		record $work "$1" sqlite /usr/bin/python3 timed.py $work
	done
	with_token record sign "$1" "pkcs11 --data $PWD/tokens" ./token sign $SOFTHSM
	case $1 in
	unprotected)
		with_token record_p11_kit_server
		while_busy record busy_call "$1" - ./speed pipe
		;;
	process) while_busy record busy_call "$1" direct.toml ./speed call ;;
	esac
}

# record_footprint BACKEND
record_footprint() {
	local figure
	# shellcheck disable=SC2046 # it gives words
	figure=$(record start unprotected - ./speed start $(launcher "$1" lmdb) ./speed once)
	echo "record start $1 ${figure#* unprotected }"
	for figure in idle memory threads; do
		record $figure "$1" direct.toml ./speed $figure
	done
}

# record_workloads BACKEND
record_workloads() {
	local burst threads
	record get "$1" lmdb ./workloads get data
	record ycsb "$1" records.toml ./workloads ycsb data
	record ycsb_lmdb "$1" lmdb ./workloads ycsb data
	record tpcc "$1" warehouse.toml ./workloads tpcc
	for threads in 1 2 4; do
		for burst in 1 8 32; do
			record "forward_${burst}_$threads" "$1" owner.toml ./workloads forward $burst $threads
		done
	done
	record_redis "$1"
}

# record_all [timed]
record_all() {
	local backend
	record_operations
	for backend in unprotected $(ready_back_ends); do
		record_calls "$backend"
		record_footprint "$backend"
		record_workloads "$backend"
		[ "${1-}" != timed ] || record_real_work "$backend"
	done
}
