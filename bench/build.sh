# shellcheck shell=bash disable=SC2154
# The disks of the benchmark's guests, in build/bench/disks.

programs=(dash coreutils grep util-linux e2fsprogs bzip2 xz-utils perl gnugo gcc libc6-dev make fsmark
	redis-server postgresql-15 apache2-bin apache2-utils nginx)

build_programs_disk() {
	unpack_with_dependencies tree "${programs[@]}"
	# Only PostgreSQL's compiler needs these, and it is off.
	rm -rf tree/usr/lib/*-linux-gnu/{libLLVM*,libz3*} tree/usr/lib/postgresql/*/lib/bitcode
	mkdir -p tree/{bench,data,dev,proc,run,sys,tmp} tree/var/lib/nginx
	add_accounts tree
	echo "127.0.0.1 localhost" >tree/etc/hosts
	ldconfig -r tree
	make_disk tree programs.img
	rm -r tree
}

# build_meter FILE [GCC-OPTION]...
build_meter() {
	gcc -O2 -Wall -Werror -D_FILE_OFFSET_BITS=64 -static -s -o "$@" "$here"/guest/{meter,operations,footprint}.c
}

# build_scripts_disk KERNEL: our own files, and the modules for that guest.
build_scripts_disk() {
	local tree kernel architecture
	need_guest_kernel "$1"
	tree=$(mktemp -d)
	chmod 755 "$tree"
	cp -r "$here"/guest/{setup,workload,unit.c,*.conf,sql} "$disks/meter" "$tree"
	[[ $architecture == amd64 ]] || build_meter "$tree/meter" -m32
	chmod -R a+rX "$tree"
	copy_modules "$kernel" "$tree/modules" ext4
	make_disk "$tree" "$disks/$1.img"
	rm -r "$tree"
}

# need_bench_disks KERNEL...: sets $disks.
need_bench_disks() {
	local directory name
	directory=$cache/programs-$(digest - <<<"${programs[*]} $(declare -f build_programs_disk)")
	disks=$build/bench/disks
	cached "$directory" "fetching the benchmark's programs" build_programs_disk
	mkdir -p "$disks"
	ln -sf "$directory/programs.img" "$disks"
	if [[ " $* " == *" pae "* ]]; then
		cached "$directory-i386" "fetching their 32-bit builds" from_suite deb bookworm i386 build_programs_disk
		ln -sf "$directory-i386/programs.img" "$disks/programs-32.img"
	fi
	build_meter "$disks/meter"
	for name; do
		build_scripts_disk "$name"
	done
}
