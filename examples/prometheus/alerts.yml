# For nodes that are scraped as the job "egress".
groups:
  - name: egress
    rules:
      - alert: EgressDown
        expr: up{job="egress"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so its sandboxes have no network.
          description: Run `egress status` there.
      - alert: EgressUnhealthy
        expr: egress_healthy == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: On {{ $labels.instance }}, the audit log, a credential's source or a repair is failing.
          description: Run `egress status` there for the cause and the fix.
      - alert: EgressCredentialLeak
        expr: increase(egress_denials_total{reason=~"credential-leak|token-minting"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: A worker on {{ $labels.instance }} was stopped for {{ $labels.reason }}.
          description: A leak means that it has a real key from somewhere else. See `egress logs --denied`.
      - alert: EgressDeniedAddress
        expr: increase(egress_denials_total{reason="denied-address"}[10m]) > 100
        labels: { severity: warning }
        annotations:
          summary: A worker on {{ $labels.instance }} keeps trying cloud metadata or the inner network.
          description: Cloud SDKs try a few times of their own accord. See `egress flows`.
      - alert: EgressTrouble
        expr: increase(egress_events_total{event=~"firewall-restored|proxy-restart|records-lost|credential-not-revoked"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The agent on {{ $labels.instance }} has recorded {{ $labels.event }}.
          description: See `egress logs`.
      - alert: EgressLeftLearning
        expr: egress_learning_sandboxes > 0
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: For a day, sandboxes on {{ $labels.instance }} have been able to write to any public host.
          description: Make a policy with `egress suggest`, and turn learning off.
      - alert: EgressCaExpiring
        expr: egress_ca_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: warning }
        annotations:
          summary: A CA in use on {{ $labels.instance }} expires within 30 days.
          description: Run `egress doctor` there.
