// Three generated tasks on a tiny fresh GPT-2. It needs no download.
// The baselines: --config-args "{method: 'finetune'}", and the others of docs/continual.md.
local continual = import 'fw_continual/continual.libsonnet';

local task(column) = {
  name: column,
  train: { name: 'table', path: 'words.tsv', prompt: '{word}', target: '{%s}' % column },
  test: self.train { limit: 3 },
};

function(args={})
  continual({
    model: { config: { model_type: 'gpt2', n_layer: 2, n_embd: 32, n_head: 2, n_positions: 32, initializer_range: 0.2 }, max_tasks: 4, token_std: 0.5 },
    adapter: { name: 'houlsby', reduction: 2 },
    tasks: std.map(task, ['shouted', 'reversed', 'doubled']),
    decision_epochs: 2,
    epochs: 4,
    replay_ratio: 2,
    trainer: { batch_size: 6, optimizer: { lr: 0.02 }, report_every_n: 1, save_every_n: 2 },
    evaluator: { decoder: { max_new_tokens: 6 }, metrics: ['token_f1'] },
  } + args)
