# SPDX-License-Identifier: GPL-2.0-only
# Included by KVM's own Makefile.

kvm-y += louver/views.o

kvm-intel-y += $(addprefix louver/, arming.o attend.o cell.o copy.o device.o displaced.o emit.o emulate.o \
	entry.o execute.o exits.o fit.o frames.o gates.o granted.o history.o host.o inspect.o \
	layout.o loan.o lowpages.o mitigations.o plan.o ports.o reference.o refresh.o remote.o room.o \
	roots.o scan.o sentry.o skeleton.o standby.o standins.o step.o stores.o succession.o trackers.o \
	unwind.o vcpu.o vm.o walk.o window.o)
