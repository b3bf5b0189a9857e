// The backbone's data and size, trained so that it learns to copy words from its prompt, which the
// continual tasks need. That takes Muon, normalised queries and keys, and more steps.
local backbone = import 'backbone.jsonnet';

local round(id, steps, decay_steps) = backbone.train {
  id: id,
  epochs: null,
  max_steps: steps,
  optimizer: { name: 'muon', lr: 5e-3, adjust_lr_fn: 'match_rms_adamw' },
  lr_scheduler: { name: 'wsd', warmup_steps: 30, decay_steps: decay_steps },
};

{
  model: backbone.model { config+: { model_type: 'qwen3', head_dim: 32, num_key_value_heads: 4, initializer_range: 0.05 } },
  data: backbone.data,
  stages: [round('train', 2400, 1200), round('again', 3200, 2400)],
}
