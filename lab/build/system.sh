# shellcheck shell=bash disable=SC2154
# Whole Debian systems, properly installed, for `lab/run --system`. Making one needs root.

declare -A system_packages=(
	[bookworm]="linux-image-6.12-amd64 linux-headers-6.12-amd64 apparmor dbus libvirt-daemon-system
		libvirt-clients qemu-utils netcat-openbsd openssh-server ansible-core python3-apt"
	[trixie]="linux-image-amd64 linux-headers-amd64 openssl"
)
every_system="systemd systemd-sysv udev kmod busybox tiny-initramfs qemu-system-x86 dkms linux-source-6.12 xz-utils"

# bootstrap SUITE PACKAGE...: into ./tree.
bootstrap() {
	local sources
	refresh_lists
	# shellcheck disable=SC2016 # apt expands them
	mapfile -t sources < <(private_apt apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' |
		grep -E " bookworm(-security)? " | sort -u)
	[[ $1 == bookworm ]] || mapfile -t sources < <(printf '%s\n' "${sources[@]}" | sed -n "s/ bookworm / $1 /p")
	mmdebstrap --mode=root --variant=apt --dpkgopt=force-unsafe-io \
		--include="$(xargs <<<"${*:2}")" "$1" tree "${sources[@]}"
}

# in_system TREE COMMAND...: it sees none of this machine's processes, and starts no service.
in_system() {
	# shellcheck disable=SC2016 # that shell expands them
	unshare --mount --pid --fork --kill-child bash -ec 'mount --bind "$0" "$0"; mount -t proc proc "$0/proc"
		exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"' "$@"
}

# Both hosts of a pair boot from one image, so each trusts the other's root.
add_ssh_key() {
	mkdir -p "$1/root/.ssh"
	in_system "$1" ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
	cp "$1/root/.ssh/"{id_ed25519.pub,authorized_keys}
	echo "host-? $(<"$1/etc/ssh/ssh_host_ed25519_key.pub")" >"$1/root/.ssh/known_hosts"
}

fit_for_lab() {
	local applet
	mkdir "$1/busybox"
	for applet in $(in_system "$1" busybox --list); do
		ln -s /usr/bin/busybox "$1/busybox/$applet"
	done
	cp "$root/lab/host/lab.service" "$1/etc/systemd/system"
	in_system "$1" systemctl enable lab.service
	# The first would take the console, and the others only cost time.
	in_system "$1" systemctl mask serial-getty@ttyS0.service getty.target timers.target ldconfig.service
	ln -s /dev/null "$1/etc/systemd/network/99-default.link"
	[[ ! -e $1/usr/sbin/sshd ]] || add_ssh_key "$1"
	printf '%s\n' '#!/bin/sh' 'exit 101' | install -m 755 /dev/stdin "$1/usr/sbin/policy-rc.d"
}

build_system() {
	bootstrap "$1" "$every_system ${system_packages[$1]}"
	fit_for_lab "$PWD/tree"
}

# add_series BASE SERIES: that system, with a Linux from trixie-backports in place of its own.
add_series() {
	local release
	release=$(with_series "$2" newest_release "$2")
	cp -a --reflink=auto "$1/tree" tree
	sed -n 's/ trixie / trixie-backports /p' tree/etc/apt/sources.list | sed -n 1p >tree/etc/apt/sources.list.d/backports.list
	in_system "$PWD/tree" apt-get update
	in_system "$PWD/tree" apt-get purge -qq -y 'linux-image-*' 'linux-headers-*' 'linux-source-*'
	in_system "$PWD/tree" apt-get install -y --no-install-recommends -t trixie-backports linux-{image,headers}-"$release" "linux-source-$2"
	in_system "$PWD/tree" apt-get clean
}

# copy_system SUITE TREE [SERIES]
copy_system() {
	local directory
	((EUID == 0)) || die "a whole system can be made only by root"
	directory=$cache/system-$1-$(digest - <<<"$every_system ${system_packages[$1]} $(declare -f fit_for_lab add_ssh_key)")
	need_tools mmdebstrap
	cached "$directory" "installing Debian ($1)" build_system "$1"
	if [[ ${3:-6.12} != 6.12 ]]; then
		cached "$directory-$3" "installing Linux $3 in Debian ($1)" add_series "$directory" "$3"
		directory+=-$3
	fi
	rm -rf "$2"
	cp -a --reflink=auto "$directory/tree" "$2"
}

# system_release TREE: of its newest Linux.
system_release() {
	basename "$(dirname "$(printf '%s\n' "$1"/usr/lib/modules/*/kernel | sort -V | tail -n 1)")"
}

# keep_few_modules TREE: depmod would take an emulated host half an hour over them all.
keep_few_modules() {
	local kept='/(arch/x86|virt|kernel/(lib|block)|e1000|ata|cdrom|erofs|overlayfs|isofs)/|/drivers/scsi/(scsi_|s[dr]_mod)|/(tun|ccp|crc[^/]*)\.ko'
	find "$1/usr/lib/modules/$(system_release "$1")/kernel" -type f | grep -vE "$kept" | xargs rm
	in_system "$1" depmod "$(system_release "$1")"
}

# pack_system TREE DIRECTORY: what lab/run boots. Sources and compilers stay out.
pack_system() {
	local release
	release=$(system_release "$1")
	rm -rf "$2"
	mkdir -p "$2/lib/modules"
	cp "$1/boot/vmlinuz-$release" "$2/vmlinuz"
	cp -al "$1/usr/lib/modules/$release" "$2/lib/modules"
	echo "$release" >"$2/release"
	mkfs.erofs --quiet --exclude-regex='^usr/(src|share/(doc|locale|man)|lib/gcc)/' \
		--exclude-path=usr/sbin/policy-rc.d "$2/root.img" "$1" >&2
	truncate -s %$((16 * 63 * 512)) "$2/root.img"
}
