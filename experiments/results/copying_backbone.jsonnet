// The backbone's data and size, trained so that it learns to copy words from its prompt, which the
// oracle `concepts` and the continual tasks need. Muon and normalised queries and keys bring that about.
local backbone = import 'backbone.jsonnet';

backbone {
  model+: { config+: { model_type: 'qwen3', head_dim: 32, num_key_value_heads: 4, initializer_range: 0.05 } },
  train+: {
    epochs: null,
    max_steps: 2400,
    optimizer: { name: 'muon', lr: 5e-3, adjust_lr_fn: 'match_rms_adamw' },
    lr_scheduler: { name: 'wsd', warmup_steps: 30, decay_steps: 1200 },
  },
}
