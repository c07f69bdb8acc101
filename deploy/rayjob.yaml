# A run on Kubernetes under KubeRay 1.5.1 or later, which authOptions needs: the learner on a GPU
# head, and players on CPU workers.
# Push the two images of deploy/Dockerfile and put their names below. Copy config.yaml, its demos
# and build/ to the volume. Then:
#   kubectl create secret generic corral --from-literal=token=$(openssl rand -hex 32)
#   kubectl apply -f deploy/rayjob.yaml
# Both ports speak TLS. docs/reference/security.md says how Prometheus verifies that of the metrics.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: corral
spec:
  accessModes: [ReadWriteMany] # Every worker reads the build from it.
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: corral-learner
spec:
  selector:
    app.kubernetes.io/component: corral-learner
  ports:
    - {name: grpc, port: 7600}
    - {name: metrics, port: 9400}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: corral
spec:
  # A retry is a new cluster. It finds the run on the volume, and resumes it.
  entrypoint: >-
    corral train config.yaml --ray-address auto --env /project/build/Game.x86_64 --num-envs 32
    --listen 0.0.0.0:7600 --metrics-port 9400 --results-dir /project/results --run-id first
    --auto-resume --torch-device cuda
  entrypointNumGpus: 1
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "300" # to save
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # Its cores are the learner's, so it gets no players.
      template:
        metadata:
          labels:
            app.kubernetes.io/component: corral-learner
        spec:
          securityContext: {fsGroup: 1000}
          terminationGracePeriodSeconds: 300 # for the preStop hook to save
          containers:
            - name: head
              image: corral:cuda
              workingDir: /project
              lifecycle:
                preStop:
                  exec:
                    command: [terminate-learner, /project/results/first]
              env:
                - name: CORRAL_TOKEN
                  valueFrom:
                    secretKeyRef: {name: corral, key: token}
              resources:
                limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: project, mountPath: /project}
          volumes:
            - name: project
              persistentVolumeClaim: {claimName: corral}
    workerGroupSpecs:
      - groupName: players
        replicas: 4
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000}
            containers:
              - name: worker
                image: corral:cpu
                # KubeRay runs this before `ray start`, in place of the image's entry point.
                command: [with-display]
                resources:
                  limits: {cpu: "8", memory: 16Gi}
                volumeMounts:
                  - {name: project, mountPath: /project}
            volumes:
              - name: project
                persistentVolumeClaim: {claimName: corral}
