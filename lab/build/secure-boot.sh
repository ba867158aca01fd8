# shellcheck shell=bash disable=SC2154
# Secure Boot for a TCG host, as Debian has it: OVMF with Microsoft's keys, and then the signed shim, GRUB and kernel.

unpack_secure_boot() {
	unpack . ovmf shim-signed grub-efi-amd64-signed
	# Debian 12 has no tool that edits OVMF's variables. This one is plain Python.
	from_suite deb trixie amd64 unpack . python3-virt-firmware
}

# prepare_secure_boot CERTIFICATE: enrols it as the machine owner's key, as mokutil would. Sets $firmware.
# shellcheck disable=SC2034
prepare_secure_boot() {
	local parts=$cache/secure-boot
	need_tools python3-cryptography python3-importlib-resources
	cached "$parts" "fetching OVMF, shim and GRUB" unpack_secure_boot
	mkdir -p esp/EFI/{BOOT,debian}
	cp "$parts/usr/lib/shim/shimx64.efi.signed" esp/EFI/BOOT/BOOTX64.EFI
	cp "$parts/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed" esp/EFI/BOOT/grubx64.efi
	extract_boot_files esp
	printf '%s\n' "linux /vmlinuz $(<esp/options)" "initrd /initrd /ahci" boot >esp/EFI/debian/grub.cfg
	step "enrolling the key" env PYTHONPATH="$parts/usr/lib/python3/dist-packages" /usr/bin/python3 -B -m virt.firmware.vars \
		--input "$parts/usr/share/OVMF/OVMF_VARS_4M.ms.fd" --output variables --add-mok 605dab50-e046-4300-abb6-3dd810dd8b23 "$1"

	# Secure Boot needs SMM, and so Q35, whose disks have another controller.
	copy_modules "$host_kernel" ahci/modules ahci
	pack_initramfs ahci >esp/ahci
	firmware=(-machine "q35,smm=on" -global "driver=cfi.pflash01,property=secure,value=on"
		-drive "if=pflash,format=raw,readonly=on,file=${parts//,/,,}/usr/share/OVMF/OVMF_CODE_4M.secboot.fd"
		-drive "if=pflash,format=raw,file=variables"
		-drive "file=fat:esp,format=raw,if=none,id=esp,readonly=on" -device "virtio-blk-pci,drive=esp,bootindex=0")
}

# firmware_bytes FILE: the firmware writes to each serial port. This is the length of that part, or 0 until it has ended.
firmware_bytes() {
	LC_ALL=C sed -zn 's/\(Secure Boot is enabled[^\n]*\n\).*/\1/p' "$1" | wc -c
}
