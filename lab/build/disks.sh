# shellcheck shell=bash disable=SC2154
# Disks for the Linux guests, in build/disks.

# The kernel's own tests, from the source of the host's.
build_selftests() {
	local tests=linux-source-6.12/tools/testing/selftests/x86
	unpack . linux-source-6.12
	tar xf usr/src/linux-source-6.12.tar.xz linux-source-6.12/{tools,include/uapi,arch/x86/include}
	make -C "$tests" -j"$(nproc)"
	mkdir selftests
	cp "$tests"/*_{32,64} selftests
	rm -r usr linux-source-6.12
}

build_tools_disk() {
	unpack_with_dependencies tree stress-ng gdb-minimal linux-perf kexec-tools libc6-i386 lib32gcc-s1
	# Graphics drivers, which stress-ng depends on and no guest can use.
	rm -rf tree/usr/lib/x86_64-linux-gnu/{dri,libLLVM*,libz3*}
	cp -r "$cache/selftests/selftests" tree
	make_disk tree tools.img
	rm -r tree
}

refresh_tools_disk() {
	local disk
	disk=$cache/tools-$(digest "${BASH_SOURCE[0]}")
	cached "$cache/selftests" "building the kernel's selftests/x86" build_selftests
	cached "$disk" "making the guests' disk of tools" build_tools_disk
	mkdir -p "$build/disks"
	cp -u "$disk/tools.img" "$build/disks"
}

# Boots the 6.1 guest by SYSLINUX under SeaBIOS, and by systemd-boot under OVMF.
refresh_boot_disk() {
	local disk=$build/disks/boot.img guest=$build/guests/6.1 tree
	local options="console=ttyS0 quiet cryptomgr.notests pti=off"
	refresh_guest 6.1
	[[ $disk -nt $guest/inputs && $disk -nt ${BASH_SOURCE[0]} ]] && return
	cached "$cache/systemd-boot" "fetching systemd-boot" unpack . systemd-boot-efi

	tree=$(mktemp -d)
	mkdir -p "$tree"/{EFI/BOOT,loader/entries} "$build/disks"
	cp "$guest"/{vmlinuz,initrd} "$tree"
	cp "$cache/systemd-boot/usr/lib/systemd/boot/efi/systemd-bootx64.efi" "$tree/EFI/BOOT/BOOTX64.EFI"
	printf '%s\n' "linux /vmlinuz" "initrd /initrd" "options $options" >"$tree/loader/entries/linux.conf"
	echo "default vmlinuz initrd=initrd $options" >"$tree/syslinux.cfg"

	rm -f "$disk.part"
	mformat -C -i "$disk.part" -t 64 -h 16 -s 63 ::
	mcopy -s -i "$disk.part" "$tree"/* ::
	syslinux --install "$disk.part"
	mv "$disk.part" "$disk"
	rm -r "$tree"
}
