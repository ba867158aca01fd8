/* SPDX-License-Identifier: GPL-2.0-only WITH Linux-syscall-note */
/*
 * The interface of /dev/louver. Opening it needs CAP_SYS_ADMIN. An open file is bound to one
 * VM, and every later ioctl is about that VM. Reserved fields must be zero on input.
 *
 * Louver keeps a guest's processes from reading its kernel by Meltdown. A protected VM has two
 * EPTs, called views, and the one for user mode does not map the kernel. A crossing between
 * user mode and the kernel changes view, either by a VM exit (the trap path) or in a gate, a
 * stub that runs VMFUNC. A plan tells the module where gates can go. A root is a top-level page
 * table of the guest.
 */
#ifndef LOUVER_UAPI_H
#define LOUVER_UAPI_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define LOUVER_API_VERSION 7

/* Bits of louver_info.host. Protection needs every one of the first five. */
#define LOUVER_HOST_EPT			(1 << 0)
#define LOUVER_HOST_TDP_MMU		(1 << 1)
#define LOUVER_HOST_UNRESTRICTED_GUEST	(1 << 2)
#define LOUVER_HOST_DESCRIPTOR_EXITS	(1 << 3)
#define LOUVER_HOST_PLAIN_VMX		(1 << 4)
/* Gates need these too. */
#define LOUVER_HOST_VMFUNC		(1 << 5)
#define LOUVER_HOST_EXECUTE_ONLY	(1 << 6)
/* Mode-based execute control. With it, execute rights need no tracking. */
#define LOUVER_HOST_MBEC		(1 << 7)
/* The flaws that the processor has. */
#define LOUVER_HOST_MDS			(1 << 8)
#define LOUVER_HOST_TAA			(1 << 9)
#define LOUVER_HOST_RFDS		(1 << 10)
#define LOUVER_HOST_BHI			(1 << 11)
/* The flaws against which, with this microcode, our mitigation works as Intel describes. */
#define LOUVER_HOST_STOPS_MDS		(1 << 12)
#define LOUVER_HOST_STOPS_TAA		(1 << 13)
#define LOUVER_HOST_STOPS_RFDS		(1 << 14)
#define LOUVER_HOST_STOPS_BHI		(1 << 15)
#define LOUVER_HOST_SMT			(1 << 16)
/* Only the benchmark's build of the modules has this tracker. */
#define LOUVER_HOST_L3_TRACKER		(1 << 17)
/* More flaws, and the bits of IA32_SPEC_CTRL that the processor has. IBRS counts only if enhanced. */
#define LOUVER_HOST_SPECTRE_V2		(1 << 18)
#define LOUVER_HOST_RRSBA		(1 << 19)
#define LOUVER_HOST_SSB			(1 << 20)
#define LOUVER_HOST_HAS_IBRS		(1 << 21)
#define LOUVER_HOST_HAS_STIBP		(1 << 22)
#define LOUVER_HOST_HAS_SSBD		(1 << 23)
#define LOUVER_HOST_HAS_RRSBA_DIS	(1 << 24)
#define LOUVER_HOST_HAS_BHI_DIS		(1 << 25)

struct louver_info {
	__u32 version;
	__u32 host;
};

/* EMEDIUMTYPE refuses the VM of a TDX guest. */
struct louver_bind {
	__s32 vm_fd;		/* from KVM_CREATE_VM, by way of pidfd_getfd() */
	__u32 reserved;
};

/* A vCPU's condition: what it is doing, as far as that decides whether it can be isolated. */
#define LOUVER_VCPU_SUPPORTED		0
#define LOUVER_VCPU_OFFLINE		1	/* parked, or in firmware or early boot */
#define LOUVER_VCPU_NESTED		3
#define LOUVER_VCPU_LOW_KERNEL		4	/* the kernel is not wholly in the upper half */
#define LOUVER_VCPU_UNTRACKED		5	/* the l3 tracker has missed a table */
#define LOUVER_VCPU_CELL		6	/* it uses LOUVER_CAP_CELL_VIEWS */
/* A memslot lies on the addresses of Louver's own pages. */
#define LOUVER_VCPU_NO_ROOM		7
#define LOUVER_VCPU_IN_SMM		8	/* for a moment; this tells nothing of its kernel */

