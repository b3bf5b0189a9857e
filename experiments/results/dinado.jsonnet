// Steering the backbone on CommonGen, by the oracle `concepts` or by three banned `words`.
// Every method learns from the same number of the model's own samples, 16 for each prompt.
local commongen = import '../dinado/data.libsonnet';
local common = import 'common.libsonnet';
local dinado = import 'fw_dinado/dinado.libsonnet';

local oracles = {
  concepts: {
    oracle: 'concepts',
    prompts: 640,
    decoder: { name: 'beam', num_beams: 4, max_new_tokens: 40 },
    rates: { end: 1e-4, prefixes: 1e-4, positives: 1e-4, grpo: 1e-4 },
  },
  words: {
    oracle: { name: 'words', banned: ['in', 'on', 'with'] },
    prompts: 400,
    decoder: { name: 'sample', max_new_tokens: 40 },
    rates: { end: 3e-4, prefixes: 1e-3, positives: 3e-4, grpo: 1e-4 },
  },
};
local samples = 16;
// CommonGen's test references are not public, so its development sets are parted in two.
local held_out = commongen.val { shuffle_seed: 0 };

function(args={})
  local task = oracles[std.get(args, 'oracle', 'concepts')], method = std.get(args, 'method', 'prefixes');
  local training = {
    optimizer: { name: 'adamw', lr: common.rate(args, std.get(task.rates, method, 0)), betas: [0.9, 0.95], weight_decay: 0 },
    lr_scheduler: { name: 'linear', warmup_steps: 10 },
    clip_grad: 1,
    evaluators: [],
    report_every_n: 50,
    save_every_n: 250,
    keep_last: 1,
  };
  local pipeline(options) = dinado({
    model: { pretrained: common.backbone, prompt_prefix: '<|endoftext|> ' },
    oracle: task.oracle,
    data: {
      prompts: commongen.train { limit: task.prompts, shuffle_seed: 0 },
      val: common.by_split(args, held_out { limit: 300 }, held_out { skip: 300 }),
    },
    use_references: false,
    sampler: { num_samples: samples, top_k: null, top_p: 1, max_new_tokens: 40 },
    norm_input: 'steering',
    steer: training { max_steps: task.prompts * samples / 32, batch_size: 32, micro_batch_size: null },
    evaluator: { decoder: task.decoder, likelihood: true, batch_size: 256, metrics: [{ name: 'bleu', lowercase: true }] },
  } + options);
  // The row `unsteered` has the scores before steering.
  local steered(options) = pipeline(options) {
    stages: [if each.id == 'sample' then each { batch_size: 512 } else each for each in super.stages if each.id != 'before'],
  };
  local in_place_of_steering(stages) =
    local usual = pipeline({});
    usual { data+: { labelled: null }, stages: stages + usual.stages[std.length(usual.stages) - 1:] };
  common.by_method(args, method, {
    unsteered: in_place_of_steering([]),
    prefixes: steered({ class_on: 'prefixes' }),
    end: steered({ balanced: true, steer+: { objective: { consistency_weight: 0.3 } } }),
    positives: steered({ method: 'positives' }),
    grpo: in_place_of_steering([training {
      id: 'steer',
      data: 'prompts',
      max_steps: task.prompts / 8,
      batch_size: 8,
      algorithm: {
        name: 'grpo',
        reward: { name: 'oracle', oracle: task.oracle },
        group_size: samples,
        decoder: { max_new_tokens: 40 },
        cut_off_reward: 0,
        beta: 0.04,
      },
    }]),
  })
