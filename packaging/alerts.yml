# Prometheus' alerting rules for Louver. They expect the scrape job to be called "louver".
groups:
  - name: louver
    rules:
      - alert: LouverRequiredVmUnprotected
        expr: >-
          (louver_vm_isolated{policy="required"} == 0 unless louver_vm_held == 1)
          or delta(louver_vm_unprotected_seconds_total{policy="required"}[5m]) > 0
          or (louver_vm_unprotected_seconds_total{policy="required"} > 0
          unless ignoring(policy) last_over_time(louver_vm_unprotected_seconds_total[1h] offset 5m))
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} requires protection, and is or was just without it"
      - alert: LouverVmHeld
        expr: louver_vm_held == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} is held, since it requires protection and cannot have it"
      - alert: LouverPreferredVmUnprotected
        expr: louver_vm_isolated{policy="preferred"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} is unprotected; the host's journal says why"
      - alert: LouverVmOverBudget
        expr: louver_vm_over_budget == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} has spent its budget of exits; see louver vm report"
      - alert: LouverHostNotReady
        expr: louver_host_ready == 0 unless (louver_host_open_to_meltdown == 0 unless louver_host_enhanced_ibrs == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot protect VMs; louver check says why"
      - alert: LouverPolicyWrong
        expr: louver_policy_valid == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs on its last good policy; see louver daemon --check"
      - alert: LouverRequiredRuleUnmatched
        expr: louver_policy_rule_unmatched{policy="required"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "No VM on {{ $labels.instance }} gets the rule {{ $labels.rule }}; see louver daemon --check"
      - alert: LouverDaemonDown
        expr: up{job="louver"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no daemon, so new guests get no gates"
