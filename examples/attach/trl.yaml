# Locally, from the repository's root:  laststep run examples/attach/trl.yaml --preempt-at 5
# It needs trl, and downloads distilgpt2. For GPUs, take use_cpu and bf16 out of sft.yml.
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: trl
spec:
  attach: true
  ranksPerWorker: 2
  checkpoint:
    path: /checkpoints/trl
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [trl, sft, --config, examples/attach/sft.yml, --nproc_per_node, "2"]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
