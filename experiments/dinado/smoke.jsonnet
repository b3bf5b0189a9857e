// The whole pipeline on a tiny fresh GPT-2 and eight generated rows. It needs no download.
// The other variant, and the control: --config-args "{method: 'soft'}", or 'positives'.
local dinado = import 'fw_dinado/dinado.libsonnet';
local rows = { name: 'commongen', table: 'sentences.jsonl' };

function(args={})
  dinado({
    model: { config: { model_type: 'gpt2', n_layer: 1, n_embd: 32, n_head: 2, n_positions: 32, initializer_range: 0.1 } },
    // The oracle `concepts` would need lemminflect.
    oracle: { name: 'words', required: ['ox'] },
    data: { adapt: rows { conditional: false }, train: rows, val: rows },
    trainer: { batch_size: 8, micro_batch_size: null, clip_grad: 1, report_every_n: 1, eval_every_n: null },
    adapt: { max_steps: 3, optimizer: { lr: 0.02 } },
    finetune: { max_steps: 14, optimizer: { lr: 0.02 }, lr_scheduler: 'linear' },
    sampler: { num_samples: 8, top_k: 3, max_new_tokens: 12 },
    max_unfinished: 0.5,
    steer: { max_steps: 4, optimizer: { lr: 5e-4 } },
    evaluator: { decoder: { num_beams: 2, max_new_tokens: 12 }, metrics: ['token_f1'] },
  } + args)
