# The Trainer with FSDP2. For DeepSpeed, add `--zero 3` to the command. Accelerate shards only on
# accelerators. It needs an image with PyTorch, transformers and this folder, and a ReadWriteMany
# claim named `checkpoints`. It downloads distilgpt2.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: transformers-sharded
spec:
  workers: 2
  checkpoint:
    path: /checkpoints/transformers-sharded
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/transformers/sharded.py]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
