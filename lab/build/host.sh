# shellcheck shell=bash disable=SC2154
# The emulated host: a boot CD, a disk that all runs share, and one for each run.

declare -A host_options=(
	[plain]="mitigations=off"
	[giant]="mitigations=off hugepagesz=1G hugepages=3"
	[mitigated]="kvm.nx_huge_pages=force"
	[debug]="mitigations=off"
	[debug-giant]="mitigations=off hugepagesz=1G hugepages=3"
)

# make_disk DIRECTORY IMAGE
make_disk() {
	mkfs.erofs --quiet --all-root "$2" "$1" >&2 || die "failed: making $2"
	# Bochs wants whole cylinders, of 16 heads and 63 sectors.
	truncate -s %$((16 * 63 * 512)) "$2"
}

need_busybox() {
	cached "$cache/busybox" "fetching busybox" unpack . busybox-static
}

# build_boot_cd KERNEL-OPTIONS
build_boot_cd() {
	local checksum=()
	# Linux 6.12's erofs asks the crypto API for this, and does not depend on its module.
	[[ $host_series != 6.12 ]] || checksum=(crc32c)
	mkdir -p initramfs/bin cd
	cp "$cache/busybox/bin/busybox" initramfs/bin
	cp "$root/lab/host/mount-root" initramfs/init
	copy_modules "$host_kernel" initramfs/modules sd_mod "${checksum[@]}" erofs overlay msr irqbypass ata_piix
	pack_initramfs initramfs >cd/initrd
	cp "$host_kernel/vmlinuz" /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 cd
	# TCG's timer follows the wall clock, so a busy machine could fail the kernel's check of it.
	echo "default vmlinuz initrd=initrd console=ttyS0,115200 loglevel=5 $1" \
		"no_timer_check cryptomgr.notests panic_on_warn=1 oops=panic" >cd/isolinux.cfg
	xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd
	rm -r initramfs cd
}

# add_accounts DIRECTORY
add_accounts() {
	echo root:x:0:0::/root:/bin/sh$'\n'nobody:x:65534:65534::/:/bin/sh >"$1/etc/passwd"
	echo root:x:0:$'\n'nogroup:x:65534: >"$1/etc/group"
}

build_base_disk() {
	local applet
	unpack_with_dependencies tree busybox qemu-system-x86 libgcc-s1
	mkdir -p tree/{busybox,dev,proc,sys,tmp,run,root,in,var/tmp}
	for applet in $(tree/bin/busybox --list); do
		ln -s /bin/busybox "tree/busybox/$applet"
	done
	ln -sf busybox tree/bin/sh
	ln -sf /bin/busybox tree/usr/bin/env
	add_accounts tree
	cp -al "$host_kernel/lib/modules" tree/lib
	make_disk tree base.img
	rm -r tree
}

# need_boot_cd KIND: sets $boot_cd.
need_boot_cd() {
	local cd
	cd=$cache/cd-$1-$(digest "${BASH_SOURCE[0]}" "$root"/lab/{build/linux.sh,host/mount-root} "$host_kernel/release")
	need_busybox
	cached "$cd" "making the host's boot CD" build_boot_cd "${host_options[$1]}"
	# shellcheck disable=SC2034
	boot_cd=$cd/boot.iso
}

# Sets $base_disk.
need_base_disk() {
	local disk
	disk=$cache/disk-$(digest "${BASH_SOURCE[0]}" "$host_kernel/release")
	cached "$disk" "fetching QEMU and making the host's disk" build_base_disk
	# shellcheck disable=SC2034
	base_disk=$disk/base.img
}

# add_packages DIRECTORY PACKAGE...
add_packages() {
	local directory=$1 layer
	shift
	layer=$cache/packages-$(digest - <<<"$*")
	cached "$layer" "fetching $*" unpack_with_dependencies . "$@"
	cp -a "$layer/." "$directory"
}

# add_modules DIRECTORY: ours take the place of Debian's, so modprobe finds them.
add_modules() {
	local module
	need_modules
	# They keep the name's .xz but stay unpacked, which saves emulated time. modprobe goes by a file's contents.
	for module in "$host_kernel/lib/modules/$host_release"/kernel/arch/x86/kvm/kvm*.ko*; do
		exclusively modules install -D -m 644 "$built/modules/$(basename "$module" .xz)" "$1/${module#"$host_kernel"}"
	done
}

# add_programs TREE PROGRAM...: of those that cargo builds.
add_programs() {
	command -v cargo >/dev/null || die "cargo is missing; install Rust 1.88 or later"
	cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$root/target" 2>&1 |
		sed '/^ *\(Finished\|Blocking\)/d' >&2 || die "failed: building louver"
	(cd "$root/target/release" && install -D -t "$1/usr/bin" "${@:2}")
}