/* Trackers: the ways to learn of the guest's kernel page tables; see tracking/trackers.c. */
#define LOUVER_TRACK_NONE	0
#define LOUVER_TRACK_REFERENCE	1	/* for this kernel only, if it has one; else roots */
#define LOUVER_TRACK_CR3	2
#define LOUVER_TRACK_TARGETS	3
#define LOUVER_TRACK_ROOTS	4	/* becomes cr3 where user mode runs on a copy of the root */
#define LOUVER_TRACK_L3		5	/* with LOUVER_HOST_L3_TRACKER */

/* Mitigations for other flaws, which each crossing runs, in a gate or on the trap path. */
#define LOUVER_MITIGATE_VERW	(1 << 0)	/* on the way to user mode */
#define LOUVER_MITIGATE_BHB	(1 << 1)	/* on the way into the kernel, as is the next */
#define LOUVER_MITIGATE_FENCE	(1 << 2)
#define LOUVER_MITIGATE_ALL	((1 << 3) - 1)

struct louver_protect {
	__u32 tracker;
	__u32 mitigations;
	/* With EOPNOTSUPP, the vCPU that stood in the way and its condition. */
	__u32 vcpu;
	__u32 condition;
};

/* The bits of IA32_SPEC_CTRL that can be forced. */
#define LOUVER_FORCE_IBRS	(1 << 0)
#define LOUVER_FORCE_STIBP	(1 << 1)
#define LOUVER_FORCE_SSBD	(1 << 2)
#define LOUVER_FORCE_RRSBA_DIS	(1 << 6)
#define LOUVER_FORCE_BHI_DIS	(1 << 10)

/*
 * Keeps these bits set in the processor while the guest runs, in place of any earlier set. The
 * guest, and its VMM, still read what the guest wrote. This needs no views, and lasts until
 * LOUVER_UNPROTECT. EINVAL if the processor lacks one of the bits.
 */
struct louver_force {
	__u32 bits;
	__u32 drops_views;	/* 1 also ends all else that LOUVER_UNPROTECT would */
};

#define LOUVER_VECTORS		256
#define LOUVER_MAX_EXITS	16
#define LOUVER_MAX_STEPS	16

/*
 * A path by which the kernel returns to user mode: the addresses of its instructions, in the
 * order that they run. The last is SYSRET, SYSEXIT or IRET. The first becomes a jump to an
 * exit gate.
 */
struct louver_exit_path {
	__u32 count;
	__u32 reserved;
	__u64 steps[LOUVER_MAX_STEPS];
};

/*
 * Where the guest's kernel is entered and left. All addresses are the guest's virtual ones. A
 * base below 4 GiB is that of a 32-bit kernel.
 */
struct louver_plan {
	__u64 base;		/* 2 MiB of unmapped addresses; zero removes the gates */
	__u64 syscall;		/* zero, for any entry, asks for no gate */
	__u64 sysenter;
	__u64 handlers[LOUVER_VECTORS];
	__u32 exit_count;
	__u32 vcpu;		/* whose address space the plan is for */
	struct louver_exit_path exits[LOUVER_MAX_EXITS];
};

/* Which gates a plan would give its vCPU. Nothing changes, and the VM need not be protected. */
struct louver_trial {
	struct louver_plan plan;
	__u32 has_reference;	/* LOUVER_TRACK_REFERENCE would find its table */
	__u32 syscall_gate;
	__u32 sysenter_gate;
	__u32 reserved;
	__u8 event_gates[LOUVER_VECTORS];
};

