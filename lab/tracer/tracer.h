// What the tracer's files offer each other. It knows the Intel SDM, and none of Louver's code.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "bochs.h"
#include "cpu/cpu.h"

namespace tracer {

using u64 = std::uint64_t;

constexpr unsigned MAX_CPUS = 8;
constexpr u64 ADDRESS = 0x000ffffffffff000;

// Bits of an EPT entry.
constexpr unsigned READ = 1, WRITE = 2, EXECUTE = 4, USER_EXECUTE = 1 << 10;
// Bits of a guest's entry.
constexpr u64 PRESENT = 1, WRITABLE = 2, USER = 4, ACCESSED = 0x20, DIRTY = 0x40, LARGE = 0x80,
              GLOBAL = 0x100, NO_EXECUTE = 1ULL << 63;

constexpr unsigned shift_of(unsigned level)
{
    return 3 + 9 * level;
}

inline bool uses_ept(BX_CPU_C &cpu)
{
    return cpu.in_vmx_guest && cpu.vmcs.vmexec_ctrls2.EPT_ENABLE();
}

inline bool has_ept_flags(BX_CPU_C &cpu)
{
    return (cpu.vmcs.eptptr & 0x40) != 0;
}

inline u64 ept_of(BX_CPU_C &cpu)
{
    return cpu.vmcs.eptptr & ADDRESS;
}

inline unsigned vpid_of(BX_CPU_C &cpu)
{
    return cpu.vmcs.vmexec_ctrls2.VPID_ENABLE() ? cpu.vmcs.vpid : 0;
}

inline unsigned pcid_of(BX_CPU_C &cpu)
{
    return cpu.cr4.get_PCIDE() ? cpu.cr3 % 4096 : 0;
}

// walk.cc

// What the EPT says of a guest-physical address now.
struct Frame {
    u64 host;
    u64 leaf; // the last entry read
    unsigned level;
    unsigned rights;
};

struct Step {
    u64 guest; // where the entry lies
    Frame frame;
    u64 entry;
};

// What the guest's tables say of a linear address now.
struct Walk {
    std::array<Step, 5> steps;
    unsigned count;
    bool mapped;
    u64 guest;
    unsigned level;
    u64 rights; // WRITABLE, USER and NO_EXECUTE
};

u64 read_host(u64 address);
Frame walk_ept(BX_CPU_C &cpu, u64 guest);
Walk walk_guest(BX_CPU_C &cpu, u64 address);
bool is_global(BX_CPU_C &cpu, const Walk &walk);

// report.cc

enum Mode { HOST_KERNEL, HOST_USER, GUEST_KERNEL, GUEST_USER, MODES };
enum Counter {
    INSTRUCTIONS,
    EXITS,
    VMFUNCS,
    CR3_WRITES,
    // The rest count only while the tracer is watching.
    STRING_BYTES,
    TLB_REFILLS,
    TLB_WALKS,
    ENTRIES,
    ENTRIES_WITHOUT_FENCE,
    ENTRIES_WITHOUT_BHB,
    RETURNS,
    RETURNS_WITHOUT_VERW,
    // The host's, from the start of a watch until a guest runs.
    INSTRUCTIONS_UNTIL_GUEST,
    // Always: a guest's user instructions that ran outside any view.
    BARE_INSTRUCTIONS,
    // Always.
    WRPKRUS,
    // While the cache is modelled.
    CACHE_MISSES,
    // Always: VM entries that turn PEBS on for the guest.
    ENTRIES_WITH_PEBS,
    // Once a script has said what it expects of IA32_SPEC_CTRL.
    INSTRUCTIONS_WITHOUT_BITS,
    HOST_VALUE_LAPSES,
    COUNTERS
};
extern bool awaits_guest;
enum Finding {
    USER_IN_KERNEL_VIEW,
    STALE_FRAME,
    STALE_EXECUTE,
    STALE_TABLE,
    FLAG_WRITE,
    FINDINGS
};

struct Incident {
    Finding finding;
    u64 address;
    u64 rip;
};

extern std::array<std::array<u64, MODES>, COUNTERS> counts;
void report(const Incident &incident);

// vcpus.cc

// How many more instructions a vCPU may run before the host invalidates what it has used.
constexpr u64 NO_GRACE = 0, SHOOTDOWN_GRACE = 2000000, DIRTY_LOG_GRACE = 50000000;

void count(BX_CPU_C &cpu, Counter counter, u64 amount = 1);
u64 guest_instructions(BX_CPU_C &cpu);
void suspect(BX_CPU_C &cpu, Finding finding, u64 address, u64 grace);
void excuse(BX_CPU_C &cpu);
void check_view(BX_CPU_C &cpu, u64 address);

// counters.cc

bool read_counter_msr(BX_CPU_C &cpu, Bit32u index, u64 *value);
void left_user_mode(BX_CPU_C &cpu);

// invalidations.cc

// Which mappings of linear addresses go. What is not given is not compared.
struct Scope {
    std::optional<u64> ept;
    std::optional<unsigned> vpid, pcid;
    std::optional<u64> address;
    bool spares_global;
    // The mappings of guest-physical addresses go too.
    bool includes_frames;
};

void drop_untagged(BX_CPU_C &cpu);
void drop_context(BX_CPU_C &cpu);

// crossings.cc

void note_mode(BX_CPU_C &cpu);
void forget_crossings();

// misses.cc

void evict(BX_CPU_C &cpu, const Scope &scope);

// speculation.cc

// @run instructions have run in @mode since the last call, all with the value that the processor has now.
void check_spec_ctrl(BX_CPU_C &cpu, Mode mode, u64 run);

// tlb.cc

void use_frame(BX_CPU_C &cpu, u64 guest, const Frame &now, unsigned needed);
void use_walk(BX_CPU_C &cpu, u64 address, const Walk &now, u64 needed);
void outdate(BX_CPU_C &cpu, const Scope &scope);

// @needed has WRITABLE, USER, and NO_EXECUTE for a fetch.
inline bool permits(u64 rights, u64 needed)
{
    return ((rights ^ NO_EXECUTE) & needed) == needed;
}

} // namespace tracer
