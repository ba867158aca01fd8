# shellcheck shell=bash disable=SC2154
# Starts an emulator on the disks of a run. Both write the host's console to
# ./console and the script's output to ./output, and set $emulator.

declare -A bochs_models=(
	[haswell]=corei7_haswell_4770
	[skylake]=corei7_skylake_x
	[icelake]=corei7_icelake_u
	[sapphire]=sapphire_rapids
)

# configure_bochs CPU COUNT MIB MIPS: writes ./bochsrc.
configure_bochs() {
	local pace=none
	# An idle host would race ahead of the other, and give up on it.
	[[ -z $link ]] || pace=slowdown
	# Bochs locks a disk by its name, so each run gives the shared one its own.
	ln -s "$base_disk" base.img
	cat >bochsrc <<-END
		plugin_ctrl: unmapped=1, biosdev=1, extfpuirq=1, serial=1, parallel=0, speaker=0
		cpu: model=${bochs_models[$1]}, count=$2, quantum=32, ips=${4}000000, reset_on_triple_fault=0, ignore_bad_msrs=1
		clock: sync=$pace, time0=utc
		memory: guest=$3, host=$3
		romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
		vgaromimage: file=/usr/share/vgabios/vgabios.bin
		display_library: nogui
		pci: enabled=1, chipset=i440fx
		ata0-master: type=disk, mode=flat, path=base.img
		ata0-slave: type=disk, mode=flat, path=run.img
		ata1-master: type=cdrom, path="$boot_cd", status=inserted
		boot: cdrom
		com1: enabled=1, mode=file, dev=console
		com2: enabled=1, mode=file, dev=output
		panic: action=fatal
		error: action=ignore
		info: action=ignore
	END
	[[ -z $link ]] || echo "e1000: enabled=1, mac=52:54:00:00:00:0${link: -1}, ethmod=socket, ethdev=$link" >>bochsrc
}

# take_snapshot RUN: boots the machine of that run's directory, until lab/host/mount-root has Bochs save it.
take_snapshot() {
	local status=0
	cp -P "$1"/{bochsrc,base.img} .
	ln -s "$1/run.img" .
	mkdir state
	LAB_SNAPSHOT=state timeout -s KILL 600 "$bochs" -q -f bochsrc </dev/null || status=$?
	cat console
	((status == 0)) && ! grep -aqE "$host_trouble" console || return
	# Bochs hands out its RAM in order, in blocks of 128 KiB, and saves the unused ones too.
	truncate -s $((128 * $(awk '$1 == "used_blocks" { print $3 }' state/memory)))K state/memory.ram
	rm state/config ./*.img*
}

# Sets $start to the options with which Bochs skips the host's boot.
need_snapshot() {
	local snapshot
	snapshot=$cache/snapshot-$(digest bochsrc "${BASH_SOURCE[0]}" - <<<"$bochs ${LAB_CAT-} ${LAB_COUNTERS-} ${LAB_ADDRESS_BITS-}")
	cached "$snapshot" "booting this kind of host, once" take_snapshot "$PWD"
	mkdir state
	ln -s "$snapshot"/state/* state
	cp bochsrc state/config
	start=(-r state)
}

# start_bochs SECONDS: after configure_bochs.
start_bochs() {
	local start=(-f bochsrc)
	# Two hosts on a cable keep to the real clock, from their start. The debug kernel finds its disks too early.
	[[ -n $link || $host == debug* ]] || need_snapshot
	# Bochs is quicker with its memory on huge pages.
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 timeout -s KILL "$1" "$bochs" -q "${start[@]}" </dev/null >emulator 2>&1 &
	emulator=$!
}

# Two Intel cards on one cable, behind an IOMMU. Only q35 can have that, and the host has no driver for q35's own disks.
# shellcheck disable=SC2034,SC2054
TWO_CARDS=(
	-machine q35 -device intel-iommu,intremap=on,aw-bits=48 -device piix3-ide,id=disks
	-netdev hubport,id=near,hubid=0 -device e1000,netdev=near,addr=8,romfile=
	-netdev hubport,id=far,hubid=0 -device e1000,netdev=far,addr=9,romfile=
)

# start_tcg COUNT MIB SECONDS QEMU-ARG...: those say how it boots.
start_tcg() {
	local first=ide.0 second=ide.0,unit=1
	case $* in
	*id=disks*) first=disks.0 second=disks.0,unit=1 ;;
	# Its own controller takes one disk on each bus.
	*q35*) second=ide.1 ;;
	esac
	# QEMU 7.2 now and then leaves garbage in RFLAGS after CMPXCHG16B, and the host then double-faults.
	timeout -s KILL "$3" qemu-system-x86_64 -accel tcg -cpu max,la57=off,cx16=off -smp "$1" -m "$2" \
		-nodefaults -vga std -display none -no-reboot "${@:4}" \
		-drive "file=${base_disk//,/,,},format=raw,if=none,id=base,snapshot=on" -device "ide-hd,drive=base,bus=$first,unit=0" \
		-drive file=run.img,format=raw,if=none,id=run -device "ide-hd,drive=run,bus=$second" \
		-serial file:console -serial file:output </dev/null >emulator 2>&1 &
	emulator=$!
}

# `timeout` leads a process group that holds only itself and the emulator.
stop_emulator() {
	[[ -n ${emulator-} ]] || return 0
	kill -KILL -- "-$emulator" 2>/dev/null || kill "$emulator" 2>/dev/null || true
	wait "$emulator" 2>/dev/null || true
	emulator=
}
