// Teaches a small chat model, through a LoRA adapter, to answer a weather record in one sentence.
// train.jsonl and val.jsonl are generated from templates. Put your own conversations in their place.
local show(id) = {
  id: id,
  name: 'generate',
  data: 'shown',
  decoder: { name: 'greedy', max_new_tokens: 30 },
};

{
  seed: 0,
  model: {
    name: 'causal_lm',
    pretrained: 'HuggingFaceTB/SmolLM2-135M-Instruct',
    adapter: { name: 'lora', rank: 8 },  // remove this line to train every weight
  },
  data: {
    // Messages, ShareGPT and Alpaca files all work. The loss covers the assistant's turns only.
    train: { name: 'chat', path: 'train.jsonl' },
    val: self.train { path: 'val.jsonl', limit: 16 },
    shown: self.val { limit: 3 },
  },
  stages: [
    show('before'),
    {
      id: 'train',
      max_steps: 40,
      batch_size: 4,
      optimizer: { name: 'adamw', lr: 3e-3 },  // about 1e-4 without an adapter
      lr_scheduler: { name: 'linear', warmup_steps: 4 },
      clip_grad: 1.0,
      eval_at_start: true,
      eval_every_n: 20,
      save_every_n: 20,
    },
    show('after'),
  ],
}
