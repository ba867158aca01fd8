// Counts a guest's crossings between user and kernel, and those that lack a mitigation. It does
// not ask who runs one: the guest, a gate or the host.
#include <unordered_map>

#include "tracer.h"

namespace tracer {

namespace {

// Only so many of the guest's instructions may lie between VERW and user mode.
constexpr u64 MAX_AFTER_VERW = 8;
// Intel's sequence for clearing branch history nests one call so deep, and ends with LFENCE.
constexpr unsigned BHB_DEPTH = 5;

enum Phase { UNKNOWN, IN_USER, ENTERING, IN_KERNEL };

struct Calls {
    u64 last;
    unsigned depth;
    bool were_nested;
};

struct Processor {
    u64 vmcs;
    Phase *phase;
    // Since it last ran a guest's user mode.
    bool is_fenced, is_history_clear;
    // The host's and the guest's, since an exit can fall in the middle of the sequence.
    std::array<Calls, 2> calls;
    // The guest's count of instructions at the last VERW. The host's serves the next to run.
    std::optional<u64> verw;
    bool has_host_verw;
};

std::unordered_map<u64, Phase> phases_by_vmcs;
std::array<Processor, MAX_CPUS> processors;

Processor &in_guest(BX_CPU_C &cpu)
{
    Processor &processor = processors[cpu.which_cpu()];

    if (processor.phase == nullptr || processor.vmcs != cpu.vmcsptr) {
        processor.vmcs = cpu.vmcsptr;
        processor.phase = &phases_by_vmcs[cpu.vmcsptr];
        processor.verw.reset();
    }
    if (processor.has_host_verw)
        processor.verw = guest_instructions(cpu);
    processor.has_host_verw = false;
    return processor;
}

Calls &calls_of(BX_CPU_C &cpu)
{
    return processors[cpu.which_cpu()].calls[cpu.in_vmx_guest ? 1 : 0];
}

} // namespace

// A watch may end in the middle of a crossing, whose mitigations must not count for the next watch.
void forget_crossings()
{
    processors = {};
    phases_by_vmcs.clear();
}

// An instruction of the guest's has been fetched.
void note_mode(BX_CPU_C &cpu)
{
    Processor &processor = in_guest(cpu);
    Phase &phase = *processor.phase;

    if (!cpu.user_pl) {
        phase = phase == IN_USER || phase == ENTERING ? ENTERING : IN_KERNEL;
        return;
    }
    if (phase == ENTERING || phase == IN_KERNEL) {
        count(cpu, RETURNS);
        if (!processor.verw || guest_instructions(cpu) - *processor.verw > MAX_AFTER_VERW)
            count(cpu, RETURNS_WITHOUT_VERW);
    }
    phase = IN_USER;
    processor.is_fenced = processor.is_history_clear = false;
    processor.calls = {};
    processor.verw.reset();
}

// A kernel swaps GS before it uses anything of its own, so an entry is judged then.
void swapped_gs(BX_CPU_C &cpu)
{
    if (!uses_ept(cpu))
        return;
    const Processor &processor = in_guest(cpu);

    if (*processor.phase != ENTERING)
        return;
    *processor.phase = IN_KERNEL;
    count(cpu, ENTRIES);
    count(cpu, ENTRIES_WITHOUT_FENCE, processor.is_fenced ? 0 : 1);
    count(cpu, ENTRIES_WITHOUT_BHB, processor.is_history_clear ? 0 : 1);
}

void branched(BX_CPU_C &cpu, unsigned what, Bit64u from)
{
    Calls &calls = calls_of(cpu);

    if (what == BX_INSTR_IS_CALL) {
        calls.depth = from == calls.last ? calls.depth + 1 : 1;
        calls.last = from;
        calls.were_nested |= calls.depth == BHB_DEPTH;
    } else if (what == BX_INSTR_IS_RET) {
        calls.depth = 0;
    }
}

void fenced(BX_CPU_C &cpu)
{
    Processor &processor = processors[cpu.which_cpu()];

    processor.is_fenced = true;
    processor.is_history_clear |= calls_of(cpu).were_nested;
}

void cleared_buffers(BX_CPU_C &cpu)
{
    if (uses_ept(cpu))
        in_guest(cpu).verw = guest_instructions(cpu);
    else
        processors[cpu.which_cpu()].has_host_verw = true;
}

} // namespace tracer
