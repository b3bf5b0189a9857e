// distilgpt2 learns to use all of a prompt's concepts, on CommonGen. It needs the extra [dinado].
local commongen = import '../dinado/data.libsonnet';

local evaluate(id) = {
  id: id,
  name: 'evaluate',
  evaluators: [{
    name: 'oracle',
    oracle: 'concepts',
    coverage: true,
    decoder: { name: 'greedy', max_new_tokens: 40 },
    metrics: [{ name: 'bleu', lowercase: true }],
  }],
};

{
  model: { name: 'causal_lm', pretrained: 'distilbert/distilgpt2', prompt_prefix: '<|endoftext|> ' },
  data: { train: commongen.train, val: commongen.val },
  stages: [
    {
      id: 'finetune',
      max_steps: 120,
      batch_size: 32,
      optimizer: { lr: 2e-4 },
      lr_scheduler: { name: 'linear', warmup_steps: 10 },
      evaluators: [],
    },
    evaluate('before'),
    {
      id: 'grpo',
      algorithm: {
        name: 'grpo',
        reward: { name: 'oracle', oracle: 'concepts' },
        decoder: { max_new_tokens: 24 },
        cut_off_reward: 0,
        beta: 0.02,
      },
      max_steps: 80,
      batch_size: 8,
      optimizer: { lr: 3e-5 },
      lr_scheduler: { name: 'linear', warmup_steps: 5 },
      clip_grad: 1,
      eval_at_start: true,
    },
    evaluate('after'),
  ],
}
