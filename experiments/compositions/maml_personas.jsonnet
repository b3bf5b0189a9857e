// MAML over a LoRA, with personas as the domains: adapt to one speaker, and do well on another.
// At smoke size. For a real model: --set "model={name: 'causal_lm', pretrained: 'distilbert/distilgpt2', adapter: 'lora'}".
local persona = import '../persona/smoke.jsonnet';

local base = persona();
{
  model: base.model { adapter: { name: 'lora', rank: 2 } },
  data: {
    train: { name: 'dialogues', path: '../persona/dialogues.txt', joined: false },
    val: self.train { limit: 1 },
  },
  stages: [stage for stage in base.stages if stage.name == 'add_tokens'] + [{
    name: 'meta_trainer',
    meta_learner: { name: 'maml', inner_lr: 0.1 },
    data_scheduler: 'domain',
    max_steps: 4,
    batch_size: 2,
    episodes_per_step: 2,
    optimizer: { lr: 0.01 },
    report_every_n: 1,
    save_every_n: 2,
  }],
}
