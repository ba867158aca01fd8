# shellcheck shell=dash disable=SC2034
# For scripts under lab/run-ghosts, after /lab/guest.sh. The guest sees the same programs as the host.

toy=/in/ghosts/toys/usr/bin/toy

# start_ghost_daemon [OPTION]...: in place of any earlier one, and in any $ghost_cgroup.
start_ghost_daemon() {
	[ -z "${ghost_daemon-}" ] || { kill "$ghost_daemon" || true; wait "$ghost_daemon" || true; } 2>/dev/null
	modprobe vhost_vsock
	: >/tmp/ghosts.console
	(
		[ -z "${ghost_cgroup-}" ] || { mkdir -p "$ghost_cgroup" && echo 0 >"$ghost_cgroup/cgroup.procs"; }
		exec louver ghost daemon "$@"
	) 2>>/tmp/ghosts.console &
	ghost_daemon=$!
	until grep -q event=started /tmp/ghosts.console; do
		kill -0 $ghost_daemon || { cat /tmp/ghosts.console && return 1; }
		sleep 0.05
	done
}

# enroll_toy VM [SETTING]: as `toy`, `sealed-toy` and `closed-toy`.
enroll_toy() {
	sed "s/^name = .*/&\n${2-}/" /in/ghosts/toy.toml >/tmp/toy.toml
	louver ghost enroll "$1" /tmp/toy.toml --from /in/ghosts/toys >/dev/null 2>&1
}

# The disk that has this run's packages and files. The two may be named in either order.
run_disk() {
	mkdir -p /tmp/disk
	mount -t erofs -o ro /dev/sda /tmp/disk
	if [ -d /tmp/disk/lab ]; then echo /dev/sda; else echo /dev/sdb; fi
	umount /tmp/disk
}

# boot_for_ghosts NAME CID [QEMU-ARG]...: the user `alice` has her home on the disk /tmp/NAME-home.img.
boot_for_ghosts() {
	local name=$1 cid=$2
	shift 2
	modprobe vhost_vsock
	truncate -s 64M "/tmp/$name-home.img"
	mke2fs -F "/tmp/$name-home.img" >/dev/null
	guest_options="mitigations=off norandmaps transparent_hugepage=never" boot_linux "$name" 6.12 1 -cpu host,-fsrm -m 384 \
		-drive "file=$(run_disk),format=raw,if=virtio,readonly=on" -drive "file=/tmp/$name-home.img,format=raw,if=virtio" \
		-device "vhost-vsock-pci,guest-cid=$cid" "$@"
	in_guest "$name" "mount_tools && . /tools/lab/ghost-guest.sh && set_up" >&2
}

# The variable with each code that `seal` has got.
claims() {
	echo "LOUVER_GHOST_CLAIM=$(cat /tmp/claims 2>/dev/null)"
}

# as_alice NAME COMMAND: in her home. COMMAND has no single quote.
as_alice() {
	in_guest "$1" "su alice -c 'export PATH=/usr/bin:/bin $(claims); cd; $(echo "$2" | tr '\n' ' ')'"
}

# seal VM GROUP NAME: standard input becomes one of alice's sealed files, which her next launch claims.
seal() {
	rm -rf /tmp/to-seal && mkdir /tmp/to-seal && cat >"/tmp/to-seal/$3"
	louver ghost import "$1" "$2" --uid 1000 --from /tmp/to-seal 2>/dev/null |
		sed -n 's/.*LOUVER_GHOST_CLAIM=//p' | tr '\n' , >>/tmp/claims
}

# key_forms DIRECTORY: writes each private key's bytes, and its text, to /tmp/form.*.
key_forms() {
	sed -n 5p "$1/id_ed25519" | head -c 40 >/tmp/form.1
	sed '1d;$d' "$1/id_ed25519" | base64 -d | dd bs=1 skip=161 count=32 of=/tmp/form.2 2>/dev/null
	cat "$1"/*.key | tr -d ' \n' | sed -n 's/.*(d#\(00\)\{0,1\}\([0-9A-F]\{40\}\).*/\2/p' >/tmp/digits
	xxd -r -p /tmp/digits >/tmp/form.3
	head -c 16 /tmp/digits >/tmp/form.4
}

# watch_look_up GUEST COMMAND: what the guest's kernel records at each step of the toy's `look_up`.
watch_look_up() {
	in_guest "$1" ". /tools/lab/ghost-guest.sh && watch_steps 'env $(claims) $2'"
}

# The digits, from the pages of the table that those records show to have been used. Without any, it guesses 0.
digits_seen() {
	awk '/^step/ && step++ > 1 { printf "%d", digit; digit = 0 } /^page 60000000.000/ { digit = substr($2, 9, 1) } END { print digit + 0 }'
}
