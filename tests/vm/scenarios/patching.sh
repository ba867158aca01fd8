# shellcheck shell=dash disable=SC2154,SC2034
# What changes a kernel's text, or steps through it, keeps working, and gates return. Takes $kernel.

T=/sys/kernel/tracing

# try WHAT COMMAND: the command ends with a check that it had its effect.
try() {
	must in_guest g "$2"
	pass "$1"
	expect_gates g
}

guest_options="pti=off vsyscall=emulate"
boot_with_tools g "$kernel" "$vcpus" -m 512
mark_log g
must louver vm protect g --mode gates

try "a module" "insmod /spare/*dummy.ko && ip link set dummy0 up && rmmod dummy"
try "BPF" "echo 1 >/proc/sys/net/core/bpf_jit_enable && probe filter"
try "ftrace" "echo handle_mm_fault >$T/set_ftrace_filter;\
	echo function >$T/current_tracer && probe faults 3 && grep -q handle_mm_fault $T/trace &&\
	echo nop >$T/current_tracer"
try "a kprobe" "echo 'p:mine do_madvise' >$T/kprobe_events && echo 1 >$T/events/kprobes/enable &&\
	probe faults 3 && grep -q mine: $T/trace && echo 0 >$T/events/kprobes/enable"
try "jump labels" "echo 1 >$T/events/raw_syscalls/enable && probe syscalls 3 &&\
	echo 0 >$T/events/raw_syscalls/enable && grep -q 'NR 110' $T/trace"
try "perf" "perf record -B -N --no-bpf-event -e cpu-clock -g -o /tmp/perf probe syscalls 100000 &&\
	perf report --stats -i /tmp/perf | grep 'SAMPLE events'"
try "gdb" "gdb -nx -batch -ex 'catch syscall getppid' -ex run -ex 'stepi 100' -ex delete\
	-ex continue --args /bin/probe syscalls 20 | grep -q 'exited normally'"
try "vsyscall" "probe vsyscall"

expect_isolated g "probe exposure"
expect_clean_log g "perf: interrupt took too long|hrtimer: interrupt took"
