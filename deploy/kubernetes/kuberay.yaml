# One server on a Ray head, with its stages on workers that come and go. It needs the KubeRay operator, and the
# ConfigMap and Secret of server.yaml. Give each stage `cpus` or `gpus`, since that is what makes Ray add a worker.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: omni-orchestrate
spec:
  entrypoint: >-
    omni-orchestrate serve /graph/stages.yaml --host 0.0.0.0 --log-format json --set limits.placement_seconds=600
  backoffLimit: 10
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app: omni-orchestrate-head}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
        spec:
          securityContext: &user {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
          containers:
            - name: head
              image: &image omni-orchestrate:0.1  # your build of the Dockerfile
              envFrom: &keys [secretRef: {name: omni-keys}]
              # The head's Service gets only the ports that are named here. KubeRay submits the job through `dashboard`.
              ports:
                - {name: http, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              # These ask Ray, because the server starts only once the head is ready.
              readinessProbe: &ray
                httpGet: {path: /api/local_raylet_healthz, port: 52365}
                initialDelaySeconds: 15
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *ray
              volumeMounts: &mounts
                - {name: graph, mountPath: /graph}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: graph, configMap: {name: omni-graph}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
    workerGroupSpecs:
      - groupName: stages
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 150
            containers:
              - name: worker
                image: *image
                envFrom: *keys
                # After SIGTERM the node drains for this long: enough for its replicas to load elsewhere.
                env: [{name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "120"}]
                resources:  # for a GPU, add nvidia.com/gpu
                  limits: {cpu: "4", memory: 8Gi}
                readinessProbe: *ray
                livenessProbe: *ray
                volumeMounts: *mounts
            volumes: *volumes
---
apiVersion: v1
kind: Service
metadata:
  name: omni-orchestrate
spec:
  selector: {app: omni-orchestrate-head}
  ports: [{name: http, port: 80, targetPort: http}]
