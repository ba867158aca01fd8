# shellcheck shell=bash disable=SC2154
# The rows of `make test` and `make test-long`.

# On such a machine, the rows `libraries` and `libraries-long` test that back end without the lab.
has_pku() {
	[[ $(as_root "$root/target/release/louver" check || true) == *"pku is ready"* ]]
}

# Each invariant with its control, and each back end. The longest come first, so that both processors are busy until the end.
quick() {
	start_beside libraries "$here/lib/run"
	start_beside ghosts "$here/ghost/run"
	start rust cargo test --locked --workspace --manifest-path "$root/Cargo.toml" --target-dir "$root/target"
	start hostile in_lab hostile "rounds=10 lives=8" hostile
	old_kernel 2 haswell 2
	start linux-brief in_lab linux "kernel=6.1 vcpus=1 cycles=10 brief=yes" 6.1
	[[ $host_series != 6.12 ]] || start linux-on-7.3 in_lab linux "kernel=6.1 vcpus=1 cycles=10 brief=yes" 6.1 --kernel 7.3
	start controls with_controls controls "" "old windows-shaped 6.1"
	has_pku || start pku library_tests pku pku_guards
	start pagetable library_tests pagetable "cell_process cell_guards" "" --stock
	session haswell "guest_options=pti=on cpu=host state=guest_kpti standby=1"
	start daemon daemon
	start forcing-icelake with_controls forcing "" "old sets-ibrs" --cpu icelake
	start forcing-sapphire with_controls forcing "" "old sets-ibrs" --cpu sapphire
	forcing_daemon sapphire
	start untested-host with_controls untested-host "" old --package util-linux
	self_test_controls haswell hiding:hidden unwinding:exits-in-gates no-execute:hidden,crossings,vmfunc revoking:vmfunc tracking:new-tables \
		execute-only:own-code vmfunc:crossings unprotecting:unprotect
	start operator in_lab operator "" old
	start rare-paths with_controls rare-paths "" "old hostile"
	start emulation in_lab emulation cpu=host,-umip 6.1
	start bystander with_controls bystander "" old
	start tracer with_controls tracer "" "old hostile"
	start policy in_lab policy "" old
	start trackers with_controls trackers vcpus=1 old
	start roots with_controls roots "" "old hostile"
	start hostile-32 in_lab hostile-32 lives=6 "hostile-pae hostile-no-pae"
	start vmfunc library_tests vmfunc "cell_guards.Guards.test_gates test_isolation.Isolation.test_another_library test_neighbours.Results.test_call"
	start ioctls with_fuzzer with_controls ioctls "seed=0 steps=200" old
	start demo make -C "$root" demo
	start no-vmx in_lab unsupported "cause='no Intel VT-x with EPT'" old --cpu tcg
	start demo-lib make -C "$root" demo-lib
	start install "$here/install.sh"
	start hooks "$here/vm/hooks.sh"
	start kernel-names as_root "$here/vm/kernel-names.sh"
}

# Of a few minutes each.
medium() {
	local backend cpu selftests='^(mov_ss|sigreturn|single_step|syscall_nt|syscall_arg|sysret|ioperm|test_syscall)'
	start linux-6.12-cut in_lab linux "kernel=6.12 vcpus=2 cycles=10 brief=yes" 6.12 --cpus 2
	same_results selftests-cut "vcpus=1 suite=selftests passes='gates+nmi trap' only='$selftests'"
	session icelake "guest_options=pti=off cpu=host,-fsrm state=not_affected standby=1"
	for cpu in haswell skylake icelake sapphire; do
		self_test $cpu 1
	done
	self_test skylake 2
	self_test_controls skylake mbec:hidden,crossings,vmfunc
	self_test_controls sapphire forcing:forced-bits keeping-bits:forced-bits "$([[ $host_series == 6.12 ]] || echo cet:cet)"
	start low-kernel with_controls low-kernel "" "low v86"
	start low-pages with_controls low-pages "" old
	start window-36 in_lab window bits=36 6.1 --address-bits 36
	start window-39 in_lab window bits=39 6.1 --address-bits 39 --cpu skylake
	start rare-paths-2cpu with_controls rare-paths "only='dirty_ring returns_with_interrupts_on' vcpus=2" \
		"old hostile" --cpu skylake --cpus 2
	start bad-input in_lab bad-input "" old
	start emulation-umip in_lab emulation cpu=host 6.1
	start trackers-linux with_controls trackers "vcpus=1 kernel=6.1" "old 6.1"
	start mitigations in_lab mitigations "" old --cpu icelake
	forcing_daemon icelake
	# This host sets bits for itself.
	start forcing-mitigated-host with_controls forcing "" "old sets-ibrs" --cpu sapphire --host mitigated
	self_test_controls icelake forcing:forced-bits keeping-bits:forced-bits own-value:forced-bits
	start hostile-controls with_fuzzer with_controls hostile-controls "" "old hostile hostile-pae hostile-no-pae"
	start mbec with_controls mbec "" "old hostile" --cpu skylake
	for backend in process pku pagetable; do
		start "$backend-card" library_tests $backend card "" --cards
	done
	start demo-ghost make -C "$root" demo-ghost
	start roots-linux with_controls roots kernel=6.1 "old hostile 6.1"
	start pae in_lab pae vcpus=1 pae
	start pae-skylake-2vcpu in_lab pae vcpus=2 pae --cpu skylake --cpus 2
	start pae-cr3 in_lab trap-only "kernel=pae vcpus=1 feature=pae tracking=cr3" pae
	start call-gates with_controls call-gates "" hostile-pae --cpu skylake
	start no-pae in_lab trap-only "kernel=no-pae vcpus=1 feature=" no-pae
	start mach in_lab mach kernel=mach mach
	start slow-paths in_lab slow-paths "" 6.1 --cpu skylake --host giant --memory 8192
	start hostile-slow-paths in_lab hostile-slow-paths "" hostile --host giant --memory 8192
	start forecast with_controls forecast "" "old 6.1" --counters
	debian 6.1 skylake Y plain
	start variants-6.12 in_lab variants kernel=6.12 6.12
	start windows-shaped in_lab windows-shaped vcpus=2 "windows-shaped old"
	start lab "$here/lab.sh"
	start no-virtual-nmis in_lab unsupported "options=vnmi=0 cause='without virtual NMIs'" old
	start stock-modules in_lab unsupported "cause='the stock ones'" old --stock
}

