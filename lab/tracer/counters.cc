// Performance counters, for `lab/run --counters`. They count one event: BR_INST_RETIRED.FAR_BRANCH in user mode,
// as one for each system call, interrupt and fault. They never overflow.
#include <cstdlib>

#include "tracer.h"

#include "cpu/cpuid.h"

namespace tracer {

namespace {

constexpr unsigned GENERAL = 4, FIXED = 3, WIDTH = 48;
constexpr Bit32u VALUES = 0xc1, SELECTORS = 0x186, GLOBAL_CONTROL = 0x38f;
constexpr u64 EVENT = 0xffff, FAR_BRANCHES = 0x40c4, IN_USER_MODE = 1 << 16, ENABLED = 1 << 22;

struct Counters {
    std::array<u64, GENERAL> values, selectors;
    u64 global_control;
};

std::array<Counters, MAX_CPUS> all;
const bool are_offered = std::getenv("LAB_COUNTERS") != nullptr;

u64 *register_at(BX_CPU_C &cpu, Bit32u index)
{
    Counters &own = all[cpu.which_cpu()];

    if (!are_offered)
        return nullptr;
    if (index - VALUES < GENERAL)
        return &own.values[index - VALUES];
    if (index - SELECTORS < GENERAL)
        return &own.selectors[index - SELECTORS];
    return index == GLOBAL_CONTROL ? &own.global_control : nullptr;
}

} // namespace

void offer_counters(Bit32u leaf, cpuid_function_t &answer)
{
    if (are_offered && leaf == 0xa)
        answer = {2 | GENERAL << 8 | WIDTH << 16 | 7 << 24, 0, 0, FIXED | WIDTH << 5};
}

bool read_counter_msr(BX_CPU_C &cpu, Bit32u index, u64 *value)
{
    const u64 *found = register_at(cpu, index);

    if (found != nullptr)
        *value = *found % (1ULL << WIDTH);
    return found != nullptr;
}

void write_counter_msr(BX_CPU_C &cpu, Bit32u index, Bit64u value)
{
    // A counter takes 32 bits, and extends their sign.
    if (u64 *found = register_at(cpu, index))
        *found = index - VALUES < GENERAL ? u64(Bit32s(value)) : value;
}

bool read_counter(BX_CPU_C &cpu)
{
    const Bit32u index = cpu.get_reg32(BX_32BIT_REG_ECX);
    u64 value = 0;

    if (!are_offered)
        return false;
    if (index < GENERAL)
        read_counter_msr(cpu, VALUES + index, &value);
    cpu.set_reg64(BX_64BIT_REG_RAX, value & UINT32_MAX);
    cpu.set_reg64(BX_64BIT_REG_RDX, value >> 32);
    return true;
}

void left_user_mode(BX_CPU_C &cpu)
{
    Counters &own = all[cpu.which_cpu()];
    const bool is_switched = cpu.in_vmx_guest && cpu.vmcs.vmentry_ctrls.LOAD_PERF_GLOBAL_CTRL_MSR();

    for (unsigned i = 0; i < GENERAL; i++)
        if ((own.selectors[i] & (EVENT | IN_USER_MODE | ENABLED)) == (FAR_BRANCHES | IN_USER_MODE | ENABLED))
            own.values[i] +=
                (is_switched ? cpu.VMread64(VMCS_64BIT_GUEST_IA32_PERF_GLOBAL_CTRL) : own.global_control) >> i & 1;
}

} // namespace tracer