/* The causes of VM exits that stock KVM would not have taken. */
#define LOUVER_EXIT_ENTRY	0
#define LOUVER_EXIT_RETURN	1
#define LOUVER_EXIT_EXECUTE	2
#define LOUVER_EXIT_WRITE	3
#define LOUVER_EXIT_READ	4
#define LOUVER_EXIT_ROOT	5
#define LOUVER_EXIT_DESCRIPTOR	6
#define LOUVER_EXIT_VMFUNC	7
#define LOUVER_EXIT_MSR		8
#define LOUVER_EXIT_CAUSES	16

/* Why a required guest is held. */
#define LOUVER_HELD_EXPOSED	1	/* one of its processes would have run without views */
#define LOUVER_HELD_UNTESTED	2	/* the host has not passed its self-test */

struct louver_status {
	__u32 vcpus;
	__u32 protected;
	__u32 tracker;
	__u32 hidden_tables;
	__u32 executable_frames;
	__u32 exit_gates;
	__u32 mitigations;
	__u32 standing_by;	/* protection is off until another kernel starts */
	__u32 kernel_changes;	/* counts signs that another kernel may be starting */
	__u32 required;		/* no process may run without views */
	__u32 held;		/* LOUVER_HELD_*, or 0; no vCPU runs */
	__u32 ran_process;	/* this kernel has run a process under protection */
	__u32 calls;		/* counts the VM's calls for its attendant */
	__u16 forced;		/* LOUVER_FORCE_* */
	__u16 sets_forced;	/* this kernel sets those at each system call, and is left to */
	__u64 since;		/* of the last change of protection, standby, hold or forced bits; or 0 */
	__u64 exits[LOUVER_EXIT_CAUSES];
};

struct louver_range {
	__u64 base;
	__u64 size;
};

struct louver_root_registers {
	__u64 cr3;
	__u64 pdptes[4];	/* with three levels */
};

/* The kernel_base of a 32-bit kernel that has the last GiB, and so with PAE one page directory. */
#define LOUVER_PAE_BASE 0xc0000000ULL

struct louver_vcpu_state {
	__u32 vcpu;		/* input: from 0, in order of creation */
	__u32 condition;
	__u32 levels;		/* of paging: 2, 3 for PAE, 4, 5, or else 0 */
	__u32 has_views;
	__u32 copies_root;	/* user mode needs a copy of the root, not just its tables hidden */
	__u32 syscall_gates;
	__u32 sysenter_gates;
	__u32 event_gates;
	__u32 uses_pebs;
	__u32 has_cet;		/* this rules out gates too */
	__u32 has_smep;
	/* The forced bits that the processor has held at each VM exit since they changed; 0 before the first. */
	__u32 forced_seen;
	/* Whichever of lstar and sysenter is surest to be the kernel's own, or zero. */
	__u64 own_entry;
	__u64 kernel_base;	/* the lowest address that is hidden */
	/*
	 * While the vCPU runs a VM of the guest's, levels and the next four are still the
	 * guest's own.
	 */
	struct louver_root_registers root, user_root;
	__u64 lstar, sysenter, spec_ctrl;
	struct louver_range idt, gdt, ldt, tss;
};

/* Where Louver's own pages lie in guest-physical space. The first of them are the gates' code. */
#define LOUVER_WINDOW		0xfee01000ULL
#define LOUVER_CODE_PAGES	11

/*
 * What the user view holds at a guest-physical page: nothing, RAM, a page of Louver's, or
 * zeroes.
 */
#define LOUVER_PAGE_ABSENT	0
#define LOUVER_PAGE_GUEST	1
#define LOUVER_PAGE_OURS	2
#define LOUVER_PAGE_ZERO	3

#define LOUVER_MAX_PAGES	512

struct louver_pages {
	__u32 vcpu;
	__u32 count;
	__u64 gpa;
	__u8 kinds[LOUVER_MAX_PAGES];	/* output */
};