long() {
	local kernel cpu letters backend modules_of_results="test_blocked test_compiled test_copies test_files test_interfaces test_sequences test_surroundings"
	# shellcheck disable=SC2034
	deadline=7200
	medium
	start_beside libraries-long "$here/lib/run" long
	start libraries-debian-13 as_root "$here/lib/in-debian-13" "$here/lib/run"
	start fuzzers fuzz_briefly
	start_beside gpgme "$here/ghost/run" gpgme
	start_beside ghost-kills env LOUVER_KILLS=1000 "$here/ghost/run" test_sealed.Crashes
	for kernel in 6.1 6.12; do
		linux "$kernel" 2 haswell 2 100
		linux "$kernel" 1 haswell 1 100
	done
	# Here vCPUs preempt one another.
	linux 6.1 2 haswell 1 100
	old_kernel 2 haswell 1
	old_kernel 1 haswell 1
	# Skylake logs dirty pages by PML, which protected VMs must do without.
	linux 6.1 1 skylake 1 10
	for cpu in skylake icelake sapphire; do
		old_kernel 2 "$cpu" 1
	done
	start variants-6.1 in_lab variants kernel=6.1 6.1 --cpus 2

	for kernel in 5.10 6.1 6.12 newest; do
		debian "$kernel" skylake Y kaslr
		debian "$kernel" haswell N bare
	done
	debian 6.1 skylake N seabios ovmf
	session sapphire "guest_options=pti=off guest_image=vmlinuz cpu=Nehalem,+la57 state=not_affected standby=0"
	start five-level in_lab trap-only "kernel=6.1 vcpus=1 feature=la57" 6.1 --cpu sapphire
	start mach-pae in_lab mach kernel=mach-pae mach-pae --cpu skylake
	start mach-64 in_lab mach kernel=mach-64 mach-64
	start life-6.1 in_lab life "kernel=6.1 vcpus=2" "6.1 tools-disk"
	start daemon-linux in_lab daemon-linux "" "6.1 tools-disk" --cpu skylake
	start nested in_lab nested "" 6.1
	start hibernation in_lab hibernation resumes=4 6.1
	start patching-6.1 in_lab patching "kernel=6.1 vcpus=1" "6.1 tools-disk" --cpu skylake
	start patching-6.12 in_lab patching "kernel=6.12 vcpus=2" "6.12 tools-disk"

	same_results selftests "vcpus=2 suite=selftests passes='gates trap+nmi gates+nmi trap'"
	start selftests-pae in_lab same-results "kernel=pae vcpus=1 suite=selftests passes='gates gates+nmi' only=_32" "pae tools-disk"
	same_results selftests-roots "vcpus=2 suite=selftests passes='gates gates+nmi' tracking=roots"
	same_results selftests-mitigated "vcpus=1 suite=selftests passes=gates+nmi mitigate=verw,bhb"
	for kernel in 6.1 6.12; do
		start "mitigations-$kernel" in_lab linux-mitigations "kernel=$kernel" "$kernel" --cpu icelake
	done
	for cpu in icelake sapphire; do
		start "forcing-linux-$cpu" in_lab forcing-linux "" "6.1 no-pae" --cpu $cpu
	done
	for letters in a-e f-m n-r s-z; do
		same_results "stressors-$letters" "vcpus=2 suite=stressors passes='gates+nmi trap' only='^[$letters]'"
	done

	start in-a-vm-self-test in_lab self-test "" old --nested
	start in-a-vm-flushing with_controls self-test-controls controls=flushing:vmfunc old --nested
	start in-a-vm-linux in_lab linux "kernel=6.1 vcpus=2 cycles=4 brief=yes" 6.1 --nested --cpus 2
	start in-a-vm-old-kernel in_lab old-kernel vcpus=2 old --nested --cpus 2
	start in-a-vm-hostile in_lab hostile "rounds=10 lives=8" hostile --nested --cpus 2

	start hostile-long in_lab hostile "rounds=100 lives=100" hostile
	start hostile-skylake in_lab hostile "rounds=10 lives=8" hostile --cpu skylake
	start hostile-2cpu in_lab hostile "rounds=10 lives=8" hostile --cpus 2
	# At the usual speed, this host takes longer over a switch of roots than the guest's tick of 4 ms, and no task runs.
	start hostile-debug on_debug_host hostile "rounds=10 lives=20" hostile --mips 500
	start hostile-slow-paths-debug in_lab hostile-slow-paths "" hostile --host debug-giant --memory 8192 --mips 500
	start hostile-32-debug on_debug_host hostile-32 lives=30 "hostile-pae hostile-no-pae" --mips 500
	start ioctls-debug with_fuzzer on_debug_host ioctls "seed=1000 steps=200" old --cpus 2
	start allocation on_debug_host allocation "" old
	start lifetimes in_lab lifetimes "cycles=1000 lifetimes=100" old
	start leak-control with_controls leak-control "cycles=50" old
	# The debug host counts each byte, but is too slow for so many.
	start lifetimes-debug on_debug_host lifetimes "cycles=12 lifetimes=7" old
	start leak-control-debug on_debug_host leak-control "cycles=3" old
	start fleet in_lab fleet "" old --cpus 2
	host_memory anonymous plain haswell 1
	host_memory anonymous mitigated skylake 2
	host_memory hugetlbfs mitigated haswell 1
	# Root views have copies of many more of KVM's entries.
	start host-memory-roots in_lab host-memory "backing=anonymous vcpus=2 tracking=roots" 6.1 --host mitigated --cpu skylake --cpus 2
	start host-memory-roots-ring in_lab host-memory "backing=hugetlbfs vcpus=1 tracking=roots" 6.1 --host mitigated
	for letters in a-h i-r s-z; do
		start "kvm-selftests-$letters" kvm_selftests "$letters"
	done

	start pku-all library_tests pku "pku_guards test_isolation test_neighbours test_calls test_bad_input"
	start pku-results library_tests pku "$modules_of_results"
	start pku-programs library_tests pku "test_programs shell test_sharing"
	has_pku || start pku-kills library_tests pku test_sharing.Database kills=1000
	has_pku || start pku-outside library_tests pku "outside outside_shell"
	for backend in pagetable vmfunc; do
		start "$backend-all" library_tests $backend "cell_process cell_guards test_isolation test_neighbours test_calls test_bad_input"
		start "$backend-results" library_tests $backend "$modules_of_results"
		start "$backend-programs" library_tests $backend "test_programs shell test_sharing.Locks test_sharing.Port"
		start "$backend-many" library_tests $backend many_libraries
		start "$backend-kills" library_tests $backend test_sharing.Database kills=1000
		start "$backend-outside" library_tests $backend outside
	done
	start pagetable-kernel library_tests pagetable outside_kernel
	start pagetable-intel library_tests pagetable "cell_process cell_guards test_isolation" "" --cpu haswell --stock
	start vmfunc-2cpu library_tests vmfunc "cell_process cell_guards" "" --cpus 2
	start library-counts library_counts
	start cell-refusals with_libraries cell-refusals ""

	start ghosts-in-a-guest with_ghosts ghosts "" --cpu tcg
	start agents-in-a-guest with_ghosts agents "" --cpu tcg
	start ghost-cache with_ghosts ghost-cache "" --cpu icelake --cat
	start ghost-resctrl real_resctrl

	start packages-bookworm packages bookworm
	start packages-trixie packages trixie
	start packages-7.2 packages trixie 7.2
	start packages-7.3 packages trixie 7.3
	start from-git from_git
	start role "$here/vm/role/run"
	wait
	start libvirt libvirt
	start secure-boot secure_boot
	# Each of these takes both processors.
	wait
	start migration on_pair migration moves=50 6.1 --add "$built/stock"
	wait
	start downtime on_pair downtime "" 6.1 --add "$built/stock"
	wait
	start newer-host on_pair newer-host series=7.3 6.1 --kernel 6.12 --kernel-of-b 7.3
	wait
	start roll-out roll_out
}
