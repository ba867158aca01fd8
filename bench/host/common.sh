# shellcheck shell=dash disable=SC2154,SC2034
# For the benchmark's scripts on the host, emulated or real. Each prints records, as lines of JSON.
# They take $inputs, $processor and $in_lab.
set -eu

# A guest that nobody has patched has none of these either, and they would cost the same in each system.
NO_OTHER_MITIGATIONS="nospectre_v1 nospectre_v2 spec_store_bypass_disable=off l1tf=off mds=off \
tsx_async_abort=off mmio_stale_data=off retbleed=off reg_file_data_sampling=off spectre_bhi=off \
indirect_target_selection=off"

guest_patience=1800

fail() {
	echo "$*" >&2
	exit 1
}

# ask GUEST COMMAND: prints the last line of its answer.
ask() {
	local answer
	answer=$(in_guest "$1" "$2") || fail "'$2' failed in the guest: $answer"
	echo "$answer" | tail -n 1
}

must() {
	ask "$@" >/dev/null
}

# record KIND MEMBERS
record() {
	echo "{\"kind\": \"$1\", \"processor\": \"$processor\", $2}"
}

# start_bench_guest NAME KERNEL [QEMU-ARG]...
start_bench_guest() {
	local name=$1 kernel=$2
	shift 2
	start_linux "$name" "$kernel" "${vcpus:-1}" \
		-drive "file=$inputs/disks/$kernel.img,format=raw,if=virtio,readonly=on" "$@"
}

await_bench_guest() {
	await_guest "$1" >/dev/null
	must "$1" "load_modules /disk-modules && mkdir /bench && mount -t erofs -o ro /dev/vda /bench"
}

# protect GUEST OPTION...: a fallback would pass for what was asked.
protect() {
	[ "$(louver vm protect "$@" --json | pick state)" = protected ] || fail "cannot protect the guest: $*"
}

our_exits() {
	louver vm status "$1" --json | pick total
}
