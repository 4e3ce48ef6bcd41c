# Locally, from the repository's root:  laststep run examples/accelerate/job.yaml --preempt-at 11
# On a cluster, it needs an image with PyTorch, Accelerate and this folder, and a ReadWriteMany
# claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: accelerate-loop
spec:
  workers: 1
  ranksPerWorker: 2
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [accelerate, launch]
          args:
            - --multi_gpu  # Accelerate's name for several processes, also on CPUs
            - --num_processes=$(WORLD_SIZE)
            - examples/accelerate/train.py
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
