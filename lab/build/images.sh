# shellcheck shell=bash disable=SC2154
# Takes kernels and boot CDs apart.

# unpack_vmlinux DIRECTORY: of its vmlinuz. An uncompressed kernel saves an emulated machine from unpacking itself.
unpack_vmlinux() {
	local image=$1/vmlinuz sectors offset length
	# These are setup_sects, payload_offset and payload_length of the boot protocol.
	read -r sectors < <(od -An -tu1 -j $((0x1f1)) -N1 "$image")
	read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$image")
	# The payload ends with four bytes of size. This also unpacks xz.
	dd if="$image" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) \
		count=$((length - 4)) status=none | zstd -dc >vmlinux
}

# unpack_stock_modules DIRECTORY: Debian's own kvm.ko and kvm-intel.ko, for the host's kernel.
unpack_stock_modules() {
	local module
	for module in kvm kvm-intel; do
		xz -dcf "$host_kernel/lib/modules/$host_release/kernel/arch/x86/kvm/$module".ko* >"$1/$module.ko"
	done
}

# extract_boot_files DIRECTORY: the vmlinuz, initrd and kernel options of $boot_cd, for another loader than the CD's.
extract_boot_files() {
	local file
	for file in vmlinuz initrd isolinux.cfg; do
		xorriso -report_about FAILURE -osirrox on -indev "$boot_cd" -extract "/$file" "$1/$file" 2>/dev/null ||
			die "failed: reading $file from $boot_cd"
	done
	sed 's/^default vmlinuz initrd=initrd //' "$1/isolinux.cfg" >"$1/options"
}
