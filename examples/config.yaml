epochs: 3
optimizer:
  lr: 1e-2
common:
  activation: ReLU
logging:
  run_dir: runs/example
  if_exists: new
  subscribers:
    tensorboard:
    console: {every: 1, hide: [time/*]}
    csv: {filename: summary.csv, axis: epoch, separator: _}
    jsonl:
    wandb: {project: busylog-example, mode: offline, summary: {eval/loss: min}}
