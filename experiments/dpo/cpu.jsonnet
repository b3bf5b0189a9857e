// Teaches a model to prefer GSM8K's own solutions to those that a 6 B model wrote.
// A reward model on the same pairs: --config-args "{method: 'pairwise'}".
// The pairs come from GSM8K's test questions, so do not score these models on that benchmark.
local pairs = {
  name: 'preferences',
  path: (import '../lib/gsm8k.libsonnet').solutions,
  prompt: 'Question: {question}\nAnswer:',
  chosen: ' {ground_truth}',
  rejected: ' {6b_finetuning.solution}',
  shuffle_seed: 0,
};

local methods = {
  dpo: {
    model: { name: 'causal_lm', pretrained: 'HuggingFaceTB/SmolLM2-135M', adapter: 'lora' },
    train: { objective: 'dpo', max_steps: 40, batch_size: 4, optimizer: { lr: 3e-4 } },
  },
  pairwise: {
    model: { name: 'classifier', pretrained: 'sentence-transformers/all-MiniLM-L6-v2', regression: true },
    train: { objective: 'pairwise', max_steps: 60, batch_size: 8, optimizer: { lr: 1e-4 } },
  },
};

function(args={})
  methods[std.get(args, 'method', 'dpo')] + {
    data: { train: pairs { skip: 64 }, val: pairs { limit: 64 } },
    train+: { lr_scheduler: { name: 'linear', warmup_steps: 4 }, clip_grad: 1, eval_at_start: true },
  }
