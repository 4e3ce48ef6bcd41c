seed_everything: 0
trainer:
  num_nodes: 2
  devices: 1
  strategy: ddp
  max_epochs: 3
  logger: false
  enable_progress_bar: false
  default_root_dir: .laststep/classifier-output
model: {width: 64}
data: {samples: 256, batch_size: 16}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.02}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args: {gamma: 0.8}
