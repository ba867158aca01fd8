// Compares the processor's IA32_SPEC_CTRL with what a script expects of it, in guests and in the host.
#include "tracer.h"

namespace tracer {

namespace {

// lab/host/tracer.sh knows the last two.
constexpr Bit32u SPEC_CTRL = 0x48, GUEST_BITS_MSR = 0x4c566000, HOST_VALUE_MSR = 0x4c567000;
// KVM changes the value a few dozen instructions before a VM entry, and puts it back as soon after the exit.
constexpr u64 HOST_GRACE = 200;

u64 guest_bits;
std::optional<u64> host_value;
// For how many instructions each processor has run the host with another value, since it last had its own or a guest.
std::array<u64, MAX_CPUS> strays;

} // namespace

void check_spec_ctrl(BX_CPU_C &cpu, Mode mode, u64 run)
{
    const u64 value = cpu.msr.ia32_spec_ctrl;
    u64 &stray = strays[cpu.which_cpu()];

    if (mode >= GUEST_KERNEL && (value & guest_bits) != guest_bits)
        counts[INSTRUCTIONS_WITHOUT_BITS][mode] += run;
    if (mode >= GUEST_KERNEL || value == host_value.value_or(value)) {
        stray = 0;
        return;
    }
    if (stray <= HOST_GRACE && stray + run > HOST_GRACE)
        counts[HOST_VALUE_LAPSES][mode]++;
    stray += run;
}

// Bochs calls this before the write, so what has run until now is still counted with the old value.
void write_spec_ctrl_msr(BX_CPU_C &cpu, Bit32u index, Bit64u value)
{
    if (index == SPEC_CTRL)
        mode_changed(cpu);
    if (index == GUEST_BITS_MSR)
        guest_bits = value;
    if (index == HOST_VALUE_MSR)
        host_value = value;
}

} // namespace tracer
