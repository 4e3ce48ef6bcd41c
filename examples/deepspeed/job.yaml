# Locally, from the repository's root:
#   laststep run examples/deepspeed/job.yaml --preempt-at 12
# On a cluster, it needs an image with DeepSpeed and this folder,
# and a ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: deepspeed
spec:
  workers: 2
  ranksPerWorker: 1
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
    everySteps: 10
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [deepspeed, examples/deepspeed/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
