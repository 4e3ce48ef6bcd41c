# Locally, from the repository's root, with torchtitan 0.3 installed:
#   laststep run examples/torchtitan/job.yaml --preempt-at 4
# On a cluster, it needs an image with torchtitan, this folder and docs/,
# and a ReadWriteMany claim named `checkpoints`.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: torchtitan
spec:
  workers: 2
  ranksPerWorker: 2
  preload: [torch, torch._dynamo, datasets, torchtitan.trainer, laststep.torchtitan]
  checkpoint:
    path: /checkpoints/$(JOB_NAME)
    everySteps: 5
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, -m, laststep.torchtitan]    # in place of torchtitan.train
          args:
            - --module=examples.torchtitan.recipe
            - --config=debugmodel
            - --parallelism.tensor_parallel_degree=2
            - --training.steps=12
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
