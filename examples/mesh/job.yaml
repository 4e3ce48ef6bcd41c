# Locally, from the repository's root:  laststep run examples/mesh/job.yaml --preempt-at 20
# On a cluster, it needs an image with PyTorch and this folder, and a ReadWriteMany claim
# named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: mesh
spec:
  workers: 2
  ranksPerWorker: 4
  preload:
    - torch
    - torch._dynamo
    - torch.distributed.fsdp
    - torch.distributed.pipelining
    - torch.distributed.tensor.parallel
    - laststep.torch
  checkpoint:
    path: /checkpoints/mesh
    everySteps: 25
    keep: 3
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/mesh/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
