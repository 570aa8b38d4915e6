# Runs a program as four processes, two in each of two pods, and restarts it after a failure.
# Set `image` to one that has jax-weft and your program, then:
#
#     kubectl create secret generic weft-job --from-file=token=<(openssl rand -hex 32)
#     kubectl apply -f examples/kubernetes-job.yaml
#
# This manifest has not been run on a real cluster. It needs no access to the Kubernetes API.

# With `subdomain` below, gives pod 0 the name weft-job-0.weft-job.
apiVersion: v1
kind: Service
metadata:
  name: weft-job
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: weft-job
---
apiVersion: batch/v1
kind: Job
metadata:
  name: weft-job
spec:
  completionMode: Indexed
  # Both must equal WEFT_RUN_HOSTS.
  completions: 2
  parallelism: 2
  # weft-run restarts all processes together, which the Job controller does not.
  backoffLimit: 0
  # A pod that goes with its node is made again, and weft-run admits it in the old one's place.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: weft-job
      restartPolicy: Never
      # Longer than --grace, so that the launcher ends the processes and reports it.
      terminationGracePeriodSeconds: 40
      containers:
        - name: worker
          image: registry.example.com/my-jax-program:latest
          command: [weft-run]
          args:
            - --processes=2
            - --hosts=auto
            - --max-restarts=2
            # For a program that sets jax_enable_recoverability, add --max-replacements.
            - --grace=30
            # A CPU limit is a quota, and the pod still sees all of the node's cores.
            - --no-bind-cores
            - train.py
          env:
            # Kubernetes tells a pod its index, but not how many pods there are.
            - name: WEFT_RUN_HOSTS
              value: "2"
            - name: WEFT_TOKEN
              valueFrom:
                secretKeyRef:
                  name: weft-job
                  key: token
          resources:
            limits:
              cpu: 4
              memory: 8Gi