#define LOUVER_READ_RAM		0
#define LOUVER_READ_USER_VIEW	1

struct louver_read {
	__u32 vcpu;		/* for LOUVER_READ_USER_VIEW */
	__u32 source;
	__u64 gpa;		/* of a page; ENXIO if there is none */
	__u8 data[4096];	/* output */
};

#define LOUVER_MAX_HOLD_MS	30000

/*
 * Pauses the guest, so that it can be examined. Keeps every vCPU out of the guest until the
 * time is up, the file is closed, or a hold of zero releases it. The release gives ETIMEDOUT if
 * it came late.
 */
struct louver_hold {
	__u32 milliseconds;
	__u32 reserved;
};

/*
 * Standby is for a kernel that has its own KPTI. It turns protection off until the next sign of
 * another kernel. ESTALE if kernel_changes is no longer the status's, since a sign has come.
 */
struct louver_standby {
	__u32 kernel_changes;
	__u32 reserved;
};

/* What an attendant (see below) does about a required guest that it could not protect. */
#define LOUVER_ATTEND_NOTHING	0
#define LOUVER_ATTEND_ENFORCE	1	/* protection comes on, so its next process is held */
#define LOUVER_ATTEND_HOLD	2	/* it is held at once */
#define LOUVER_ATTEND_UNTESTED	3	/* the same, as LOUVER_HELD_UNTESTED */

/*
 * Makes the open file the VM's attendant, until it is closed. The file polls as
 * readable while the VM has calls that are not answered. A VM calls when it is
 * held, and at each new kernel's first process. After a boot, that process
 * waits up to LOUVER_ANSWER_MS for the answer.
 *
 * A hold lasts until the guest is no longer required. LOUVER_HELD_EXPOSED also
 * ends when its state is loaded anew, and LOUVER_HELD_UNTESTED once the host has
 * passed, if protection is on and there is no attendant. An action is dropped unless
 * kernel_changes is still the status's.
 */
struct louver_attend {
	__u32 required;
	__u32 answered;		/* the status's calls, from before the guest was examined */
	__u32 action;
	__u32 kernel_changes;
};

#define LOUVER_ANSWER_MS 5000

/* Which frames the kernel view may run, in the first 2 MiB from gpa on that has any. */
struct louver_code {
	__u64 gpa;		/* input and output; ENXIO if there is no more */
	__u64 frames[8];	/* a bit for each */
};

#define LOUVER_MAX_ROOTS	256

/*
 * Searches some of the guest's resident memory for what may be root
 * tables, since their entry at slot leads where the given one does.
 */
struct louver_roots {
	__u64 gpa;		/* where to start, and on return where to go on; ENXIO at the end */
	__u64 entry;
	__u32 count;
	__u16 levels;		/* with three, a root has four entries, and shares its page with others */
	__u16 slot;
	__u64 roots[LOUVER_MAX_ROOTS];
};

#define LOUVER_EVENT_CREATED		0	/* with protection on */
#define LOUVER_EVENT_PROTECTED		1
#define LOUVER_EVENT_UNPROTECTED	2
#define LOUVER_EVENT_STANDING_BY	3
#define LOUVER_EVENT_GATES_PLACED	4
#define LOUVER_EVENT_GATES_LIFTED	5
#define LOUVER_EVENT_KERNEL_ENDED	6
#define LOUVER_EVENT_REFERENCE_LOST	7
#define LOUVER_EVENT_HELD		8
#define LOUVER_EVENT_RELEASED		9
#define LOUVER_EVENT_RETURN_UNFIT	10	/* it ran with interrupts on, and lost its gate */
#define LOUVER_EVENT_FORCED_CHANGED	11

#define LOUVER_MAX_EVENTS	64
#define LOUVER_MAX_TRAPS	128

struct louver_event {
	__u64 time;		/* CLOCK_REALTIME, in nanoseconds */
	__u32 kind;
	__u32 number;		/* from 0, in each VM */
};

