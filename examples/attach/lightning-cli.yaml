# Locally, from the repository's root:  laststep run examples/attach/lightning-cli.yaml --preempt-at 5
# It needs lightning and jsonargparse[signatures].
apiVersion: laststep.dev/v1
kind: TrainingJob
metadata:
  name: lightning-cli
spec:
  attach: true
  workers: 2
  preload: [lightning.pytorch.cli, torch._dynamo, laststep.lightning]
  checkpoint:
    path: /checkpoints/lightning-cli
  template:
    spec:
      containers:
        - name: trainer
          image: laststep-examples:0.1.0
          command: [python, examples/attach/classifier.py]
          args: [fit, --config, examples/attach/classifier.yml]
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
