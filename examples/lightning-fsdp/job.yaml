# Locally, from the repository's root:
#   laststep run examples/lightning-fsdp/job.yaml --preempt-at 7
# On a cluster, it needs an image with PyTorch, lightning and this folder, and a ReadWriteMany
# claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: lightning-fsdp
spec:
  workers: 2
  ranksPerWorker: 1
  preload: [lightning, torch._dynamo, laststep.lightning]
  checkpoint:
    path: /checkpoints/lightning-fsdp
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/lightning-fsdp/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
