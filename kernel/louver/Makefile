# SPDX-License-Identifier: GPL-2.0-only
# Included by KVM's own Makefile.

kvm-y += louver/views.o

kvm-intel-y += $(addprefix louver/, device.o displaced.o emit.o execute.o exits.o \
	frames.o gates.o inspect.o remote.o roots.o skeleton.o unwind.o vcpu.o vm.o \
	walk.o window.o)
