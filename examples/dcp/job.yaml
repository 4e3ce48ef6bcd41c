# Locally, from the repository's root:
#   laststep run examples/dcp/job.yaml --preempt-at 12
# On a cluster, it needs an image with PyTorch and this folder,
# and a ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: dcp
spec:
  workers: 2
  preload: [torch, torch._dynamo, torch.distributed.fsdp, laststep.dcp]
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
    everySteps: 10
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/dcp/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
