// A small Llama that stands in for a pretrained model in the comparisons of DiNADO, continual
// learning and personas. It learns CommonGen, and data-to-text tasks other than the continual ones.
// `make results` trains its tokenizer first, and exports it afterwards.
local commongen = import '../dinado/data.libsonnet';
local e2e = import '../lib/e2e.libsonnet';
local rnnlg = import '../lib/rnnlg.libsonnet';

{
  model: {
    name: 'causal_lm',
    tokenizer: '../../runs/results/tokenizer',
    config: {
      model_type: 'llama',
      num_hidden_layers: 4,
      hidden_size: 128,
      intermediate_size: 256,
      num_attention_heads: 4,
      max_position_embeddings: 512,
      tie_word_embeddings: true,
    },
    prompt_prefix: '<|endoftext|> ',
  },
  data: {
    train: {
      name: 'concat',
      parts: [
        commongen.train,
        { name: 'table', path: e2e.train, prompt: '{mr}', target: ' {ref}', limit: 2500, shuffle_seed: 0 },
        { name: 'rnnlg', path: rnnlg.tv.train, limit: 2000 },
        { name: 'rnnlg', path: rnnlg.laptop.train, limit: 2000 },
      ],
    },
    val: commongen.val { shuffle_seed: 0, limit: 300 },
  },
  train: {
    epochs: 2,
    batch_size: 48,
    optimizer: { lr: 3e-3, betas: [0.9, 0.95] },
    lr_scheduler: { name: 'linear', warmup_steps: 100 },
    clip_grad: 1,
    report_every_n: 100,
    eval_every_n: 500,
    save_every_n: 500,
  },
}
