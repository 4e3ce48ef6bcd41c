# On a machine with two GPUs, from the repository's root:
#   laststep run examples/megatron/job.yaml --preempt-at 12
# On a cluster, it needs an image with Megatron-Core and this folder,
# and a ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: megatron
spec:
  workers: 1
  ranksPerWorker: 2
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
    everySteps: 10
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/megatron/train.py]
          resources:
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
