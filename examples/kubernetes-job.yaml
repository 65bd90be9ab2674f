# Keeps one run going on Kubernetes 1.31 or later. Change the image, the memory and the bucket, then:
#
#   kubectl apply -f examples/kubernetes-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: step-budget
spec:
  # Only ends that no rule below names count against this limit: errors, stalls, and kills for
  # memory. Each may pass, or come again at the same step for ever. The count is for the whole run.
  backoffLimit: 10
  # The next pod starts only once the last one has saved and is gone.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Diverged, or paused.
      - action: FailJob
        onExitCodes: { containerName: trainer, operator: In, values: [3, 76] }
      # Preempted or evicted, or its node is gone. That holds even if it ended by a kill.
      - action: Ignore
        onPodConditions:
          - { type: DisruptionTarget, status: "True" }
      # Out of time, warned or preempted.
      - action: Ignore
        onExitCodes: { containerName: trainer, operator: In, values: [75, 129, 138, 143] }
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: trainer
          image: your-image-with-step-budget
          # With no limit, a job that outgrows its node is evicted, which would never be counted.
          resources:
            limits: { memory: 16Gi }
          # No shell in between, since that would keep the SIGTERM to itself.
          command: [step-budget, --task=text, --max_steps=1000000, --model_dir=gs://BUCKET/run]
