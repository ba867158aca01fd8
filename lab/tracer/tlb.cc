// Each processor's TLB, as the SDM's "Caching Translation Information" allows it to be: an
// entry stays until something must invalidate it. Bochs itself walks afresh after a VM entry.
//
// An entry has a time of birth, and each tag a time of its last invalidation. Tags that
// share a slot invalidate each other, which can hide a stale use but never invent one.
#include <algorithm>
#include <vector>

#include "tracer.h"

namespace tracer {

namespace {

// Software bit of KVM's, in Linux 6.12 and in 7: the page is read-only for dirty logging alone.
constexpr u64 KVM_MAY_WRITE = 1ULL << 58 | 1ULL << 55;

template <typename T, unsigned BITS> class Slots {
public:
    T &operator()(u64 a, u64 b = 0)
    {
        return slots[(a * 0x9e3779b97f4a7c15 + b) * 0xd6e8feb86659fd93 >> (64 - BITS)];
    }

private:
    std::vector<T> slots = std::vector<T>(1U << BITS);
};

u64 now = 1;
// By host page: when a guest last tried to write to it in vain, which the host then does for it.
Slots<u64, 16> writes_denied;

// A guest-physical mapping, of 4 KiB or 2 MiB.
struct CachedFrame {
    u64 born, ept, guest, host;
    unsigned rights;
};

// A combined mapping, kept only if a table on its way is one that the guest cannot write.
struct CachedWalk {
    u64 born, ept, page;
    unsigned vpid, pcid;
    Walk walk;
};

struct Tlb {
    Slots<CachedFrame, 16> small, large;
    Slots<CachedWalk, 12> walks;
    u64 all_epts = 0, all_vpids = 0;
    Slots<u64, 12> epts, vpids, local_vpids, pcids, pages;
};

Tlb &tlb_of(BX_CPU_C &cpu)
{
    static std::vector<Tlb> tlbs(BX_SMP_PROCESSORS);

    return tlbs[cpu.which_cpu()];
}

// Another processor changes an entry first, and invalidates afterwards.
u64 usual_grace()
{
    return BX_SMP_PROCESSORS > 1 ? SHOOTDOWN_GRACE : NO_GRACE;
}

void judge_frame(BX_CPU_C &cpu, u64 guest, u64 cached_host, const Frame &frame, unsigned needed)
{
    const Finding finding = (needed & (READ | WRITE)) != 0 ? STALE_FRAME : STALE_EXECUTE;
    const bool same_page = frame.host == cached_host;
    // KVM ages a page by taking its rights away, and flushes nothing on purpose.
    const bool aged = (frame.leaf & (READ | WRITE | EXECUTE)) == 0;
    const bool logged = needed == WRITE && (frame.leaf & KVM_MAY_WRITE) != 0;

    if (!same_page || ((frame.rights & needed) == 0 && !aged))
        suspect(cpu, finding, guest, same_page && logged ? DIRTY_LOG_GRACE : usual_grace());
}

bool is_read_only(const Step &step)
{
    return (step.frame.rights & (READ | WRITE)) == READ;
}

// A guest answers for the tables that it writes, and use_frame() for a table that has moved.
bool host_changed(const CachedWalk &cached, const Walk &walk)
{
    const Walk &old = cached.walk;

    for (unsigned i = 0; i < std::min(old.count, walk.count); i++) {
        const Step &before = old.steps[i], &after = walk.steps[i];

        if (before.frame.host != after.frame.host)
            return false;
        if (((before.entry ^ after.entry) & ~(ACCESSED | DIRTY)) != 0)
            return is_read_only(before) && is_read_only(after) &&
                   writes_denied(after.frame.host >> 12) < cached.born;
    }
    return false;
}

bool holds(BX_CPU_C &cpu, const CachedWalk &cached, u64 address)
{
    Tlb &tlb = tlb_of(cpu);
    const unsigned level = cached.walk.level;

    if (cached.born == 0 || cached.page != address >> 12 || cached.ept != ept_of(cpu) ||
        cached.vpid != vpid_of(cpu) ||
        cached.born <= std::max({tlb.all_epts, tlb.all_vpids, tlb.epts(cached.ept),
                                 tlb.vpids(cached.vpid),
                                 tlb.pages(cached.vpid * 4 + level, address >> shift_of(level))}))
        return false;
    return is_global(cpu, cached.walk) ||
           (cached.pcid == pcid_of(cpu) &&
            cached.born > std::max(tlb.local_vpids(cached.vpid), tlb.pcids(cached.vpid, cached.pcid)));
}

} // namespace

void use_frame(BX_CPU_C &cpu, u64 guest, const Frame &frame, unsigned needed)
{
    Tlb &tlb = tlb_of(cpu);
    const u64 ept = ept_of(cpu), invalidated = std::max(tlb.all_epts, tlb.epts(ept));
    const bool allowed = (frame.rights & needed) != 0;

    if (needed == WRITE && !allowed)
        writes_denied(frame.host >> 12) = now++;
    for (unsigned level = 1; level <= 2; level++) {
        const u64 offset = guest % (1ULL << shift_of(level));
        CachedFrame &cached = (level == 1 ? tlb.small : tlb.large)(ept, guest - offset);
        bool valid = cached.born > invalidated && cached.ept == ept && cached.guest == guest - offset;

        if (valid && (cached.rights & needed) != 0)
            judge_frame(cpu, guest, cached.host + offset, frame, needed);
        // An EPT violation invalidates what caused it.
        if (valid && (!allowed || cached.host + offset != frame.host)) {
            cached.born = 0;
            valid = false;
        }
        if (!allowed || std::min(frame.level, 2U) != level)
            continue;
        if (valid)
            cached.rights |= frame.rights;
        else
            cached = {now, ept, guest - offset, frame.host - offset, frame.rights};
    }
}

void use_walk(BX_CPU_C &cpu, u64 address, const Walk &walk, u64 needed)
{
    CachedWalk &cached = tlb_of(cpu).walks(ept_of(cpu), address >> 12);
    const bool allowed = walk.mapped && permits(walk.rights, needed);

    if (holds(cpu, cached, address)) {
        if (allowed && (cached.walk.guest ^ walk.guest) >> 12 == 0)
            return;
        if (permits(cached.walk.rights, needed) && host_changed(cached, walk))
            suspect(cpu, STALE_TABLE, address, usual_grace());
        cached.born = 0;
    }
    if (allowed && std::any_of(walk.steps.begin(), walk.steps.begin() + walk.count, is_read_only))
        cached = {now, ept_of(cpu), address >> 12, vpid_of(cpu), pcid_of(cpu), walk};
}

// An address goes for every PCID, which too can only hide a stale use.
void outdate(BX_CPU_C &cpu, const Scope &scope)
{
    Tlb &tlb = tlb_of(cpu);

    if (scope.includes_frames)
        (scope.ept ? tlb.epts(*scope.ept) : tlb.all_epts) = now++;
    else if (!scope.vpid)
        tlb.all_vpids = now++;
    else if (scope.address)
        for (unsigned level = 1; level <= 3; level++)
            tlb.pages(*scope.vpid * 4 + level, *scope.address >> shift_of(level)) = now++;
    else if (scope.pcid)
        tlb.pcids(*scope.vpid, *scope.pcid) = now++;
    else
        (scope.spares_global ? tlb.local_vpids : tlb.vpids)(*scope.vpid) = now++;
}

} // namespace tracer
