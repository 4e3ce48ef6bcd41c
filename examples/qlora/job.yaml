# Locally, from the repository's root:
#   laststep run examples/qlora/job.yaml --preempt-at 5
# On a cluster, it needs an image with Transformers, PEFT, bitsandbytes and this folder,
# and a ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: qlora
spec:
  workers: 1
  preload: [torch, torch._dynamo, transformers, peft, laststep.torch]
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
    everySteps: 4
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/qlora/train.py]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
