# For `promtool test rules`.
rule_files: [../../packaging/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a lapse between two scrapes is noticed, and a steady guest is not
    interval: 1m
    input_series:
      - {series: 'louver_vm_isolated{name="web", policy="required"}', values: 1x20}
      - {series: 'louver_vm_unprotected_seconds_total{name="web", policy="required"}', values: 0x9 2x10}
    alert_rule_test:
      - {alertname: LouverRequiredVmUnprotected, eval_time: 9m}
      - alertname: LouverRequiredVmUnprotected
        eval_time: 11m
        exp_alerts:
          - exp_labels: {name: web, policy: required, severity: critical}
            exp_annotations: {summary: "web requires protection, and is or was just without it"}
      - {alertname: LouverRequiredVmUnprotected, eval_time: 19m}
  - name: an old lapse is not new after a failed scrape, or under a stricter policy
    interval: 1m
    input_series:
      - {series: 'louver_vm_unprotected_seconds_total{name="web", policy="required"}', values: 2x9 stale 2x10}
      - {series: 'louver_vm_unprotected_seconds_total{name="db", policy="preferred"}', values: 2x12 stale}
      - {series: 'louver_vm_unprotected_seconds_total{name="db", policy="required"}', values: _x13 2x8}
    alert_rule_test:
      - {alertname: LouverRequiredVmUnprotected, eval_time: 15m}
  - name: a spent budget is reported
    interval: 1m
    input_series:
      - {series: 'louver_vm_over_budget{name="web"}', values: 0 0 1}
    alert_rule_test:
      - {alertname: LouverVmOverBudget, eval_time: 1m}
      - alertname: LouverVmOverBudget
        eval_time: 2m
        exp_alerts:
          - exp_labels: {name: web, severity: warning}
            exp_annotations: {summary: "web has spent its budget of exits; see louver vm report"}
  - name: a held guest is reported as held, and not as unprotected
    interval: 1m
    input_series:
      - {series: 'louver_vm_isolated{name="web", policy="required"}', values: 0x5}
      - {series: 'louver_vm_held{name="web", policy="required"}', values: 1x5}
    alert_rule_test:
      - {alertname: LouverRequiredVmUnprotected, eval_time: 2m}
      - alertname: LouverVmHeld
        eval_time: 2m
        exp_alerts:
          - exp_labels: {name: web, policy: required, severity: critical}
            exp_annotations: {summary: "web is held, since it requires protection and cannot have it"}
  - name: a preferred guest has five minutes, and one that is off has for ever
    interval: 1m
    input_series:
      - {series: 'louver_vm_isolated{name="db", policy="preferred"}', values: 0x10}
      - {series: 'louver_vm_isolated{name="ci", policy="off"}', values: 0x10}
    alert_rule_test:
      - {alertname: LouverPreferredVmUnprotected, eval_time: 4m}
      - alertname: LouverPreferredVmUnprotected
        eval_time: 6m
        exp_alerts:
          - exp_labels: {name: db, policy: preferred, severity: warning}
            exp_annotations: {summary: "db is unprotected; the host's journal says why"}
  - name: a host that is not ready matters only if its processor needs Louver
    interval: 1m
    input_series:
      - {series: 'louver_host_ready{instance="amd"}', values: 0x12}
      - {series: 'louver_host_open_to_meltdown{instance="amd"}', values: 0x12}
      - {series: 'louver_host_enhanced_ibrs{instance="amd"}', values: 0x12}
      - {series: 'louver_host_ready{instance="icelake"}', values: 0x12}
      - {series: 'louver_host_open_to_meltdown{instance="icelake"}', values: 0x12}
      - {series: 'louver_host_enhanced_ibrs{instance="icelake"}', values: 1x12}
    alert_rule_test:
      - alertname: LouverHostNotReady
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: icelake, severity: warning}
            exp_annotations: {summary: "icelake cannot protect VMs; louver check says why"}
