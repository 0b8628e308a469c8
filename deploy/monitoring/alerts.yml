# Each rule is a measure and a threshold. Set the two on latency to what your users need.
# On a server with several models, each fires for one model, which its label `model` names.
groups:
  - name: shardline
    rules:
      - alert: ShardlineUnreachable
        expr: up{job="shardline"} < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: The router is down, or Prometheus has the wrong API key.

      - alert: ShardlineNoReplica
        expr: >-
          sum by (instance, model) (increase(shardline_refusals_total{reason="start_failed"}[5m])) > 0
          or sum by (instance, model) (shardline_replica_up) + max by (instance, model) (shardline_asleep) < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ or $labels.model $labels.instance }} is up, and it is not asleep.
          description: Run `shardline admin status` for each replica's state and last error.

      - alert: ShardlineReplicaDown
        expr: shardline_replica_up + ignoring (replica) group_left shardline_asleep < 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} has been down for 10 minutes.
          description: It fails to start, or the cluster has no room for it.

      - alert: ShardlineReplicaRestarting
        expr: increase(shardline_restarts_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} has restarted 3 times or more in 15 minutes.
          description: The log names the rank and the cause each time.

      - alert: ShardlineFailovers
        expr: increase(shardline_failovers_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: Requests failed over from replica {{ $labels.replica }}.
          description: Their clients saw a pause. The log has each request's id.

      - alert: ShardlineRequestsFailing
        expr: >-
          sum by (instance, model) (rate(shardline_failures_total[5m]))
          / sum by (instance, model) (
            rate(shardline_failures_total[5m]) + rate(shardline_request_duration_seconds_count[5m])
          ) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests that reach a replica fail."
          description: The log has each one's error code.

      - alert: ShardlineOverloaded
        expr: rate(shardline_refusals_total{reason="overloaded"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize }} requests a second are refused with 429."
          description: Every replica's queue is full. Add replicas with `shardline admin scale`.

      - alert: ShardlineSlowFirstToken
        expr: histogram_quantile(0.95, rate(shardline_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.replica }}, 5% of first tokens take over {{ $value | humanizeDuration }}.
          description: If the queue wait is most of it, add replicas. If not, prompts are long and miss the cache.

      - alert: ShardlineSlowTokens
        expr: histogram_quantile(0.95, rate(shardline_time_per_token_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.replica }}, 5% of tokens take over {{ $value | humanizeDuration }}.
          description: Lower --max-running or --prefill-seconds, or quantize the model.

      - alert: ShardlineLongQueue
        expr: histogram_quantile(0.95, rate(shardline_queue_wait_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: On {{ $labels.replica }}, 5% of sequences wait over {{ $value | humanizeDuration }} to start.
          description: Add replicas, or raise --max-running if the KV cache has room.

      - alert: ShardlineKvCacheFull
        expr: avg_over_time(shardline_kv_cache_usage_ratio[5m]) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sequences hold {{ $value | humanizePercentage }} of {{ $labels.replica }}'s KV cache.
          description: Nothing is left for cached prefixes. Add replicas, or quantize the model to make room.

      - alert: ShardlinePreempting
        expr: rate(shardline_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} preempts {{ $value | humanize }} sequences a second.
          description: It recomputes them later. Lower --max-running, or give it a larger KV cache.

      - alert: ShardlineKvTierFaults
        expr: sum without (replica) (rate(shardline_kv_tier_faults_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV tier "{{ $labels.tier }}" keeps failing as {{ $labels.kind }}.
          description: Answers are not affected, but prefixes are recomputed. Check the store's disk or the network.

      - alert: ShardlineRouterDown
        expr: shardline_router_up < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Router {{ $labels.router }} has not been replaced.
          description: The other routers serve. The log says why it fails, unless the cluster has no room for it.

      - alert: ShardlineRouterBusy
        expr: rate(process_cpu_seconds_total{job="shardline"}[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A router uses {{ $value | humanizePercentage }} of a core.
          description: It relays every token on one core, so more replicas will not help. Raise --routers.

      - alert: ShardlineSourceFault
        expr: shardline_source_faults > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A model's source could not restart a replica or be rolled back to.
          description: /admin/status gives the reason in source_faults. Restore the source, or load another.

      - alert: ShardlineKeysFileFault
        expr: shardline_keys_file_fault > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The file of API keys is broken, so its last good keys are in use and a restart would fail.
          description: /admin/status gives the line at fault in keys_file_fault.