/* A VM's latest events, oldest first. */
struct louver_events {
	__u32 count;
	__u32 reserved;
	struct louver_event events[LOUVER_MAX_EVENTS];
};

struct louver_trap {
	__u64 rip;
	__u32 cause;		/* a LOUVER_EXIT_* */
	__u32 reserved;
};

/* The latest VM exits that Louver caused on a vCPU, oldest first. */
struct louver_traps {
	__u32 vcpu;		/* input */
	__u32 count;
	struct louver_trap traps[LOUVER_MAX_TRAPS];
};

/* The plan in force, or zeroes, and which of its exits still fit the guest's text. */
struct louver_placed {
	struct louver_plan plan;
	__u8 exit_gates[LOUVER_MAX_EXITS];
};

/*
 * A cell is a VM whose owner uses views to isolate parts of it from each other. This capability
 * is for that owner, through KVM's own ioctls. KVM_CHECK_EXTENSION gives the most views.
 * KVM_ENABLE_CAP on a vCPU takes a base, aligned to 1 GiB, and a number of views. VMFUNC then
 * selects one, and in view N the GiB at the base shows the Nth after it. KVM's emulator and its
 * dirty log see only view 0.
 *
 * The vCPU starts in view 0. KVM_RUN gives EFAULT for an address from 512 GiB on, or in a page
 * of 1 GiB. Enabling gives EBUSY if the vCPU has views of any kind.
 */
#define LOUVER_CAP_CELL_VIEWS	0x4c565201
#define LOUVER_MAX_CELL_VIEWS	128

#define LOUVER_IOCTL		0xAE

#define LOUVER_FORCE		_IOW(LOUVER_IOCTL, 0xED, struct louver_force)
#define LOUVER_FIND_ROOTS	_IOWR(LOUVER_IOCTL, 0xEE, struct louver_roots)
#define LOUVER_GET_CODE		_IOWR(LOUVER_IOCTL, 0xEF, struct louver_code)
#define LOUVER_GET_INFO		_IOR(LOUVER_IOCTL, 0xF0, struct louver_info)
#define LOUVER_BIND		_IOW(LOUVER_IOCTL, 0xF1, struct louver_bind)
#define LOUVER_PROTECT		_IOWR(LOUVER_IOCTL, 0xF2, struct louver_protect)
#define LOUVER_UNPROTECT	_IO(LOUVER_IOCTL, 0xF3)
#define LOUVER_SET_PLAN		_IOW(LOUVER_IOCTL, 0xF4, struct louver_plan)
#define LOUVER_GET_STATUS	_IOR(LOUVER_IOCTL, 0xF5, struct louver_status)
#define LOUVER_GET_VCPU		_IOWR(LOUVER_IOCTL, 0xF6, struct louver_vcpu_state)
#define LOUVER_GET_PAGES	_IOWR(LOUVER_IOCTL, 0xF7, struct louver_pages)
#define LOUVER_READ		_IOWR(LOUVER_IOCTL, 0xF8, struct louver_read)
#define LOUVER_HOLD		_IOW(LOUVER_IOCTL, 0xF9, struct louver_hold)
#define LOUVER_TRY_PLAN		_IOWR(LOUVER_IOCTL, 0xFA, struct louver_trial)
#define LOUVER_STAND_BY		_IOW(LOUVER_IOCTL, 0xFB, struct louver_standby)
#define LOUVER_GET_EVENTS	_IOR(LOUVER_IOCTL, 0xFC, struct louver_events)
#define LOUVER_GET_TRAPS	_IOWR(LOUVER_IOCTL, 0xFD, struct louver_traps)
#define LOUVER_GET_PLAN		_IOR(LOUVER_IOCTL, 0xFE, struct louver_placed)
#define LOUVER_ATTEND		_IOW(LOUVER_IOCTL, 0xFF, struct louver_attend)

#endif
