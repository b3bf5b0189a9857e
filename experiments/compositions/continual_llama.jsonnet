// Continual learning with LoRA modules on a Llama-family model. At smoke size.
// For a real one: --config-args "{model: {pretrained: 'HuggingFaceTB/SmolLM2-135M'}}".
local continual = import 'fw_continual/continual.libsonnet';

local task(column) = {
  name: column,
  train: { name: 'table', path: '../continual/words.tsv', prompt: '{word}', target: '{%s}' % column },
  test: self.train { limit: 3 },
};
local llama = { model_type: 'llama', num_hidden_layers: 2, hidden_size: 32, intermediate_size: 48, num_attention_heads: 4, num_key_value_heads: 2, max_position_embeddings: 32, initializer_range: 0.2 };

function(args={})
  continual({
    model: { config: llama, max_tasks: 2, token_std: 0.5 },
    adapter: { name: 'lora', rank: 4 },
    tasks: std.map(task, ['shouted', 'reversed']),
    decision_epochs: 2,
    epochs: 3,
    trainer: { batch_size: 6, optimizer: { lr: 0.02 }, report_every_n: 1 },
    evaluator: { decoder: { max_new_tokens: 6 }, metrics: ['token_f1'] },
  } + args)
