# Locally, from the repository's root:  laststep run examples/trl/job.yaml --preempt-at 7
# It downloads distilgpt2. Add `--method dpo` or `--qlora` to the command for the other methods.
# On a cluster, it needs an image with PyTorch, trl, peft, bitsandbytes and this folder, and a
# ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: trl
spec:
  workers: 1
  ranksPerWorker: 1
  checkpoint:
    path: /checkpoints/trl
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/trl/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
