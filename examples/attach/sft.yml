model_name_or_path: distilbert/distilgpt2
datasets:
  - {path: text, data_files: docs/concepts/preemption.md}
output_dir: .laststep/sft-output
max_length: 32
max_steps: 12
per_device_train_batch_size: 4
learning_rate: 1.0e-4
logging_steps: 4
save_strategy: "no"
disable_tqdm: true
use_cpu: true
bf16: false
