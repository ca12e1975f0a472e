# A KubeRay RayJob with tracing on. This manifest has not been run.
# The image needs otel-rl-trace and train.py; the claim needs the access mode ReadWriteMany.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: traced-grpo
spec:
  entrypoint: python /app/train.py
  runtimeEnvYAML: |
    env_vars:
      OTEL_RL_TRACE_ENABLED: "1"
      OTEL_RL_TRACE_OUTPUT_DIR: /traces/grpo
      OTEL_EXPORTER_OTLP_ENDPOINT: http://otel-collector.monitoring:4318
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {}
      template: &pod
        spec:
          containers:
            - name: ray
              image: your-training-image
              volumeMounts:
                - { name: traces, mountPath: /traces }
          volumes:
            - name: traces
              persistentVolumeClaim: { claimName: traces }
    workerGroupSpecs:
      - groupName: rollout
        replicas: 2
        rayStartParams: {}
        template: *pod
