# shellcheck shell=bash disable=SC2154
# The guests: Debian's kernels with a small initramfs, and our own test kernel.

# A suite, an architecture and a meta-package.
declare -A guest_kernels=(
	[5.10]="bullseye amd64 linux-image-amd64"
	[newest]="sid amd64 linux-image-amd64"
	[pae]="bookworm i386 linux-image-686-pae"
	[no-pae]="bookworm i386 linux-image-686"
)

# need_guest_kernel NAME: sets $kernel, a directory, and $architecture.
need_guest_kernel() {
	local suite package
	architecture=amd64
	case $1 in
	6.12)
		(need_host_kernel 6.12)
		kernel=$cache/linux-6.12
		;;
	6.1)
		# This machine's own sources include the security updates.
		kernel=$cache/linux-6.1
		cached "$kernel" "fetching Debian's Linux 6.1" unpack_kernel linux-image-amd64
		;;
	*)
		read -r suite architecture package <<<"${guest_kernels[$1]}"
		kernel=$cache/linux-$1
		cached "$kernel" "fetching Debian's Linux ($1)" \
			from_suite deb "$suite" "$architecture" unpack_kernel "$package"
		;;
	esac
}

# build_probe FILE [GCC-OPTION]...
build_probe() {
	gcc -O2 -Wall -Werror -static -s -o "$@" "$root"/lab/guest/probe/*.c
}

add_programs() {
	if [[ $architecture == i386 ]]; then
		cached "$cache/busybox-i386" "fetching a 32-bit busybox" \
			from_suite deb bookworm i386 unpack . busybox-static
		cp "$cache/busybox-i386/bin/busybox" "$1"
		build_probe "$1/probe" -m32
	else
		cp "$cache/busybox/bin/busybox" "$1"
		build_probe "$1/probe"
		build_probe "$1/probe32" -m32
	fi
}

# build_linux_guest DIRECTORY
build_linux_guest() {
	local tree=$1/tree
	cp "$kernel/vmlinuz" "$1"
	if [[ $architecture == amd64 ]]; then
		cached "$kernel-vmlinux" "unpacking Linux $(<"$kernel/release")" unpack_vmlinux "$kernel"
		cp "$kernel-vmlinux/vmlinux" "$1"
	fi
	mkdir -p "$tree/bin"
	add_programs "$tree/bin"
	cp "$root/lab/guest/init" "$tree"
	copy_modules "$kernel" "$tree/modules" virtio_pci virtio_console
	copy_modules "$kernel" "$tree/spare" dummy efivarfs msr virtio_balloon
	copy_modules "$kernel" "$tree/mouse" psmouse
	copy_modules "$kernel" "$tree/disk-modules" virtio_blk erofs
	pack_initramfs "$tree" >"$1/initrd"
	rm -r "${tree:?}"/*
	# For kexec, and for a VM of the guest's own.
	cp "$1"/{vmlinuz,initrd} "$tree"
	copy_modules "$kernel" "$tree/kvm" kvm_intel
	make_disk "$tree" "$1/files.img"
	rm -r "$tree"
}

# build_test_kernel FILE [GCC-OPTION]...
build_test_kernel() (
	local objects
	objects=$(mktemp -d)
	cd "$objects" || exit
	gcc -c -O2 -Wall -Werror -ffreestanding -fno-pie -fno-stack-protector -fcf-protection=none \
		-mcmodel=kernel -mno-red-zone -mgeneral-regs-only "${@:2}" "$root"/lab/old-guest/*.[cS]
	ld -T "$root/lab/old-guest/link.ld" -z noexecstack --no-warn-rwx-segments -o "$1" ./*.o
	rm -r "$objects"
)

# build_hostile_32 FILE GCC-OPTION
build_hostile_32() {
	gcc -m32 -O1 -Wall -Werror -ffreestanding -fno-pie -fno-stack-protector -fcf-protection=none -mgeneral-regs-only \
		-nostdlib -static -Wl,-N,--build-id=none,-z,noexecstack,--no-warn-rwx-segments -T "$root/lab/hostile-32-guest/link.ld" \
		-o "$@" "$root"/lab/hostile-32-guest/*.[cS]
}

# build_low_kernel FILE [GCC-OPTION]...
build_low_kernel() {
	gcc -m32 -nostdlib -static -Wl,-N,-Ttext=0x100000,--build-id=none,--no-warn-rwx-segments -o "$@" "$root/lab/low-guest/boot.S"
}

# refresh_guest NAME: brings build/guests/NAME up to date.
refresh_guest() {
	local guest=$build/guests/$1 kernel=$host_kernel architecture inputs sources
	[[ $1 =~ ^(old|sets-ibrs|windows-shaped|hostile.*|v86|low)$ ]] || need_guest_kernel "$1"
	mapfile -t sources < <(find "$root"/lab/*guest -type f | sort)
	inputs=$(digest "${BASH_SOURCE[0]}" "${sources[@]}" "$kernel/release")
	[[ $(cat "$guest/inputs" 2>/dev/null) == "$inputs" ]] && return
	say "building the guest $1"
	rm -rf "$guest"
	mkdir -p "$guest"
	case $1 in
	old) build_test_kernel "$guest/kernel" ;;
	sets-ibrs) build_test_kernel "$guest/kernel" -DSETS_IBRS=1 ;;
	windows-shaped) build_test_kernel "$guest/kernel" -DWINDOWS_SHAPED=1 ;;
	hostile) build_test_kernel "$guest/kernel" -DHOSTILE=1 -I"$root/lab/old-guest" "$root"/lab/hostile-guest/*.c ;;
	hostile-pae) build_hostile_32 "$guest/kernel" -DWITH_PAE=1 ;;
	hostile-no-pae) build_hostile_32 "$guest/kernel" -DWITH_PAE=0 ;;
	v86) build_low_kernel "$guest/kernel" -DIN_V86_MODE ;;
	low) build_low_kernel "$guest/kernel" ;;
	*) build_linux_guest "$guest" ;;
	esac
	echo "$inputs" >"$guest/inputs"
}
