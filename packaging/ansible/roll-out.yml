---
# Switches hosts' KVM modules under their guests. docs/vm/roll-out.md has the variables.
- name: Check that every guest can move
  hosts: "{{ louver_hosts | default('all') }}"
  become: true
  gather_facts: false
  any_errors_fatal: true
  tasks:
    - name: Run the preflight
      ansible.builtin.import_role:
        name: louver
        tasks_from: preflight
      tags: [preflight]

- name: Switch the hosts, a batch at a time
  hosts: "{{ louver_hosts | default('all') }}"
  become: true
  gather_facts: false
  serial: "{{ louver_batch | default(1) }}"
  any_errors_fatal: true
  roles: [louver]

- name: Sum up
  hosts: "{{ louver_hosts | default('all') }}"
  gather_facts: false
  tasks:
    - name: Fail for each host that was not switched
      ansible.builtin.fail:
        msg: "{{ louver_failure }}"
      when: louver_failure is defined
