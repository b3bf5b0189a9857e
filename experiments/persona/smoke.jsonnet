// Both stages on a tiny fresh GPT-2 and three generated dialogues. It needs no download.
// The baseline, without rehearsal: --config-args "{rehearsal: 0}".
local persona = import 'fw_persona/persona.libsonnet';

function(args={})
  persona({
    model: { config: { model_type: 'gpt2', n_layer: 1, n_embd: 32, n_head: 2, n_positions: 96, initializer_range: 0.1 } },
    data: {
      train: { name: 'dialogues', path: 'dialogues.txt' },
      val: self.train { limit: 1 },
      shuffled: self.val { shuffle_personas: true },
      actions: { name: 'stand_in_actions', path: 'dialogues.txt' },
      requests: self.actions { requests: 3 },
    },
    trainer: { batch_size: 4, optimizer: { lr: 0.02 }, report_every_n: 1 },
    persona: { max_steps: 8 },
    action: { max_steps: 4 },
    action_batch_size: 3,
    decoder: { max_new_tokens: 6 },
  } + args)
