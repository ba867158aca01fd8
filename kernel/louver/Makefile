# SPDX-License-Identifier: GPL-2.0-only
# Included by KVM's own Makefile. The folders are layers, lowest first: each calls only those before it.

kvm-y += louver/kvm/views.o

kvm-intel-y += $(addprefix louver/kvm/, emulate.o host.o ports.o spec_ctrl.o)
kvm-intel-y += $(addprefix louver/base/, attend.o history.o remote.o)
kvm-intel-y += $(addprefix louver/guest/, fingerprint.o layout.o lowpages.o reference.o room.o scan.o walk.o)
kvm-intel-y += $(addprefix louver/memory/, copy.o frames.o granted.o listing.o rootviews.o shadows.o standins.o window.o)
kvm-intel-y += $(addprefix louver/tracking/, execute.o known.o roots.o trackers.o)
kvm-intel-y += $(addprefix louver/gates/, assemble.o displaced.o entries.o fit.o gates.o returns.o skeleton.o unwind.o)
kvm-intel-y += $(addprefix louver/writes/, loan.o refresh.o step.o stores.o)
kvm-intel-y += $(addprefix louver/life/, arming.o forget.o succession.o vm.o)
kvm-intel-y += $(addprefix louver/run/, callgate.o cell.o entry.o exits.o faults.o forcing.o ldt.o mitigations.o sentry.o vcpu.o)
kvm-intel-y += $(addprefix louver/control/, device.o inspect.o plan.o protect.o reports.o)
kvm-intel-y += louver/module.o
