// DiNADO steers the persona model away from a banned word. At smoke size.
local dinado = import 'fw_dinado/dinado.libsonnet';
local persona = import 'fw_persona/persona.libsonnet';
local dialogues = { name: 'dialogues', path: '../persona/dialogues.txt' };

local chat = persona({
  model: { config: { model_type: 'gpt2', n_layer: 1, n_embd: 32, n_head: 2, n_positions: 96, initializer_range: 0.1 } },
  data: { train: dialogues },
  persona: { max_steps: 24, batch_size: 4, optimizer: { lr: 0.02 } },
});
local steering = dinado({
  model: chat.model,
  oracle: { name: 'words', banned: ['i'] },
  data: { prompts: dialogues, val: dialogues { limit: 1 } },
  sampler: { top_k: 3, max_new_tokens: 16 },
  steer: { max_steps: 3, batch_size: 6, micro_batch_size: null, optimizer: { lr: 5e-4 } },
  evaluator: { decoder: { num_beams: 2, max_new_tokens: 16 }, metrics: ['token_f1'] },
});

steering { data+: chat.data, stages: chat.stages + super.stages }
