// All the weights of Qwen2.5-7B, on eight GPUs: add --nproc 8. docs/memory.md has its estimate.
(import 'lora.jsonnet') {
  parallel: 'fsdp',
  model+: { adapter: null },
  train+: {
    batch_size: 64,
    optimizer+: { lr: 1e-5 },
    // A checkpoint takes 12 bytes for each parameter.
    save_every_n: 'epoch',
    keep_last: 1,
  },
}
