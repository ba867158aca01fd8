// Follows each processor's mode, and the vCPU that it runs.
#include <unordered_map>

#include "tracer.h"

namespace tracer {

namespace {

struct Vcpu {
    u64 instructions;
    // An address that its kernel has run, or zero.
    u64 kernel_text;
    // A stale use, which the host may be about to invalidate.
    std::optional<Incident> suspicion;
    u64 deadline;
};

struct Processor {
    Mode mode;
    bool is_bare;
    // The instruction that led into this mode has not been counted yet.
    bool has_just_crossed;
    u64 counted;
    Vcpu *vcpu;
};

std::unordered_map<u64, Vcpu> vcpus_by_vmcs;
std::array<Processor, MAX_CPUS> processors;

Processor &processor_of(BX_CPU_C &cpu)
{
    return processors.at(cpu.which_cpu());
}

bool can_switch(BX_CPU_C &cpu)
{
    return cpu.vmcs.vmexec_ctrls2.VMFUNC_ENABLE();
}

// Stock KVM has the EPT's flags on whenever it has either of these exits.
bool is_in_trap_mode(BX_CPU_C &cpu)
{
    return !can_switch(cpu) && !has_ept_flags(cpu) &&
           (cpu.vmcs.vmexec_ctrls2.DESCRIPTOR_TABLE_VMEXIT() || cpu.vmcs.vmexec_ctrls1.MONITOR_TRAP_FLAG());
}

// Whether the VM entry has loaded IA32_PEBS_ENABLE with a counter's bit set.
bool enables_pebs(BX_CPU_C &cpu)
{
    constexpr u64 PEBS_ENABLE = 0x3f1, ENTRY_SIZE = 16;

    for (u64 i = 0; i < cpu.vmcs.vmentry_msr_load_cnt; i++) {
        const u64 entry = cpu.vmcs.vmentry_msr_load_addr + i * ENTRY_SIZE;

        if (read_host(entry) == PEBS_ENABLE && read_host(entry + 8) != 0)
            return true;
    }
    return false;
}

// The user view has the pages of the GDT and the LDT, even if a kernel has put one over its text.
bool is_in_descriptors(BX_CPU_C &cpu, u64 address)
{
    const auto is_among = [address](u64 base, u64 limit) {
        return base >> 12 <= address >> 12 && address >> 12 <= (base + limit) >> 12;
    };
    const auto &ldt = cpu.ldtr.cache;

    return is_among(cpu.gdtr.base, cpu.gdtr.limit) ||
           (ldt.valid != 0 && is_among(ldt.u.segment.base, ldt.u.segment.limit_scaled));
}

bool maps_kernel_page(BX_CPU_C &cpu, u64 address)
{
    const Walk walk = walk_guest(cpu, address);

    return address >= 1ULL << (cpu.long_mode() ? 63 : 31) && walk.mapped &&
           (walk.rights & USER) == 0 && !is_in_descriptors(cpu, address) && walk_ept(cpu, walk.guest).rights != 0;
}

} // namespace

void count(BX_CPU_C &cpu, Counter counter, u64 amount)
{
    counts[counter][processor_of(cpu).mode] += amount;
}

// Those of the vCPU that the processor runs, or ran last.
u64 guest_instructions(BX_CPU_C &cpu)
{
    const Vcpu *vcpu = processor_of(cpu).vcpu;

    mode_changed(cpu);
    return vcpu != nullptr ? vcpu->instructions : 0;
}

// The instruction that changes the mode counts for the new one, but it is no bare user instruction.
void mode_changed(BX_CPU_C &cpu)
{
    Processor &processor = processor_of(cpu);
    const u64 run = cpu.icount - processor.counted;
    const Mode mode = Mode((cpu.in_vmx_guest ? GUEST_KERNEL : HOST_KERNEL) + (cpu.user_pl ? 1 : 0));

    counts[INSTRUCTIONS][processor.mode] += run;
    if (processor.mode >= GUEST_KERNEL && processor.vcpu != nullptr)
        processor.vcpu->instructions += run;
    if (processor.is_bare && run != 0)
        counts[BARE_INSTRUCTIONS][processor.mode] += run - (processor.has_just_crossed ? 1 : 0);
    check_spec_ctrl(cpu, processor.mode, run);
    // An entry that faults at once counts as one instruction.
    if (processor.mode >= GUEST_KERNEL && run > 1)
        awaits_guest = false;
    if (awaits_guest)
        counts[INSTRUCTIONS_UNTIL_GUEST][processor.mode] += run;
    if (!cpu.user_pl && processor.mode == mode + 1)
        left_user_mode(cpu);
    processor.counted = cpu.icount;
    processor.has_just_crossed = mode != processor.mode || (processor.has_just_crossed && run == 0);
    processor.mode = mode;
    processor.is_bare = processor.mode == GUEST_USER && !can_switch(cpu) && !is_in_trap_mode(cpu);
}

void entered(BX_CPU_C &cpu)
{
    Vcpu &vcpu = vcpus_by_vmcs[cpu.vmcsptr];

    mode_changed(cpu);
    drop_untagged(cpu);
    processor_of(cpu).vcpu = &vcpu;
    if (enables_pebs(cpu))
        count(cpu, ENTRIES_WITH_PEBS);
    if (vcpu.suspicion && vcpu.instructions > vcpu.deadline) {
        report(*vcpu.suspicion);
        vcpu.suspicion.reset();
    }
    if (uses_ept(cpu) && is_in_trap_mode(cpu) && !cpu.user_pl && maps_kernel_page(cpu, cpu.get_rip()))
        vcpu.kernel_text = cpu.get_rip();
}

void exited(BX_CPU_C &cpu)
{
    count(cpu, EXITS);
}

void switched_ept(BX_CPU_C &cpu)
{
    count(cpu, VMFUNCS);
    drop_untagged(cpu);
}

void wrote_pkru(BX_CPU_C &cpu)
{
    count(cpu, WRPKRUS);
}

void wrote_cr3(BX_CPU_C &cpu, Bit64u operand)
{
    count(cpu, CR3_WRITES);
    if (cpu.in_vmx_guest && operand >> 63 == 0)
        drop_context(cpu);
}

void suspect(BX_CPU_C &cpu, Finding finding, u64 address, u64 grace)
{
    Vcpu &vcpu = *processor_of(cpu).vcpu;
    const Incident incident = {finding, address, cpu.prev_rip};

    mode_changed(cpu);
    if (grace == NO_GRACE) {
        report(incident);
    } else if (!vcpu.suspicion) {
        vcpu.suspicion = incident;
        vcpu.deadline = vcpu.instructions + grace;
    }
}

void excuse(BX_CPU_C &cpu)
{
    vcpus_by_vmcs[cpu.vmcsptr].suspicion.reset();
}

// A user instruction has been fetched. The kernel view is the first that VMFUNC offers, or
// without VMFUNC, one in which the kernel's text can be translated.
void check_view(BX_CPU_C &cpu, u64 address)
{
    const bool in_kernel_view =
        can_switch(cpu) ? cpu.vmcs.eptptr == read_host(cpu.vmcs.eptp_list_address)
                        : is_in_trap_mode(cpu) && maps_kernel_page(cpu, processor_of(cpu).vcpu->kernel_text);

    if (in_kernel_view)
        report({USER_IN_KERNEL_VIEW, address, cpu.prev_rip});
}

} // namespace tracer
