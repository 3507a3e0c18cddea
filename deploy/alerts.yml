# Prometheus alert rules for `cnnreg serve --metrics`. The thresholds are starting points; fit them to your service.
groups:
  - name: cnnreg
    rules:
      - alert: CnnregDown
        expr: up{job="cnnreg"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} doesn't answer Prometheus"

      - alert: CnnregCallsFail
        # Of the calls that run a model, as probes and the console's calls would dilute the share.
        expr: |
          sum by (instance) (rate(cnnreg_calls_total{method=~"Classify.*|Embed|Locate|ScoreMap|Model.*Infer", status=~"INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m]))
            / sum by (instance) (rate(cnnreg_calls_total{method=~"Classify.*|Embed|Locate|ScoreMap|Model.*Infer"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls; see its log"

      - alert: CnnregOverloaded
        expr: |
          sum by (instance) (rate(cnnreg_calls_total{status="RESOURCE_EXHAUSTED"}[5m]))
            / sum by (instance) (rate(cnnreg_calls_total{method=~"Classify.*|Embed|Locate|ScoreMap|Model.*Infer"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of its calls; add a replica"

      - alert: CnnregRestarting
        expr: increase(cnnreg_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps replacing processes that die or hang"

      - alert: CnnregVersionFailsToLoad
        expr: sum by (instance, model) (increase(cnnreg_load_failures_total[5m])) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't load {{ $labels.model }}"

      - alert: CnnregRegistryUnreachable
        expr: increase(cnnreg_registry_errors_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can't read the registry, so it doesn't follow aliases"

      - alert: CnnregUnfamiliarImages
        expr: |
          sum by (model) (increase(cnnreg_unfamiliar_total{role!="shadow"}[30m]))
            / (sum by (model) (increase(cnnreg_confidence_count{role!="shadow"}[30m])) > 100) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the images that {{ $labels.model }} gets are unlike its training images"
