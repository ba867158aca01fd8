# shellcheck shell=bash disable=SC2154
# GNU Mach as a guest: Debian 13's kernels, and the test programs of their source package.

# An architecture, a kernel's flavour, and the target of its interface generator. Only debugging kernels can print.
declare -A mach_kernels=(
	[mach]="i386 486-up-dbg i686"
	[mach-pae]="i386 486-pae-dbg i686"
	[mach-64]="amd64 amd64-up-dbg x86_64"
)

# generate_mach_stubs TARGET GCC-OPTION...: the calls of the kernel's interfaces, and the servers of its messages.
generate_mach_stubs() {
	local interface side
	for interface in device/device{,_reply,_request}.user mach_debug/mach_debug.user mach/{exc,task_notify}.server \
		mach/{gnumach,mach4,mach,mach_host,mach_port,machine/mach_i386}.user; do
		side=${interface##*.}
		gcc -E -x c "${@:2}" -include "${interface%.*}.defs" /dev/null |
			"usr/lib/mig/$1-gnu-migcom" -n -user /dev/null -server /dev/null \
				"-$side" "stubs/${interface##*/}.c" -header "stubs/${interface##*/}.h"
	done
}

# build_mach ARCHITECTURE FLAVOUR TARGET
build_mach() {
	local source program options=(-w -ffreestanding -fno-pie -fno-stack-protector -DMIG_EOPNOTSUPP -Istubs)
	from_suite deb trixie "$1" unpack . gnumach-dev "gnumach-image-1.8-$2" "mig-${3/_/-}-gnu"
	fetch_source trixie gnumach
	tar xf gnumach_*.orig.tar.xz
	source=$(echo gnumach-*/)
	options+=(-I"${source}tests/include" -I"$(echo usr/include/*-linux-gnu)")
	[[ $1 == amd64 ]] || options+=(-m32)

	mkdir stubs programs
	generate_mach_stubs "$3" "${options[@]}"
	gcc -c "${options[@]}" -DARCH_STRING_MEM{CPY,MOVE,SET,CMP} -o memory.o "$source"i386/i386/strings.c
	gcc -c "${options[@]}" stubs/*.c "$source"{kern/printf,kern/strings,util/atoi,tests/testlib*}.c \
		"$source"tests/{start,syscalls}.S "$root/lab/mach-guest/support.c"
	for program in "$source"tests/test-*.c "$root/lab/mach-guest/busy.c"; do
		gcc "${options[@]}" -static -no-pie -nostartfiles -nolibc -s -o "programs/$(basename "$program" .c)" "$program" ./*.o
	done
	# QEMU loads only a 32-bit ELF file by Multiboot.
	zcat boot/gnumach-*.gz >image
	objcopy --strip-all -O elf32-i386 image kernel
	rm -r ./*.o boot "$source" gnumach_* image stubs usr
}

# refresh_mach NAME: brings build/guests/NAME up to date.
refresh_mach() {
	local directory
	directory=$cache/$1-$(digest "${BASH_SOURCE[0]}" "$root"/lab/mach-guest/*)
	# shellcheck disable=SC2086 # three words
	cached "$directory" "building the guest $1" build_mach ${mach_kernels[$1]}
	mkdir -p "$build/guests"
	cp -rTu "$directory" "$build/guests/$1"
}
