# Shardline on KubeRay 1.6 or later, with a GPU worker for each replica, and a router on the head and on a worker of its
# own. Set the image on the line marked CHANGE. docs/deploy-files.md has the Secret that it needs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardline
data:
  shardline.yaml: |
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    device: cuda
    tp: 1 # at most a worker's GPUs
    replicas: 1:4
    host: 0.0.0.0
    routers: 2 # the head's, and one for each pod of the group `routers`
    log-format: json
    ray-address: 127.0.0.1:6379
    wait-for-nodes: 1800
---
apiVersion: v1
kind: Service
metadata:
  name: shardline
spec:
  selector:
    ray.io/cluster: shardline
    shardline/router: "true"
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shardline-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardline
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token} # the operator makes Ray's token, in a Secret that has this cluster's name
  enableInTreeAutoscaling: true
  autoscalerOptions: {idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: &router-node # it holds a router, and no rank
      num-cpus: "0"
      object-store-memory: "200000000"
      resources: '"{\"shardline_router\": 1}"'
    template:
      metadata:
        labels: &router-labels {shardline/router: "true"}
        annotations:
          ray.io/overwrite-container-cmd: "true"
      spec:
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        terminationGracePeriodSeconds: 150 # past --shutdown-seconds
        containers:
          - name: head
            image: &image registry.example.com/shardline:cuda # CHANGE: deploy/Dockerfile's image
            # Each new head starts the service, once Ray is up. A postStart hook would hold back the pod's address
            # and the autoscaler's container, and so the workers that the service waits for.
            command: [tini, --, bash, -c]
            args:
              - |
                ulimit -n 65536
                {
                  until shardline serve --config /etc/shardline/shardline.yaml --detach --replace; do sleep 10; done
                  exec tail -n 0 -F /tmp/ray/session_latest/logs/shardline-default.log
                } &
                eval "exec $KUBERAY_GEN_RAY_START_CMD"
            envFrom:
              - secretRef: {name: shardline-keys} # HF_TOKEN and AWS_* go on to the workers with the service
            ports:
              - {name: http, containerPort: 8000}
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            # Not /health: with no replica up, a router still holds requests for one, and answers /admin and /metrics.
            readinessProbe: &routing
              httpGet: {path: /live, port: http}
              periodSeconds: 5
              timeoutSeconds: 5
            # These ask Ray, which restarts a dead router itself. A restart of the pod would reload every replica.
            startupProbe: &started
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 60
            livenessProbe: &alive
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 12
            lifecycle:
              preStop:
                exec:
                  command: [shardline, service, stop] # lets open requests end
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            volumeMounts:
              - {name: config, mountPath: /etc/shardline, readOnly: true}
              - {name: state, mountPath: /home/shardline/state}
              - {name: shared-mem, mountPath: /dev/shm}
        volumes:
          - name: config
            configMap: {name: shardline}
          - name: state # stored responses, which outlive the pod
            persistentVolumeClaim: {claimName: shardline-state}
          - name: shared-mem
            emptyDir: {medium: Memory, sizeLimit: 1Gi}
  workerGroupSpecs:
    - groupName: routers
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: *router-node
      template:
        metadata:
          labels: *router-labels
        spec:
          securityContext: *user
          containers:
            - name: router
              image: *image
              ports:
                - {name: http, containerPort: 8000}
              startupProbe: *started
              readinessProbe: *routing
              livenessProbe: *alive
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              volumeMounts:
                - {name: shared-mem, mountPath: /dev/shm}
          volumes:
            - name: shared-mem
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {object-store-memory: "200000000"} # nothing large goes through it
      template:
        spec:
          securityContext: *user
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: *image
              startupProbe: *started
              readinessProbe: *alive
              livenessProbe: *alive
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: cache, mountPath: /home/shardline/.cache}
          volumes:
            - name: shared-mem # NCCL needs more than a container's 64 MB. It counts toward the memory limit
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
            - name: cache # models and compiled kernels. A ReadWriteMany claim here saves each new worker a download
              emptyDir: {}
